"""Matrices that are computed from stored tensors as they are read, a few rows at a time."""

from __future__ import annotations

import threading
from collections.abc import Callable

import torch

from layerzero_ckpt.io.sink import page_aligned
from layerzero_ckpt.tensors.lazy import Extent, LazyTensor, StridedLazyTensor
from layerzero_ckpt.tensors.records import Record

Rows = Callable[[int, int], torch.Tensor]  # takes the first row and the number of rows

_STEP_ELEMENTS = 1 << 18  # computed at once; the temporaries are in fp32


def computed(name: str, dtype: torch.dtype, shape: tuple[int, ...], rows: Rows) -> LazyTensor:
    """Return a matrix whose rows come from a function. To the reader it is a record like any other."""
    row_count, columns = shape
    source = _ComputedBytes(name, dtype, columns, rows)
    record = Record(source, 0, row_count * columns * dtype.itemsize, crcs=None)  # its inputs are verified
    return StridedLazyTensor(Extent(record, 0, dtype), shape)


class _ComputedBytes:
    def __init__(self, name: str, dtype: torch.dtype, columns: int, rows: Rows) -> None:
        self.path = f"{name} (computed)"
        self._dtype = dtype
        self._columns = columns
        self._row_bytes = columns * dtype.itemsize
        self._rows = rows
        self._one_at_a_time = threading.Lock()  # which bounds the memory; torch has threads of its own

    def __str__(self) -> str:
        return self.path

    def read(self, offset: int, size: int, scratch: memoryview | None = None, /) -> memoryview:
        first, skipped = divmod(offset, self._row_bytes)
        count = -(-(skipped + size) // self._row_bytes)
        values = page_aligned(count * self._row_bytes)  # mapped memory goes back at once, where malloc's would pile up
        rows = torch.frombuffer(values, dtype=self._dtype, count=count * self._columns).view(count, self._columns)
        step = max(1, _STEP_ELEMENTS // self._columns)
        with self._one_at_a_time:
            for start in range(0, count, step):
                rows[start : start + step] = self._rows(first + start, min(step, count - start))
        return values[skipped : skipped + size]
