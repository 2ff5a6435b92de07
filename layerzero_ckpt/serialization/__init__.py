"""Zips, pickles, safetensors and JSON, with limits on all that is parsed."""
