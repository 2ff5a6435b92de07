"""The config.json of a Hugging Face folder, be that a source or the folder of --like."""

from __future__ import annotations

import dataclasses
import json
from typing import NamedTuple

from layerzero_ckpt.errors import CorruptCheckpoint, Mismatch
from layerzero_ckpt.formats.foreign import ForeignCheckpoint
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.models.families.registry import family_names
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.serialization.json_files import read_json

CONFIG = "config.json"
MOST_JSON_BYTES = 64 << 20


class ModelFolder(NamedTuple):
    """A model's folder, and the config.json in it as it is stored."""

    folder: Location
    config: Config


def read_config(folder: Location) -> ModelFolder:
    """Read the config of a Hugging Face model.

    Args:
        folder: The model's folder, or a Diffusers pipeline's. The model is then its `transformer`.

    Returns:
        The config, and the folder that has it.

    Raises:
        Mismatch: There is no config.json.
        CorruptCheckpoint: It is damaged.
    """
    for model_folder in (folder, folder / "transformer"):
        file = model_folder / CONFIG
        if not file.stat():
            continue
        config = read_json(file, MOST_JSON_BYTES)
        if not isinstance(config, dict):
            raise CorruptCheckpoint(f"{file}: not a model's configuration.")
        return ModelFolder(file.parent, config)
    raise Mismatch(f"{folder} has no {CONFIG}.", remedy="Name a Hugging Face model's folder.")


def with_model_folder(checkpoint: ForeignCheckpoint, folder: Location) -> ForeignCheckpoint:
    """Return a trainer's checkpoint with the config and the small files in this folder, if that has a config."""
    if not (folder / CONFIG).stat():
        return checkpoint
    state = checkpoint.common_state.with_fields(hf_config=json.dumps(read_config(folder).config))
    return dataclasses.replace(checkpoint, common_state=state, model_folder=folder)


def why_no_family(config: Config) -> str:
    """Return the clause of a message that says that a config names no family with rules."""
    name = config.get("model_type") or config.get("_class_name")
    return f"its family, {name!r}, is none of {family_names()}."
