"""A run, which is a series of saves in one root: its resume, its claim on the root, retention and the local tier."""
