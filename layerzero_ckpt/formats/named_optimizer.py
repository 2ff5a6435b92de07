"""Another writer's optimizer state, sorted by parameter into the parts and entries of a `ForeignCheckpoint`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from layerzero_ckpt.formats.checkpoint import part_of
from layerzero_ckpt.formats.foreign import ForeignCheckpoint
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.wrapper_names import bare_name
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.tensors.lazy import LazyTensor
from optim_state.groups import SavedParam

States = dict[str, dict[str, Any]]  # by a parameter's name, then by a key such as `exp_avg`


def with_optimizer(
    checkpoint: ForeignCheckpoint, states: States, groups: Sequence[Mapping[str, Any]]
) -> ForeignCheckpoint:
    """Return the checkpoint with this optimizer state. The groups list their parameters by name, under `params`."""
    weights = checkpoint.tensors[MODEL]
    tensors: dict[str, dict[str, LazyTensor]] = {MODEL: dict(weights)}
    trained = {}
    placed = set()
    for number, group in enumerate(groups):
        options = {key: value for key, value in group.items() if key != "params"}
        for listed in group["params"]:
            name = _weight_name(checkpoint, listed)
            if name is None:  # a frozen parameter that the save has left out
                continue
            values = {}
            for key, value in states.get(listed, {}).items():
                if is_elementwise(key, value, weights[name]):
                    tensors.setdefault(part_of(key), {})[name] = value
                else:
                    values[key] = value
            trained[name] = SavedParam(values, options, number)
            placed.add(listed)
    unplaced = [name for name in states if name not in placed]
    if unplaced:
        return without_optimizer(checkpoint, f"Its optimizer has state for {format_list(unplaced, 3)}, and no weights.")
    metadata = dataclasses.replace(checkpoint.metadata, has_optimizer=bool(trained), optimizer_unavailable_reason=None)
    return dataclasses.replace(checkpoint, tensors=tensors, trained=trained, metadata=metadata)


def without_optimizer(checkpoint: ForeignCheckpoint, reason: str) -> ForeignCheckpoint:
    """Return the checkpoint with the reason why the optimizer state in its files cannot be read by name."""
    metadata = dataclasses.replace(checkpoint.metadata, optimizer_unavailable_reason=reason)
    return dataclasses.replace(checkpoint, metadata=metadata)


def is_elementwise(key: str, value: object, weight: LazyTensor) -> bool:
    """Tell whether a piece of optimizer state has a value for each element of its weight, and so belongs in a part."""
    return key != "step" and isinstance(value, LazyTensor) and value.shape == weight.shape


def is_array(value: object) -> bool:
    """Tell whether a piece of optimizer state is a tensor with dimensions, unlike a count of steps."""
    return isinstance(value, LazyTensor) and len(value.shape) > 0


def _weight_name(checkpoint: ForeignCheckpoint, name: str) -> str | None:
    """Find a parameter among the weights. peft leaves the adapter's name out of theirs."""
    if name in checkpoint.tensors[MODEL]:
        return name
    namesakes = checkpoint.by_bare_name.get(bare_name(name), [])
    return namesakes[0] if len(namesakes) == 1 else None
