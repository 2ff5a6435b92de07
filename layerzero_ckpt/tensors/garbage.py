"""Keeping Python's garbage collector out of work that makes a few objects for each of many tensors."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Counted as survivors, such objects would set off one full collection after another.

    Not for code that reads tensors' bytes: the garbage of requests to S3 could grow without bound.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
