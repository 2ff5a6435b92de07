"""Writing a folder that from_pretrained loads."""

from __future__ import annotations

import functools
import json
import re
from collections import Counter

from layerzero_ckpt.errors import Mismatch, treat_as_corrupt
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.discovery import HF
from layerzero_ckpt.formats.export_plan import (
    Export,
    ExportOptions,
    Progress,
    Writer,
    constant,
    require_megatron_names,
    select,
    size_of,
    streams,
    warn_of_extra_state,
)
from layerzero_ckpt.formats.hf.companions import companion_files, has_model_code
from layerzero_ckpt.formats.hf.reader import open_hf, open_under_own_names
from layerzero_ckpt.formats.hf.translation import carried_config, translate
from layerzero_ckpt.formats.model_config import CONFIG, read_config
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list, log
from layerzero_ckpt.models.families.registry import detect_family, family_names, family_of
from layerzero_ckpt.models.mapping.family import Model, Tensors
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.serialization.safetensors_file import check_storable, write_safetensors
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.dtypes import dtype_name
from layerzero_ckpt.tensors.lazy import LazyTensor

_SHARD_BYTES = 5 * 10**9
_WEIGHT_FILES = r"(model|diffusion_pytorch_model|pytorch_model)(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)(\.index\.json)?"
_FUSED_EXPERTS = "experts.gate_up_proj"
# The modules that the library's models tie to one another.
_TIEABLE = re.compile(r"embed|head|decoder|shared|wte|output|proj_out|pred")


def export_hf(checkpoint: Checkpoint, options: ExportOptions) -> Export:
    """Plan a Hugging Face folder: the weights, config.json, and the companions in the folder of --like.

    Raises:
        Mismatch: The model fits neither a family nor the folder of --like.
        Unsupported: safetensors cannot hold some tensor.
    """
    like: Location | None = None
    if options.like or checkpoint.format == HF:
        like, base = read_config(options.like or checkpoint.location)
    else:
        base = carried_config(checkpoint)
    config, tensors = _exported_model(checkpoint, options, like, base)
    check_storable(tensors)

    if "_class_name" in config:  # Diffusers' mark
        stem = "diffusion_pytorch_model"
    else:
        stem = "model"
        dtype = _main_dtype(tensors)
        config = {**config, "torch_dtype": dtype, "dtype": dtype}
    files = companion_files(like) if like else {}
    files |= _weight_files(stem, tensors, options.max_shard_size or _SHARD_BYTES)
    files[CONFIG] = _json_file(config)
    return Export(files, len(tensors), size_of(tensors), supersedes=_WEIGHT_FILES)


def _exported_model(checkpoint: Checkpoint, options: ExportOptions, like: Location | None, base: Config) -> Model:
    tensors = select(checkpoint, options, inside_only=True)
    warn_of_extra_state(checkpoint, options)
    has_librarys_names = detect_family(tensors, {}) is None
    if like and (not _has_rules(base) or (has_librarys_names and _is_beyond_rules(like, base))):
        return Model(base, _as_in_folder(tensors, like))
    require_megatron_names(checkpoint)
    with treat_as_corrupt(like / CONFIG if like else checkpoint.location):
        return translate(checkpoint, options, tensors, base, has_folder=like is not None)


def _has_rules(config: Config) -> bool:
    """Whether a family's rules cover a config's model. They do not cover another head, such as a classifier's."""
    family = family_of(config)
    if family is None:
        return False
    classes_with_head = [name for name in config.get("architectures") or () if "For" in str(name)]
    return not classes_with_head or family.architecture in classes_with_head


def _is_beyond_rules(folder: Location, config: Config) -> bool:
    """Whether a model has code of its own, tensors that no rule has, or experts fused as by transformers 5."""
    if has_model_code(config):
        return True
    has_weights = any(name.endswith(".safetensors") for name in folder.entries())
    if has_weights and open_hf(folder).metadata.unmapped_reason:
        return True
    return has_weights and any(name.endswith(_FUSED_EXPERTS) for name in open_under_own_names(folder).tensors[MODEL])


def _main_dtype(tensors: Tensors) -> str:
    """The name of the floating-point dtype that most elements have."""
    elements: Counter[str] = Counter()
    for tensor in tensors.values():
        elements[dtype_name(tensor.dtype)] += tensor.numel if tensor.dtype.is_floating_point else 0
    return max(elements, key=elements.__getitem__)


def _json_file(value: object) -> Writer:
    return constant(json.dumps(value, indent=2, sort_keys=True).encode() + b"\n")


def _weight_files(stem: str, tensors: Tensors, shard_bytes: int) -> dict[str, Writer]:
    shards = _shards(tensors, shard_bytes)
    if len(shards) == 1:
        return {f"{stem}.safetensors": functools.partial(_write_shard, tensors)}
    files: dict[str, Writer] = {}
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file_name = f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors"
        files[file_name] = functools.partial(_write_shard, shard)
        weight_map.update(dict.fromkeys(shard, file_name))
    index = {"metadata": {"total_size": size_of(tensors)}, "weight_map": weight_map}
    files[f"{stem}.safetensors.index.json"] = _json_file(index)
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


def _write_shard(shard: Tensors, file: Location, progress: Progress) -> None:
    write_safetensors(file, streams(shard, progress))


def _as_in_folder(tensors: Tensors, like: Location) -> dict[str, LazyTensor]:
    """The tensors that the folder has too, for a model of any family that was trained under the library's names."""
    expected = open_under_own_names(like).tensors[MODEL]
    kept = {}
    for name, tensor in tensors.items():
        if name in expected and expected[name].shape == tensor.shape:
            kept[name] = tensor
    differing = [name for name in expected if name not in kept]
    differing += [name for name in tensors if name not in expected and not _is_tied(name, tensors[name], kept)]
    if differing:
        raise Mismatch(
            f"{like} has its own code or is no model that has rules ({family_names()}), so the source must have the "
            f"same names and shapes. They differ in {format_list(differing)}."
        )
    return kept


def _is_tied(name: str, tensor: LazyTensor, kept: Tensors) -> bool:
    """Whether a tensor is tied to one that is kept. The library stores such a tensor under one name only."""
    if any(tensor is other for other in kept.values()):
        return True
    if not _TIEABLE.search(name):
        return False
    for other_name, other in kept.items():
        if _TIEABLE.search(other_name) and reader.equal(name, tensor, other):
            log.warning(
                "%s is left out: it equals %s, and --like lacks it, so the two count as tied.", name, other_name
            )
            return True
    return False
