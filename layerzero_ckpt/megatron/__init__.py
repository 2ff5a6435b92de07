"""The adapter for Megatron and MindSpeed. Importing it imports neither them nor torch."""

import importlib
from typing import TYPE_CHECKING, Any

from .patching import install

if TYPE_CHECKING:
    from .load import load_checkpoint, load_layerzero_checkpoint
    from .save import get_checkpoint_name, save_checkpoint

__all__ = ["get_checkpoint_name", "install", "load_checkpoint", "load_layerzero_checkpoint", "save_checkpoint"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{'load' if name.startswith('load') else 'save'}"), name)
