"""The pieces that wrappers add to a tensor's name, and the tensors that fine-tuning adapters add to a model."""

from __future__ import annotations

import re

from optim_state.names import WRAPPER_PIECES

_TORCH = "|".join(sorted(WRAPPER_PIECES))
# peft keeps a module that is trained whole twice: frozen, and as a copy for each adapter.
_PEFT_COPY = r"original_module|modules_to_save(?:\.[^.]+(?=\.))?"
_INNER = re.compile(rf"(?<![^.])(?:{_TORCH}|base_model\.model|base_layer|token_adapter|{_PEFT_COPY})\.")
# DDP's prefix, and that of MindSpeed-MM's video models, which save and load their `predictor` alone.
_LEADING = re.compile(r"^(?:module\.)*(?:predictor\.)?")
# A live adapter has its name, mostly `default`, in those of its tensors. An adapter file does not.
_ADAPTER_NAME = re.compile(
    r"(?<![^.])(lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|trainable_tokens_delta)\.default(?![^.])"
)
# A model's own modules may begin with `lora_` too, so only the pieces that LoRA's libraries add count.
_LORA = r"[ABEab]|embedding_[AB]|magnitude_vector|down|up|linear_layer|diag|arrow|velora\w*|monteclora\w*"
_OTHERS = r"weight[12]_lora_|trainable_tokens_delta|ia3_l|hada_|lokr_|oft_|boft_|vera_"
_ADAPTER = re.compile(rf"(?<![^.])(?:lora_(?:{_LORA})(?![^.])|{_OTHERS})")
# Prompt tuning. Segment Anything has a `prompt_encoder` of its own.
_PROMPT = re.compile(r"(?<![^.])prompt_encoder\.[^.]+\.(?:embedding|mlp_head|lstm_head|transform)\.")
_COPY = re.compile(rf"(?<![^.])(?:{_PEFT_COPY})\.")


def bare_name(name: str) -> str:
    """Return the name that this tensor has in the model without any wrapper."""
    name = _INNER.sub("", name)
    name = _LEADING.sub("", name)
    return _ADAPTER_NAME.sub(r"\1", name)


def is_adapter(name: str) -> bool:
    """Return whether the tensor belongs to a LoRA or another of peft's adapters, and not to the base model."""
    return bool(_ADAPTER.search(name) or _PROMPT.search(name))


def is_in_predictor(name: str) -> bool:
    """Return whether the tensor belongs to the `predictor`, the part of a MindSpeed-MM video model that is trained."""
    return _INNER.sub("", name).removeprefix("module.").startswith("predictor.")


def is_video_encoder(name: str) -> bool:
    """Return whether a tensor is named as in the VAE or text encoder that MindSpeed-MM keeps beside a predictor."""
    return bare_name(name).startswith(("ae.", "text_encoder."))


def is_peft_copy(name: str) -> bool:
    """Return whether the tensor is one of peft's several copies of one base tensor (`modules_to_save`)."""
    return _COPY.search(name) is not None
