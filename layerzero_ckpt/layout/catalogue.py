"""Which tensors a checkpoint has, how each is cut, and which ranks' files hold each shard."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from .cuts import Cut

MODEL, EMA = "model", "ema"


class Placement(NamedTuple):
    cut: Cut
    holders: tuple[tuple[int, ...], ...]  # for each shard, in ascending order


class Listed(NamedTuple):
    dtype: str
    placement: Placement


@dataclass
class Catalogue:
    tensors: dict[str, dict[str, Listed]] = field(default_factory=dict)  # by part, then name
    aliases: dict[str, str] = field(default_factory=dict)  # second name -> the name that the tensor is stored under
    ties: dict[str, str] = field(default_factory=dict)  # a stage's own copy -> the tensor that it should equal
    buffers: set[str] = field(default_factory=set)
    extra_state: dict[str, int] = field(default_factory=dict)  # name -> the lowest rank that has it
