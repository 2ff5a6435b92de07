"""Opening a `checkpoint-N` of ms-swift's Megatron trainer: a `torch_dist` save, an export, or both."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.errors import CorruptCheckpoint, treat_as_corrupt
from layerzero_ckpt.formats import discovery, tracker
from layerzero_ckpt.formats.foreign import ForeignCheckpoint
from layerzero_ckpt.formats.hf.adapter_reader import open_adapter
from layerzero_ckpt.formats.hf.reader import open_hf
from layerzero_ckpt.formats.model_config import CONFIG, MOST_JSON_BYTES, with_model_folder
from layerzero_ckpt.formats.model_files import local_folder
from layerzero_ckpt.formats.named_optimizer import without_optimizer
from layerzero_ckpt.formats.torch_dist.reader import open_torch_dist
from layerzero_ckpt.formats.trainer_names import SWIFT_ARGUMENTS
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.serialization.json_files import read_json

_EXPORT_READERS = {discovery.HF: open_hf, discovery.PEFT: open_adapter}


def open_swift(folder: Location) -> ForeignCheckpoint:
    """Open the `torch_dist` save if it has more to give than the export beside it, and else the export.

    Raises:
        CorruptCheckpoint: Files are missing or damaged.
    """
    step = tracker.read_tracker(folder)
    if not isinstance(step, int):
        raise CorruptCheckpoint(f"{folder / tracker.NAME} names no iteration.")
    inner = folder / tracker.folder_name(step)
    open_export = _EXPORT_READERS.get(discovery.format_of(folder))
    export = open_export(folder) if open_export else None
    if export and inner.names() == ["common.pt"]:  # as under --no_save_optim
        return export.at_iteration(step)

    saved = open_torch_dist(inner)
    if export and (export.format == discovery.PEFT or not saved.metadata.has_optimizer):
        reason = saved.metadata.optimizer_unavailable_reason or "Its adapter is read from the export, without state."
        return without_optimizer(export, reason).with_checks(saved.problems).at_iteration(step)
    # ms-swift's arguments are not Megatron's, whose defaults would stand in for the model's real settings.
    saved = dataclasses.replace(saved, common_state=saved.common_state.only("scheduler", "checkpoint_version"))
    saved = with_model_folder(saved, _model_folder(folder))
    return saved.with_checks(export.problems) if export else saved


def _model_folder(folder: Location) -> Location:
    """Find the folder with the model's config: the checkpoint's own, or the one that the run began from."""
    if (folder / CONFIG).stat():
        return folder
    with treat_as_corrupt(folder / SWIFT_ARGUMENTS):
        arguments = read_json(folder / SWIFT_ARGUMENTS, MOST_JSON_BYTES)
        return local_folder(arguments.get("model_dir")) or folder
