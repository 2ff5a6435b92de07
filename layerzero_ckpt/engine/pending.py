"""Work in a background thread that is finished before the process exits."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable

from ..errors import log

_unseen: set[PendingSave] = set()


class Background:
    """A thread that can be waited for again after Ctrl-C. Before Python 3.13, that ends Thread.join for good."""

    def __init__(self, name: str, work: Callable[[], None]) -> None:
        self.ended = threading.Event()
        threading.Thread(target=self._run, args=(work,), name=name).start()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        finally:
            self.ended.set()


class PendingSave:
    """A background save. `result()` waits until it is durable and gives its folder, or raises its error."""

    def __init__(self, work: Callable[[], str]) -> None:
        self._outcome: str | BaseException = ""
        self._work: Callable[[], str] | None = work
        self.seen = False  # whether the caller has been told the outcome
        self._ended = Background("layerzero-save", self._run).ended
        _unseen.add(self)

    def _run(self) -> None:
        work, self._work = self._work, None
        try:
            assert work
            self._outcome = work()
            _unseen.discard(self)
        except BaseException as error:
            self._outcome = error

    def done(self) -> bool:
        return self._ended.is_set()

    def result(self, timeout: float | None = None) -> str:
        if not self._ended.wait(timeout):
            raise TimeoutError("The save is still being written.")
        self.seen = True
        _unseen.discard(self)
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome


def _drain() -> None:
    for pending in list(_unseen):
        try:
            pending.result()
        except Exception as error:
            log.error("The last background save failed: %s", error)
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)  # the only way left to keep the job from reporting success


# Unlike atexit, this runs while threads can still be started, and in multiprocessing's children too.
threading._register_atexit(_drain)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_unseen.clear)
