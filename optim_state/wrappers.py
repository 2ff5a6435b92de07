"""The torch optimizers inside lists and Megatron's wrappers, and the master copies that they train."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, ValuesView
from typing import Any, NamedTuple, cast

import torch

from layerzero_ckpt.errors import Unsupported, UsageError


class Held(NamedTuple):
    """What the optimizer trains in place of a parameter: all of it, or its flat range from `start` on."""

    tensor: torch.Tensor
    start: int | None = None


def members(optimizer: Any) -> Iterator[Any]:
    """The optimizers in a list, a dict or a chain, still wrapped."""
    if isinstance(optimizer, Mapping | ValuesView):
        optimizer = list(optimizer.values() if isinstance(optimizer, Mapping) else optimizer)
    chained = optimizer if isinstance(optimizer, list | tuple) else getattr(optimizer, "chained_optimizers", None)
    if chained is not None:
        for member in chained:
            yield from members(member)
    elif optimizer is not None and not getattr(optimizer, "is_stub_optimizer", False):
        if not hasattr(optimizer, "__dict__"):
            raise UsageError(f"The optimizer must be one, or a list or dict of them, not a {type(optimizer).__name__}.")
        yield optimizer


def inner_optimizers(optimizer: Any) -> list[torch.optim.Optimizer]:
    found = []
    for member in members(optimizer):
        while (inner := vars(member).get("optimizer")) is not None:
            member = inner
        if not isinstance(member, torch.optim.Optimizer):
            raise Unsupported(f"{type(member).__name__} is not a torch.optim.Optimizer, nor a known wrapper of one.")
        if vars(member).get("_overlap_with_ddp") or any(
            isinstance(value, torch.optim.Optimizer) and value.state is not stepper_of(member).state
            for value in vars(member).values()
        ):
            raise Unsupported(
                f"{type(member).__name__} keeps state in a second optimizer inside it, which would be lost. "
                "If its state_dict() is complete, pass it as state={'optimizer': PerRank(...)} instead."
            )
        found.append(member)
    return found


def stepper_of(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """What holds the state. A ZeroRedundancyOptimizer has all the groups, and another inside for this rank's share."""
    is_zero = any(base.__name__ == "ZeroRedundancyOptimizer" for base in type(optimizer).__mro__)
    return cast(torch.optim.Optimizer, vars(optimizer)["optim"]) if is_zero else optimizer


def held_tensors(optimizer: Any) -> dict[int, Held]:
    """By id of the model's parameter, for those that Megatron's optimizers train through another tensor."""
    found = {}
    for member in members(optimizer):
        fields = vars(member)
        for params, masters in (
            ("float16_groups", "fp32_from_float16_groups"),
            ("model_float16_groups", "shard_fp32_from_float16_groups"),
            ("model_fp32_groups", "shard_fp32_groups"),
        ):
            for group, master_group in zip(fields.get(params, ()), fields.get(masters, ())):
                for param, master in zip(group, master_group, strict=True):
                    if master is None:
                        raise Unsupported("The optimizer keeps no fp32 master weights that can be read.")
                    ranged = params.startswith("model_")
                    start = member._get_model_param_range_map(param)["param"].start if ranged else None
                    found[id(param)] = Held(master, start)
    return found
