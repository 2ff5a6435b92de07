"""The host copy that a background save writes from. Its memory is allocated once and reused."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from . import devices

# Pinned allocators round up to a power of two, so one big buffer could waste nearly as much again.
_SLAB = 256 << 20
_PART = 32 << 20
_ALIGNMENT = 64


class Staging:
    def __init__(self) -> None:
        self._slabs: list[torch.Tensor] = []
        self._forms: list[tuple[torch.dtype, torch.Size, bool]] = []
        self._views: list[torch.Tensor] = []

    def copy(self, tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
        """Each tensor's content as contiguous host tensors, complete on return."""
        split = [list(devices.parts(tensor, _PART // tensor.dtype.itemsize)) for tensor in tensors]
        sources = [part for parts in split for part in parts]
        accelerators = [device for device in {tensor.device for tensor in tensors} if device.type != "cpu"]
        if (forms := [(part.dtype, part.shape, bool(accelerators)) for part in sources]) != self._forms:
            self._lay_out(sources, pinned=bool(accelerators))
            self._forms = forms
        with devices.side_streams(accelerators):
            for view, source in zip(self._views, sources):
                view.copy_(source, non_blocking=True)
        views = iter(self._views)
        return [[next(views) for _ in parts] for parts in split]

    @torch.inference_mode(False)  # the buffers outlive the caller's mode
    def _lay_out(self, sources: Sequence[torch.Tensor], *, pinned: bool) -> None:
        self._forms, self._views, self._slabs = [], [], []  # free the old copy first
        sizes = [source.nbytes + -source.nbytes % _ALIGNMENT for source in sources]
        left, at = sum(sizes), 0
        for source, size in zip(sources, sizes):
            if not self._slabs or at + size > len(self._slabs[-1]):
                self._slabs.append(devices.host_buffer(max(min(left, _SLAB), _ALIGNMENT), pinned=pinned))
                at = 0
            self._views.append(self._slabs[-1][at : at + source.nbytes].view(source.dtype).view(source.shape))
            at, left = at + size, left - size
