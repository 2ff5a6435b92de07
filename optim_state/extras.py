"""What an optimizer and its wrapper keep besides each parameter's state and the groups' options."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from layerzero_ckpt.errors import Unsupported
from optim_state import torch_private
from optim_state.protocols import is_a
from optim_state.wrappers import stepper_of

# A saved wrapper's state dict has the mark (_INNER, None) where it held the inner optimizer's state dict, and
# (_INNER, key) where it held one entry of that.
_INNER = "the inner optimizer's"
_STANDARD_KEYS = ("state", "param_groups")
# Masters, moments, groups and the loss scale: all are saved by other means.
_MEGATRON_KEYS = (*_STANDARD_KEYS, "optimizer", "grad_scaler", "fp32_from_fp16_params")
_attribute_names: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()
_checked_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()


def attributes_of(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return what an optimizer's own state_dict() has beyond state and groups, such as a count of EMA updates.

    Raises:
        Unsupported: Such an entry is not an attribute of the same name, so a load could not put it back.
    """
    names = _attribute_names.get(optimizer)
    if names is None:
        names = _find_attribute_names(optimizer)
        if optimizer.state:  # before the first step, some have less
            _attribute_names[optimizer] = names
    return {name: getattr(optimizer, name) for name in names}


def _find_attribute_names(optimizer: torch.optim.Optimizer) -> list[str]:
    overrides = getattr(optimizer.state_dict, "__func__", None) is not torch.optim.Optimizer.state_dict
    if not overrides and not torch_private.has_optimizer_state_dict_hooks(optimizer):
        return []
    names = [key for key in optimizer.state_dict() if key not in _STANDARD_KEYS]
    unknown = [name for name in names if name not in vars(optimizer)]
    if unknown:
        raise Unsupported(
            f"{type(optimizer).__name__}.state_dict() has {', '.join(map(str, unknown))}, which cannot be restored by "
            "name.",
            remedy="Pass it as state={'optimizer': PerRank(...)} instead.",
        )
    return names


def shared_state_of(optimizer: torch.optim.Optimizer) -> dict[Any, Any]:
    """Return the entries of `optimizer.state` whose key is no parameter, such as MADGRAD's step count."""
    return {key: value for key, value in optimizer.state.items() if not isinstance(key, torch.Tensor)}


def wrapper_state_of(wrapper: Any, inner: torch.optim.Optimizer) -> Any:
    """Return the state that a wrapper keeps for itself, such as Lookahead's slow weights.

    Args:
        wrapper: What the job steps.
        inner: The torch optimizer inside it, whose state is saved by name.

    Returns:
        The wrapper's state dict, with marks in place of the inner optimizer's. None if it holds nothing more.

    Raises:
        Unsupported: One of Megatron's optimizers has state that would be lost.
    """
    if wrapper is inner or not hasattr(wrapper, "state_dict"):
        return None
    if is_a(wrapper, "MegatronOptimizer"):
        _check_megatron_wrapper(wrapper, inner)
        return None
    inner_state_dict = _state_dict_of(inner)

    def mark(value: Any) -> object:
        if value is inner_state_dict:
            return _INNER, None
        if _has_the_keys_of(value, inner_state_dict):  # a copy, perhaps with further entries
            return {key: mark_entry(key, item) for key, item in value.items()}
        for key in _STANDARD_KEYS:
            if value is inner_state_dict[key]:
                return _INNER, key
        return None

    def mark_entry(key: str, item: object) -> object:
        if key in _STANDARD_KEYS:
            return (_INNER, key)
        return _replace(item, mark)

    with _method_replaced(inner, "state_dict", lambda: inner_state_dict):
        marked = _replace(wrapper.state_dict(), mark)
    return None if _holds_only_marks(marked) else marked


def restore_wrapper(wrapper: Any, inner: torch.optim.Optimizer, marked: object) -> None:
    """Have a wrapper load what `wrapper_state_of` returned.

    The inner optimizer must be restored first. It is left as it is, since its own load_state_dict() is less exact.
    """
    inner_state_dict = _state_dict_of(inner)

    def unmark(value: Any) -> object:
        if not _is_mark(value):
            return None
        _, key = value
        return inner_state_dict if key is None else inner_state_dict[key]

    with _method_replaced(inner, "load_state_dict", lambda _: None):
        wrapper.load_state_dict(_replace(marked, unmark))


def _state_dict_of(inner: torch.optim.Optimizer) -> dict[str, Any]:
    """Return the inner optimizer's state dict, or the local one of a ZeroRedundancyOptimizer, which needs no gather."""
    return stepper_of(inner).state_dict()


def _has_the_keys_of(value: object, inner_state_dict: Mapping[str, Any]) -> bool:
    """Return whether a value holds the inner optimizer's state and groups, with no key added to either."""
    if not isinstance(value, Mapping) or not isinstance(value.get("state"), Mapping) or "param_groups" not in value:
        return False
    return _keys_in(value) == _keys_in(inner_state_dict)


def _keys_in(state_dict: Mapping[str, Any]) -> object:
    state_keys = {}
    for param_key, state in state_dict["state"].items():
        state_keys[param_key] = list(state) if isinstance(state, Mapping) else None
    group_keys = [list(group) for group in state_dict["param_groups"]]
    return state_keys, group_keys


def _check_megatron_wrapper(wrapper: Any, inner: torch.optim.Optimizer) -> None:
    if wrapper in _checked_wrappers:
        return
    try:
        keys = list(wrapper.state_dict() or ())
    except (AssertionError, KeyError):  # Megatron's own save works only once each parameter has been stepped
        return
    unknown = [str(key) for key in keys if key not in (*_MEGATRON_KEYS, *attributes_of(inner))]
    if unknown:
        raise Unsupported(
            f"{type(wrapper).__name__}.state_dict() has {', '.join(unknown)}, which would be lost.",
            remedy="Drop the flag that chooses this optimizer, or pass --no-save-optim.",
        )
    if inner.state:
        _checked_wrappers.add(wrapper)


@contextmanager
def _method_replaced(owner: object, method: str, stand_in: Callable[..., object]) -> Iterator[None]:
    """Hide a method of one instance for a while. Its class, and other instances, are not touched."""
    attributes = vars(owner)
    original = attributes.get(method)
    attributes[method] = stand_in
    try:
        yield
    finally:
        del attributes[method]
        if original is not None:
            attributes[method] = original


def _replace(value: Any, replacement_for: Callable[[Any], object]) -> object:
    """Copy nested containers, replacing each part for which `replacement_for` does not return None."""
    replacement = replacement_for(value)
    if replacement is not None:
        return replacement
    if isinstance(value, Mapping):
        return {key: _replace(item, replacement_for) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_replace(item, replacement_for) for item in value)
    return value


def _is_mark(value: object) -> bool:
    return type(value) is tuple and len(value) == 2 and type(value[0]) is str and value[0] == _INNER


def _holds_only_marks(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_holds_only_marks, value.values()))
    return _is_mark(value)
