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

PAGE = 4096
# A deep queue: a disk that completes its requests in batches would idle while a short one is refilled.
DISK_CHUNK, DISK_WORKERS = 8 << 20, 8
_MADV_WIPEONFORK = 18
_HOLDS_THE_GIL = 1 << 16  # below this size a plain copy is cheaper than handing the GIL over
_spare: deque[memoryview] = deque(maxlen=DISK_WORKERS + 1)  # fresh pages cost more than the copy into them


def page_aligned(size: int) -> memoryview:
    memory = mmap.mmap(-1, max(size, PAGE), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        # Data loaders fork. Pages shared with a child would be copied at our next write, and are unsafe for direct I/O.
        with suppress(OSError):
            memory.madvise(_MADV_WIPEONFORK)
        with suppress(OSError):  # huge pages only make it faster
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


class Target(Protocol):
    chunk_size: int
    workers: int

    def put(self, number: int, buffer: memoryview, size: int) -> None:
        """Store the first `size` bytes of `buffer` as chunk `number`. Only the last chunk is short."""

    def finish(self, size: int) -> None: ...

    def abandon(self) -> None: ...


class Sink:
    """Use as a context manager: a clean exit makes the file durable, an error abandons it."""

    def __init__(self, target: Target) -> None:
        self.position = 0
        self._target = target
        self._buffers: list[memoryview] = []
        self._buffer = self._another_buffer()
        self._free: queue.SimpleQueue[memoryview] = queue.SimpleQueue()
        self._full: queue.SimpleQueue[tuple[int, memoryview] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._error: BaseException | None = None

    def write(self, data: bytes | memoryview) -> None:
        chunk_size, size = self._target.chunk_size, len(data)
        at = self.position % chunk_size
        if size < _HOLDS_THE_GIL and at + size < chunk_size:  # nearly every call, in a file of small tensors
            self._buffer[at : at + size] = data
            self.position += size
            return
        view = memoryview(data)
        while view:
            at = self.position % chunk_size
            size = min(len(view), chunk_size - at)
            np.frombuffer(self._buffer, np.uint8, size, at)[:] = np.frombuffer(view, np.uint8, size)
            view = view[size:]
            self.position += size
            if at + size == chunk_size:
                self._hand_over(self.position // chunk_size - 1)

    def _hand_over(self, number: int) -> None:
        if self._error:
            raise self._error
        self._full.put((number, self._buffer))
        if self._free.empty() and len(self._threads) < self._target.workers:
            thread = threading.Thread(target=self._work, name="layerzero-write", daemon=True)
            thread.start()
            self._threads.append(thread)
            self._buffer = self._another_buffer()
        else:
            self._buffer = self._free.get()

    def _another_buffer(self) -> memoryview:
        size = self._target.chunk_size
        try:
            buffer = _spare.pop() if size == DISK_CHUNK else page_aligned(size)
        except IndexError:
            buffer = page_aligned(size)
        self._buffers.append(buffer)
        return buffer

    def _work(self) -> None:
        while job := self._full.get():
            number, buffer = job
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
            if size or not number:
                self._target.put(number, self._buffer, size)
            self._target.finish(self.position)
        except BaseException:
            self._target.abandon()
            raise
        # Only now: after an error, a thread may still be writing from them.
        _spare.extend(buffer for buffer in self._buffers if len(buffer) == DISK_CHUNK)
