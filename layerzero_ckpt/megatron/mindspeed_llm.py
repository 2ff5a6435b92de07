"""What is particular to the flags of MindSpeed-LLM."""

from __future__ import annotations

from layerzero_ckpt.megatron import versions

ADAPTERS_ARGUMENT = "lora_load"  # under LoRA: the adapters, while --load names the base


def loads_loosely() -> bool:
    """Whether the job has --load-checkpoint-loosely."""
    return bool(getattr(versions.get_args(), "load_checkpoint_loosely", False))


def is_loading_reference() -> bool:
    """Whether the DPO trainer is making its reference model, which is to have no adapters."""
    return bool(getattr(versions.get_args(), "is_load_refer", False))
