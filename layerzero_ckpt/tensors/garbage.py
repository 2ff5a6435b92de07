"""Keeping Python's garbage collector out of work that makes a few objects for each of many tensors."""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause the garbage collector, which would otherwise make one full collection after another.

    Not for code that reads tensors' bytes: the garbage of requests to S3 could grow without bound.
    It acts only in the main thread: the switch is the whole process's, and the job may set it, or fork, meanwhile.
    """
    if threading.current_thread() is not threading.main_thread() or not gc.isenabled():
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
