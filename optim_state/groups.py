"""Parameter groups at load, when they may be cut differently from the saved ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch

# These choose a kernel or describe the group itself, so they stay as the job has them.
_NEVER_LOADED = frozenset(("params", "param_names", "step", "foreach", "fused", "capturable", "differentiable"))
# These mean the same in every optimizer, so they are loaded even into one of another class.
_UNIVERSAL = frozenset(("lr", "initial_lr", "betas", "eps", "weight_decay"))


class SavedParam(NamedTuple):
    """What a checkpoint holds for one parameter, besides its elementwise state.

    Attributes:
        values: The rest of its state, such as `step` or a factored moment.
        group: The options of its group.
        group_id: Equal for the parameters of one saved group.
        kind: The optimizer's class, where the format tells.
        attributes: The optimizer's own attributes, such as the count of EMA updates.
        same_shard: Whether `values` belong to just the shard that was asked for.
        shared_state: The entries of the optimizer's `state` whose key is no parameter.
        wrapper_state: The state of the optimizer's wrapper, if it has any.
        forms: By key, how to rebuild elementwise state that has strides or a class of its own.
    """

    values: dict[str, Any]
    group: dict[str, Any]
    group_id: Hashable
    kind: str | None = None
    attributes: dict[str, Any] = {}  # noqa: RUF012
    same_shard: bool = False
    shared_state: dict[Any, Any] = {}  # noqa: RUF012
    wrapper_state: Any = None
    forms: dict[str, dict[str, Any]] = {}  # noqa: RUF012

    @property
    def has_extras(self) -> bool:
        """Return whether the optimizer had shared state, or a wrapper with state."""
        return bool(self.shared_state) or self.wrapper_state is not None

    @property
    def step(self) -> Any:
        """Return the parameter's step count, from its state or its group, or None if it was saved without one."""
        return self.values.get("step", self.group.get("step"))


class LiveGroup(NamedTuple):
    """A group of the job's optimizer, and what the checkpoint has for its parameters."""

    options: dict[str, Any]
    kind: str  # the optimizer's class
    saved: Sequence[SavedParam]


def same(first: object, second: object) -> bool:
    """Return whether two options are equal, whether each is kept as a number, a tensor, an array, a list or a tuple."""
    return bool(_as_lists(first) == _as_lists(second))


def _as_lists(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_as_lists(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def saved_options(groups: Sequence[LiveGroup], only: Collection[str] | None) -> tuple[list[dict[str, Any]], set[str]]:
    """Choose the options that the job's groups take from the checkpoint.

    An option is taken if the group's parameters were all saved with one value, unless the job has split a saved
    group in order to set that very option differently.

    Args:
        groups: All groups of the job's optimizers.
        only: The options to consider, in groups that have them. None is all that suit the optimizer's class.

    Returns:
        For each group the options to take, and the names of the options that some group cannot take.
    """
    sources_by_group = [_one_for_each_saved_group(group) for group in groups]
    set_apart = _options_set_apart(groups, sources_by_group)
    taken = []
    not_taken = set()
    for group, sources in zip(groups, sources_by_group):
        options = {}
        for key, value in _candidates(group, sources, only).items():
            were_equal = all(same(source.group.get(key), value) for source in sources)
            is_set_apart = any((source.group_id, key) in set_apart for source in sources)
            if were_equal and not is_set_apart:
                options[key] = value
            else:
                not_taken.add(key)
        taken.append(options)
    return taken, not_taken


def _one_for_each_saved_group(group: LiveGroup) -> list[SavedParam]:
    return list({saved.group_id: saved for saved in group.saved}.values())


def _options_set_apart(
    groups: Sequence[LiveGroup], sources_by_group: Sequence[list[SavedParam]]
) -> set[tuple[Hashable, str]]:
    """Return (saved group's id, option) for each option on which the job has split that group."""
    successors: dict[Hashable, list[LiveGroup]] = defaultdict(list)
    for group, sources in zip(groups, sources_by_group):
        for source in sources:
            successors[source.group_id].append(group)
    set_apart = set()
    for group_id, (first, *others) in successors.items():
        for key in first.options.keys() - _NEVER_LOADED:
            if not all(same(first.options[key], other.options.get(key)) for other in others):
                set_apart.add((group_id, key))
    return set_apart


def _candidates(group: LiveGroup, sources: list[SavedParam], only: Collection[str] | None) -> dict[str, Any]:
    """Return the saved options that may apply to this group."""
    if not sources:
        return {}
    saved = sources[0]
    keys = saved.group.keys() - _NEVER_LOADED
    if only is not None:
        keys &= group.options.keys() & only
    elif saved.kind != group.kind:
        keys &= _UNIVERSAL & {*group.options, "initial_lr"}  # a scheduler that is made later needs that one
    return {key: value for key, value in saved.group.items() if key in keys}


def set_option(options: dict[str, Any], key: str, value: object) -> None:
    """Set a group's option, and keep the form that the job gave it: a tensor or a float."""
    current = options.get(key)
    if isinstance(current, torch.Tensor):
        current.copy_(torch.as_tensor(value))  # captured graphs hold its address
    elif isinstance(current, float) and isinstance(value, torch.Tensor):
        options[key] = value.item()
    else:
        options[key] = value
