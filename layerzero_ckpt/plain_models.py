"""What this process knows of a plain job's models: which one a run trains, and where its weights came from."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator

from torch import nn

from layerzero_ckpt.adapters.plain import Models, chunks_of
from layerzero_ckpt.load.plain_base import WeightsOrigin

# A model is known by any of its modules, since a script may wrap it between two calls.
_origins: weakref.WeakKeyDictionary[nn.Module, WeightsOrigin] = weakref.WeakKeyDictionary()
_trained: weakref.WeakKeyDictionary[object, weakref.WeakSet[nn.Module]] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_trained.clear)


def modules_of(model: Models) -> Iterator[nn.Module]:
    """List all modules of a model. What is no module is left to the save or the load to refuse."""
    for chunk in chunks_of(model):
        if isinstance(chunk, nn.Module):
            yield from chunk.modules()


def note_origin(model: Models, origin: WeightsOrigin) -> None:
    """Remember where a load has taken this model's weights from."""
    for module in modules_of(model):
        _origins[module] = origin


def origin_of(model: Models) -> WeightsOrigin | None:
    """Return where the model's weights were loaded from. None if they are the script's own."""
    for module in modules_of(model):
        if module in _origins:
            return _origins[module]
    return None


def note_trained(checkpointer: object, model: Models) -> None:
    """Remember that this is the model of a `Checkpointer`'s run."""
    _trained[checkpointer] = weakref.WeakSet(modules_of(model))


def forget_trained(checkpointer: object) -> None:
    """Take note that a `Checkpointer`'s run has ended."""
    _trained.pop(checkpointer, None)


def is_second_model(model: Models) -> bool:
    """Tell whether a run is under way in this process, and trains another model."""
    running = [modules for modules in list(_trained.values()) if modules]
    own = set(modules_of(model))
    return bool(running) and all(own.isdisjoint(modules) for modules in running)
