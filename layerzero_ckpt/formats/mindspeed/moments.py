"""Telling whose moments are whose, where MindSpeed saved them without names.

It names an optimizer key by the parameter's identity, which fails for a unit that an evaluation pass left gathered.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from layerzero_ckpt.formats.mindspeed.summary import LocalShardInfo
from layerzero_ckpt.models.megatron.names import has_weight_decay
from layerzero_ckpt.tensors.lazy import StridedLazyTensor


class Matching(NamedTuple):
    """The parameter of each optimizer key that could be matched, and what could not be, for messages."""

    matched: dict[int, str]
    unmatched: list[str]


def match_by_position(
    optimizer: Mapping[str, Any], named_keys: Container[int], nameless: Mapping[str, LocalShardInfo]
) -> Matching:
    """Match keys to parameters by their order: a group lists its parameters in the order of the modules.

    Args:
        optimizer: The torch optimizer's state dict.
        named_keys: The keys that the file names.
        nameless: The parameters that no key is known for, in the order of the modules.

    Returns:
        The matching. A group is matched only if the number of parameters and all sizes agree.
    """
    matched: dict[int, str] = {}
    unmatched = []
    for group in optimizer["param_groups"]:
        keys = [key for key in group["params"] if key not in named_keys]
        if not keys:
            continue
        is_decayed = group.get("wd_mult") != 0
        names = [name for name, local in nameless.items() if has_weight_decay(name, local.shape) == is_decayed]
        states = [optimizer["state"].get(key, {}) for key in keys]
        if len(names) == len(keys) and all(_fits(state, nameless[name]) for state, name in zip(states, names)):
            matched.update(zip(keys, names))
        else:
            unmatched += names or [f"optimizer key {key}" for key in keys]
    return Matching(matched, unmatched)


def is_flat(value: object) -> bool:
    """Return whether a value in the optimizer's state is a 1-D tensor, as a shard of an elementwise state is."""
    return isinstance(value, StridedLazyTensor) and len(value.shape) == 1


def _fits(state: Mapping[str, Any], local: LocalShardInfo) -> bool:
    return all(value.numel == local.numel for value in state.values() if is_flat(value))
