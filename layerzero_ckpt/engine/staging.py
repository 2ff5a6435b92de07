"""The host copy that a background save writes from. Its memory is allocated once and reused."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..storage.reader import as_bytes
from . import devices

# Pinned allocators round up to a power of two, so one big buffer could waste nearly as much again.
_SLAB = 256 << 20
_PART = 32 << 20
_ALIGNMENT = 64


class Staging:
    """A place for each tensor, by its number in the snapshot."""

    def __init__(self) -> None:
        self.forms: dict[int, tuple[Any, ...]] = {}
        self.views: dict[int, list[torch.Tensor]] = {}
        self.memory: dict[int, list[memoryview]] = {}  # of the views
        self._slabs: list[torch.Tensor] = []
        self._pinned = False

    @torch.inference_mode(False)  # the buffers outlive the caller's mode
    def lay_out(self, tensors: Mapping[int, torch.Tensor]) -> None:
        pinned = any(tensor.device.type != "cpu" for tensor in tensors.values())
        spare = self._slabs if pinned == self._pinned else []
        self.forms, self.views, self.memory, self._slabs, self._pinned = {}, {}, {}, [], pinned
        split = {number: [(part.shape, part.nbytes) for part in _parts(tensor)] for number, tensor in tensors.items()}
        left, at, slab = sum(_aligned(size) for parts in split.values() for _, size in parts), 0, None
        for number, parts in split.items():
            self.views[number], self.memory[number] = [], []
            for shape, size in parts:
                if slab is None or at + size > len(slab):
                    slab, at = self._another_slab(spare, max(min(left, _SLAB), _ALIGNMENT)), 0
                    memory = as_bytes(slab)
                self.views[number].append(slab[at : at + size].view(tensors[number].dtype).view(shape))
                self.memory[number].append(memory[at : at + size])
                at, left = at + _aligned(size), left - _aligned(size)
        self.forms = {number: _form(tensor) for number, tensor in tensors.items()}

    def _another_slab(self, spare: list[torch.Tensor], size: int) -> torch.Tensor:
        """One of the last layout's if it will do, so that a change in one tensor does not allocate all again."""
        if spare and len(spare[0]) < size:
            spare.clear()  # before its successor is made; only the last is short
        self._slabs.append(spare.pop(0) if spare else devices.host_buffer(size, pinned=self._pinned))
        return self._slabs[-1]


class Copy:
    """One save's filling of the buffers. It starts early, so that a device copies while the rest is worked out."""

    def __init__(self, staging: Staging) -> None:
        self._staging, self._streams = staging, devices.SideStreams()
        self._started: set[int] = set()

    def start(self, tensors: Mapping[int, torch.Tensor]) -> None:
        """With those that still fit their place of the last save."""
        forms, views = self._staging.forms, self._staging.views
        if fresh := {n: t for n, t in tensors.items() if n not in self._started and forms.get(n) == _form(t)}:
            with self._streams.issuing(devices.working_on(fresh.values())):
                for number, tensor in fresh.items():
                    for view, part in zip(views[number], _parts(tensor), strict=True):
                        view.copy_(part, non_blocking=True)
            self._started.update(fresh)

    def finish(self, tensors: Mapping[int, torch.Tensor]) -> dict[int, list[memoryview]]:
        """Each tensor's bytes, complete on return."""
        self.start(tensors)
        if not self._started == tensors.keys() == self._staging.forms.keys():
            self.wait()
            self._staging.lay_out(tensors)
            self._started.clear()
            self.start(tensors)
        self.wait()
        return self._staging.memory

    def wait(self) -> None:
        self._streams.wait()


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    """All that decides how it is cut into parts."""
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.device


def _parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    return devices.parts(tensor, _PART // tensor.dtype.itemsize)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
