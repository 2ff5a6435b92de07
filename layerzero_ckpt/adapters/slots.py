"""One live tensor, and its place in a whole one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from ..layout.assignment import Copies, Holding
from ..layout.boxes import Shape
from ..layout.shards import Shard


class Place(NamedTuple):
    """Where a module's tensor belongs, before a data-parallel wrapper cuts it further."""

    name: str
    shape: Shape
    region: Shard
    replicas: Hashable = None  # set where the model itself declares them
    copies: Copies = Copies.MUST_AGREE
    stage: int = 0
    padded: bool = False  # dimension 0 is a vocabulary, padded to suit the layout
    tied_to: str | None = None
    unused: bool = False  # the model allocates it and never reads it, so it is not saved

    def holding(self, part: str, dtype: torch.dtype, shard: Shard, replicas: Hashable, copies: Copies) -> Holding:
        return Holding(part, _name_of(dtype), dtype.itemsize, self.shape, shard, replicas, copies, self.stage)


Placer = Callable[[str, Shape], Place]  # from the unwrapped name and shape on this rank


@dataclass(slots=True, eq=False)
class Slot:
    place: Place
    key: str  # the name as wrapped
    local_name: str
    local_shape: Shape
    shard: Shard
    data: torch.Tensor  # the shard's master copy, a plain tensor
    param: torch.Tensor | None  # what an optimizer would hold; None for a buffer
    replicas: Hashable = None
    copies: Copies = Copies.MUST_AGREE
    window: int | None = None  # where the shard starts in `param`, if that is several parameters flattened
    is_flat: bool = False  # such wrappers give an empty shard no gradient, and so no optimizer state
    ignored: bool = False  # frozen, and left out by the wrapper
    trainable: bool = False
    aliases: dict[str, str] = field(default_factory=dict)  # further names, each with its name as wrapped

    @property
    def name(self) -> str:
        return self.place.name

    def holding(self, part: str, dtype: torch.dtype) -> Holding:
        return self.place.holding(part, dtype, self.shard, self.replicas, self.copies)


@dataclass
class Live:
    """All that one rank holds of a model."""

    slots: list[Slot] = field(default_factory=list)
    extra_state: dict[str, tuple[str, nn.Module]] = field(default_factory=dict)  # name -> name as wrapped, owner
    is_layerzero: bool = False
    after_load: list[Callable[[], None]] = field(default_factory=list)  # these may use collectives


def local_of(tensor: Any) -> torch.Tensor:
    found: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return found


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
