"""How a live optimizer keeps its state, found by stepping a scratch copy of it on one tiny parameter."""

from __future__ import annotations

import copy
import warnings
from collections import defaultdict
from typing import Any, NamedTuple

import torch

EMA_KEY = "ema_params"
_COUNTERS = frozenset(("step", "mu_product", "eta", "mu"))


class Habits(NamedTuple):
    elementwise: dict[str, torch.dtype]  # state of the parameter's shape
    others: dict[str, Any]  # the rest of a parameter's state, after one step
    group_step: Any  # None if the step is not kept in the group


def kind_of(optimizer: object) -> str:
    return f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"


def is_portable(key: str, value: object) -> bool:
    """Whether a value that is not elementwise is the same for every shard of a parameter."""
    return key in _COUNTERS or value is None or isinstance(value, int | str)


def has_stepped(state: dict[str, Any] | None) -> bool:
    """Some optimizers, such as Adagrad, make a parameter's state before its first step."""
    return bool(state and state.get("step", 1))


def probe(optimizer: torch.optim.Optimizer, group: dict[str, Any], like: torch.Tensor) -> Habits | None:
    """None if this optimizer cannot be stepped so."""
    param = torch.nn.Parameter(torch.ones((4, 8)[: max(1, like.ndim)], dtype=like.dtype, device=like.device))
    param.grad = torch.ones_like(param)
    scratch = object.__new__(type(optimizer))
    for key, value in vars(optimizer).items():
        if key != "step":  # a scheduler's wrapper, bound to the real optimizer
            vars(scratch)[key] = type(value)() if key.endswith("_hooks") else _private(value)
    options = {key: _private(value) for key, value in group.items() if key != "step"}
    scratch.param_groups, scratch.state = [{**options, "params": [param]}], defaultdict(dict)
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            scratch.step()
    except Exception:
        return None
    state = scratch.state[param]
    shaped = {k: v.dtype for k, v in state.items() if isinstance(v, torch.Tensor) and v.shape == param.shape}
    return Habits(shaped, {k: v for k, v in state.items() if k not in shaped}, scratch.param_groups[0].get("step"))


def in_form_of(template: Any, value: Any) -> Any:
    """A counter as the template keeps it: an int, or a tensor of that dtype, shape and device."""
    number = value.item() if isinstance(value, torch.Tensor) else value
    if isinstance(template, torch.Tensor):
        return torch.full_like(template, number)
    return type(template)(number) if isinstance(template, int | float) else value


def _private(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone() if value.numel() <= 1 else value
    return copy.copy(value) if isinstance(value, dict | list | set) else value
