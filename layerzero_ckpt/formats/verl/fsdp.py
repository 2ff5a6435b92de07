"""Reading the files that each rank of verl's FSDP and FSDP2 engines saves."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from layerzero_ckpt.errors import CorruptCheckpoint, treat_as_corrupt
from layerzero_ckpt.formats.caveats import Caveats
from layerzero_ckpt.formats.dcp.trainers import EXTRA_STATE
from layerzero_ckpt.formats.discovery import ADAPTER_CONFIG, VERL
from layerzero_ckpt.formats.foreign import ForeignCheckpoint, label_records
from layerzero_ckpt.formats.metadata import CheckpointMetadata, ParallelLayout
from layerzero_ckpt.formats.model_config import CONFIG, MOST_JSON_BYTES, with_model_folder
from layerzero_ckpt.formats.trainer_names import VERL_RANK_FILE
from layerzero_ckpt.formats.verl import dtensors
from layerzero_ckpt.formats.verl.optimizer import with_ranks_optimizer
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models import lora
from layerzero_ckpt.models.wrapper_names import bare_name
from layerzero_ckpt.serialization.archives import Archive
from layerzero_ckpt.serialization.json_files import read_json, require
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.lazy import LazyTensor

_FSDP_CONFIG = "fsdp_config.json"  # rank 0 writes it after its own files
_LORA_META = "lora_train_meta.json"


def open_rank_files(folder: Location, names: Collection[str]) -> ForeignCheckpoint:
    """Open one role's folder. Each rank's scheduler and RNG state are its user's value `extra_state`."""
    model_folder = folder if CONFIG in names else folder / "huggingface"
    if _FSDP_CONFIG not in names and not (model_folder / CONFIG).stat():
        raise CorruptCheckpoint(f"{folder} has no {_FSDP_CONFIG}: the save or the copy did not finish.")
    ranks = _number_of_ranks(folder, names)
    models = _open_all(folder, names, "model", ranks)
    optimizers = _open_all(folder, names, "optim", ranks)
    extras = _open_all(folder, names, "extra_state", ranks)
    if not models:
        raise CorruptCheckpoint(f"{folder} holds no weights: it has no model_world_size_{ranks}_rank_0.pt.")

    with treat_as_corrupt(folder):
        state_dicts = [archive.document for archive in models]
        weights, diverged = _join_weights(folder, state_dicts)
        sharded = [name for name in weights if dtensors.is_distributed(state_dicts[0][name])]
        checkpoint = ForeignCheckpoint(
            location=folder,
            format=VERL,
            tensors={MODEL: weights},
            metadata=CheckpointMetadata(layout=ParallelLayout(ranks)),
            buffers=weights.keys() - sharded if sharded else frozenset(),
            caveats=Caveats(diverged={MODEL: diverged} if diverged else {}),
            user_values_of=(lambda rank: {EXTRA_STATE: extras[rank].document}) if extras else None,
            archives=[*models, *optimizers, *extras],
        )
        checkpoint = _with_lora_config(with_model_folder(checkpoint, model_folder), names)
        if not optimizers:
            return checkpoint
        parameters = sharded or list(weights)
        documents = [archive.document for archive in optimizers]
        return with_ranks_optimizer(checkpoint, documents, parameters, _ranks_per_replica(state_dicts, sharded))


def _number_of_ranks(folder: Location, names: Collection[str]) -> int:
    """Return the size of the job that saved last. An earlier one of another size may have left its files."""
    if _FSDP_CONFIG in names:
        with treat_as_corrupt(folder / _FSDP_CONFIG):
            return int(read_json(folder / _FSDP_CONFIG, MOST_JSON_BYTES)["world_size"])
    sizes = {int(match["ranks"]) for match in map(VERL_RANK_FILE.fullmatch, names) if match}
    if len(sizes) > 1:
        raise CorruptCheckpoint(
            f"{folder} holds the files of jobs with {format_list(sorted(sizes))} ranks.", remedy="Keep only one job's."
        )
    return sizes.pop()


def _open_all(folder: Location, names: Collection[str], kind: str, ranks: int) -> list[Archive]:
    """Open every rank's file of one kind. The list is empty if no rank has saved one."""
    start = f"{kind}_world_size_{ranks}_rank_"
    if not any(name.startswith(start) for name in names):
        return []
    return [Archive(folder / f"{start}{rank}.pt") for rank in range(ranks)]


def _join_weights(folder: Location, state_dicts: Sequence[Any]) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """Return the whole tensors, and how the ranks differ in those of which each has a copy."""
    for rank, state_dict in enumerate(state_dicts):
        require(list(state_dict) == list(state_dicts[0]), f"the list of rank {rank}'s tensors")
        for name, value in state_dict.items():
            label_records({name: dtensors.shard_of(name, value).local if dtensors.is_distributed(value) else value})
    weights = {}
    diverged = {}
    for name, first in state_dicts[0].items():
        values = [state_dict[name] for state_dict in state_dicts]
        if dtensors.is_distributed(first):
            weights[name] = dtensors.join(f"{folder}: {name}", values)
        elif isinstance(first, LazyTensor):
            weights[name] = first
            others = [rank for rank in range(1, len(values)) if not reader.equal(name, first, values[rank])]
            if others:
                diverged[name] = f"differs between rank 0 and ranks {format_list(others)}"
    return weights, diverged


def _ranks_per_replica(state_dicts: Sequence[Any], sharded: Sequence[str]) -> int:
    """Count the ranks along the mesh's last dimension. Under HSDP, the first has replicas."""
    if not sharded:
        return 1
    return dtensors.shard_of(sharded[0], state_dicts[-1][sharded[0]]).coordinate[-1] + 1


def _with_lora_config(checkpoint: ForeignCheckpoint, names: Collection[str]) -> ForeignCheckpoint:
    folder = checkpoint.location
    if (folder / "lora_adapter" / ADAPTER_CONFIG).stat():  # earlier releases write peft's own
        config = read_json(folder / "lora_adapter" / ADAPTER_CONFIG, MOST_JSON_BYTES)
    elif _LORA_META in names:
        config = _lora_config(read_json(folder / _LORA_META, MOST_JSON_BYTES), checkpoint.tensors[MODEL])
    else:
        config = None
    if config is None:
        return checkpoint
    configs = lora.as_recorded(config)
    return dataclasses.replace(checkpoint, common_state=checkpoint.common_state.with_fields(adapter_configs=configs))


def _lora_config(meta: Mapping[str, Any], weights: Mapping[str, LazyTensor]) -> dict[str, Any] | None:
    """Complete verl's rank and alpha to peft's config. Return None for an adapter that verl's options cannot make."""
    targets = []
    for name, tensor in weights.items():
        module, _, rest = bare_name(name).partition(".lora_")
        if lora.TRAINED_COPY in name or rest.startswith("magnitude"):
            return None
        if rest in ("A.weight", "embedding_A"):
            if tensor.shape[0] != meta["r"]:
                return None
            targets.append(module)
    return {**meta, "peft_type": "LORA", "target_modules": targets, "bias": "none"}
