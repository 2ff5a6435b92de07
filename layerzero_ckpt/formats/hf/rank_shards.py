"""The safetensors files that each rank writes through torch's HuggingFaceStorageWriter, joined to whole tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from layerzero_ckpt.errors import CorruptCheckpoint
from layerzero_ckpt.formats.pieces import DCP_SHARD
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.serialization.safetensors_file import read_placed_safetensors
from layerzero_ckpt.sharding.boxes import Box
from layerzero_ckpt.sharding.coverage import Sharding
from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.tensors.lazy import CompositeTensor, LazyTensor, Tile


def join_rank_shards(folder: Location, names: Collection[str]) -> dict[str, LazyTensor]:
    """Join the tensors in a folder's rank files. The files record where a shard starts, and not the whole shape.

    Raises:
        CorruptCheckpoint: A file is damaged, or the shards leave a gap or overlap.
    """
    tiles: dict[str, dict[Box, Tile]] = defaultdict(dict)
    for file_name in sorted(filter(DCP_SHARD.fullmatch, names)):
        tensors, offsets = read_placed_safetensors(folder / file_name)
        for name, tensor in tensors.items():
            tile = Tile.at(tensor, offsets.get(name, (0,) * len(tensor.shape)))
            tiles[name].setdefault(tile.box, tile)
    return {name: _whole(folder, name, list(by_box.values())) for name, by_box in tiles.items()}


def _whole(folder: Location, name: str, tiles: list[Tile]) -> LazyTensor:
    first = tiles[0].source
    if any(tile.source.dtype != first.dtype or len(tile.box.shape) != len(first.shape) for tile in tiles):
        raise CorruptCheckpoint(f"{folder}: the shards of {name} are not of one tensor.")
    filled = [tile for tile in tiles if tile.box.numel]
    if not filled:
        return first
    shape = []
    for dim in range(len(first.shape)):
        shape.append(max(tile.box.offset[dim] + tile.box.shape[dim] for tile in filled))
    sharding = Sharding(tuple(shape), [Shard.of(tile.box) for tile in filled])
    if sharding.flaw([(number,) for number in range(len(filled))]):
        raise CorruptCheckpoint(f"{folder}: the shards of {name} do not fill it once: a file is missing or foreign.")
    return CompositeTensor(first.dtype, shape, filled)
