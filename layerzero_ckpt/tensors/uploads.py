"""Copies from the host to an accelerator: queued, from reused pinned memory, and small ones in batches."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import Any

import torch

from layerzero_ckpt.sharding.boxes import Box, flat_range
from layerzero_ckpt.tensors import devices
from optim_state import torch_private

_BUFFER_BYTES = 4 << 20  # also the most that one copy or batch needs on the device
_BUFFERS_KEPT = 16
_ALIGNMENT = 64
_idle_buffers: defaultdict[str, deque[torch.Tensor]] = defaultdict(lambda: deque(maxlen=_BUFFERS_KEPT))


class Uploader:
    """One thread's copies to one accelerator. It fills one buffer while the device still reads the other.

    A file is not read straight into pinned memory, since a driver's mapping may refuse direct I/O.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffer = self._another_buffer()
        self._used = 0
        self._in_flight: tuple[torch.Tensor, Any] | None = None  # the other buffer, and the event after its copies
        self._batch: list[torch.Tensor] = []  # small targets, whose values end at `_used`
        self._batch_start = 0

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Start to copy a host tensor into a target of its shape. The source may be overwritten at once."""
        itemsize = target.dtype.itemsize
        if target.nbytes > _BUFFER_BYTES:
            self._copy_in_parts(target, source, _BUFFER_BYTES // itemsize)
            return
        is_small = target.nbytes <= devices.SMALL_BYTES and target.is_contiguous()
        if not (is_small and self._batch and self._batch[0].dtype == target.dtype):
            self._send_batch()
            self._used += -self._used % _ALIGNMENT
        if self._used + target.nbytes > _BUFFER_BYTES:
            self._swap_buffers()

        start = self._used
        self._used += target.nbytes
        staged = self._buffer[start : self._used].view(target.dtype).view(target.shape)
        staged.copy_(source)
        if not is_small:
            target.copy_(staged, non_blocking=True)
            return
        if not self._batch:
            self._batch_start = start
        self._batch.append(target.view(-1))

    def finish(self) -> None:
        """Wait for all copies, and give the buffers back."""
        self._send_batch()
        devices.api(self._device.type).current_stream(self._device).synchronize()
        _idle_buffers[self._device.type].append(self._buffer)
        if self._in_flight:
            _idle_buffers[self._device.type].append(self._in_flight[0])

    def _copy_in_parts(self, target: torch.Tensor, source: torch.Tensor, elements: int) -> None:
        for start in range(0, target.numel(), elements):
            for box in flat_range(Box.whole(target.shape), start, min(start + elements, target.numel())):
                self.copy(target[box.slices()], source[box.slices()])

    def _send_batch(self) -> None:
        targets = self._batch
        self._batch = []
        if not targets:
            return
        staged = self._buffer[self._batch_start : self._used].view(targets[0].dtype)
        if len(targets) == 1:
            targets[0].copy_(staged, non_blocking=True)
            return
        values = torch.empty(staged.shape, dtype=staged.dtype, device=self._device)
        values.copy_(staged, non_blocking=True)
        torch_private.copy_each(targets, values.split([target.numel() for target in targets]))

    def _swap_buffers(self) -> None:
        self._send_batch()
        api = devices.api(self._device.type)
        copied = api.Event()
        copied.record(api.current_stream(self._device))
        other = self._in_flight
        self._in_flight = (self._buffer, copied)
        if other is None:
            self._buffer = self._another_buffer()
        else:
            self._buffer, other_copied = other
            other_copied.synchronize()
        self._used = 0

    def _another_buffer(self) -> torch.Tensor:
        try:
            return _idle_buffers[self._device.type].pop()
        except IndexError:
            return devices.host_buffer(_BUFFER_BYTES, pinned=True)
