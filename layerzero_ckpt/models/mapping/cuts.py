"""How tensor parallelism cuts a model whose family says so in its rules.

A rule's `cut` comes first. A module without one is cut as Megatron's of that name are, or else is whole on each rank.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from layerzero_ckpt.models.mapping.family import Family
from layerzero_ckpt.models.megatron import tensor_parallel
from layerzero_ckpt.models.megatron.tensor_parallel import (
    BY_COLUMNS,
    REPLICATED,
    HasShape,
    TensorParallelSplit,
    megatron_split,
)
from layerzero_ckpt.models.wrapper_names import bare_name, is_video_encoder

_DPO_COPY = re.compile(r"^(?:actor|reference)\.")
_LORA_PIECE = re.compile(r"\.lora_[AB](?=\.)")
_WITH_ALL_ROWS = ("weight", "base_layer.weight", "lora_B.default.weight")


@dataclass(frozen=True)
class TakesOutputsOf:
    """The cut of a linear layer whose inputs are those of several layers beside it, each of which is cut by rows.

    Attributes:
        layers: For each such layer in turn, how many of its rows give one input.
    """

    layers: Mapping[str, int]

    def __call__(self, name: str, tensor: HasShape, tensors: Mapping[str, HasShape]) -> TensorParallelSplit | None:
        parent = name.rsplit(".", 2)[0]
        shares = []
        for layer, rows_per_input in self.layers.items():
            candidates = (f"{parent}.{layer}.{ending}" for ending in _WITH_ALL_ROWS)
            weight = next((tensors[candidate] for candidate in candidates if candidate in tensors), None)
            if weight is None:
                return None
            shares.append(weight.shape[0] // rows_per_input)
        return TensorParallelSplit(BY_COLUMNS.dim, len(shares), tuple(shares))


def name_in_rules(name: str) -> str:
    """Return the name that a rule has for this tensor, or for the weight that it adapts."""
    return _LORA_PIECE.sub("", _DPO_COPY.sub("", bare_name(name)))


def family_with_cuts(names: Collection[str], families: Iterable[Family]) -> Family | None:
    """Return the family whose rules cover most of these tensors, if it says how they are cut.

    The tensors may be one stage's.
    """
    in_rules = [name_in_rules(name) for name in names if not is_video_encoder(name)]
    best = None
    most = len(in_rules) // 2
    for family in families:
        covered = len([name for name in in_rules if family.rule_for(name)]) if family.count_heads else 0
        if covered > most:
            best = family
            most = covered
    return best


def split_of(name: str, tensors: Mapping[str, HasShape], family: Family | None) -> TensorParallelSplit | None:
    """Return how tensor parallelism cuts a tensor.

    This is `tensor_parallel.split_of` for a model of this `family_with_cuts`.
    """
    find = functools.partial(_split_in, family) if family else None
    return tensor_parallel.split_of(name, tensors, find)


def _split_in(
    family: Family, name: str, tensor: HasShape, tensors: Mapping[str, HasShape]
) -> TensorParallelSplit | None:
    rule = family.rule_for(name_in_rules(name))
    if rule is None or rule.cut is None:
        split = megatron_split(name, tensor, tensors)
        is_megatrons_layer = f".{tensor_parallel.FC1}." in name
        return split if split or rule is None or is_megatrons_layer else REPLICATED
    is_by_rows = isinstance(rule.cut, TensorParallelSplit) and rule.cut.dim == 0
    if name.endswith(".bias") and not is_by_rows:
        return REPLICATED
    return rule.cut if isinstance(rule.cut, TensorParallelSplit) else rule.cut(name, tensor, tensors)
