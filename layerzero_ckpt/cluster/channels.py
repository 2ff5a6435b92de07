"""Move a checkpoint's bytes between two ranks, over connections of the transport.

A channel blocks the thread that uses it. One system call then moves megabytes, without a copy and without the GIL,
which the training thread may hold for milliseconds at a time.
"""

from __future__ import annotations

import json
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from layerzero_ckpt import threads
from layerzero_ckpt.cluster import rendezvous
from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.cluster.failures import Interrupted

Result = TypeVar("Result")

_LENGTH = struct.Struct("<I")
_CONNECT_SECONDS = 300
_LONGEST_TIMEOUT = 1e9  # the kernel takes no infinity
_WATCH_SECONDS = 0.1
_WIND_DOWN_SECONDS = 2


class Channel:
    """Send and receive on one connection to a peer. One thread at a time uses it, and any thread may close it.

    Raises:
        Interrupted: The connection has failed, in any method. The peer's own error, if it has one, says more.
    """

    def __init__(self, connection: socket.socket, peer: int, timeout: float) -> None:
        self._socket = connection
        self._peer = peer
        self._in_use = threading.RLock()
        # With Python's own timeout, each call would move only what fits into the socket's buffer.
        connection.setblocking(True)
        seconds, fraction = divmod(min(timeout, _LONGEST_TIMEOUT), 1)
        limit = struct.pack("ll", int(seconds), int(fraction * 1e6))
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)

    def send(self, data: bytes | memoryview) -> None:
        """Send these bytes."""
        with self._in_use, _naming_the_peer(self._peer):
            self._socket.sendall(data, socket.MSG_NOSIGNAL)

    def receive_into(self, buffer: memoryview) -> None:
        """Fill the buffer with the next bytes."""
        with self._in_use, _naming_the_peer(self._peer):
            while buffer:
                count = self._socket.recv_into(buffer, 0, socket.MSG_WAITALL)
                if not count:
                    raise ConnectionError("it was closed")
                buffer = buffer[count:]

    def send_json(self, value: object) -> None:
        """Send a small value."""
        text = json.dumps(value).encode()
        self.send(_LENGTH.pack(len(text)) + text)

    def receive_json(self) -> Any:
        """Return the value that the peer has passed to `send_json`."""
        header = bytearray(_LENGTH.size)
        self.receive_into(memoryview(header))
        text = bytearray(_LENGTH.unpack(header)[0])
        self.receive_into(memoryview(text))
        return json.loads(text)

    def close(self) -> None:
        """End the connection, and wake a thread that is blocked on it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        with self._in_use:  # or that thread might use the descriptor after it has gone to another file
            self._socket.close()


class ChannelGroup:
    """Open the channels of one task, such as the copies of one save, and close them together.

    All ranks make their group in or after the same collective. A channel joins only groups that were made so.

    Args:
        coordinator: The ranks of the job.
        accepts: Whether peers will connect to this rank. Only then does it listen on a port.
    """

    def __init__(self, coordinator: Coordinator, *, accepts: bool) -> None:
        self._transport = coordinator.transport
        self._timeout = coordinator.timeout
        self._topic = coordinator.collective_id
        self._callers = self._transport.callers(self._topic)
        self._channels: list[Channel] = []
        self._is_closed = False
        rendezvous.raise_descriptor_limit(coordinator.size)
        if accepts:
            self._transport.listen_for_peers()

    def connect(self, peer: int) -> Channel:
        """Open a channel to a rank that accepts. Raise `Interrupted` if it cannot be reached."""
        deadline = time.monotonic() + min(_CONNECT_SECONDS, self._timeout)
        problem = "it does not answer"
        pause = 0.001
        with _naming_the_peer(peer):
            while not self._is_closed and time.monotonic() < deadline:
                try:
                    if connection := self._transport.call_peer(peer, self._topic):
                        return self._add(connection, peer)
                except TimeoutError as error:  # the peer may only be busy
                    problem = str(error)
                time.sleep(pause)
                pause = min(1.5 * pause, 0.25)
            raise ConnectionError(problem)

    def accept(self) -> Channel:
        """Wait for the next channel that a peer opens. Raise `Interrupted` once the group is closed."""
        caller = self._callers.get()
        if caller is None:
            self._callers.put(None)  # for the next thread that waits here
            raise Interrupted("another rank has reported a failure")
        peer, connection = caller
        return self._add(connection, peer)

    def close(self) -> None:
        """End all channels, and so wake each thread that waits for a peer."""
        self._is_closed = True
        self._transport.end_topic(self._topic)
        for channel in self._channels:
            channel.close()

    def _add(self, connection: socket.socket, peer: int) -> Channel:
        channel = Channel(connection, peer, self._timeout)
        self._channels.append(channel)
        if self._is_closed:
            channel.close()
        return channel


@contextmanager
def _naming_the_peer(peer: int) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # the job's store raises the second
        cause = str(error).partition("\n")[0]
        if isinstance(error, BlockingIOError):
            cause = "timed out"
        remedy = f"If both ranks are alive, check the network. {rendezvous.REMEDY}"
        raise Interrupted(f"the connection to rank {peer} has failed: {cause}", remedy=remedy) from None


def run_watched(
    coordinator: Coordinator, tasks: Sequence[Callable[[], Result]], channels: ChannelGroup | None = None
) -> list[Result]:
    """Run each task in a thread and return their results, while this thread shows the other ranks that it is alive.

    Call it within a collective. The channels are closed at the end, or at the first error here or on another rank.
    """
    started = []
    try:
        for task in tasks:
            started.append(start_thread(task))
        running = set(started)
        while running:
            coordinator.check()
            done, running = futures.wait(running, _WATCH_SECONDS, futures.FIRST_EXCEPTION)
            for future in done:
                future.result()
        return [future.result() for future in started]
    finally:
        if channels:
            channels.close()
        wind_down(started)


def start_thread(task: Callable[[], Result]) -> futures.Future[Result]:
    """Run a task in a daemon thread.

    A `ThreadPoolExecutor` would keep the process from ending while a disk hangs, and takes no task during the exit.
    """
    future: futures.Future[Result] = futures.Future()

    def run() -> None:
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)

    threads.start("layerzero-peer", run, daemon=True)
    return future


def wind_down(tasks: Sequence[futures.Future[Any]]) -> None:
    """Wait for tasks that are about to end, but leave behind one that hangs."""
    futures.wait(tasks, _WIND_DOWN_SECONDS)
