"""The integrations with trainers other than Megatron's loop. Each saves and loads through the public calls.

Importing this package imports neither a trainer nor torch.
"""

import functools
import importlib
from types import ModuleType

import wrapt

# Each of our modules patches a trainer once this module of it has been imported.
_PATCHED_AFTER = {
    "mindspeed_mm": "mindspeed_mm.fsdp.checkpoint.dcp_checkpointer",
    "mindspeed_llm": "mindspeed_llm.fsdp2.train.trainer",
    "hf_trainer": "transformers.trainer",
}


def install() -> None:
    """Patch MindSpeed's FSDP2 trainers and transformers' Trainer: now if they are imported, or else when they are."""
    for ours, theirs in _PATCHED_AFTER.items():
        wrapt.register_post_import_hook(functools.partial(_patch, ours), theirs)


def _patch(ours: str, theirs: ModuleType) -> None:
    importlib.import_module(f"{__name__}.{ours}").patch(theirs)
