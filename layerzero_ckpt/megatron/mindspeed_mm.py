"""What is particular to the models of MindSpeed-MM."""

from __future__ import annotations

from layerzero_ckpt.megatron import versions
from layerzero_ckpt.models import wrapper_names

BASE_MODEL_ARGUMENT = "load_base_model"  # under LoRA: the base, while --load names the adapters
_DPO_COPIES = ("actor", "reference")


def is_running() -> bool:
    """Whether the job is one of MindSpeed-MM's programs."""
    return hasattr(versions.get_args(), "mm")


def is_video_encoder(name: str) -> bool:
    """Whether the tensor is in the VAE or the text encoder, which a video model loads by itself."""
    return is_running() and wrapper_names.is_video_encoder(name)


def name_in_predictor(name: str) -> str | None:
    """For a tensor of the DPO model for video, its name in the one predictor that both copies start from."""
    owner, _, rest = name.partition(".")
    return rest if owner in _DPO_COPIES and is_running() else None
