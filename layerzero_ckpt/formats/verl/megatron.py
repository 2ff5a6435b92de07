"""Reading the folders that verl's Megatron engine saves: one each for the model, the optimizer and the rest."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from layerzero_ckpt.errors import CorruptCheckpoint, Unsupported, treat_as_corrupt
from layerzero_ckpt.formats.dcp.files import DcpFiles
from layerzero_ckpt.formats.foreign import ForeignCheckpoint
from layerzero_ckpt.formats.hf.reader import open_hf
from layerzero_ckpt.formats.model_config import MOST_JSON_BYTES, with_model_folder
from layerzero_ckpt.formats.named_optimizer import without_optimizer
from layerzero_ckpt.formats.torch_dist.reader import open_torch_dist
from layerzero_ckpt.formats.trainer_names import VERL_CONTENTS, VERL_DIST
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.serialization.json_files import read_json

_EXPORT_ONLY = (
    "Its weights are an export, under other names than its optimizer state. Save with use_dist_checkpointing."
)


def open_megatron_folders(folder: Location, names: Collection[str]) -> ForeignCheckpoint:
    """Open one role's folder."""
    if VERL_DIST in names:  # earlier releases keep everything in one folder
        return _without_layout(with_model_folder(open_torch_dist(folder / VERL_DIST), folder / "huggingface"))
    if VERL_CONTENTS not in names:
        raise CorruptCheckpoint(f"{folder} has no {VERL_CONTENTS}: the save or the copy did not finish.")
    with treat_as_corrupt(folder / VERL_CONTENTS):
        contents = read_json(folder / VERL_CONTENTS, MOST_JSON_BYTES)["contents"]
        if "model" not in contents:
            raise Unsupported(f"{folder} holds no weights.", remedy="Add `model` to verl's save_contents.")
        is_export = contents["model"]["format"] == "huggingface"
    export = folder / "model" / "huggingface"
    if "peft_adapters" in contents and is_export:
        raise Unsupported(
            f"{folder} holds Megatron-Bridge's adapters, which are read only as their export.",
            remedy=f"Name {export / 'adapter'}.",
        )

    optimizer = folder / "optimizer" / VERL_DIST if "optimizer" in contents else None
    if is_export:
        checkpoint = open_hf(export)
        if optimizer:
            checkpoint = without_optimizer(checkpoint, _EXPORT_ONLY).with_checks(DcpFiles(optimizer).problems)
    else:
        checkpoint = _without_layout(
            with_model_folder(open_torch_dist(folder / "model" / VERL_DIST, optimizer), export)
        )
    if "extra" in names:
        checkpoint = checkpoint.with_checks(DcpFiles(folder / "extra" / VERL_DIST).problems)
    return checkpoint


def _without_layout(checkpoint: ForeignCheckpoint) -> ForeignCheckpoint:
    """Forget the layout, which was read from Megatron's arguments. verl saves none."""
    metadata = dataclasses.replace(checkpoint.metadata, layout=None)
    return dataclasses.replace(checkpoint, metadata=metadata, rng_states_of=None)
