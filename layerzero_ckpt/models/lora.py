"""LoRA's adapters: which tensors they are, and how they are merged into the weights that they adapt."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.wrapper_names import is_adapter
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.computed import computed
from layerzero_ckpt.tensors.lazy import LazyTensor

ALPHA = "lora_alpha"  # both programs' argument, and peft's setting
BASE = "base_model_name_or_path"  # peft's note of where from_pretrained found the model
TRANSPOSED = "fan_in_fan_out"  # peft's setting for weights that are stored as [inputs, outputs]
ALSO_TRAINED = "layerzero_also_trained"  # what our saves add to peft's config: the other trainable weights
FROZEN_COPY = ".original_module."  # of a module that is trained whole
TRAINED_COPY = ".modules_to_save."

_A = re.compile(r"(?P<layer>.*)\.lora_A(?P<tail>(?:\.[^.]+)?\.weight)")
_PEFT_PIECES = re.compile(r"(?<![^.])(?:base_layer|modules_to_save\.[^.]+)\.")


class Strength(NamedTuple):
    """How a run's adapters act on their weights.

    Attributes:
        alpha: The run's --lora-alpha.
        is_rank_stabilised: Whether that is divided by the root of the rank, and not by the rank.
        is_transposed: Whether the weights are stored as [inputs, outputs].
    """

    alpha: float
    is_rank_stabilised: bool = False
    is_transposed: bool = False

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Strength | None:
        """From an adapter_config.json. None unless it is of LoRA, and all layers are alike."""
        if config["peft_type"] != "LORA" or config[TRANSPOSED] is None:
            return None
        if config.get("alpha_pattern") or config.get("alora_invocation_tokens") or config.get("layer_replication"):
            return None
        return cls(config[ALPHA], bool(config.get("use_rslora")), config[TRANSPOSED])

    def scale(self, rank: int) -> float:
        """The factor on the product of two adapters of this rank."""
        return self.alpha / (math.sqrt(rank) if self.is_rank_stabilised else rank)


class Adapter(NamedTuple):
    """The two matrices whose product `b @ a` is added to a weight."""

    a: LazyTensor
    b: LazyTensor


class AdaptedModel(NamedTuple):
    """A model's tensors under the names of the plain model, and its adapters by the names of their weights."""

    weights: dict[str, LazyTensor]
    adapters: dict[str, Adapter]


def separate(tensors: Mapping[str, LazyTensor]) -> AdaptedModel:
    """Tell a model's adapters from its other tensors. Of a module that is trained whole, the trained copy is kept.

    Raises:
        Mismatch: An adapter is of another kind than plain LoRA on a matrix.
    """
    weights = {without_peft(name): tensor for name, tensor in tensors.items() if FROZEN_COPY not in name}
    adapters = {}
    for match in filter(None, map(_A.fullmatch, list(weights))):
        weight_name = f"{match['layer']}.weight"
        b_name = f"{match['layer']}.lora_B{match['tail']}"
        if b_name in weights and len(weights[b_name].shape) == 2 and weight_name not in adapters:
            adapters[weight_name] = Adapter(weights.pop(match[0]), weights.pop(b_name))
    _refuse([name for name in weights if is_adapter(name)])
    return AdaptedModel(weights, adapters)


def is_of_peft(name: str) -> bool:
    """Whether peft has added the tensor to the model, so that no base has it."""
    return is_adapter(name) or TRAINED_COPY in name


def without_peft(name: str) -> str:
    """The name without the pieces that peft adds inside a module."""
    return _PEFT_PIECES.sub("", name)


def merge(
    tensors: Mapping[str, LazyTensor], alpha: float | Strength, dtype: torch.dtype | None
) -> dict[str, LazyTensor]:
    """Add each pair of adapters to its layer's weight, in fp32. Nothing is read yet.

    Args:
        tensors: The adapters, and the base's weights under the same wrappers.
        alpha: The run's --lora-alpha, or all that says how the adapters act.
        dtype: What to round a sum to. By default its weight's dtype.

    Returns:
        The tensors of the plain model.

    Raises:
        Mismatch: An adapter is of another kind, or has no weight that it fits.
    """
    strength = alpha if isinstance(alpha, Strength) else Strength(alpha)
    weights, adapters = separate(tensors)
    unmerged = []
    for name, (a, b) in adapters.items():
        scale = strength.scale(rank=a.shape[0])
        left, right = (a.transposed(), b.transposed()) if strength.is_transposed else (b, a)
        weight = weights.get(name)
        if weight is None or weight.shape != (left.shape[0], right.shape[1]) or left.shape[1] != right.shape[0]:
            unmerged.append(name.removesuffix("weight") + "lora_A")
            continue
        rows = functools.partial(_merged_rows, name, weight, left, right, scale)
        weights[name] = computed(name, dtype or weight.dtype, weight.shape, rows)
    _refuse(unmerged)
    return weights


def _refuse(adapters: list[str]) -> None:
    if adapters:
        raise Mismatch(
            f"These adapters are not plain LoRA on a matrix that the source has: {format_list(adapters)}.",
            remedy="If the source lacks that matrix, name the base model with --base. Otherwise write the adapters as "
            "they are: with --to peft, or with --to megatron --keep-adapters.",
        )


def _merged_rows(
    name: str, weight: LazyTensor, left: LazyTensor, right: LazyTensor, scale: float, first: int, count: int
) -> torch.Tensor:
    rows, left_rows = (reader.read(name, each.narrow(0, first, count)).float() for each in (weight, left))
    return rows.addmm_(left_rows, _whole(name, right), alpha=scale)


@functools.lru_cache(maxsize=1)
def _whole(name: str, matrix: LazyTensor) -> torch.Tensor:
    """Each few rows of a weight need all of this one."""
    return reader.read(name, matrix).float()
