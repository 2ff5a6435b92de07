"""`import patches` gives Megatron and MindSpeed our checkpoints. Either may be imported before or after it."""

from layerzero_ckpt.megatron import install

install()
