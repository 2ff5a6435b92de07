"""Connections for a checkpoint's bytes: a gloo group of two ranks for each, apart from all of the training's groups."""

from __future__ import annotations

import datetime
import json
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.distributed import ProcessGroupGloo, Store  # type: ignore[attr-defined]  # not in __all__

from layerzero_ckpt.cluster import rendezvous
from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.cluster.failures import Interrupted

_CONNECT_SECONDS = 300
_NOTE_BYTES = 4096
_TAG = 0
_WATCH_SECONDS = 0.1
_WIND_DOWN_SECONDS = 2
_REMEDY = "If both ranks are alive, set GLOO_SOCKET_IFNAME to a network interface on which the nodes reach each other."


class Channel:
    """One end of a connection between two ranks. Both make theirs at about the same time. One thread uses each.

    Args:
        coordinator: The ranks of the job.
        name: The same at both ends, and never used before.
        peer: The rank at the other end.
        cancelled: Ends the wait for the peer.

    Raises:
        Interrupted: The peer cannot be reached, in any method. The peer's own error, if it has one, says more.
    """

    def __init__(self, coordinator: Coordinator, name: str, peer: int, cancelled: threading.Event) -> None:
        assert coordinator.store is not None, "a single process has no peers"
        self._peer = peer
        self._other_end = int(peer > coordinator.rank)
        self._timeout = datetime.timedelta(seconds=coordinator.timeout)
        self._store = _PollingStore(coordinator.store, name, cancelled)  # gloo does not keep the Python object alive
        with self._naming_the_peer():
            limit = datetime.timedelta(seconds=_CONNECT_SECONDS)
            self._group: Any = ProcessGroupGloo(self._store, 1 - self._other_end, 2, limit)

    def send(self, data: memoryview) -> None:
        """Send these bytes, which lie in writable memory."""
        with self._naming_the_peer():
            self._group.send([torch.frombuffer(data, dtype=torch.uint8)], self._other_end, _TAG).wait(self._timeout)

    def receive_into(self, buffer: memoryview) -> None:
        """Fill the buffer with what one `send` of the same size has sent."""
        with self._naming_the_peer():
            self._group.recv([torch.frombuffer(buffer, dtype=torch.uint8)], self._other_end, _TAG).wait(self._timeout)

    def send_note(self, value: object) -> None:
        """Send a small JSON value."""
        text = json.dumps(value).encode()
        assert len(text) <= _NOTE_BYTES
        self.send(memoryview(bytearray(text.ljust(_NOTE_BYTES))))

    def receive_note(self) -> Any:
        """What `send_note` has sent."""
        text = bytearray(_NOTE_BYTES)
        self.receive_into(memoryview(text))
        return json.loads(text)

    @contextmanager
    def _naming_the_peer(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise Interrupted(f"the connection to rank {self._peer} has failed: {cause}", remedy=_REMEDY) from None


class _PollingStore(Store):
    """A part of the job's store, for gloo. It never blocks in that store, which would stop all other threads there."""

    def __init__(self, store: rendezvous.Store, prefix: str, cancelled: threading.Event) -> None:
        super().__init__()
        self._store = store
        self._prefix = prefix
        self._cancelled = cancelled

    def set(self, key: str, value: str | bytes) -> None:
        data = value.encode() if isinstance(value, str) else value
        self._store.set(f"{self._prefix}/{key}", data.hex())
        self._store.add(f"{self._prefix}/{key}/ready", 1)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return bytes.fromhex(self._store.get(f"{self._prefix}/{key}").decode())

    def add(self, key: str, value: int) -> int:
        return self._store.add(f"{self._prefix}/{key}", value)

    def check(self, keys: list[str]) -> bool:
        return all(self._store.add(f"{self._prefix}/{key}/ready", 0) for key in keys)

    def wait(self, keys: list[str], timeout: datetime.timedelta | None = None) -> None:
        deadline = time.monotonic() + _CONNECT_SECONDS
        pause = 0.001
        while not self.check(keys):
            if self._cancelled.wait(pause) or time.monotonic() > deadline:
                raise RuntimeError("it does not answer")
            pause = min(1.5 * pause, 0.25)


def run_watched(coordinator: Coordinator, tasks: Sequence[Callable[[], None]], cancelled: threading.Event) -> None:
    """Within a step: run each task in a thread, while this one shows the other ranks that it is alive.

    On an error, here or on another rank, `cancelled` is set. A task that waits for a frozen peer is left behind.
    """
    outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def run(task: Callable[[], None]) -> None:
        try:
            task()
        except Exception as error:
            outcomes.put(error.with_traceback(None))  # its frames would keep the channel open, and the peer waiting
        else:
            outcomes.put(None)

    threads = [threading.Thread(target=run, args=(task,), name="layerzero-peer", daemon=True) for task in tasks]
    try:
        for thread in threads:
            thread.start()
        running = len(threads)
        while running:
            coordinator.check()
            with suppress(queue.Empty):
                error = outcomes.get(timeout=_WATCH_SECONDS)
                if error:
                    raise error
                running -= 1
    except BaseException:
        cancelled.set()
        raise
    finally:
        wind_down(threads)


def wind_down(threads: Sequence[threading.Thread]) -> None:
    """Wait for threads that are about to end, unless a peer holds them up."""
    deadline = time.monotonic() + _WIND_DOWN_SECONDS
    for thread in threads:
        if thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0))
