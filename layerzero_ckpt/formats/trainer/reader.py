"""Opening a `checkpoint-N` of transformers' Trainer, with the reader of whatever holds its weights."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Collection

from layerzero_ckpt.errors import CorruptCheckpoint, treat_as_corrupt
from layerzero_ckpt.formats import discovery
from layerzero_ckpt.formats.dcp.reader import open_dcp
from layerzero_ckpt.formats.deepspeed.reader import open_deepspeed
from layerzero_ckpt.formats.foreign import ForeignCheckpoint, archive_problems
from layerzero_ckpt.formats.full.reader import open_full
from layerzero_ckpt.formats.hf.adapter_reader import adapter_configs_in, open_adapter
from layerzero_ckpt.formats.hf.reader import open_hf
from layerzero_ckpt.formats.model_config import with_model_folder
from layerzero_ckpt.formats.named_optimizer import with_optimizer, without_optimizer
from layerzero_ckpt.formats.trainer_names import TRAINER_FSDP_MODEL, TRAINER_STATE, latest_of_deepspeed
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.serialization import limits
from layerzero_ckpt.serialization.archives import Archive
from layerzero_ckpt.serialization.json_files import read_json

_FSDP_OPTIMIZER = "optimizer_0"
_GATHERED_MODEL = "pytorch_model_fsdp.bin"
_GATHERED_OPTIMIZER = "optimizer.bin"
_NUMBERED_OPTIMIZER = "optimizer.pt"
_NO_ALPHA = f"it does not say how its adapters act. To export them, put the run's {discovery.ADAPTER_CONFIG} into it"
_STATE_FILE = re.compile(r"(optimizer|scheduler|scaler)\.pt|rng_state(_[0-9]+)?\.pth|(optimizer|training_args)\.bin")


def open_trainer(folder: Location) -> ForeignCheckpoint:
    """Open a checkpoint that Trainer has finished.

    Raises:
        CorruptCheckpoint: Files are missing or damaged.
    """
    names = folder.names()
    with treat_as_corrupt(folder / TRAINER_STATE):
        step = int(read_json(folder / TRAINER_STATE, limits.METADATA_BYTES)["global_step"])
    archives = [Archive(folder / name, only_records=True) for name in sorted(names) if _STATE_FILE.fullmatch(name)]
    checkpoint = _open_training_state(folder, names)
    if checkpoint is None:
        checkpoint = _open_saved_model(folder, names)
    else:
        checkpoint = with_model_folder(dataclasses.replace(checkpoint, location=folder), folder)
        if discovery.ADAPTER_CONFIG in names:
            state = checkpoint.common_state.with_fields(adapter_configs=adapter_configs_in(folder))
            checkpoint = dataclasses.replace(checkpoint, common_state=state)
        elif checkpoint.has_adapters:  # as under sharded FSDP
            metadata = dataclasses.replace(checkpoint.metadata, warnings=(*checkpoint.metadata.warnings, _NO_ALPHA))
            checkpoint = dataclasses.replace(checkpoint, metadata=metadata)
        if _has_saved_model(folder, names):  # Trainer's own resume needs it too
            checkpoint = checkpoint.with_checks(_open_saved_model(folder, names).problems)
        checkpoint = dataclasses.replace(checkpoint, format=discovery.TRAINER, file_names=None)
    if _NUMBERED_OPTIMIZER in names:
        checkpoint = without_optimizer(checkpoint, f"Its {_NUMBERED_OPTIMIZER} has no names for the parameters.")
    checks = [functools.partial(archive_problems, archive) for archive in archives]
    return checkpoint.with_checks(*checks).at_iteration(step)


def _open_training_state(folder: Location, names: Collection[str]) -> ForeignCheckpoint | None:
    """Open what DeepSpeed or FSDP has saved, which has the exact weights and the optimizer state by name."""
    of_deepspeed = latest_of_deepspeed(folder, names)
    if of_deepspeed and (of_deepspeed.name in names or not _has_saved_model(folder, names)):
        return open_deepspeed(of_deepspeed)
    if TRAINER_FSDP_MODEL in names:
        return open_dcp(folder / TRAINER_FSDP_MODEL, folder / _FSDP_OPTIMIZER if _FSDP_OPTIMIZER in names else None)
    if _GATHERED_MODEL in names and _GATHERED_OPTIMIZER in names:
        with treat_as_corrupt(folder / _GATHERED_OPTIMIZER):
            optimizer = Archive(folder / _GATHERED_OPTIMIZER).document
            return with_optimizer(open_full(folder / _GATHERED_MODEL), optimizer["state"], optimizer["param_groups"])
    return None


def _has_saved_model(folder: Location, names: Collection[str]) -> bool:
    own_names = [name for name in names if name != _GATHERED_MODEL]
    return discovery.format_of(folder, own_names) in (discovery.HF, discovery.PEFT)


def _open_saved_model(folder: Location, names: Collection[str]) -> ForeignCheckpoint:
    """Open what `save_pretrained` has written. A model that is not transformers' has one file, and no config."""
    if _has_saved_model(folder, names):
        return open_adapter(folder) if discovery.format_of(folder, names) == discovery.PEFT else open_hf(folder)
    for name in ("model.safetensors", "pytorch_model.bin", _GATHERED_MODEL):
        if name in names:
            return open_full(folder / name)
    raise CorruptCheckpoint(f"{folder} holds no weights.")
