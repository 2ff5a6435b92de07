"""The three ways in which Megatron names the experts of a layer.

sequential  experts.local_experts.3.linear_fc1.weight
grouped     experts.linear_fc1.weight3
packed      experts.weight1: all of a rank's experts in one matrix, without numbers. See `packed_experts`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

_LINEAR = r"linear_fc[12]\.(?:weight|bias)"
_SEQUENTIAL = re.compile(rf"(.*\bexperts\.)local_experts\.([0-9]+)\.({_LINEAR})")
_GROUPED = re.compile(rf"(.*\bexperts\.)({_LINEAR})([0-9]+)")
# Any tensor of a sequential expert, also an adapter's.
_IN_SEQUENTIAL = re.compile(r"(.*\blocal_experts\.)([0-9]+)(\..+)")
_UNNUMBERED = (".experts.linear_fc1.weight", ".experts.linear_fc2.weight")


class ExpertName(NamedTuple):
    """The name of an expert's tensor, taken apart at the expert's number."""

    head: str
    number: int
    tail: str


def is_routed(name: str) -> bool:
    """Return whether a tensor belongs to a layer's routed experts, in any spelling."""
    return ".experts." in name


def split_expert(name: str) -> ExpertName | None:
    """Return the name of a sequential or a grouped expert's tensor in parts, or None for any other name."""
    if "experts." not in name:
        return None
    sequential = _IN_SEQUENTIAL.fullmatch(name)
    if sequential:
        return ExpertName(sequential[1], int(sequential[2]), sequential[3])
    grouped = _GROUPED.fullmatch(name)
    if grouped:
        return ExpertName(grouped[1] + grouped[2], int(grouped[3]), "")
    return None


def shift_expert(name: str, offset: int) -> str:
    """Return the name with `offset` added to its expert's number. A name without one stays as it is."""
    expert = split_expert(name) if offset else None
    if expert is None:
        return name
    return f"{expert.head}{expert.number + offset}{expert.tail}"


def count_experts(names: Iterable[str]) -> int:
    """Return the highest expert number in these names, plus one. Zero if there is none."""
    experts = filter(None, map(split_expert, names))
    return max((expert.number + 1 for expert in experts), default=0)


def convert_expert_name(name: str, *, grouped: bool) -> str:
    """Return the name of an expert's tensor in the grouped or the sequential spelling.

    Any other name stays as it is.
    """
    match = _SEQUENTIAL.fullmatch(name) if grouped else _GROUPED.fullmatch(name)
    if match is None:
        return name
    return match.expand(r"\1\3\2" if grouped else r"\1local_experts.\3.\2")


def is_scratch(name: str) -> bool:
    """Return whether a tensor is a buffer of --balanced-moe-experts.

    Each forward pass fills those with other ranks' experts.
    """
    return name.endswith((".hot_experts.weight1", ".hot_experts.weight2"))


def is_unnumbered(name: str) -> bool:
    """Return whether a tensor is a linear layer's weight that holds several routed experts in an unknown order."""
    return name.endswith(_UNNUMBERED)
