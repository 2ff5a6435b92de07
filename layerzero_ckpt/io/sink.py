"""A sequential writer that hands large aligned chunks to parallel threads."""

from __future__ import annotations

import mmap
import queue
import sys
import threading
from collections import deque
from contextlib import suppress
from types import TracebackType
from typing import Protocol

import numpy as np

from layerzero_ckpt import threads

PAGE = mmap.PAGESIZE  # up to 64 KiB on aarch64, where Lustre wants direct I/O in whole pages
# A deep queue: a disk that completes its requests in batches would idle while a short one is refilled.
DISK_CHUNK = 8 << 20
DISK_WORKERS = 8
_MADV_WIPEONFORK = 18
_SMALL_WRITE = 1 << 16  # below this size a plain copy is cheaper than handing the GIL over
_idle_buffers: deque[memoryview] = deque(maxlen=DISK_WORKERS + 1)  # fresh pages cost more than the copy into them


def page_aligned(size: int) -> memoryview:
    """Return a new buffer of at least `size` bytes that direct I/O can use."""
    memory = mmap.mmap(-1, max(size, PAGE), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        # Data loaders fork. Pages shared with a child would be copied at our next write, and are unsafe for direct I/O.
        with suppress(OSError):
            memory.madvise(_MADV_WIPEONFORK)
        with suppress(OSError):  # huge pages only make it faster
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def _reused_or_new_buffer(size: int) -> memoryview:
    if size == DISK_CHUNK:
        with suppress(IndexError):
            return _idle_buffers.pop()
    return page_aligned(size)


class ChunkTarget(Protocol):
    """A file that is being written, as a `Sink` needs it. Each kind of store has its own."""

    chunk_size: int
    workers: int  # how many threads may call `put` at once

    def put(self, number: int, buffer: memoryview, size: int) -> None:
        """Store the first `size` bytes of `buffer` as chunk `number`. Only the last chunk is short."""

    def finish(self, size: int) -> None:
        """Make the file, which has `size` bytes, durable."""

    def abandon(self) -> None:
        """Delete what was written. It never raises."""


class Sink:
    """The writer of one file. Use it as a context manager: a clean exit makes the file durable, an error deletes it.

    Attributes:
        position: The number of bytes written so far.
    """

    def __init__(self, target: ChunkTarget) -> None:
        self.position = 0
        self._target = target
        self._buffers: list[memoryview] = []
        self._buffer = self._another_buffer()
        self._free: queue.SimpleQueue[memoryview] = queue.SimpleQueue()
        self._full: queue.SimpleQueue[tuple[int, memoryview] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._error: BaseException | None = None

    def write(self, data: bytes | memoryview) -> None:
        """Append a copy of `data` to the file. Raise the error, if any, that storing an earlier chunk has met."""
        chunk_size = self._target.chunk_size
        start = self.position % chunk_size
        size = len(data)
        if size < _SMALL_WRITE and start + size < chunk_size:  # nearly every call, in a file of small tensors
            self._buffer[start : start + size] = data
            self.position += size
            return
        rest = memoryview(data)
        while rest:
            start = self.position % chunk_size
            size = min(len(rest), chunk_size - start)
            # NumPy releases the GIL while it copies.
            np.frombuffer(self._buffer, np.uint8, size, start)[:] = np.frombuffer(rest, np.uint8, size)
            rest = rest[size:]
            self.position += size
            if start + size == chunk_size:
                self._hand_over(self.position // chunk_size - 1)

    def _hand_over(self, number: int) -> None:
        """Queue the full buffer as chunk `number`, and take an empty one."""
        if self._error:
            raise self._error
        self._full.put((number, self._buffer))
        if self._free.empty() and len(self._threads) < self._target.workers:
            self._threads.append(threads.start("layerzero-write", self._work, daemon=True))
            self._buffer = self._another_buffer()
        else:
            self._buffer = self._free.get()

    def _another_buffer(self) -> memoryview:
        buffer = _reused_or_new_buffer(self._target.chunk_size)
        self._buffers.append(buffer)
        return buffer

    def _work(self) -> None:
        for number, buffer in iter(self._full.get, None):
            try:
                if not self._error:
                    self._target.put(number, buffer, self._target.chunk_size)
            except BaseException as error:
                self._error = error
            self._free.put(buffer)

    def __enter__(self) -> Sink:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._error = self._error or error
        try:
            for _ in self._threads:
                self._full.put(None)
            for thread in self._threads:
                thread.join()
            if self._error:
                raise self._error
            number, size = divmod(self.position, self._target.chunk_size)
            if size or number == 0:  # an empty file has one, empty chunk
                self._target.put(number, self._buffer, size)
            self._target.finish(self.position)
        except BaseException:
            self._target.abandon()
            raise
        # The buffers of a failed write are not reused, since a thread may still be writing from them.
        _idle_buffers.extend(buffer for buffer in self._buffers if len(buffer) == DISK_CHUNK)
