"""The host copy that a background save writes from. Its memory is allocated once and reused."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from . import devices

# Pinned allocators round up to a power of two, so one big buffer could waste nearly as much again.
_SLAB = 256 << 20
_PART = 32 << 20
_ALIGNMENT = 64


class Staging:
    def __init__(self) -> None:
        self._slabs: list[torch.Tensor] = []
        self._forms: list[tuple[Any, ...]] = []
        self._views: list[list[torch.Tensor]] = []

    def copy(self, tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
        """Each tensor's content as contiguous host tensors, complete on return."""
        forms = [(t.dtype, t.shape, t.stride(), t.is_conj(), t.device) for t in tensors]
        with devices.side_streams(devices.working_on(tensors)):
            if forms != self._forms:
                self._lay_out(tensors)
                self._forms = forms
            for tensor, views in zip(tensors, self._views):
                for view, part in zip(views, _parts(tensor), strict=True):
                    view.copy_(part, non_blocking=True)
        return self._views

    @torch.inference_mode(False)  # the buffers outlive the caller's mode
    def _lay_out(self, tensors: Sequence[torch.Tensor]) -> None:
        self._forms, self._views, self._slabs = [], [], []  # free the old copy first
        pinned = any(tensor.device.type != "cpu" for tensor in tensors)
        split = [[(part.shape, part.nbytes) for part in _parts(tensor)] for tensor in tensors]
        left, at = sum(_aligned(size) for parts in split for _, size in parts), 0
        for tensor, parts in zip(tensors, split):
            self._views.append([])
            for shape, size in parts:
                if not self._slabs or at + size > len(self._slabs[-1]):
                    self._slabs.append(devices.host_buffer(max(min(left, _SLAB), _ALIGNMENT), pinned=pinned))
                    at = 0
                self._views[-1].append(self._slabs[-1][at : at + size].view(tensor.dtype).view(shape))
                at, left = at + _aligned(size), left - _aligned(size)


def _parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    return devices.parts(tensor, _PART // tensor.dtype.itemsize)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
