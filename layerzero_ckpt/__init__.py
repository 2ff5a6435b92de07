"""Checkpoints that resume on any layout and never load a wrong byte."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from layerzero_ckpt.engine.background import PendingSave
    from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint
    from layerzero_ckpt.formats.registry import open_checkpoint as open
    from layerzero_ckpt.pytorch.api import close, load, save, save_async
    from layerzero_ckpt.pytorch.checkpointer import Checkpointer, Restored, Summary
    from layerzero_ckpt.run.retention import KeepEvery, KeepLast
    from layerzero_ckpt.state.rank_state import DcpView
    from layerzero_ckpt.state.user_state import PerRank

__all__ = [
    "CheckpointError",
    "Checkpointer",
    "CorruptCheckpoint",
    "DcpView",
    "KeepEvery",
    "KeepLast",
    "PendingSave",
    "PerRank",
    "Restored",
    "Summary",
    "close",
    "load",
    "open",
    "save",
    "save_async",
]

# Lazy, so that `import patches` and `--help` do not import torch.
_HOMES = {
    "Checkpointer": ("pytorch.checkpointer", "Checkpointer"),
    "CheckpointError": ("errors", "CheckpointError"),
    "CorruptCheckpoint": ("errors", "CorruptCheckpoint"),
    "DcpView": ("state.rank_state", "DcpView"),
    "KeepEvery": ("run.retention", "KeepEvery"),
    "KeepLast": ("run.retention", "KeepLast"),
    "PendingSave": ("engine.background", "PendingSave"),
    "PerRank": ("state.user_state", "PerRank"),
    "Restored": ("pytorch.checkpointer", "Restored"),
    "Summary": ("pytorch.checkpointer", "Summary"),
    "close": ("pytorch.api", "close"),
    "load": ("pytorch.api", "load"),
    "save": ("pytorch.api", "save"),
    "save_async": ("pytorch.api", "save_async"),
    "open": ("formats.registry", "open_checkpoint"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, attribute = _HOMES[name]
    return getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
