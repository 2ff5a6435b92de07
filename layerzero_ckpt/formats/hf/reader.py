"""Reading a Hugging Face folder. One of a known family opens under Megatron's names."""

from __future__ import annotations

import argparse
import dataclasses
import json
from collections.abc import Collection, Mapping

from layerzero_ckpt.errors import CorruptCheckpoint, Mismatch, treat_as_corrupt
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.discovery import HF, OF_PLAIN_JOBS
from layerzero_ckpt.formats.foreign import ForeignCheckpoint, label_records
from layerzero_ckpt.formats.hf.rank_shards import join_rank_shards, require_whole_shapes
from layerzero_ckpt.formats.metadata import CheckpointMetadata
from layerzero_ckpt.formats.model_config import CONFIG, MOST_JSON_BYTES, read_config, why_no_family
from layerzero_ckpt.formats.pieces import DCP_SHARD, refuse_placeholders
from layerzero_ckpt.formats.training_state import StoredState
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.families.registry import family_of
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.quantisation import quantisation_of, without_quantisation
from layerzero_ckpt.serialization.archives import Archive
from layerzero_ckpt.serialization.json_files import read_json
from layerzero_ckpt.serialization.safetensors_file import read_safetensors
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.tensors.lazy import LazyTensor

# In the order in which transformers and Diffusers look for them.
_SAFETENSORS_ENTRIES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
)
_ENTRY_FILES = (*_SAFETENSORS_ENTRIES, "pytorch_model.bin", "pytorch_model.bin.index.json")


def open_hf(folder: Location) -> ForeignCheckpoint:
    """Open a Hugging Face model: under Megatron's names if a family's rules fit it, and else under its own.

    Raises:
        CorruptCheckpoint: Files are missing or damaged.
    """
    return _under_megatrons_names(open_under_own_names(folder), _config_in(folder))


def as_megatrons_base(checkpoint: Checkpoint) -> Checkpoint:
    """Show another trainer's weights as their Hugging Face export would open. Any other checkpoint stays as it is."""
    folder = checkpoint.model_folder
    if folder is None or checkpoint.format not in OF_PLAIN_JOBS or checkpoint.has_adapters:
        return checkpoint
    weights = ForeignCheckpoint(
        location=checkpoint.location,
        format=checkpoint.format,
        tensors={MODEL: checkpoint.tensors[MODEL]},
        caveats=checkpoint.caveats,
        model_folder=folder,
    )
    return _under_megatrons_names(weights, _config_in(folder))


def _under_megatrons_names(as_stored: ForeignCheckpoint, config: Config) -> ForeignCheckpoint:
    stored_config = without_quantisation(config)
    state = StoredState({"hf_config": json.dumps(stored_config)})
    as_stored = dataclasses.replace(as_stored, common_state=state)
    checkpoint = dataclasses.replace(as_stored, under_own_names=as_stored)
    if as_stored.quantisation and as_stored.quantisation.plain is None:
        reason = f"it is quantised, and {as_stored.quantisation.obstacle}."
        return dataclasses.replace(checkpoint, metadata=CheckpointMetadata(unmapped_reason=reason))
    family = family_of(stored_config)
    if family is None:
        metadata = CheckpointMetadata(unmapped_reason=why_no_family(stored_config))
        return dataclasses.replace(checkpoint, metadata=metadata)

    with treat_as_corrupt((as_stored.model_folder or as_stored.location) / CONFIG):
        try:
            model = family.to_megatron(family.complete(stored_config), as_stored.tensors[MODEL])
        except Mismatch as error:  # such as a classifier's head: still good for a plain PyTorch job
            warning = f"it is read under its own names, since {error}"
            metadata = CheckpointMetadata(unmapped_reason=str(error), warnings=(warning,))
            return dataclasses.replace(checkpoint, metadata=metadata)
        args, inexpressible = family.to_arguments(model.config)
    warnings = []
    if inexpressible:
        settings = format_list(inexpressible)
        warnings.append(
            f"Megatron's arguments cannot express its {settings}: a job must get that from its program's own flags"
        )
    return dataclasses.replace(
        checkpoint,
        tensors={MODEL: model.tensors},
        metadata=CheckpointMetadata(transformer_impl=args.get("transformer_impl"), warnings=tuple(warnings)),
        common_state=state.with_fields(args=argparse.Namespace(**args)),
    )


