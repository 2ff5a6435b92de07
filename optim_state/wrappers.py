"""The torch optimizers inside lists and Megatron's wrappers, and the master copies that they train."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, ValuesView
from typing import Any, NamedTuple

import torch

from layerzero_ckpt.errors import Unsupported, UsageError
from optim_state import torch_private
from optim_state.protocols import OptimizerLike, is_a


class MainParam(NamedTuple):
    """What the optimizer trains in place of one of the model's parameters."""

    tensor: torch.Tensor
    start: int | None = None  # where in the flattened parameter it begins; None if it stands for all of it


class _GroupAttributes(NamedTuple):
    """Two parallel lists of groups in a Megatron optimizer."""

    params: str
    masters: str
    is_sharded: bool  # whether a master is only this rank's flat range of its parameter


_MEGATRON_GROUPS = (
    _GroupAttributes("float16_groups", "fp32_from_float16_groups", is_sharded=False),
    _GroupAttributes("model_float16_groups", "shard_fp32_from_float16_groups", is_sharded=True),
    _GroupAttributes("model_fp32_groups", "shard_fp32_groups", is_sharded=True),
)


def members(optimizer: OptimizerLike | None) -> Iterator[Any]:
    """Yield the single optimizers in a list, a dict or a chain, still wrapped. Megatron's stubs are left out.

    Raises:
        UsageError: The argument, or an item of it, is plainly no optimizer.
    """
    if optimizer is None:
        return
    if isinstance(optimizer, Mapping):
        optimizer = optimizer.values()
    items: Any = optimizer
    if not isinstance(optimizer, list | tuple | ValuesView):
        items = _parts_of(optimizer)
    if items is not None:
        for item in items:
            yield from members(item)
    elif not getattr(optimizer, "is_stub_optimizer", False):
        if not hasattr(optimizer, "__dict__"):
            raise UsageError(f"The optimizer must be one, or a list or dict of them, not a {type(optimizer).__name__}.")
        yield optimizer


def is_optimizer(value: object) -> bool:
    """Return whether a value is an optimizer, wrapped or chained. A scheduler has one inside, but no groups."""
    if isinstance(value, torch.optim.Optimizer) or _parts_of(value) is not None:
        return True
    return hasattr(value, "step") and hasattr(value, "param_groups")


def _parts_of(optimizer: object) -> Iterable[Any] | None:
    """Return the optimizers inside a chain or a container, or None for a single optimizer."""
    if is_a(optimizer, "MultiOptimizer"):  # of MindSpeed's FSDP2 trainers, under expert parallelism
        return list(vars(optimizer)["optimizers_dict"].values())
    if is_a(optimizer, "OptimizersContainer"):  # torchtitan's
        return list(vars(optimizer)["optimizers"])
    return getattr(optimizer, "chained_optimizers", None)


def inner_optimizers(optimizer: OptimizerLike | None) -> list[torch.optim.Optimizer]:
    """Return the torch optimizer inside each of the optimizer's `members`.

    Raises:
        UsageError: The argument is plainly no optimizer.
        Unsupported: A member has no torch optimizer inside, or has state in a second one.
    """
    return [_unwrap(member) for member in members(optimizer)]


def is_offloading(wrapper: object) -> bool:
    """Return whether a wrapper is Megatron's distributed optimizer with a HybridDeviceOptimizer inside."""
    attributes = vars(wrapper)
    return "shard_float16_groups" in attributes and is_a(attributes.get("optimizer"), "HybridDeviceOptimizer")


def _unwrap(member: object) -> torch.optim.Optimizer:
    nesting_is_known = is_offloading(member)
    while vars(member).get("optimizer") is not None:
        member = vars(member)["optimizer"]
    if not isinstance(member, torch.optim.Optimizer):
        raise Unsupported(f"{type(member).__name__} is not a torch.optim.Optimizer, nor a known wrapper of one.")
    if torch_private.overlaps_with_ddp(member) or (_has_second_optimizer(member) and not nesting_is_known):
        raise Unsupported(
            f"{type(member).__name__} keeps state in a second optimizer inside it, which would be lost.",
            remedy="If its state_dict() is complete, pass it as state={'optimizer': PerRank(...)} instead.",
        )
    return member


def _has_second_optimizer(optimizer: torch.optim.Optimizer) -> bool:
    if is_a(optimizer, "HybridDeviceOptimizer"):  # it may have them only in a list
        return True
    nested = [value for value in vars(optimizer).values() if isinstance(value, torch.optim.Optimizer)]
    return any(other.state is not stepper_of(optimizer).state for other in nested)


def stepper_of(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Return the optimizer that holds the state: `optimizer`, or a ZeroRedundancyOptimizer's local one."""
    if is_a(optimizer, "ZeroRedundancyOptimizer"):
        local: torch.optim.Optimizer = vars(optimizer)["optim"]
        return local
    return optimizer


def main_params_of(optimizer: OptimizerLike | None) -> dict[int, MainParam]:
    """Return the master copies that Megatron's optimizers train, by the id() of the model's parameter."""
    main_params = {}
    for member in members(optimizer):
        for attributes in _MEGATRON_GROUPS:
            main_params.update(_main_params_in(member, attributes))
    return main_params


def _main_params_in(wrapper: Any, attributes: _GroupAttributes) -> dict[int, MainParam]:
    main_params = {}
    param_groups = vars(wrapper).get(attributes.params, ())
    master_groups = vars(wrapper).get(attributes.masters, ())
    for number, (params, masters) in enumerate(zip(param_groups, master_groups)):
        if masters and masters[0] is None:  # the optimizer trains the 16-bit shards, and has the masters itself
            masters = wrapper.shard_float16_groups[number]
        for param, master in zip(params, masters, strict=True):
            start = None
            if attributes.is_sharded:
                start = wrapper._get_model_param_range_map(param)["param"].start
            main_params[id(param)] = MainParam(master, start)
    return main_params
