"""The optimizer in Megatron's distributed format. It can be read if its state is stored under the weights' keys."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from layerzero_ckpt.formats.checkpoint import Tensors, part_of
from layerzero_ckpt.models.megatron.arguments import PACKED_MASTERS, Arguments
from layerzero_ckpt.models.megatron.experts import split_expert
from layerzero_ckpt.models.megatron.names import has_weight_decay
from layerzero_ckpt.serialization.values import decode
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.tensors.lazy import LazyTensor
from optim_state.groups import SavedParam, same

_OPTIMIZER_KEY = re.compile(r"(?:chained_[0-9]+\.)?optimizer\.(?:state\.(?P<state>\w+)\.(?P<weight>.+)|.*)")
_MAIN_PARAM_KEYS = ("param", "fp32_param", "master_param")
_REMEDY = (
    "To keep it, save with --dist-ckpt-optim-fully-reshardable "
    "(in Megatron 0.12, without --no-ckpt-fully-parallel-save)."
)

Group = Mapping[str, Any]  # the options of a parameter group


class SortedTensors(NamedTuple):
    """A save's tensors, with the optimizer's set apart.

    Attributes:
        weights: By key.
        states: By the optimizer's own key, such as `exp_avg`, then by the weight's.
        has_flat_buckets: Whether the optimizer has tensors that are under no weight's key.
    """

    weights: dict[str, LazyTensor]
    states: Tensors
    has_flat_buckets: bool


def sort_tensors(by_key: Mapping[str, LazyTensor]) -> SortedTensors:
    """Tell a save's weights from its optimizer's tensors."""
    weights = {}
    states: dict[str, dict[str, LazyTensor]] = defaultdict(dict)
    has_flat_buckets = False
    for key, tensor in by_key.items():
        match = _OPTIMIZER_KEY.fullmatch(key)
        if match is None:
            weights[key] = tensor
        elif match["state"]:
            states[match["state"]][match["weight"]] = tensor
        else:
            has_flat_buckets = True
    return SortedTensors(weights, states, has_flat_buckets)


def why_unavailable(
    states: Tensors, weights: Mapping[str, LazyTensor], args: Arguments, *, has_flat_buckets: bool
) -> str | None:
    """Explain why the optimizer's states, which are by name as the weights are, cannot be used.

    Return None if they can.
    """
    if has_flat_buckets:
        return f"Its optimizer state is in flat buckets without names. {_REMEDY}"
    if states and args.get(PACKED_MASTERS):
        return "It was saved under --reuse-fp32-param, so its master weights are packed halves, not fp32 numbers."
    if states and any(value for name, value in args.items() if name.endswith("glu_interleave_size")):
        return "Its optimizer state has interleaved gate rows, unlike its weights."
    for tensors in states.values():
        for name, tensor in tensors.items():
            if tensor.dtype != torch.float32 or name not in weights or weights[name].shape != tensor.shape:
                return f"Its optimizer state for {name} is packed or cut otherwise than the weight. {_REMEDY}"
    return None


def as_parts(states: Tensors, weights: Mapping[str, LazyTensor]) -> dict[str, dict[str, LazyTensor]]:
    """Return the checkpoint's tensors by part. The optimizer's main parameters take the place of the weights."""
    parts = {MODEL: dict(weights)}
    for key, tensors in states.items():
        part = MODEL if key in _MAIN_PARAM_KEYS else part_of(key)
        parts.setdefault(part, {}).update(tensors)
    return parts


def values_under(key: str, nested: object) -> Iterator[Any]:
    """Yield the values of a key at any depth of dicts and lists. Chained and wrapped optimizers nest in many ways."""
    if isinstance(nested, list):
        for item in nested:
            yield from values_under(key, item)
    elif isinstance(nested, dict):
        for own_key, item in nested.items():
            if own_key == key:
                yield item
            yield from values_under(key, item)


def saved_params(states: Tensors, optimizer_state: object) -> dict[str, SavedParam]:
    """Return the optimizer's entry for each parameter with state.

    `optimizer_state` is what the common state has of it.
    """
    if not states:
        return {}
    stored_groups: list[object] = []
    for listed in values_under("param_groups", optimizer_state):
        stored_groups += listed.values() if isinstance(listed, dict) else listed
    groups = decode(stored_groups, "the optimizer's groups")
    steps = list(values_under("common_step", optimizer_state))
    values = {"step": steps[0]} if steps else {}

    params = {}
    options_by_kind: dict[tuple[bool, bool], dict[str, Any]] = {}
    for tensors in states.values():
        for name, tensor in tensors.items():
            is_decayed = has_weight_decay(name, tensor.shape)
            is_expert = split_expert(name) is not None
            kind = (is_decayed, is_expert)
            if kind not in options_by_kind:
                options_by_kind[kind] = _options(groups, is_decayed=is_decayed, is_expert=is_expert)
            params[name] = SavedParam(values, options_by_kind[kind], kind)
    return params


def _options(groups: Sequence[Group], *, is_decayed: bool, is_expert: bool) -> dict[str, Any]:
    """Return the options that all groups that could hold such a parameter agree on.

    Groups are stored without their members.
    """
    candidates = [group for group in groups if (group.get("wd_mult") != 0) == is_decayed] or groups
    candidates = [group for group in candidates if bool(group.get("is_expert_parallel")) == is_expert] or candidates
    options = {}
    for group in candidates:
        for key, value in group.items():
            if key != "params" and all(same(value, other.get(key, value)) for other in candidates):
                options[key] = value
    return options
