"""The integrations with trainers other than Megatron's loop. Each saves and loads through the public calls.

Importing this package imports neither a trainer nor torch.
"""

import functools
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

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


@contextmanager
def overriding(owner: object, **values: Any) -> Iterator[None]:
    """Give one object or module these attributes for the length of the block."""
    namespace = vars(owner)
    before = {name: namespace[name] for name in values if name in namespace}
    namespace.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            namespace.pop(name, None)
        namespace.update(before)
