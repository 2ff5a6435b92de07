"""Checkpoints that resume on any layout and never load a wrong byte."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .engine.checkpointer import Checkpointer
    from .engine.retention import KeepEvery, KeepLast
    from .engine.user_state import PerRank
    from .errors import CheckpointError, CorruptCheckpoint
    from .formats.opening import open_checkpoint as open

__all__ = ["CheckpointError", "Checkpointer", "CorruptCheckpoint", "KeepEvery", "KeepLast", "PerRank", "open"]

# Lazy, so that `import patches` and `--help` do not import torch.
_HOMES = {
    "Checkpointer": ("engine.checkpointer", "Checkpointer"),
    "CheckpointError": ("errors", "CheckpointError"),
    "CorruptCheckpoint": ("errors", "CorruptCheckpoint"),
    "KeepEvery": ("engine.retention", "KeepEvery"),
    "KeepLast": ("engine.retention", "KeepLast"),
    "PerRank": ("engine.user_state", "PerRank"),
    "open": ("formats.opening", "open_checkpoint"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, attribute = _HOMES[name]
    return getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
