"""What is particular to the flags of MindSpeed-LLM."""

from __future__ import annotations

import re
import sys

from layerzero_ckpt.megatron import versions

ADAPTERS_ARGUMENT = "lora_load"  # under LoRA: the adapters, while --load names the base


def restrict_permissions() -> None:
    """Set the permissions of --save as MindSpeed-LLM would after a background save, had it seen --async-save."""
    args = versions.get_args()
    chmod = getattr(sys.modules.get("mindspeed_llm.training.training"), "update_save_checkpoint_chmod", None)
    if chmod and args.save and getattr(args, "layerzero_async_save", False):
        chmod(args.save)


def source_of_conversion(load: str) -> str:
    """Return the Hugging Face folder that --enable-hf2mg-convert has made this --load from, or else --load itself."""
    return re.sub(r"/megatron_cache_tp[0-9]+pp[0-9]+ep[0-9]+$", "", load)


def loads_loosely() -> bool:
    """Return whether the job has --load-checkpoint-loosely."""
    return bool(getattr(versions.get_args(), "load_checkpoint_loosely", False))


def filters_adapters() -> bool:
    """Return whether MindSpeed's own save would hold only the LoRA tensors."""
    args = versions.get_args()
    return bool(getattr(args, "lora_ckpt_filter", False) and getattr(args, "lora_target_modules", None))


def is_loading_reference() -> bool:
    """Return whether the DPO trainer is making its reference model, which is to have no adapters."""
    return bool(getattr(versions.get_args(), "is_load_refer", False))
