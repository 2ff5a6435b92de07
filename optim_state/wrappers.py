"""The torch optimizers inside lists and Megatron's wrappers, and the master copies that they train."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from layerzero_ckpt.errors import Unsupported


class Held(NamedTuple):
    """What the optimizer trains in place of a parameter: all of it, or its flat range from `start` on."""

    tensor: torch.Tensor
    start: int | None = None


def members(optimizer: Any) -> Iterator[Any]:
    """The optimizers in a list, a dict or a chain, still wrapped."""
    if isinstance(optimizer, Mapping):
        optimizer = list(optimizer.values())
    chained = optimizer if isinstance(optimizer, list | tuple) else getattr(optimizer, "chained_optimizers", None)
    if chained is not None:
        for member in chained:
            yield from members(member)
    elif optimizer is not None and not getattr(optimizer, "is_stub_optimizer", False):
        yield optimizer


def inner_optimizers(optimizer: Any) -> list[torch.optim.Optimizer]:
    found = []
    for member in members(optimizer):
        while (inner := vars(member).get("optimizer")) is not None:
            member = inner
        if not isinstance(member, torch.optim.Optimizer):
            raise Unsupported(f"{type(member).__name__} is not a torch.optim.Optimizer, nor a known wrapper of one.")
        if any(
            isinstance(value, torch.optim.Optimizer) and value.state is not member.state
            for value in vars(member).values()
        ):
            raise Unsupported(
                f"{type(member).__name__} keeps state in a second optimizer inside it, which would be lost. "
                "Pass it as state={'optimizer': PerRank(...)} instead, or use FSDP."
            )
        found.append(member)
    return found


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
