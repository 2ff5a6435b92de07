"""Megatron's `torch` format, and the names and arguments that its other format shares."""
