"""One file for each Hugging Face or Diffusers family, in the terms of models/mapping.

A new family is a file that defines `FAMILY`, and a line in `registry.FAMILIES`. qwen3.py is the shortest example.
"""
