"""Writing a folder that from_pretrained loads."""

from __future__ import annotations

import functools
import json

from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.export_plan import (
    Export,
    ExportOptions,
    Progress,
    Writer,
    constant,
    size_of,
    streams,
)
from layerzero_ckpt.formats.hf.choice import exported_model
from layerzero_ckpt.formats.hf.precision import with_stated_dtype
from layerzero_ckpt.formats.model_config import CONFIG
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.models.mapping.family import Tensors
from layerzero_ckpt.serialization.safetensors_file import check_storable, write_safetensors
from layerzero_ckpt.tensors.lazy import LazyTensor

_SHARD_BYTES = 5 * 10**9
_WEIGHT_FILES = r"(model|diffusion_pytorch_model|pytorch_model)(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)(\.index\.json)?"


def export_hf(checkpoint: Checkpoint, options: ExportOptions) -> Export:
    """Plan a Hugging Face folder: the weights, config.json, the tokenizer and the other small files.

    Raises:
        Mismatch: The model fits neither a family nor the folder of --like.
        Unsupported: safetensors cannot hold some tensor.
    """
    (config, tensors), small_files = exported_model(checkpoint, options)
    check_storable(tensors)

    if "_class_name" in config:  # Diffusers' mark
        stem = "diffusion_pytorch_model"
    else:
        stem = "model"
        config = with_stated_dtype(config, tensors)
    files = {name: constant(content) for name, content in small_files.items()}
    files |= _weight_files(stem, tensors, options.max_shard_size or _SHARD_BYTES)
    files[CONFIG] = json_file(config)
    return Export(files, len(tensors), size_of(tensors), supersedes=_WEIGHT_FILES)


def json_file(value: object, *, sort_keys: bool = True) -> Writer:
    """Return the writer of a JSON file, laid out as transformers does."""
    return constant(json.dumps(value, indent=2, sort_keys=sort_keys).encode() + b"\n")


def _weight_files(stem: str, tensors: Tensors, shard_bytes: int) -> dict[str, Writer]:
    shards = _shards(tensors, shard_bytes)
    if len(shards) == 1:
        return {f"{stem}.safetensors": functools.partial(write_weights, tensors)}
    files: dict[str, Writer] = {}
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file_name = f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors"
        files[file_name] = functools.partial(write_weights, shard)
        weight_map.update(dict.fromkeys(shard, file_name))
    index = {"metadata": {"total_size": size_of(tensors)}, "weight_map": weight_map}
    files[f"{stem}.safetensors.index.json"] = json_file(index)
    return files


def _shards(tensors: Tensors, shard_bytes: int) -> list[dict[str, LazyTensor]]:
    shards: list[dict[str, LazyTensor]] = [{}]
    filled = 0
    for name, tensor in tensors.items():
        if shards[-1] and filled + tensor.nbytes > shard_bytes:
            shards.append({})
            filled = 0
        shards[-1][name] = tensor
        filled += tensor.nbytes
    return shards


def write_weights(shard: Tensors, file: Location, progress: Progress) -> None:
    """Write one safetensors file."""
    write_safetensors(file, streams(shard, progress))
