"""DCP's flattening of a nested state dict into keys, and its inverse."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

# The steps from the top of a state dict to a value. Only list positions are ints: a dict's keys become strings.
KeyPath = tuple[str | int, ...]

# The keys under which people keep a model and its average, the likeliest first.
MODEL_KEYS = ("model", "model_state_dict", "model_state", "state_dict", "module")
EMA_KEYS = ("ema", "ema_model", "model_ema")


def dotted(path: KeyPath) -> str:
    """Return the key under which DCP stores the value at this path."""
    return ".".join(map(str, path))


def flatten(value: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, object]]:
    """Yield the values that DCP stores one by one, with their paths.

    It enters mappings, and lists of mappings or tensors.
    """
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from flatten(item, (*path, str(key)))
    elif isinstance(value, list) and _is_entered_list(value):
        for index, item in enumerate(value):
            yield from flatten(item, (*path, index))
    else:
        yield path, value


def unflatten(entries: Mapping[KeyPath, object]) -> dict[Any, Any]:
    """Return the nested dict that has these values at these paths."""
    by_first_step: dict[str | int, dict[KeyPath, object]] = defaultdict(dict)
    for path, value in entries.items():
        by_first_step[path[0]][path[1:]] = value
    return {step: _nested_value(below) for step, below in by_first_step.items()}


def _nested_value(entries: Mapping[KeyPath, object]) -> object:
    if () in entries:
        return entries[()]
    nested = unflatten(entries)
    positions = range(len(nested))
    if set(nested) == set(positions):
        return [nested[position] for position in positions]
    return nested


def _is_entered_list(value: object) -> bool:
    if not isinstance(value, list):
        return False
    return any(isinstance(item, Mapping | torch.Tensor) or _is_entered_list(item) for item in value)
