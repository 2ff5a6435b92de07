"""The checkpoints of verl: the rank files of its FSDP engines, and the folders of its Megatron engine."""
