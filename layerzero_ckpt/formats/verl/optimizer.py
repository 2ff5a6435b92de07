"""Names for the optimizer state in verl's rank files, which only numbers its parameters.

verl gives its optimizer `model.parameters()`, so the numbers follow the order of the model's state dict. Under FSDP1
one number may stand for a flat parameter: the weights of one wrapped module, end to end.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from layerzero_ckpt.formats.foreign import ForeignCheckpoint
from layerzero_ckpt.formats.named_optimizer import States, is_array, with_optimizer, without_optimizer
from layerzero_ckpt.formats.verl import dtensors
from layerzero_ckpt.models.wrapper_names import bare_name, is_adapter
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.tensors.lazy import LazyTensor, concatenate

_LAYER = re.compile(r"(.*?\.)??(layers?|blocks?|h)\.[0-9]+(?=\.)")
_UNNAMED = "Its optimizer state has no names, and does not follow the order and sizes of the model's parameters."

Unit = list[str]  # the names of the weights that the optimizer sees as one parameter


def with_ranks_optimizer(
    checkpoint: ForeignCheckpoint, documents: Sequence[Any], parameters: Sequence[str], shards: int
) -> ForeignCheckpoint:
    """Return the checkpoint with the optimizer of these ranks, or with the reason why that has no names.

    Args:
        checkpoint: The weights.
        documents: Each rank's `optimizer.state_dict()`.
        parameters: The names of the saved parameters in the model's order.
        shards: The number of ranks that hold one replica of the model.
    """
    groups = documents[0].get("param_groups", ())
    if len(groups) != 1:
        return without_optimizer(checkpoint, _UNNAMED)
    numbers = groups[0]["params"]
    if all(map(is_adapter, parameters)):  # the frozen parameters have numbers, but neither weights nor state
        numbers = [number for number in numbers if any(number in document["state"] for document in documents)]
    for units in _possible_units(parameters):
        if len(units) != len(numbers):
            continue
        states = _states(dict(zip(numbers, units)), documents, checkpoint.tensors[MODEL], shards)
        if states is not None:
            return with_optimizer(checkpoint, states, [{**groups[0], "params": list(chain(*units))}])
    return without_optimizer(checkpoint, _UNNAMED)


def _possible_units(parameters: Sequence[str]) -> Iterator[list[Unit]]:
    """Yield each way in which the optimizer may have seen the parameters. It has a tied head only as the embedding."""
    without_head = [name for name in parameters if bare_name(name) != "lm_head.weight"]
    for names in (parameters, without_head):
        yield [[name] for name in names]
        yield _flat_units(names)


def _flat_units(parameters: Sequence[str]) -> list[Unit]:
    """Group parameters as verl's policy for FSDP1 does: by layer, each adapter alone, and the rest with the root."""
    units: dict[str, Unit] = {"": []}
    for name in parameters:
        layer = _LAYER.match(name)
        owner = layer[0] if layer else ""
        units.setdefault(owner, [])
        units.setdefault(name if is_adapter(name) else owner, []).append(name)
    return [unit for unit in units.values() if unit]


def _states(
    units: Mapping[int, Unit], documents: Sequence[Any], weights: Mapping[str, LazyTensor], shards: int
) -> States | None:
    """Return each weight's state, or None if some state does not fit its unit."""
    states: States = {}
    for number, unit in units.items():
        by_rank = [document["state"].get(number, {}) for document in documents]
        for key, value in next(filter(None, by_rank), {}).items():
            if dtensors.is_distributed(value):
                whole = dtensors.join(f"{key} of {unit[0]}", [state[key] for state in by_rank])
                fits = len(unit) == 1 and whole.shape == weights[unit[0]].shape
                values = [whole] if fits else None
            elif is_array(value):
                pieces = [state[key] for state in by_rank[:shards] if state]
                values = _unflattened(pieces, [weights[name] for name in unit], shards)
            else:
                values = [value] * len(unit)
            if values is None:
                return None
            for name, of_weight in zip(unit, values):
                states.setdefault(name, {})[key] = of_weight
    return states


def _unflattened(pieces: Sequence[LazyTensor], weights: Sequence[LazyTensor], shards: int) -> list[LazyTensor] | None:
    """Cut the ranks' pieces of a flat tensor into the shapes of these weights. Return None if the sizes differ."""
    if [piece.shape for piece in pieces] == [weight.shape for weight in weights] and len(pieces) == 1:
        return list(pieces)
    if any(len(piece.shape) != 1 for piece in pieces):
        return None
    flat = concatenate(pieces)
    needed = sum(weight.numel for weight in weights)
    if flat.numel not in (needed, needed + -needed % shards):
        return None
    tensors = []
    start = 0
    for weight in weights:
        tensors.append(flat.narrow(0, start, weight.numel).reshaped(weight.shape))
        start += weight.numel
    return tensors
