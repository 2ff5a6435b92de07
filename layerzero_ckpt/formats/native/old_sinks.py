"""Joining DeepSeek-V4's attention sinks, where an earlier release took the TP ranks' slices for copies.

Each TP rank wrote its own, and the manifest lists them all as holders of one short tensor.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

from layerzero_ckpt.formats.caveats import Caveats
from layerzero_ckpt.formats.native.rank_file import RankFile
from layerzero_ckpt.models.megatron.names import ATTENTION_SINK
from layerzero_ckpt.sharding.boxes import Shape
from layerzero_ckpt.sharding.coverage import Sharding
from layerzero_ckpt.sharding.index import MODEL, ShardLocations, TensorIndex, TensorMetadata
from layerzero_ckpt.sharding.shards import Shard, tensor_parallel


class JoinedSinks(NamedTuple):
    """How to read such a checkpoint.

    Attributes:
        tensor_index: The index, with one tensor for all heads.
        stored_shapes: The shape of one TP rank's slice, by name and part.
        tp: The size of tensor parallelism.
    """

    tensor_index: TensorIndex
    stored_shapes: dict[tuple[str, str], Shape]
    tp: int

    def place_in(self, file: RankFile, rank: int) -> None:
        """Give the sinks in a rank's newly opened file their place among all heads."""
        for (name, part), shape in self.stored_shapes.items():
            file.move_shard(name, part, functools.partial(_among_all_heads, shape, rank % self.tp, self.tp))

    def corrected(self, caveats: Caveats) -> Caveats:
        """Drop the notes that these slices are copies which differ."""
        diverged: dict[str, dict[str, str]] = {}
        for part, differences in caveats.diverged.items():
            for name, difference in differences.items():
                if (name, part) not in self.stored_shapes:
                    diverged.setdefault(part, {})[name] = difference
        return dataclasses.replace(caveats, diverged=diverged)


def join_sinks(index: TensorIndex, tp: int) -> JoinedSinks | None:
    """Find the sinks that a save at a TP size above 1 has stored as copies. The result is None if there are none."""
    names = [name for name in index.tensors.get(MODEL, ()) if name.endswith(ATTENTION_SINK)]
    if not names:
        return None
    tensors = {part: dict(listing) for part, listing in index.tensors.items()}
    stored_shapes = {}
    for name in names:
        shape = index.tensors[MODEL][name].locations.sharding.shape
        for part, listing in tensors.items():
            if name not in listing or listing[name].locations.sharding.shape != shape:
                continue
            locations = _joined(listing[name].locations, tp)
            if locations:
                listing[name] = TensorMetadata(listing[name].dtype, locations)
                stored_shapes[name, part] = shape
    if not stored_shapes:
        return None
    return JoinedSinks(dataclasses.replace(index, tensors=tensors), stored_shapes, tp)


def _joined(stored: ShardLocations, tp: int) -> ShardLocations | None:
    """Lay the TP ranks' copies end to end. The result is None unless each of those ranks wrote all of the tensor."""
    shape = stored.sharding.shape
    if len(shape) != 1 or not stored.holders:
        return None
    shards = []
    holders = []
    for tp_rank in range(tp):
        for shard, ranks in zip(stored.sharding.shards, stored.holders):
            own = tuple(rank for rank in ranks if rank % tp == tp_rank)
            if not own or shard.boxes != Shard.whole(shape).boxes:
                return None
            shards.append(_among_all_heads(shape, tp_rank, tp, shard))
            holders.append(own)
    return ShardLocations(Sharding((shape[0] * tp,), shards), tuple(holders))


def _among_all_heads(shape: Shape, tp_rank: int, tp: int, shard: Shard) -> Shard:
    """Place a range of one TP rank's sinks in the whole tensor."""
    _, own = tensor_parallel(shape, 0, tp_rank, tp)
    return own.narrow(shard.start, shard.stop)
