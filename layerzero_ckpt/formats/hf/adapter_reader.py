"""Reading the folder that peft's `save_pretrained` writes: an adapter without its base."""

from __future__ import annotations

from layerzero_ckpt.errors import treat_as_corrupt
from layerzero_ckpt.formats.discovery import ADAPTER_CONFIG, PEFT
from layerzero_ckpt.formats.foreign import ForeignCheckpoint
from layerzero_ckpt.formats.hf.reader import open_files
from layerzero_ckpt.formats.model_config import MOST_JSON_BYTES
from layerzero_ckpt.formats.training_state import StoredState
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.models import lora
from layerzero_ckpt.serialization.json_files import read_json, require
from layerzero_ckpt.sharding.index import MODEL


def open_adapter(folder: Location) -> ForeignCheckpoint:
    """Open an adapter's folder under the names in its file.

    Raises:
        CorruptCheckpoint: A file is missing or damaged.
    """
    configs = adapter_configs_in(folder)
    file = folder / "adapter_model.safetensors"
    stored = open_files(folder, file if file.stat() else folder / "adapter_model.bin")
    return ForeignCheckpoint(
        location=folder,
        format=PEFT,
        tensors={MODEL: stored.tensors[MODEL]},
        common_state=StoredState({"adapter_configs": configs}),
        archives=stored.archives,
    )


def adapter_configs_in(folder: Location) -> str:
    """Read a folder's adapter_config.json, in the form of a save's `adapter_configs`."""
    config = read_json(folder / ADAPTER_CONFIG, MOST_JSON_BYTES)
    with treat_as_corrupt(folder / ADAPTER_CONFIG):
        require(isinstance(config["peft_type"], str), "peft_type")
    return lora.as_recorded(config)
