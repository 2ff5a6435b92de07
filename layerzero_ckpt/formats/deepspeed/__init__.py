"""The checkpoints of DeepSpeed, at any stage of ZeRO."""
