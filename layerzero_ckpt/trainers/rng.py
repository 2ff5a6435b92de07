"""The RNG states of a trainer that has its own moment for restoring them."""

from __future__ import annotations

import random
import zlib
from typing import Any

import numpy as np
import torch

from layerzero_ckpt.tensors import devices
from layerzero_ckpt.trainers.involvement import warn


class RngStates:
    """An entry of a state that saves this rank's RNG states. A load only notes them, and `restore` sets them."""

    def __init__(self) -> None:
        self._loaded: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        """Return the present states."""
        return {
            "python": random.getstate(),
            "numpy": np.random.get_state(),
            "cpu": torch.get_rng_state(),
            "device": {devices.in_use(): devices.get_rng_states(devices.current())},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Note the states of the save."""
        self._loaded = state

    def restore(self, source: str, iteration: int | None) -> None:
        """Set the states that were loaded. After a save by other ranks there are none, so seed anew."""
        if self._loaded is None or devices.in_use() not in self._loaded["device"]:
            seed_all_ranks_alike(source, iteration)
            return
        random.setstate(self._loaded["python"])
        np.random.set_state(self._loaded["numpy"])
        torch.set_rng_state(self._loaded["cpu"])
        devices.set_rng_states(devices.current(), self._loaded["device"][devices.in_use()])


def seed_all_ranks_alike(source: str, iteration: int | None) -> None:
    """Seed anew, and alike on all ranks as the trainers do: ranks that share a sample must draw the same noise."""
    seed = zlib.crc32(f"{torch.initial_seed()} {iteration}".encode())
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    warn(f"{source} has no device RNG states for these ranks, so they are seeded anew, from the seed and the step.")
