"""Live models and optimizers as named shards, one module for each kind of wrapper."""
