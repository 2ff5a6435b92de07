"""The RNG state of the host: Python's, NumPy's and torch's."""

from __future__ import annotations

import hashlib
import random

import numpy as np
import torch

from layerzero_ckpt.formats.training_state import RngState


def capture_host() -> RngState:
    """Return the host's present RNG state. The caller adds that of the devices."""
    algorithm, key, *rest = np.random.get_state()
    plain_key = np.asarray(key).tolist()  # an array would need NumPy's pickled code
    return RngState(python=random.getstate(), numpy=(algorithm, plain_key, *rest), torch_cpu=torch.get_rng_state())


def restore_host(state: RngState) -> None:
    """Restore the host's RNG state as `capture_host` found it."""
    random.setstate(state.python)
    np.random.set_state(state.numpy)
    torch.set_rng_state(state.torch_cpu)


def derived_seed(*words: object) -> int:
    """Return a 63-bit seed that follows from these words, and is unrelated to that of any others."""
    digest = hashlib.sha256(repr(words).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def seed_host(seed: int) -> None:
    """Seed the generators of the host and of every accelerator."""
    random.seed(seed)
    np.random.seed(divmod(seed, 1 << 32))  # NumPy takes 32 bits at a time
    torch.manual_seed(seed)
