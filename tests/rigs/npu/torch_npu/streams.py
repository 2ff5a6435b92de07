"""Streams on which work waits for as long as it legally can, and the counts of what would cost time."""

from __future__ import annotations

import ctypes
import itertools
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterable

import torch
from torch_npu.library import native

DEVICES = 2
_BACKGROUND_WAIT_SECONDS = 0.2  # so that the main thread gets ahead of a thread that waits for a stream
lock = threading.RLock()
counts: Counter[str] = Counter()

Clock = dict[int, int]  # by stream: how many of its tasks come before some point


class Stream:
    """A queue of tasks. Nothing runs until something that must come after it has to."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.tasks: deque[Callable[[], object]] = deque()
        self.done = 0
        self.clock: Clock = {number: 0}  # what the next task will come after
        self.last_use: dict[int, tuple[int, torch.UntypedStorage]] = {}  # by address

    def submit(self, task: Callable[[], object], memory: Iterable[torch.Tensor] = ()) -> None:
        _spoil_freed_blocks()
        self.tasks.append(task)
        self.clock[self.number] += 1
        for tensor in memory:
            storage = tensor.untyped_storage()
            self.last_use[storage.data_ptr()] = self.clock[self.number], storage

    def wait(self, event: Clock) -> None:
        self.submit(lambda: reach(event))
        for number, count in event.items():
            self.clock[number] = max(count, self.clock.get(number, 0))

    def catch_up(self, memory: Iterable[torch.Tensor]) -> None:
        """Runs what an operator on this memory depends on. Other streams' work counts only if this one waits for it."""
        for address in {tensor.untyped_storage().data_ptr() for tensor in memory}:
            uses = {number: _streams[number].last_use.get(address, (0,))[0] for number in self.clock}
            reach({number: min(use, self.clock[number]) for number, use in uses.items()})

    def run_until(self, count: int) -> None:
        if self.done >= count:
            return
        _spoil_freed_blocks()
        with torch.inference_mode():
            while self.done < count:
                self.done += 1
                self.tasks.popleft()()
        if not self.tasks:
            self.last_use.clear()


_streams: dict[int, Stream] = {}
_events: dict[int, Clock] = {}
_event_numbers = itertools.count(1)


def _stream(number: int) -> Stream:
    return _streams.get(number) or _streams.setdefault(number, Stream(number))


def current(device: torch.device) -> Stream:
    return _stream(native.npu_current_stream(device.index))


def reach(clock: Clock) -> None:
    for number, count in list(clock.items()):
        _streams[number].run_until(count)


def _spoil_freed_blocks() -> None:
    """An allocator gives a freed block to its own stream at once, even if another stream has yet to use it."""
    address, owner = ctypes.c_long(), ctypes.c_long()
    while native.npu_next_freed(ctypes.byref(address), ctypes.byref(owner)):
        for stream in list(_streams.values()):
            use, storage = stream.last_use.get(address.value, (0, None))
            if use > max(stream.done, _stream(owner.value).clock.get(stream.number, 0)):
                storage.fill_(0xFF)


_RECORD, _WAIT, _IS_DONE, _SYNC_EVENT, _SYNC_STREAM, _SYNC_DEVICE, _DRAIN = range(7)


@ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_int, ctypes.c_long, ctypes.c_long)
def answer(request: int, number: int, event: int) -> int:
    """Serves the device guard, and so `torch.Stream`, `torch.Event` and autograd."""
    if request in (_SYNC_EVENT, _SYNC_STREAM) and threading.current_thread() is not threading.main_thread():
        time.sleep(_BACKGROUND_WAIT_SECONDS)
    try:
        return _answer(request, number, event)
    except Exception:
        traceback.print_exc()
        return -1


def _answer(request: int, number: int, event: int) -> int:
    with lock:
        stream = _stream(number)
        if request == _RECORD:
            event = event or next(_event_numbers)
            _events[event] = dict(stream.clock)
            return event
        clock = _events[event] if event else stream.clock
        if request == _IS_DONE:
            is_done = all(_streams[each].done >= count for each, count in clock.items())
            reach(clock)  # so that a loop that polls ends
            return is_done
        if request == _WAIT:
            stream.wait(clock if event else {})
            return 0
        if request == _SYNC_DEVICE:  # newer streams last: their copies then see all that could come before them
            clock = {each: _streams[each].clock[each] for each in sorted(_streams) if each % DEVICES == number}
        if request != _DRAIN:
            counts["device syncs" if request == _SYNC_DEVICE else "stream syncs"] += 1
        reach(clock)
        return 0
