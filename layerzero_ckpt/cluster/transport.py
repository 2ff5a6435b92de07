"""Connect the ranks of a job over TCP: each to rank 0 for messages, and any two for the bytes of a file.

One thread runs an asyncio loop, which admits all connections and moves all messages. So an interrupt in the caller
never leaves half a message on the wire, and a frozen rank blocks no send. A connection for bytes is handed to the
thread that uses it: see `channels.py`.

The loop works on plain sockets. An asyncio stream would copy a large answer once for each rank, and would drop what a
rank had sent as soon as a write to that rank fails.
"""

from __future__ import annotations

import asyncio
import os
import queue
import socket
import struct
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from layerzero_ckpt import threads
from layerzero_ckpt.cluster import rendezvous
from layerzero_ckpt.cluster.rendezvous import GREETING, Listener, Notice, Store
from layerzero_ckpt.messages import log

_LANES = 2
_HEADER = struct.Struct("<QB")  # a message's length and its lane
_READ_BYTES = 1 << 16
_SPARE_GREETINGS = 128  # connections that have not yet shown the secret, beyond one for each rank

_transports: weakref.WeakSet[Transport] = weakref.WeakSet()


class Inbox:
    """Hold the messages that have come on one lane.

    Attributes:
        messages: Each with its sender, in order. None in place of a message says that the connection has ended.
    """

    def __init__(self) -> None:
        self.messages: deque[tuple[int, bytes | None]] = deque()
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe under a signal handler

    def wake(self) -> None:
        """End the current or the next `wait`."""
        if self._news.empty():
            self._news.put(None)

    def wait(self, seconds: float) -> None:
        """Wait until a message may have come or gone."""
        with suppress(queue.Empty):
            self._news.get(timeout=seconds)


@dataclass(eq=False)
class _Connection:
    """Hold the buffers of a connection for messages."""

    socket: socket.socket
    rank: int
    received: bytearray = field(default_factory=bytearray)
    unsent: deque[memoryview] = field(default_factory=deque)


