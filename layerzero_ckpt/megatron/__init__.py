"""The front end for Megatron and MindSpeed. Importing it imports neither them nor torch.

`hooks` puts `save`, `load`, `setup` and `flags` in place of Megatron's own functions. What differs between Megatron's
releases is in `versions`, and what is particular to one program in `layerzero`, `mindspeed_llm` and `mindspeed_mm`.
"""

import importlib
from typing import TYPE_CHECKING

from layerzero_ckpt.megatron.hooks import install

if TYPE_CHECKING:
    from layerzero_ckpt.megatron.load import load_checkpoint, load_layerzero_checkpoint
    from layerzero_ckpt.megatron.save import get_checkpoint_name, save_checkpoint

__all__ = ["get_checkpoint_name", "install", "load_checkpoint", "load_layerzero_checkpoint", "save_checkpoint"]

_MODULE_OF = {
    "get_checkpoint_name": "save",
    "save_checkpoint": "save",
    "load_checkpoint": "load",
    "load_layerzero_checkpoint": "load",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULE_OF[name]}")
    return getattr(module, name)
