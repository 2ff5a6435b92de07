"""The `checkpoint-N` folders of transformers' Trainer."""
