"""Which tensors a checkpoint has, how each is sharded, and which ranks' files hold each shard."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from layerzero_ckpt.sharding.coverage import Sharding

# A checkpoint has up to one tensor of a name in each part. The parts other than these two are optimizer state.
MODEL = "model"
EMA = "ema"


class ShardLocations(NamedTuple):
    """The shards of a tensor, and the ranks whose files hold them."""

    sharding: Sharding
    holders: tuple[tuple[int, ...], ...]  # for each shard, its ranks in ascending order


class TensorMetadata(NamedTuple):
    """What the index knows of one tensor. Its shape is that of its sharding."""

    dtype: str
    locations: ShardLocations


@dataclass
class TensorIndex:
    """The table of contents of a checkpoint that several ranks wrote."""

    tensors: dict[str, dict[str, TensorMetadata]] = field(default_factory=dict)  # by part, then name
    aliases: dict[str, str] = field(default_factory=dict)  # second name -> the name that the tensor is stored under
    ties: dict[str, str] = field(default_factory=dict)  # a stage's own copy -> the tensor that it should equal
    buffers: set[str] = field(default_factory=set)  # the names of which each rank may have its own value
    extra_state: dict[str, int] = field(default_factory=dict)  # name -> the lowest rank that has it
