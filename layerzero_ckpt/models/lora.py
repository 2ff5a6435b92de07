"""Merging LoRA adapters into the weights that they adapt."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping

import torch

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.wrapper_names import is_adapter
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.computed import computed
from layerzero_ckpt.tensors.lazy import LazyTensor

ALPHA = "lora_alpha"  # both programs' argument

_A = re.compile(r"(?P<layer>.*)\.lora_A(?P<tail>(?:\.default)?\.weight)")
_PEFT_PIECES = re.compile(r"(?<![^.])(?:base_layer|modules_to_save\.default)\.")
_FROZEN_COPY = ".original_module."  # of a module that is trained whole


def merge(tensors: Mapping[str, LazyTensor], alpha: float, dtype: torch.dtype | None) -> dict[str, LazyTensor]:
    """Add each pair of adapters to its layer's weight, in fp32. Nothing is read yet.

    Args:
        tensors: The adapters, and the base's weights under the same wrappers.
        alpha: The run's --lora-alpha.
        dtype: What to round a sum to. By default its weight's dtype.

    Returns:
        The tensors of the plain model.

    Raises:
        Mismatch: An adapter is of another kind, or has no weight that it fits.
    """
    merged = {_PEFT_PIECES.sub("", name): tensor for name, tensor in tensors.items() if _FROZEN_COPY not in name}
    for match in filter(None, map(_A.fullmatch, list(merged))):
        weight_name = f"{match['layer']}.weight"
        b_name = f"{match['layer']}.lora_B{match['tail']}"
        if weight_name not in merged or b_name not in merged:
            continue
        weight, a, b = merged[weight_name], merged[match[0]], merged[b_name]
        if len(weight.shape) == 2 and a.shape[1:] == weight.shape[1:] and b.shape == (weight.shape[0], a.shape[0]):
            rows = functools.partial(_merged_rows, weight_name, weight, a, b, alpha / a.shape[0])
            merged[weight_name] = computed(weight_name, dtype or weight.dtype, weight.shape, rows)
            del merged[match[0]], merged[b_name]
    unmerged = [name for name in merged if is_adapter(name)]
    if unmerged:
        raise Mismatch(
            f"These adapters are not plain LoRA on a matrix that the source has: {format_list(unmerged)}.",
            remedy="Name the base model with --base, or write the adapters as they are with --to megatron "
            "--keep-adapters.",
        )
    return merged


def _merged_rows(
    name: str, weight: LazyTensor, a: LazyTensor, b: LazyTensor, scale: float, first: int, count: int
) -> torch.Tensor:
    rows, rows_of_b = (reader.read(name, each.narrow(0, first, count)).float() for each in (weight, b))
    return rows.addmm_(rows_of_b, reader.read(name, a).float(), alpha=scale)
