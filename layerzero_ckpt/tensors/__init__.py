"""Lazy tensors, their checksums, and the verified reader."""
