"""Where a save takes its bytes from: the live tensors, or a host copy whose memory is allocated once and reused."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from typing import NamedTuple, Protocol

import torch

from layerzero_ckpt.engine.save.plan import TensorBytes
from layerzero_ckpt.tensors import devices
from layerzero_ckpt.tensors.memory import as_bytes
from optim_state.mode import DerivedTensor, SavedTensor

# Pinned allocators round up to a power of two, so one big buffer could waste nearly as much again.
_SLAB = 256 << 20
_PART = 32 << 20
_ALIGNMENT = 64


class _Slab(NamedTuple):
    tensor: torch.Tensor
    memory: memoryview  # the same bytes


class _Batch(NamedTuple):
    view: torch.Tensor  # flat
    ranges: dict[int, range]  # by a tensor's number: its elements in the view


class Staging:
    """Host memory for each tensor of a snapshot, by its number. A large tensor is kept in several parts.

    Attributes:
        forms: What each tensor was like when its memory was laid out.
        views: Each tensor's parts, to copy into. One in a batch has none.
        memory: Each tensor's bytes, in the same parts, to write from.
        batches: The small tensors of a device, which lie end to end so that they can be copied together.
    """

    def __init__(self) -> None:
        self.forms: dict[int, Hashable] = {}
        self.views: dict[int, list[torch.Tensor]] = {}
        self.memory: dict[int, list[memoryview]] = {}
        self.batches: list[_Batch] = []
        self._slabs: list[_Slab] = []
        self._pinned = False

    @torch.inference_mode(False)  # the buffers outlive the caller's mode
    def lay_out(self, tensors: Mapping[int, SavedTensor]) -> None:
        """Assign host memory to each tensor, reusing the slabs of the last layout where possible."""
        pinned = any(tensor.device.type != "cpu" for tensor in tensors.values())
        spare_slabs = self._slabs if pinned == self._pinned else []
        self.forms = {}
        self.views = {number: [] for number in tensors}
        self.memory = {number: [] for number in tensors}
        self._slabs = []
        self._pinned = pinned

        self.batches = []

        parts: list[tuple[list[int], Sequence[int], bool]] = []  # its tensors' numbers, its shape, and is it a batch
        batches = devices.small_batches(tensors)
        for batch in batches:
            parts.append((batch, (sum(tensors[number].numel() for number in batch),), True))
        in_batches = set().union(*batches)
        for number, tensor in tensors.items():
            if number not in in_batches:
                parts += [([number], part.shape, False) for part in _parts(tensor)]
        sizes = [math.prod(shape) * tensors[numbers[0]].dtype.itemsize for numbers, shape, _ in parts]

        bytes_left = sum(map(_aligned, sizes))
        start = 0
        for (numbers, shape, is_batch), size in zip(parts, sizes):
            if not self._slabs or start + size > len(self._slabs[-1].memory):
                self._add_slab(spare_slabs, size=max(min(bytes_left, _SLAB), _ALIGNMENT))
                start = 0
            slab = self._slabs[-1]
            view = slab.tensor[start : start + size].view(tensors[numbers[0]].dtype).view(shape)
            if is_batch:
                self._add_batch({number: tensors[number] for number in numbers}, view, slab.memory[start:])
            else:
                self.views[numbers[0]].append(view)
                self.memory[numbers[0]].append(slab.memory[start : start + size])
            start += _aligned(size)
            bytes_left -= _aligned(size)
        self.forms = {number: _form(tensor) for number, tensor in tensors.items()}

    def _add_batch(self, tensors: Mapping[int, SavedTensor], view: torch.Tensor, memory: memoryview) -> None:
        ranges = {}
        start = 0
        for number, tensor in tensors.items():
            stop = start + tensor.numel()
            ranges[number] = range(start, stop)
            self.memory[number].append(memory[start * view.itemsize : stop * view.itemsize])
            start = stop
        self.batches.append(_Batch(view, ranges))

    def _add_slab(self, spare_slabs: list[_Slab], size: int) -> None:
        """Add a slab, reusing a spare one if it is large enough, so that one changed tensor does not reallocate all."""
        if spare_slabs and len(spare_slabs[0].memory) >= size:
            self._slabs.append(spare_slabs.pop(0))
            return
        spare_slabs.clear()  # only the last is ever too short, and it is freed before its successor is made
        tensor = devices.host_buffer(size, pinned=self._pinned)
        self._slabs.append(_Slab(tensor, as_bytes(tensor)))


class StagingCopy:
    """One save's filling of the host memory. It starts early, so that a device copies while the rest is worked out."""

    def __init__(self, staging: Staging) -> None:
        self._staging = staging
        self._streams = devices.SideStreams()
        self._started: set[int] = set()

    def start(self, tensors: Mapping[int, SavedTensor]) -> None:
        """Start to copy each tensor that has not been started yet, and that still fits its memory."""
        forms = self._staging.forms
        fitting = {}
        for number, tensor in tensors.items():
            if number not in self._started and forms.get(number) == _form(tensor):
                fitting[number] = tensor
        if not fitting:
            return
        with self._streams.issuing(devices.working_on(fitting.values())):
            for batch in self._staging.batches:
                _start_batch(batch, fitting)
            for number, tensor in fitting.items():
                if self._staging.views[number]:
                    _start_parts(self._staging.views[number], tensor)
        self._started.update(fitting)

    def finish(self, tensors: Mapping[int, SavedTensor], later: Set[int] = frozenset()) -> dict[int, list[memoryview]]:
        """Copy the remaining tensors, except those numbered in `later`, and wait. Return each tensor's bytes."""
        now = tensors
        if later:
            now = {number: tensor for number, tensor in tensors.items() if number not in later}

        self.start(now)
        forms = self._staging.forms
        layout_holds = self._started == now.keys() and tensors.keys() == forms.keys()
        if not layout_holds or any(forms[number] != _form(tensors[number]) for number in later):
            self.wait()
            self._staging.lay_out(tensors)
            self._started.clear()
            self.start(now)
        self.wait()
        return self._staging.memory

    def wait(self) -> None:
        """Wait for the copies that have been started."""
        self._streams.wait()


