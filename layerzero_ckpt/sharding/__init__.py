"""Boxes, shards, coverage and write assignments: pure geometry, without I/O."""
