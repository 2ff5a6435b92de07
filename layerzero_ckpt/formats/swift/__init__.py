"""The `checkpoint-N` folders of ms-swift's Megatron trainer."""
