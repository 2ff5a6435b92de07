"""A live optimizer's state, sorted into what is cut like the parameters and what is not."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from optim_state.habits import is_portable
from optim_state.wrappers import inner_optimizers, stepper_of

from ..errors import Unsupported, some
from . import dtensor
from .slots import Live, Slot, local_of

_EXTRA_KEYS: dict[type, list[str]] = {}


class Group(NamedTuple):
    optimizer: torch.optim.Optimizer
    options: dict[str, Any]
    params: list[tuple[torch.Tensor, list[Slot]]]  # several slots only for an FSDP1 flat parameter


def groups_of(live: Live, optimizer: Any) -> Iterator[Group]:
    slots = defaultdict(list)
    for slot in live.slots:
        slots[id(slot.param)].append(slot)
    taken: set[int] = set()
    for inner in inner_optimizers(optimizer):
        for options in inner.param_groups:
            if strangers := [list(param.shape) for param in options["params"] if id(param) not in slots]:
                raise Unsupported(
                    f"{type(inner).__name__} trains tensors that are not parameters of the model, with shapes "
                    f"{some(strangers)}. Pass every module that it trains, and make it after wrapping the model."
                )
            if shared := [slots[id(param)][0].name for param in options["params"] if id(param) in taken]:
                raise Unsupported(
                    f"Two optimizers train {some(shared)}. Pass the second as state={{...: PerRank(...)}}."
                )
            taken.update(map(id, options["params"]))
            yield Group(stepper_of(inner), options, [(param, slots[id(param)]) for param in options["params"]])


def is_elementwise(key: str, value: Any, param: Any, slot: Slot) -> bool:
    if not isinstance(value, torch.Tensor) or key == "step" or (not value.ndim and is_portable(key, value)):
        return False
    if dtensor.is_dtensor(value):
        return bool(value.shape == param.shape and getattr(value, "placements") == param.placements)  # noqa: B009
    return value.layout == torch.strided and value.shape in (local_of(param).shape, slot.data.shape)


def share_of(state: torch.Tensor, slot: Slot) -> torch.Tensor:
    """The part of an elementwise state that belongs to this slot."""
    local = local_of(state)
    return local if slot.window is None else local[slot.window : slot.window + slot.shard.numel]


def attributes_of(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """What an optimizer's own state_dict() has beyond state and groups."""
    kind = type(optimizer)
    if kind not in _EXTRA_KEYS:
        overrides = kind.state_dict is not torch.optim.Optimizer.state_dict
        keys = [key for key in optimizer.state_dict() if key not in ("state", "param_groups")] if overrides else []
        if unknown := [key for key in keys if key not in vars(optimizer)]:
            raise Unsupported(
                f"{kind.__name__}.state_dict() has {some(unknown)}, which cannot be restored by name. "
                "Pass it as state={'optimizer': PerRank(...)} instead."
            )
        _EXTRA_KEYS[kind] = keys
    return {key: getattr(optimizer, key) for key in _EXTRA_KEYS[kind]}
