"""The process's own random streams."""

from __future__ import annotations

import hashlib
import random
from typing import Any

import numpy as np
import torch


def capture_host() -> dict[str, Any]:
    kind, key, *rest = np.random.get_state()
    return {
        "random_rng_state": random.getstate(),
        "np_rng_state": (kind, np.asarray(key).tolist(), *rest),  # an array would need NumPy's pickled code
        "torch_rng_state": torch.get_rng_state(),
    }


def restore_host(state: dict[str, Any]) -> None:
    random.setstate(state["random_rng_state"])
    np.random.set_state(state["np_rng_state"])
    torch.set_rng_state(state["torch_rng_state"])


def derived_seed(*words: object) -> int:
    """A 63-bit seed that follows from these words, and is unrelated to that of any others."""
    return int.from_bytes(hashlib.sha256(repr(words).encode()).digest()[:8], "little") >> 1


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(divmod(seed, 1 << 32))
    torch.manual_seed(seed)  # and every accelerator
