"""The entries of `state=`: plain values, random generators, and objects with state_dict and load_state_dict."""

from __future__ import annotations

import copy
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeGuard

import numpy as np
import torch

from layerzero_ckpt.errors import UsageError
from layerzero_ckpt.messages import format_list
from optim_state import torch_private

Generator = torch.Generator | random.Random | np.random.Generator | np.random.RandomState


class Stateful(Protocol):
    """An object that a load changes in place, such as a scheduler or a data loader."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


@dataclass(frozen=True)
class PerRank:
    """Marks an entry of `state` that differs between ranks, such as a data loader.

    Each rank gets its own back on the layout of the save. On another layout it is left as it is, with a warning.

    Attributes:
        value: The entry itself.
    """

    value: Any


def unwrapped(state: Mapping[str, object] | None) -> dict[str, object]:
    """Return the entries of `state=`, without the `PerRank` marks."""
    if state is None:
        return {}
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise UsageError("state must be a dict with strings as keys.")
    entries = dict(state)
    for key, value in state.items():
        if isinstance(value, PerRank):
            entries[key] = value.value
    return entries


def per_rank_keys(state: Mapping[str, object] | None) -> list[str]:
    """Return the keys of the entries that are marked `PerRank`."""
    return [key for key, value in (state or {}).items() if isinstance(value, PerRank)]


def is_generator(entry: object) -> TypeGuard[Generator]:
    """Return whether the entry is a random generator of torch, Python or NumPy."""
    return isinstance(entry, Generator)


def is_stateful(entry: object) -> TypeGuard[Stateful]:
    """Return whether the entry has state_dict and load_state_dict."""
    return hasattr(entry, "state_dict") and hasattr(entry, "load_state_dict")


def is_object(entry: object) -> TypeGuard[Generator | Stateful]:
    """Return whether a load changes the entry in place."""
    return is_generator(entry) or is_stateful(entry)


def state_of(entry: object) -> object:
    """Return what a save stores for the entry."""
    if isinstance(entry, torch.Generator | np.random.RandomState):
        return entry.get_state()
    if isinstance(entry, random.Random):
        return entry.getstate()
    if isinstance(entry, np.random.Generator):
        return entry.bit_generator.state
    if is_stateful(entry):
        return entry.state_dict()
    return entry


def restore(entry: Generator | Stateful, saved: Any) -> None:
    """Give the entry the state that `state_of` took."""
    if isinstance(entry, torch.Generator | np.random.RandomState):
        entry.set_state(saved)
    elif isinstance(entry, random.Random):
        entry.setstate(saved)
    elif isinstance(entry, np.random.Generator):
        entry.bit_generator.state = saved
    else:
        entry.load_state_dict(saved)
        # A data loader only notes the state, and draws a seed when it next starts. Asking for its state makes it
        # start now, before the RNG states are put back.
        if hasattr(entry, "__iter__") and not isinstance(entry, torch.nn.Module):
            entry.state_dict()


def reseed(generator: Generator, seed: int) -> None:
    """Start the generator afresh from a 63-bit seed."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % (1 << 32))


def is_from_another_device(entry: object, saved: object) -> bool:
    """Return whether the entry is a torch generator, and the saved state is that of one on another kind of device."""
    return isinstance(entry, torch.Generator) and getattr(saved, "shape", None) != entry.get_state().shape


def why_unloadable(entry: object, saved: object) -> str | None:
    """Return why `restore` would fail with this state, where that can be told beforehand."""
    if is_generator(entry) and not isinstance(entry, torch.Generator):  # torch's is seeded anew if it does not fit
        return _why_generator_refuses(entry, saved)
    if not isinstance(entry, torch.nn.Module | torch.optim.Optimizer):
        return None
    if not isinstance(saved, Mapping):
        return f"a {type(saved).__name__} is stored, not a state dict"
    if isinstance(entry, torch.optim.Optimizer):
        return _why_optimizer_refuses(entry, saved)
    return _why_module_refuses(entry, saved)


def with_keys_of(entry: object, saved: object) -> object:
    """Return the saved state with the entry's own kind of keys. DCP turns all keys into strings."""
    return with_keys_like(state_of(entry), saved)


def _why_generator_refuses(generator: Generator, saved: object) -> str | None:
    try:
        restore(copy.deepcopy(generator), saved)
    except (TypeError, ValueError, LookupError) as error:
        return f"what is stored is not the state of a {type(generator).__name__} ({error})"
    return None


def _why_optimizer_refuses(optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> str | None:
    if not type(optimizer).__module__.startswith("torch.optim."):
        return None
    saved_sizes = [len(group["params"]) for group in saved.get("param_groups", ())]
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if saved_sizes == sizes:
        return None
    return f"its groups had {saved_sizes} parameters, and have {sizes}"


def _why_module_refuses(module: torch.nn.Module, saved: Mapping[str, object]) -> str | None:
    if not all(map(_loads_plainly, module.modules())):
        return None
    saved_shapes = _shapes_in(saved)
    shapes = _shapes_in(module.state_dict())
    differing = []
    for name in {**saved_shapes, **shapes}:
        if name not in saved_shapes or name not in shapes or saved_shapes[name] != shapes[name]:
            differing.append(name)
    if not differing:
        return None
    return f"these are missing, new or of another shape: {format_list(differing)}"


def _shapes_in(state_dict: Mapping[str, object]) -> dict[str, object]:
    return {name: getattr(value, "shape", None) for name, value in state_dict.items()}


def _loads_plainly(module: torch.nn.Module) -> bool:
    for method in ("load_state_dict", "set_extra_state"):
        if getattr(type(module), method) is not getattr(torch.nn.Module, method):
            return False
    return not torch_private.customises_loading(module)


def with_keys_like(template: object, saved: object) -> object:
    """Return a stored dict with numbers for keys where the template has them."""
    if not isinstance(template, Mapping) or not isinstance(saved, Mapping):
        return saved
    has_number_keys = bool(template) and all(type(key) is int for key in template)
    restored = {}
    for key, value in saved.items():
        if has_number_keys and str(key).isdecimal():
            key = int(key)
        restored[key] = with_keys_like(template.get(key), value)
    return restored