class TensorSource(Protocol):
    """The bytes of a snapshot's tensors."""

    def open(self) -> TensorBytes:
        """Wait until the bytes can be read. The write calls this, so that the other ranks hear of an error."""


class LiveTensors:
    """The `TensorSource` of a blocking save."""

    def __init__(self, tensors: Mapping[int, SavedTensor]) -> None:
        self._tensors = tensors

    def open(self) -> TensorBytes:
        devices.synchronize(devices.working_on(self._tensors.values()))
        return devices.HostReader(self._tensors).chunks


class StagedTensors:
    """The `TensorSource` of a background save. Making one finishes the copy, but for the tensors in `later`."""

    def __init__(self, copy: StagingCopy, tensors: Mapping[int, SavedTensor], later: Set[int] = frozenset()) -> None:
        self._memory: dict[int, list[memoryview]] = {}
        self._error: Exception | None = None
        try:
            self._memory = copy.finish(tensors, later)
        except Exception as error:
            self._error = error
            with suppress(Exception):
                copy.wait()

    def open(self) -> TensorBytes:
        if self._error:
            raise self._error
        return self._memory.__getitem__


def _start_batch(batch: _Batch, tensors: Mapping[int, SavedTensor]) -> None:
    """Start one copy for each run of neighbours in the batch that are among these tensors."""
    for is_among, run in itertools.groupby(batch.ranges, key=tensors.__contains__):
        if is_among:
            numbers = list(run)
            view = batch.view[batch.ranges[numbers[0]].start : batch.ranges[numbers[-1]].stop]
            view.copy_(devices.joined(tensors[number] for number in numbers), non_blocking=True)


def _start_parts(views: Sequence[torch.Tensor], tensor: SavedTensor) -> None:
    """Start a tensor's copies. The plain copy of a tiled tensor is freed on return, before the next one is made."""
    for view, part in zip(views, _parts(tensor), strict=True):
        view.copy_(part, non_blocking=True)


def _form(tensor: SavedTensor) -> Hashable:
    """Return the properties that decide how a tensor is cut into parts."""
    if isinstance(tensor, DerivedTensor):
        return tensor.dtype, tensor.shape, tensor.device
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.device


def _parts(tensor: SavedTensor) -> Iterator[torch.Tensor]:
    return devices.slices_of(tensor, _PART // tensor.dtype.itemsize)


def _aligned(size: int) -> int:
    padding = -size % _ALIGNMENT
    return size + padding
