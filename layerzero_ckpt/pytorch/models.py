"""What this process knows of a plain job's models: which one a run trains, and where its weights came from."""

from __future__ import annotations

import os
import weakref
from collections import defaultdict
from collections.abc import Container, Iterator, Set
from typing import NamedTuple

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from layerzero_ckpt.errors import UsageError
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.pytorch.base import WeightsOrigin
from layerzero_ckpt.state.plain import Models, chunks_of


class _Run(NamedTuple):
    root: str
    modules: Set[nn.Module]


# A model is known by any of its modules, since a script may wrap it between two calls.
_origins: weakref.WeakKeyDictionary[nn.Module, WeightsOrigin] = weakref.WeakKeyDictionary()
_trained: weakref.WeakKeyDictionary[object, _Run] = weakref.WeakKeyDictionary()
_given_trained_weights: dict[str, Set[nn.Module]] = {}  # by root, through a load that named a base
_once_trainable: defaultdict[str, WeakIdKeyDictionary] = defaultdict(WeakIdKeyDictionary)  # parameters, by root
for _known in (_trained, _given_trained_weights, _once_trainable):
    os.register_at_fork(after_in_child=_known.clear)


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


def note_trained(checkpointer: object, root: Location, model: Models) -> None:
    """Remember that this is the model of a `Checkpointer`'s run, and which of its parameters are being trained."""
    key = root.identity()
    modules = weakref.WeakSet(modules_of(model))
    _trained[checkpointer] = _Run(key, modules)
    for module in modules:
        for param in module.parameters(recurse=False):
            if param.requires_grad:
                _once_trainable[key][param] = True


def once_trainable(root: Location) -> Container[object]:
    """Return the parameters that were trainable at some load or save of this root's run in this process."""
    return _once_trainable[root.identity()]


def note_given_trained_weights(root: Location, model: Models) -> None:
    """Remember a load that named a base and no optimizer, and that has given the model the root's weights."""
    _given_trained_weights[root.identity()] = weakref.WeakSet(modules_of(model))


def require_no_moved_reference(root: Location, model: Models) -> None:
    """Refuse a run's own model if an earlier load, which could not know of it, may have been for its reference."""
    earlier = _given_trained_weights.pop(root.identity(), None)
    if earlier and earlier.isdisjoint(modules_of(model)):
        raise UsageError(
            f"An earlier load named a base for another model, and gave it the trained weights in {root}.",
            remedy="If that is a reference model, load it with base_only=True. Otherwise load it after this one.",
        )


def forget_trained(checkpointer: object) -> None:
    """Take note that a `Checkpointer`'s run has ended."""
    _trained.pop(checkpointer, None)


def is_second_model(model: Models, root: Location | None = None) -> bool:
    """Tell whether a run is under way in this process, in any root or in this one, and trains another model."""
    runs = list(_trained.values())
    running = [run.modules for run in runs if run.modules and (root is None or run.root == root.identity())]
    own = set(modules_of(model))
    return bool(running) and all(own.isdisjoint(modules) for modules in running)
