"""The process's own random streams: Python's, NumPy's and torch's on the host."""

from __future__ import annotations

import hashlib
import random

import numpy as np
import torch

from layerzero_ckpt.formats.training_state import RngState


def capture_host() -> RngState:
    """The present state of the host's streams. The caller adds those of devices."""
    algorithm, key, *rest = np.random.get_state()
    plain_key = np.asarray(key).tolist()  # an array would need NumPy's pickled code
    return RngState(python=random.getstate(), numpy=(algorithm, plain_key, *rest), torch_cpu=torch.get_rng_state())


def restore_host(state: RngState) -> None:
    """Put the host's streams back as `capture_host` found them."""
    random.setstate(state.python)
    np.random.set_state(state.numpy)
    torch.set_rng_state(state.torch_cpu)


def derived_seed(*words: object) -> int:
    """A 63-bit seed that follows from these words, and is unrelated to that of any others."""
    digest = hashlib.sha256(repr(words).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def seed_host(seed: int) -> None:
    """Start the host's streams, and those of every accelerator, from this seed."""
    random.seed(seed)
    np.random.seed(divmod(seed, 1 << 32))  # NumPy takes 32 bits at a time
    torch.manual_seed(seed)
