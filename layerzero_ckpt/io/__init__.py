"""Paths, local and remote files, and the parallel writer."""
