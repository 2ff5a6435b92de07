"""Checkpoints that resume on any layout and never load a wrong byte."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from layerzero_ckpt.checkpointer import Checkpointer
    from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint
    from layerzero_ckpt.formats.registry import open_checkpoint as open
    from layerzero_ckpt.runtime.user_state import PerRank
    from layerzero_ckpt.save.retention import KeepEvery, KeepLast

__all__ = ["CheckpointError", "Checkpointer", "CorruptCheckpoint", "KeepEvery", "KeepLast", "PerRank", "open"]

# Lazy, so that `import patches` and `--help` do not import torch.
_HOMES = {
    "Checkpointer": ("checkpointer", "Checkpointer"),
    "CheckpointError": ("errors", "CheckpointError"),
    "CorruptCheckpoint": ("errors", "CorruptCheckpoint"),
    "KeepEvery": ("save.retention", "KeepEvery"),
    "KeepLast": ("save.retention", "KeepLast"),
    "PerRank": ("runtime.user_state", "PerRank"),
    "open": ("formats.registry", "open_checkpoint"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, attribute = _HOMES[name]
    return getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