def open_under_own_names(folder: Location) -> ForeignCheckpoint:
    """Open the weights of a Hugging Face model under the names in its files. FP8 and MXFP4 are multiplied out.

    Raises:
        CorruptCheckpoint: Files are missing or damaged.
        Unsupported: The files hold placeholders for weights.
    """
    names = folder.entries()
    if any(map(DCP_SHARD.fullmatch, names)) and not any(name in names for name in _ENTRY_FILES):
        checkpoint = ForeignCheckpoint(location=folder, format=HF, tensors={MODEL: join_rank_shards(folder, names)})
        require_whole_shapes(folder, _config_in(folder), checkpoint.tensors[MODEL])
    else:
        checkpoint = open_files(folder, folder / _entry_name(folder, names))
    with treat_as_corrupt(folder / CONFIG):
        return checkpoint.with_quantisation(quantisation_of(_config_in(folder), checkpoint.tensors[MODEL], names))


def _config_in(folder: Location) -> Config:
    """Read a folder's config. torch's writer of safetensors leaves none."""
    return read_config(folder).config if (folder / CONFIG).stat() else {}


def open_files(folder: Location, entry_file: Location) -> ForeignCheckpoint:
    """Open one file of weights, or the files that an index lists. The errors are `open_under_own_names`'s."""
    weight_map: dict[str, str] = {}
    with treat_as_corrupt(entry_file):
        if entry_file.name.endswith(".json"):
            weight_map = dict(read_json(entry_file, MOST_JSON_BYTES)["weight_map"])
        shard_files = [folder.inside(name, entry_file) for name in dict.fromkeys(weight_map.values())]

    tensors: dict[str, LazyTensor] = {}
    archives = []
    problems = []
    for file in shard_files or [entry_file]:
        try:
            if file.name.endswith(".safetensors"):
                shard: Mapping[str, LazyTensor] = read_safetensors(file)
            else:
                archives.append(Archive(file))
                shard = _tensors_in(archives[-1])
        except CorruptCheckpoint as error:
            problems.append(str(error))
            continue
        repeated = [name for name in shard if name in tensors]
        if repeated:
            problems.append(f"{file}: a foreign file: another shard has {format_list(repeated)} too.")
        tensors.update(shard)
    missing = [name for name in weight_map if name not in tensors]
    if missing and not problems:
        problems.append(f"{entry_file} lists {format_list(missing)}, which its files lack.")
    if problems:
        raise CorruptCheckpoint(problems=problems)
    refuse_placeholders(folder, tensors)
    return ForeignCheckpoint(location=folder, format=HF, tensors={MODEL: tensors}, archives=archives)


def _entry_name(folder: Location, names: Collection[str]) -> str:
    """Return the file that has all weights, or that lists the files which do."""
    for name in _ENTRY_FILES:
        if name in names:
            return name
    visible = [name for name in names if not name.startswith(".")]  # macOS keeps a file's attributes in ._NAME
    unsharded = [name for name in visible if name.endswith(".safetensors") and "-of-" not in name]
    indexes = [name for name in visible if name.endswith(".safetensors.index.json")]
    for candidates in (indexes, unsharded):
        if len(candidates) == 1:
            return candidates[0]
    raise CorruptCheckpoint(
        f"{folder} has none of {format_list(_SAFETENSORS_ENTRIES)}.", remedy="Copy or download it again."
    )


def _tensors_in(archive: Archive) -> dict[str, LazyTensor]:
    with treat_as_corrupt(archive.file):
        label_records(archive.document)
        return {name: value for name, value in archive.document.items() if isinstance(value, LazyTensor)}
