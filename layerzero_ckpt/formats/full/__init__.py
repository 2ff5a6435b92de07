"""A full checkpoint: one flat {name: tensor} file, .safetensors or .pt."""
