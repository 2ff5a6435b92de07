"""torch.distributed.checkpoint's format."""
