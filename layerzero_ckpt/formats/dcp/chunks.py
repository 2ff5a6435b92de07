"""A tensor that DCP stored in chunks, each of them a torch.save archive of its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from layerzero_ckpt.sharding.boxes import Box, Shape, is_dense
from layerzero_ckpt.sharding.coverage import Sharding
from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.tensors.lazy import LazyTensor, StoredRegion, StridedLazyTensor


class Chunk(NamedTuple):
    """A shard that lies in one box of the whole tensor, and the function that opens its archive."""

    shard: Shard
    open: Callable[[], StridedLazyTensor]

    @property
    def box(self) -> Box:
        """Return the box that the shard lies in."""
        return self.shard.boxes[0]


class ChunkedTensor(LazyTensor):
    """A tensor whose chunks are opened when they are first read."""

    __slots__ = ("chunks", "sharding")

    def __init__(self, dtype: torch.dtype, shape: Shape, chunks: Sequence[Chunk]) -> None:
        super().__init__(dtype, shape)
        self.chunks = chunks
        self.sharding = Sharding(shape, [chunk.shard for chunk in chunks])

    def regions(self, box: Box) -> Iterator[StoredRegion]:
        for overlap in self.sharding.plan(box):
            chunk = self.chunks[overlap.shard]
            stored = chunk.open()
            if is_dense(stored.shape, stored.strides):
                extent = stored.extent._replace(at=stored.extent.at + overlap.start)
                yield StoredRegion(overlap.box, extent, overlap.strides)
            else:
                unstacked_dims = len(stored.shape) - len(self.shape)
                strides = stored.strides[unstacked_dims:]
                yield StoredRegion(chunk.box, stored.extent, strides).within(overlap.box)


def unstack(stack: LazyTensor) -> list[LazyTensor]:
    """Return a tensor's entries along dimension 0. Each keeps only its own chunks, so that planning stays linear."""
    count = stack.shape[0]
    if not isinstance(stack, ChunkedTensor) or any(chunk.box.shape[0] != 1 for chunk in stack.chunks):
        return [stack.select(index) for index in range(count)]
    chunks_of_entry = defaultdict(list)
    for chunk in stack.chunks:
        index = chunk.box.offset[0]
        box_in_entry = Box(chunk.box.offset[1:], chunk.box.shape[1:])
        shard = chunk.shard._replace(boxes=(box_in_entry,))
        chunks_of_entry[index].append(Chunk(shard, chunk.open))
    return [ChunkedTensor(stack.dtype, stack.shape[1:], chunks_of_entry[index]) for index in range(count)]
