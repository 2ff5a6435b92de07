"""Boxes, shards, overlap planning and coverage checks. Pure: no I/O, no tensors, no process group."""