class Transport:
    """Own one rank's connections. All ranks make one at about the same time.

    Args:
        store: Where the ranks leave their addresses.
        rank: This process's rank.
        size: The number of ranks.
        while_waiting: Called now and then until rank 0 answers. It may raise to end the wait.

    Attributes:
        inboxes: One for each lane. Lanes share the connections, and each can be used by another thread.
    """

    def __init__(self, store: Store, rank: int, size: int, while_waiting: Callable[[], None]) -> None:
        self.inboxes = [Inbox() for _ in range(_LANES)]
        self._store = store
        self._rank = rank
        self._size = size
        self._outbox: deque[tuple[Sequence[int], bytes]] = deque()
        self._notices: dict[int, Notice] = {}  # of the peers that this rank has called
        self._callers: dict[bytes, queue.SimpleQueue[tuple[int, socket.socket] | None]] = {}  # by topic
        self._peer_listener: Listener | None = None
        self._is_closed = False
        # Only the loop's thread changes these four.
        self._connections: dict[int, _Connection] = {}  # by rank, also after their end
        self._backlogged: set[_Connection] = set()
        self._greetings: list[asyncio.Task[None]] = []
        self._sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()

        if rank == 0:
            listener = rendezvous.host(store, size)
            self._job = listener.notice.reply
            self._route = None
            self._loop = asyncio.SelectorEventLoop()
            self._loop.call_soon(self._start_accepting, listener)
        else:
            connection, notice = rendezvous.join(store, rank, while_waiting)
            self._job = notice.reply
            self._route = connection.getsockname()[0]
            self._loop = asyncio.SelectorEventLoop()
            self._loop.call_soon(self._start_reading, 0, connection)
        self._loop.set_exception_handler(_stop_on_error)
        _transports.add(self)
        self._thread = threads.start("layerzero-transport", self._run_loop, daemon=True)

    @property
    def is_sending(self) -> bool:
        """Tell whether some message has not yet been handed to the kernel."""
        return not self._is_closed and bool(self._outbox or self._backlogged)

    def send(self, lane: int, ranks: Sequence[int], message: bytes) -> None:
        """Queue a message for each of these ranks. One for a rank that is not connected is dropped."""
        self._outbox.append((ranks, _HEADER.pack(len(message), lane) + message))
        self._call_in_loop(self._send_queued)

    def listen_for_peers(self) -> None:
        """Let any rank connect to this one, from now on."""
        if self._peer_listener is None:
            self._peer_listener = rendezvous.listen(self._store, self._key_of(self._rank), self._size, self._route)
            self._call_in_loop(self._start_accepting, self._peer_listener)

    def call_peer(self, rank: int, topic: bytes) -> socket.socket | None:
        """Connect to a rank, or return None if it does not listen yet. The errors are those of `rendezvous.dial`."""
        notice = self._notices.get(rank) or rendezvous.read_notice(self._store, self._key_of(rank))
        if notice is None:
            return None
        self._notices[rank] = notice
        return rendezvous.dial(notice, self._rank, topic)

    def callers(self, topic: bytes) -> queue.SimpleQueue[tuple[int, socket.socket] | None]:
        """Return the queue of the ranks that have called with this topic, each with its connection."""
        return self._callers.setdefault(topic, queue.SimpleQueue())

    def end_topic(self, topic: bytes) -> None:
        """Close a topic's connections that nobody has taken, and put None into its queue."""
        callers = self._callers.pop(topic, queue.SimpleQueue())
        with suppress(queue.Empty):
            while caller := callers.get_nowait():
                caller[1].close()
        callers.put(None)

    def close(self) -> None:
        """End the connections and the thread."""
        if self._is_closed:
            return
        self._call_in_loop(self._loop.stop)
        self._is_closed = True
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def disown(self) -> None:
        """Keep a forked child from using its parent's loop."""
        self._is_closed = True

    def _key_of(self, rank: int) -> str:
        return f"peers/{self._job}/{rank}"  # the store may outlive a restart of the job

    def _call_in_loop(self, function: Callable[..., None], *arguments: object) -> None:
        if not self._is_closed:
            with suppress(RuntimeError):  # the loop has just closed
                self._loop.call_soon_threadsafe(function, *arguments)

    # All that follows runs in the loop's thread.

    def _run_loop(self) -> None:
        try:
            self._loop.run_forever()
            for greeting in self._greetings:
                greeting.cancel()
            if self._greetings:
                self._loop.run_until_complete(asyncio.wait(self._greetings))
        finally:
            self._is_closed = True
            self._loop.close()
            for each in list(self._sockets):
                each.close()
            for topic in list(self._callers):
                self.end_topic(topic)
            peers = range(1, self._size) if self._rank == 0 else [0]
            for rank in peers:
                self._report_end(rank)

    def _start_accepting(self, listener: Listener) -> None:
        for server in listener.sockets:
            self._sockets.add(server)
            server.setblocking(False)
            self._loop.add_reader(server, self._accept, listener, server)

    def _accept(self, listener: Listener, server: socket.socket) -> None:
        try:
            connection, _ = server.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # out of file descriptors: the caller stays in the backlog, and the other connections go on
            time.sleep(0.01)
            return
        if len(self._greetings) >= self._size + _SPARE_GREETINGS:
            self._greetings[0].cancel()  # or connections that send nothing would use up the file descriptors
        greeting = self._loop.create_task(self._admit(listener, connection))
        self._greetings.append(greeting)
        greeting.add_done_callback(self._greetings.remove)

    async def _admit(self, listener: Listener, connection: socket.socket) -> None:
        """Take a connection into use if it shows the listener's secret. Nothing else is read from it before."""
        try:
            rendezvous.prepare(connection)
            connection.setblocking(False)
            rank, topic = listener.check(await self._receive_exactly(connection, GREETING.size))
            await self._loop.sock_sendall(connection, bytes.fromhex(listener.notice.reply))
            await self._receive_exactly(connection, 1)  # until it confirms, the caller may give up and try again
        except (OSError, asyncio.CancelledError):
            connection.close()
            return
        if listener is self._peer_listener:
            self.callers(topic).put((rank, connection))
        elif 0 < rank < self._size and rank not in self._connections:
            self._start_reading(rank, connection)
            if len(self._connections) == self._size - 1:
                for server in listener.sockets:
                    self._close_socket(server)
        else:
            connection.close()

    async def _receive_exactly(self, connection: socket.socket, size: int) -> bytes:
        data = b""
        while len(data) < size:
            more = await self._loop.sock_recv(connection, size - len(data))
            if not more:
                raise ConnectionError("the caller has hung up")
            data += more
        return data

    def _start_reading(self, rank: int, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._sockets.add(connection)
        self._connections[rank] = _Connection(connection, rank)
        self._loop.add_reader(connection, self._read, self._connections[rank])

    def _read(self, connection: _Connection) -> None:
        try:
            data = connection.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._close_socket(connection.socket)
            self._backlogged.discard(connection)
            self._report_end(connection.rank)
            return
        received = connection.received
        received += data
        while len(received) >= _HEADER.size:
            length, lane = _HEADER.unpack_from(received)
            end = _HEADER.size + length
            if len(received) < end:
                return
            self.inboxes[lane].messages.append((connection.rank, bytes(received[_HEADER.size : end])))
            self.inboxes[lane].wake()
            del received[:end]

    def _send_queued(self) -> None:
        while self._outbox:
            ranks, message = self._outbox[0]
            for rank in ranks:
                if connection := self._connections.get(rank):
                    connection.unsent.append(memoryview(message))
                    self._write(connection)
            self._outbox.popleft()  # only now, or `is_sending` would be false in between
        self._report_sent()

    def _write(self, connection: _Connection) -> None:
        unsent = connection.unsent
        try:
            while unsent:
                sent = connection.socket.send(unsent[0], socket.MSG_NOSIGNAL)
                unsent[0] = unsent[0][sent:]
                if not unsent[0]:
                    unsent.popleft()
        except BlockingIOError:
            pass
        except OSError:  # the end is reported by `_read`, after all that the other side had sent
            unsent.clear()
        if unsent and connection not in self._backlogged:
            self._backlogged.add(connection)
            self._loop.add_writer(connection.socket, self._write, connection)
        elif not unsent and connection in self._backlogged:
            self._backlogged.remove(connection)
            self._loop.remove_writer(connection.socket)
            self._report_sent()

    def _close_socket(self, old: socket.socket) -> None:
        self._loop.remove_reader(old)
        self._loop.remove_writer(old)
        old.close()

    def _report_sent(self) -> None:
        if self._rank == 0:  # no other rank waits for its messages to leave
            for inbox in self.inboxes:
                inbox.wake()

    def _report_end(self, rank: int) -> None:
        for inbox in self.inboxes:
            inbox.messages.append((rank, None))
            inbox.wake()


def _stop_on_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    log.error("The connections to the other ranks have failed.", exc_info=context.get("exception"))
    loop.stop()


def _disown_in_fork() -> None:
    for transport in _transports:
        transport.disown()


os.register_at_fork(after_in_child=_disown_in_fork)
