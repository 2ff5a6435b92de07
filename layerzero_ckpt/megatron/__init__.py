"""The front end for Megatron and MindSpeed. Importing it imports neither them nor torch.

`hooks` puts `save`, `load`, `setup` and `flags` in place of Megatron's own functions. What differs between Megatron's
releases is in `versions`, and what is particular to one trainer in `layerzero`, `mindspeed_llm` and `mindspeed_mm`.
"""

from layerzero_ckpt.megatron.hooks import install

__all__ = ["install"]
