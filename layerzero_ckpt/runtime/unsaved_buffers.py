"""Samples of non-persistent buffers. Those are not saved, but a load can name the ones that a script left unset."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from layerzero_ckpt.adapters.local_tensor import LocalModelState
from layerzero_ckpt.formats.caveats import BufferSample
from layerzero_ckpt.serialization.values import is_dense
from layerzero_ckpt.tensors.memory import has_memory

_SAMPLE_SIZE = 8
_RELATIVE_TOLERANCE = 0.02  # the same formula in bf16, or on another device
_ABSOLUTE_TOLERANCE = 1e-7


def sample_all(model: LocalModelState) -> dict[str, BufferSample]:
    """A few values of each non-persistent buffer, by name."""
    samples = {}
    for name, buffer in model.unsaved_buffers.items():
        if is_dense(buffer) and buffer.numel() and not buffer.is_complex() and has_memory(buffer):
            samples[name] = _sample(buffer)
    return samples


def differing(model: LocalModelState, saved: Mapping[str, BufferSample]) -> list[str]:
    """The names of the buffers that had other values in the saving job, or have none now."""
    changed = [name for name, sample in sample_all(model).items() if name in saved and _differ(saved[name], sample)]
    on_meta = [name for name, buffer in model.unsaved_buffers.items() if buffer.is_meta]
    return changed + on_meta


def _sample(buffer: torch.Tensor) -> BufferSample:
    step = buffer.numel() // _SAMPLE_SIZE + 1
    values = buffer.detach().reshape(-1)[::step].cpu().double()
    return BufferSample(tuple(buffer.shape), values.nan_to_num().tolist())


def _differ(saved: BufferSample, present: BufferSample) -> bool:
    if saved.shape != present.shape:  # it is a cache, or was meant to change
        return False
    for then, now in zip(saved.values, present.values):
        if abs(then - now) > _RELATIVE_TOLERANCE * abs(then) + _ABSOLUTE_TOLERANCE:
            return True
    return False
