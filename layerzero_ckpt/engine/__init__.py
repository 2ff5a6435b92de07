"""Saves and loads of named shards at a path. The engine knows no tracker, no retention and no RNG state."""
