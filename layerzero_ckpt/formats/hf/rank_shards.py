"""The safetensors files that each rank writes through torch's HuggingFaceStorageWriter, joined to whole tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping

from layerzero_ckpt.errors import CorruptCheckpoint, treat_as_corrupt
from layerzero_ckpt.formats.hf.by_class import empty_model
from layerzero_ckpt.formats.model_config import CONFIG
from layerzero_ckpt.formats.pieces import DCP_SHARD
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.mapping.operations import Config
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


def require_whole_shapes(folder: Location, config: Config, tensors: Mapping[str, LazyTensor]) -> None:
    """Compare joined tensors with the model of the config beside them. The loss of the last ranks leaves no gap.

    Raises:
        CorruptCheckpoint: A tensor is shorter than the config's class has it.
    """
    if config.get("quantization_config"):  # such weights may be packed
        return
    with treat_as_corrupt(folder / CONFIG):
        model = empty_model(config)
    if model is None:
        return
    short = []
    for name, whole in model.state_dict().items():
        tensor = tensors.get(name)
        if tensor is not None and tensor.numel < whole.numel():
            short.append(f"{name} ({list(tensor.shape)} of {list(whole.shape)})")
    if short:
        raise CorruptCheckpoint(
            f"{folder}: the shards hold only a part of {format_list(short)}. The last ranks' files are missing, or "
            f"{CONFIG} is another model's."
        )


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
