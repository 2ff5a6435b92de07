"""`state=`: plain values, generators, and objects with state_dict and load_state_dict."""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..errors import UsageError
from ..storage.values import encode

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


@dataclass(frozen=True)
class PerRank:
    """Marks an entry of `state` that differs between ranks, such as a data loader."""

    value: Any


def unwrapped(state: Mapping[str, Any] | None) -> dict[str, Any]:
    if state is not None and not (isinstance(state, Mapping) and all(isinstance(key, str) for key in state)):
        raise UsageError("state must be a dict with strings as keys.")
    return {key: value.value if isinstance(value, PerRank) else value for key, value in (state or {}).items()}


def is_generator(value: object) -> bool:
    return isinstance(value, _GENERATORS)


def is_object(value: object) -> bool:
    """Whether a load changes it in place."""
    return is_generator(value) or (hasattr(value, "state_dict") and hasattr(value, "load_state_dict"))


def capture(state: Mapping[str, Any] | None) -> dict[str, Any]:
    entries = unwrapped(state)
    return {
        "state": {key: encode(_state_of(value), f"state[{key!r}]") for key, value in entries.items()},
        "objects": [key for key, value in entries.items() if is_object(value)],
        "per_rank": [key for key, value in (state or {}).items() if isinstance(value, PerRank)],
    }


def _state_of(value: Any) -> Any:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state()
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.state_dict() if is_object(value) else value


def restore(value: Any, saved: Any) -> None:
    if isinstance(value, torch.Generator | np.random.RandomState):
        value.set_state(saved)
    elif isinstance(value, random.Random):
        value.setstate(saved)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = saved
    else:
        value.load_state_dict(saved)


def fits(value: Any, saved: Any) -> bool:
    """False for the state of a generator on another kind of device."""
    return not isinstance(value, torch.Generator) or getattr(saved, "shape", None) == value.get_state().shape


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % (1 << 32))
