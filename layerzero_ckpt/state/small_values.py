"""What a state dict holds beside its named tensors: taking it out for a save, and putting it back after a load."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from layerzero_ckpt.formats.dcp.flattening import KeyPath, dotted
from layerzero_ckpt.serialization.values import content_checksum, encode
from layerzero_ckpt.state import user_state
from layerzero_ckpt.state.state_dict import StateTree, children_of
from layerzero_ckpt.state.user_state import PerRank
from layerzero_ckpt.tensors.memory import why_unwritable

_ABSENT: Any = object()


class SmallValues:
    """The small values of one state dict.

    Args:
        tree: The state dict.
        named: The paths of what is stored as named tensors.
    """

    def __init__(self, tree: StateTree, named: frozenset[KeyPath]) -> None:
        self._tree = tree
        self._named = named
        self._above_named = {path[:depth] for path in named for depth in range(len(path))}

    def take(self) -> dict[str, Any]:
        """Return the state dict without its named tensors, and with each object's state in the object's place."""
        values = self._taken(self._tree.state, ())
        return {} if values is _ABSENT else dict(values)

    def _taken(self, value: object, path: KeyPath) -> Any:
        if path in self._named:
            return _ABSENT
        if isinstance(value, PerRank):
            return user_state.state_of(value.value)
        if path in self._tree.objects:
            _, value = self._tree.objects[path]
        children = {key: self._taken(child, (*path, key)) for key, child in children_of(value)}
        if all(children[key] is child for key, child in children_of(value)):
            return user_state.state_of(value)  # as it is, so that it keeps its class
        kept = {key: child for key, child in children.items() if child is not _ABSENT}
        if not kept:
            return _ABSENT
        if isinstance(value, list):
            return [kept.get(position) for position in children]
        return kept

    def plan_restore(
        self, stored: Mapping[str, Any], of_other_ranks: Sequence[Mapping[str, Any]] | None
    ) -> RestorePlan:
        """Work out how to restore the stored values, and change nothing.

        Args:
            stored: What `take` gave on this rank, or on another layout on rank 0.
            of_other_ranks: On another layout: what it gave on some other ranks. None on the layout of the save.
        """
        plan = RestorePlan()
        state = self._tree.state
        for key, live in state.items():
            others = None if of_other_ranks is None else [_child(each, key) for each in of_other_ranks]
            self._plan(plan, state, (key,), live, _child(stored, key), others)
        return plan

    def _plan(
        self, plan: RestorePlan, holder: Any, path: KeyPath, live: Any, stored: Any, others: list[Any] | None
    ) -> None:
        if path in self._named:
            if path in self._tree.objects:  # its whole state dict is an optimizer's
                plan.steps.append(functools.partial(user_state.restore, *self._tree.objects[path]))
            return
        if isinstance(live, PerRank):
            if others is not None:
                plan.left_as_is.append(dotted(path))
                return
            if not user_state.is_object(live.value):
                plan.put(holder, path, stored if stored is _ABSENT else PerRank(stored))
                return
            live = live.value
        elif path in self._tree.objects and path in self._above_named:
            owner, state_dict = self._tree.objects[path]
            self._plan_children(plan, state_dict, path, stored, others)
            plan.steps.append(functools.partial(user_state.restore, owner, state_dict))
            return
        elif _is_entered(live) or path in self._above_named:
            self._plan_children(plan, live, path, stored, others)
            return
        plan.check_equal(path, stored, others)
        plan.restore(holder, path, live, stored)

    def _plan_children(
        self, plan: RestorePlan, live: Any, path: KeyPath, stored: Any, others: list[Any] | None
    ) -> None:
        children = dict(children_of(live))
        if isinstance(live, list) and isinstance(stored, list) and len(live) != len(stored):
            plan.unfitting.append(f"{dotted(path)}: {len(stored)} items are stored, and the job has {len(live)}")
        if isinstance(live, Mapping):
            stored = user_state.with_keys_like(live, stored)
            for key, _ in children_of(stored):  # such as those of a dict that starts empty
                children.setdefault(key, None)
        if not children and stored is _ABSENT and path not in self._above_named:
            plan.missing.append(dotted(path))
        for key, child in children.items():
            of_others = None if others is None else [_child(each, key) for each in others]
            self._plan(plan, live, (*path, key), child, _child(stored, key), of_others)


class RestorePlan:
    """The changes that put stored values into a state dict, and all that stands in their way.

    Attributes:
        steps: The changes, in order. An object comes after all that is in its state dict.
        missing: The paths for which nothing is stored.
        differing: Those whose values differed between the ranks of another layout.
        unfitting: What is wrong with each stored value that its object or its tensor cannot take.
        left_as_is: The paths that are marked `PerRank`, on another layout.
    """

    def __init__(self) -> None:
        self.steps: list[Callable[[], object]] = []
        self.missing: list[str] = []
        self.differing: list[str] = []
        self.unfitting: list[str] = []
        self.left_as_is: list[str] = []

    def check_equal(self, path: KeyPath, stored: object, others: Sequence[object] | None) -> None:
        """Note a value that other ranks stored otherwise."""
        name = dotted(path)
        values = [value for value in (stored, *(others or ())) if value is not _ABSENT]
        if len(values) > 1 and len({content_checksum(encode(value, name)) for value in values}) > 1:
            self.differing.append(name)

    def restore(self, holder: Any, path: KeyPath, live: object, stored: Any) -> None:
        """Add the step that restores an object or a tensor in place, or that replaces any other value."""
        if stored is _ABSENT:
            self.missing.append(dotted(path))
        elif user_state.is_object(live):
            reason = user_state.why_unloadable(live, stored)
            if user_state.is_from_another_device(live, stored):
                reason = "it is the state of a generator on another kind of device"
            if reason:
                self.unfitting.append(f"{dotted(path)}: {reason}")
            self.steps.append(functools.partial(user_state.restore, live, stored))
        elif isinstance(live, torch.Tensor) and isinstance(stored, torch.Tensor):
            self._fill(dotted(path), live, stored)
        else:
            self.put(holder, path, stored)

    def put(self, holder: Any, path: KeyPath, stored: object) -> None:
        """Add the step that replaces a value in its dict or its list."""
        if stored is _ABSENT:
            self.missing.append(dotted(path))
        elif hasattr(holder, "__setitem__"):
            self.steps.append(functools.partial(holder.__setitem__, path[-1], stored))
        else:
            self.unfitting.append(f"{dotted(path)}: it is in a {type(holder).__name__}, which cannot be changed")

    def _fill(self, name: str, live: torch.Tensor, stored: torch.Tensor) -> None:
        reason = why_unwritable(live)
        if (stored.shape, stored.dtype) != (live.shape, live.dtype):
            reason = f"{stored.dtype} {list(stored.shape)} is stored, and the job has {live.dtype} {list(live.shape)}"
        if reason:
            self.unfitting.append(f"{name}: {reason}")
        self.steps.append(functools.partial(live.detach().copy_, stored))


def _is_entered(value: object) -> bool:
    """Tell whether a value is restored item by item. A list of plain values is replaced, as its length may change."""
    if isinstance(value, Mapping):
        return True
    for _, item in children_of(value):
        if isinstance(item, torch.Tensor | PerRank) or user_state.is_object(item) or _is_entered(item):
            return True
    return False


def _child(stored: object, key: Any) -> Any:
    if isinstance(stored, Mapping):
        return stored.get(key, _ABSENT)
    if isinstance(stored, list) and isinstance(key, int) and key < len(stored):
        return stored[key]
    return _ABSENT
