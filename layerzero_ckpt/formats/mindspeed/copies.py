"""Comparing the copies of a parameter that several of MindSpeed's ranks each saved."""

from __future__ import annotations

from typing import NamedTuple

import torch

from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.lazy import LazyTensor
from layerzero_ckpt.tensors.read_plan import Request

_ELEMENTS_AT_ONCE = 1 << 22


class SecondCopy(NamedTuple):
    """A shard that the index takes from another rank's file."""

    name: str
    part: str
    shard: Shard
    rank: int
    between: str  # who has the copies, in words


def same_bits(label: str, shard: Shard, first: LazyTensor, second: LazyTensor) -> bool:
    """Return whether two stored tensors agree in one shard."""
    for start in range(0, shard.numel, _ELEMENTS_AT_ONCE):
        piece = shard.narrow(start, min(start + _ELEMENTS_AT_ONCE, shard.numel))
        one = torch.empty(piece.numel, dtype=first.dtype, device="cpu")
        other = torch.empty_like(one)
        reader.fill([Request(label, first, piece, one), Request(label, second, piece, other)])
        if not torch.equal(one.view(torch.uint8), other.view(torch.uint8)):
            return False
    return True
