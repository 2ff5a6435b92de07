"""Work in a background thread that is finished before the process exits."""

from __future__ import annotations

import functools
import os
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from layerzero_ckpt import threads
from layerzero_ckpt.messages import log

_unseen: set[PendingSave] = set()  # those that are running, or have failed with nobody told


class BackgroundThread:
    """A thread that can be waited for again after Ctrl-C, and by a signal handler that has interrupted a wait.

    Before Python 3.13, Ctrl-C ends Thread.join for good. An Event has a lock, which the handler might find taken.
    """

    def __init__(self, name: str, work: Callable[[], None]) -> None:
        self._has_ended = False
        self._token: queue.SimpleQueue[None] = queue.SimpleQueue()  # comes at the end; each waiter passes it on
        threads.start(name, functools.partial(self._run, work))

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the work to end. Return false if the time ran out."""
        if not self._has_ended:
            with suppress(queue.Empty):
                self._token.put(self._token.get(timeout=None if timeout is None else max(timeout, 0)))
        return self._has_ended

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        finally:
            self._has_ended = True
            self._token.put(None)


class PendingSave:
    """A background save. If it fails and nobody asks for its result, the process ends with status 1.

    Attributes:
        seen: Whether `result` has returned the folder or raised the save's error.
    """

    def __init__(self, work: Callable[[], str]) -> None:
        self.seen = False
        self._outcome: str | BaseException = ""
        self._work = [work]  # taken out by the thread, so that what it holds is freed when it ends
        _unseen.add(self)
        try:
            self._thread = BackgroundThread("layerzero-save", self._run)
        except RuntimeError:  # no thread could be started, and the caller hears of it now
            _unseen.discard(self)
            raise

    def done(self) -> bool:
        """Return whether the save has ended, well or badly."""
        return self._thread.wait(0)

    def wait(self) -> None:
        """Wait until the save has ended, and leave its outcome for `result`."""
        self._thread.wait()

    def result(self, timeout: float | None = None) -> str:
        """Wait until the save is durable.

        Args:
            timeout: The most seconds to wait. By default there is no limit.

        Returns:
            The checkpoint's folder.

        Raises:
            TimeoutError: The time ran out. The save goes on.
            CheckpointError: The save has failed. Every rank gets the same error.
        """
        if not self._thread.wait(timeout):
            raise TimeoutError("The save is still being written.")
        self.seen = True
        _unseen.discard(self)
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    def _run(self) -> None:
        work = self._work.pop()
        try:
            self._outcome = work()
            _unseen.discard(self)
        except BaseException as error:
            self._outcome = error


def _wait_for_unseen() -> None:
    for pending in list(_unseen):
        try:
            pending.result()
        except Exception as error:
            log.error("The last background save failed: %s", error)
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)  # the only way left to keep the job from reporting success


# Unlike atexit, this runs while threads can still be started, and in multiprocessing's children too.
threading._register_atexit(_wait_for_unseen)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_unseen.clear)
