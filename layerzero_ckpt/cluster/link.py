"""Messages between rank 0 and each other rank, over one TCP connection each.

A thread does all reading and writing, so an interrupt in the caller never leaves half a message on the wire.
"""

from __future__ import annotations

import os
import queue
import selectors
import socket
import struct
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from layerzero_ckpt.cluster.rendezvous import GREETING, Host
from layerzero_ckpt.messages import log

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 1 << 18
_IDLE_SECONDS = 240

_links: weakref.WeakSet[Link] = weakref.WeakSet()


@dataclass(eq=False)
class _Connection:
    socket: socket.socket
    rank: int | None = None  # None until its greeting has been accepted
    is_confirmed: bool = False  # whether the other side has accepted ours
    received: bytearray = field(default_factory=bytearray)
    unsent: deque[memoryview] = field(default_factory=deque)


class Link:
    """One rank's connections. Rank 0 passes its `Host`, and any other rank its connection to rank 0.

    Attributes:
        inbox: Each message with its sender, in order. None in place of a message says that the connection has ended.
    """

    def __init__(self, way: Host | socket.socket, size: int) -> None:
        self.inbox: deque[tuple[int, bytes | None]] = deque()
        self._size = size
        self._host = way if isinstance(way, Host) else None
        self._outbox: deque[tuple[int, bytes]] = deque()
        self._connections: dict[int, _Connection] = {}  # by rank, also after their end
        self._backlogged: set[_Connection] = set()
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe under a signal handler
        self._is_closed = False
        self._selector = selectors.DefaultSelector()
        self._bell, self._bell_push = socket.socketpair()
        self._bell_push.setblocking(False)
        self._sockets = {self._bell_push}
        self._watch(self._bell, None)
        if isinstance(way, Host):
            for listener in way.listeners:
                self._watch(listener, None)
        else:
            self._connections[0] = _Connection(way, rank=0, is_confirmed=True)
            self._watch(way, self._connections[0])
        _links.add(self)
        self._thread = threading.Thread(target=self._serve, name="layerzero-link", daemon=True)
        self._thread.start()

    @property
    def is_sending(self) -> bool:
        """Whether some message has not yet been handed to the kernel."""
        return not self._is_closed and bool(self._outbox or self._backlogged)

    def send(self, messages: Iterable[tuple[int, bytes]]) -> None:
        """Queue each message for its rank. One for a rank that is not connected is dropped."""
        self._outbox.extend(messages)
        self._ring()

    def wait(self, seconds: float) -> None:
        """Wait until a message may have come or gone."""
        with suppress(queue.Empty):
            self._news.get(timeout=seconds)

    def close(self) -> None:
        """End the connections and the thread."""
        if not self._is_closed:
            self._is_closed = True
            self._ring()
            if threading.current_thread() is not self._thread:
                self._thread.join()

    def let_go(self) -> None:
        """Close this process's sockets. In a fork, they would hide the parent's death from the other ranks."""
        self._is_closed = True
        for each in list(self._sockets):
            each.close()
        self._selector.close()

    def _ring(self) -> None:
        with suppress(OSError):  # it has been rung already, or closed
            self._bell_push.send(b"\0")

    def _serve(self) -> None:
        try:
            while not self._is_closed:
                for key, events in self._selector.select():
                    self._attend(key, events)
                self._send_queued()
                if self._news.empty():
                    self._news.put(None)
        except Exception:
            log.exception("The connections to the other ranks have failed.")
        finally:
            self.let_go()
            self.inbox.extend((rank, None) for rank in (range(1, self._size) if self._host else [0]))
            self._news.put(None)

    def _attend(self, key: selectors.SelectorKey, events: int) -> None:
        assert isinstance(key.fileobj, socket.socket)
        if key.fileobj not in self._sockets:
            return
        if key.fileobj is self._bell:
            self._bell.recv(_READ_BYTES)
        elif key.data is None:
            with suppress(BlockingIOError, ConnectionError):
                accepted, _ = key.fileobj.accept()
                self._watch(accepted, _Connection(accepted))
        elif events & selectors.EVENT_READ:
            self._read(key.data)
        else:
            self._write(key.data)

    def _watch(self, new: socket.socket, connection: _Connection | None) -> None:
        new.setblocking(False)
        if connection:
            new.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            new.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # a firewall may drop what idles between saves
            if hasattr(socket, "TCP_KEEPIDLE"):
                new.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _IDLE_SECONDS)
        self._sockets.add(new)
        self._selector.register(new, selectors.EVENT_READ, connection)

    def _unwatch(self, old: socket.socket) -> None:
        self._selector.unregister(old)
        self._sockets.remove(old)
        old.close()

    def _read(self, connection: _Connection) -> None:
        try:
            data = connection.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._end(connection)
            return
        received = connection.received
        received += data
        if not connection.is_confirmed:
            self._admit(connection)
        while connection.is_confirmed and len(received) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
            if len(received) < end:
                return
            assert connection.rank is not None
            self.inbox.append((connection.rank, bytes(received[_LENGTH.size : end])))
            del received[:end]

    def _admit(self, connection: _Connection) -> None:
        """Nothing is taken from a connection before it has shown the job's secret."""
        assert self._host is not None
        received = connection.received
        if connection.rank is None and len(received) >= GREETING.size:
            rank = self._host.rank_of(bytes(received[: GREETING.size]))
            if rank is None or not 0 < rank < self._size or rank in self._connections:
                self._end(connection)
                return
            del received[: GREETING.size]
            connection.rank = rank
            connection.unsent.append(memoryview(self._host.reply))
            self._write(connection)
        if connection.rank is not None and received:
            del received[:1]
            connection.is_confirmed = True
            self._connections[connection.rank] = connection
            if len(self._connections) == self._size - 1:
                for listener in self._sockets.intersection(self._host.listeners):
                    self._unwatch(listener)

    def _end(self, connection: _Connection) -> None:
        self._unwatch(connection.socket)
        self._backlogged.discard(connection)
        if connection.is_confirmed and connection.rank is not None:
            self.inbox.append((connection.rank, None))

    def _send_queued(self) -> None:
        while self._outbox:
            rank, message = self._outbox[0]
            connection = self._connections.get(rank)
            if connection and connection.socket in self._sockets:
                connection.unsent += (memoryview(_LENGTH.pack(len(message))), memoryview(message))
                self._write(connection)
            self._outbox.popleft()  # only now, or `is_sending` would be false in between

    def _write(self, connection: _Connection) -> None:
        unsent = connection.unsent
        try:
            while unsent:
                sent = connection.socket.sendmsg(list(unsent)[:64], (), socket.MSG_NOSIGNAL)
                while unsent and sent >= len(unsent[0]):
                    sent -= len(unsent.popleft())
                if sent:
                    unsent[0] = unsent[0][sent:]
        except BlockingIOError:
            pass
        except OSError:  # the end is reported by `_read`, after all that the other side had sent
            unsent.clear()
        if unsent and connection not in self._backlogged:
            self._backlogged.add(connection)
            self._selector.modify(connection.socket, selectors.EVENT_READ | selectors.EVENT_WRITE, connection)
        elif not unsent and connection in self._backlogged:
            self._backlogged.remove(connection)
            self._selector.modify(connection.socket, selectors.EVENT_READ, connection)


def _let_go_in_fork() -> None:
    for link in list(_links):
        link.let_go()


os.register_at_fork(after_in_child=_let_go_in_fork)
