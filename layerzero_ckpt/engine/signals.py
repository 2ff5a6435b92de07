"""Holding back the job's signal handlers, so that none runs in the middle of a save."""

from __future__ import annotations

import ctypes
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from layerzero_ckpt.messages import log

# Those by which a terminal or a scheduler ends a job, or warns it.
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)

_Handler = Callable[[int, FrameType | None], object]
_SIGACTION_BYTES = 256  # room for a struct sigaction, which is only handed back

_libc = ctypes.CDLL(None)


@contextmanager
def handlers_held_back() -> Iterator[None]:
    """Defer Python's handlers of the job-ending signals until the block has ended. A second Ctrl-C does not wait.

    A signal without such a handler ends the process as ever.
    """
    if threading.current_thread() is not threading.main_thread():  # handlers run only there
        yield
        return
    handlers: dict[int, _Handler] = {}
    actions: dict[int, ctypes.Array[ctypes.c_char]] = {}
    caught: dict[int, FrameType | None] = {}
    is_holding = True

    def hold(number: int, frame: FrameType | None) -> None:
        if is_holding and not (number == signal.SIGINT and number in caught):
            caught[number] = frame
            return
        caught.pop(number, None)
        handlers[number](number, frame)

    try:
        for number in _ENDING_SIGNALS:
            handler = signal.getsignal(number)
            if callable(handler):
                actions[number] = ctypes.create_string_buffer(_SIGACTION_BYTES)
                _libc.sigaction(number, None, actions[number])
                handlers[number] = handler
                signal.signal(number, hold)
        yield
    finally:
        is_holding = False
        for restored, handler in handlers.items():
            if signal.getsignal(restored) is hold:
                signal.signal(restored, handler)
                # Python knows nothing of a handler in C that was put before its own, such as faulthandler's.
                _libc.sigaction(restored, actions[restored], None)
        with ExitStack() as each_even_after_an_error:
            for held, frame in reversed(caught.items()):
                log.info("The handler of %s has waited for the save.", signal.Signals(held).name)
                each_even_after_an_error.callback(handlers[held], held, frame)
