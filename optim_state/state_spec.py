"""Which state an optimizer keeps, found by stepping a scratch copy of it on one tiny parameter."""

from __future__ import annotations

import copy
import warnings
from collections import defaultdict
from typing import Any, NamedTuple

import torch

from optim_state import torch_private

EMA_KEY = "ema_params"  # where MindSpeed's optimizers keep the average of a parameter, in its state
_COUNTERS = frozenset(("step", "mu_product", "eta", "mu"))  # state of torch's optimizers that no gradient affects
_TRIAL_SHAPE = (4, 8)  # two sizes, so that a factored moment does not look elementwise


class StateSpec(NamedTuple):
    """The state that an optimizer keeps for a parameter. A load needs it to fill an optimizer that has not stepped."""

    elementwise: dict[str, torch.dtype]  # state of the parameter's shape
    others: dict[str, object]  # the rest of a parameter's state, after one step
    group_step: object  # the group's "step" after one step; None if the step is not kept in the group


def kind_of(optimizer: object) -> str:
    """Return the full name of an optimizer's class, as a checkpoint records it."""
    return f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"


def is_portable(key: str, value: object) -> bool:
    """Return whether a value of a parameter's state, such as a counter, is the same for every shard."""
    return key in _COUNTERS or value is None or isinstance(value, int | str)


def has_stepped(state: dict[str, Any] | None) -> bool:
    """Return whether a parameter's state comes from a step.

    Some optimizers, such as Adagrad, make it before the first.
    """
    if not state:
        return False
    return "step" not in state or bool(state["step"])


def adam_state_spec(options: dict[str, Any]) -> StateSpec:
    """Return the state of MindSpeed's Adam steps that count in a tensor in each group."""
    keys = ["exp_avg", "exp_avg_sq"]
    if options.get("amsgrad"):
        keys.append("max_exp_avg_sq")
    step = torch.zeros((), dtype=torch.int64, device="cpu")  # the next step moves it to the device
    return StateSpec(dict.fromkeys(keys, torch.float32), others={}, group_step=step)


def infer_state_spec(optimizer: torch.optim.Optimizer, group: dict[str, Any], like: torch.Tensor) -> StateSpec | None:
    """Infer which state an optimizer keeps. The optimizer and the RNG state stay as they are.

    Args:
        optimizer: The optimizer.
        group: One of its groups, whose options may decide the state.
        like: A parameter of that group, for its dtype, its device and whether it has several dimensions.

    Returns:
        The state after a trial step, or None if a copy of this optimizer cannot be stepped.
    """
    shape = _TRIAL_SHAPE if like.ndim > 1 else _TRIAL_SHAPE[:1]
    param = torch.nn.Parameter(torch.ones(shape, dtype=like.dtype, device=like.device))
    param.grad = torch.ones_like(param)
    scratch = _scratch_optimizer(optimizer, group, param)
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            scratch.step()
    except Exception:
        return None
    elementwise = {}
    others = {}
    for key, value in scratch.state[param].items():
        if isinstance(value, torch.Tensor) and value.shape == param.shape:
            elementwise[key] = value.dtype
        else:
            others[key] = value
    return StateSpec(elementwise, others, scratch.param_groups[0].get("step"))


def in_form_of(template: object, value: Any) -> Any:
    """Convert a saved counter to the form in which the job's optimizer keeps it.

    Args:
        template: The optimizer's own counter: a Python number, or a tensor whose dtype, shape and device are taken.
        value: The saved counter, a number or a tensor of one element.

    Returns:
        The counter in the template's form, or `value` itself if the template is neither a number nor a tensor.
    """
    number = value.item() if isinstance(value, torch.Tensor) else value
    if isinstance(template, torch.Tensor):
        return torch.full_like(template, number)
    if isinstance(template, int | float):
        return type(template)(number)
    return value


def _scratch_optimizer(
    optimizer: torch.optim.Optimizer, group: dict[str, Any], param: torch.Tensor
) -> torch.optim.Optimizer:
    """Return a copy of the optimizer without hooks and state, which trains `param` with the group's options."""
    scratch = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name == "step":  # a scheduler's wrapper, bound to the real optimizer
            continue
        if torch_private.is_hook_table(name):
            vars(scratch)[name] = type(value)()
        else:
            vars(scratch)[name] = _scratch_value(value)
    options = {key: _scratch_value(value) for key, value in group.items() if key != "step"}
    scratch.param_groups = [{**options, "params": [param]}]
    scratch.state = defaultdict(dict)
    return scratch


def _scratch_value(value: object) -> object:
    """Copy a counter or a container, which a step may change in place. Return any other value as it is."""
    if isinstance(value, torch.Tensor) and value.numel() <= 1:
        return value.clone()
    if isinstance(value, dict | list | set):
        return copy.copy(value)
    return value
