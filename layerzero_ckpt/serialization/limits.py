"""Limits on what is parsed, and so on what is saved. They are far above real use, and docs/format.md lists them."""

MANIFEST_BYTES = 64 << 20
METADATA_BYTES = 256 << 20  # one pickle, zip directory or index
PICKLE_OBJECTS = 20_000_000
NESTING = 100
KEY_NESTING = 2  # of tuples within a tuple that is a dict's key or a set's member
KEY_ITEMS = 64  # in each of those tuples
RECORDS = 2_000_000  # in one file
ITERATION_DIGITS = 18
RANKS = 1 << 20
DIMENSIONS = 16
ELEMENTS = 1 << 48  # in one tensor
