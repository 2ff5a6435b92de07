"""Read files on other nodes' disks. Only the bytes that a rank asks for move, and its reader checks them."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import NamedTuple

from layerzero_ckpt.cluster.channels import Channel, ChannelGroup, start_thread, wind_down
from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint
from layerzero_ckpt.io.local import LocalPath
from layerzero_ckpt.io.locations import DirectoryEntry, Location
from layerzero_ckpt.tensors.read_plan import MAX_JOB_BYTES
from layerzero_ckpt.tensors.reader import scratch_buffer

_READS_AT_ONCE = 4  # bounds the memory of a rank that many others read from


class PeerFile(NamedTuple):
    """Describe a file on another node."""

    server: int  # the rank that reads it there
    size: int


class Exchange:
    """Serve this node's files of one save, and read those of other nodes. All ranks make one after the same collective.

    Args:
        coordinator: The ranks that load together.
        served: The files that other ranks may ask this one for, by name.
    """

    def __init__(self, coordinator: Coordinator, served: Mapping[str, Location]) -> None:
        self._served = served
        self._group = ChannelGroup(coordinator, accepts=bool(served))
        self._channels: dict[int, Channel] = {}  # by server
        self._locks: dict[int, threading.Lock] = {}  # one read at a time on each channel
        self._buffers = threading.Semaphore(_READS_AT_ONCE)
        self._tasks: list[Future[None]] = []
        if served:
            self._tasks.append(start_thread(self._accept_readers))

    def read(self, server: int, name: str, offset: int, buffer: memoryview) -> None:
        """Fill the buffer from a peer's file. Any thread may call this."""
        with self._locks.setdefault(server, threading.Lock()):
            channel = self._channels.pop(server, None) or self._group.connect(server)  # a broken one is not put back
            problem = None
            for start in range(0, len(buffer), MAX_JOB_BYTES):
                chunk = buffer[start : start + MAX_JOB_BYTES]
                channel.send_json([name, offset + start, len(chunk)])
                problem = channel.receive_json()
                if problem:
                    break
                channel.receive_into(chunk)
            self._channels[server] = channel
        if problem:
            raise CorruptCheckpoint(f"On the node of rank {server}: {problem}")

    def close(self) -> None:
        """Drop the connections. Call it once no rank reads any more."""
        self._group.close()
        wind_down(self._tasks)

    def _accept_readers(self) -> None:
        with suppress(CheckpointError):  # the exchange was closed
            while True:
                channel = self._group.accept()
                self._tasks.append(start_thread(functools.partial(self._serve, channel)))

    def _serve(self, channel: Channel) -> None:
        """Answer a reader until its connection ends. If that is a failure, the reader reports it."""
        with closing(channel), suppress(CheckpointError):
            while True:
                self._answer(channel, *channel.receive_json())

    def _answer(self, channel: Channel, name: str, offset: int, size: int) -> None:
        with self._buffers, scratch_buffer() as scratch:
            try:
                data = self._served[name].read(offset, size, scratch)
            except CheckpointError as error:
                channel.send_json(str(error))
                return
            channel.send_json(None)
            channel.send(data)


class SpreadPath(LocalPath):
    """Read a path on this node, but some of the files under it from peers. It is for reading only.

    Args:
        path: The path.
        exchange: Reads the peers' files.
        peer_files: Those, by the paths that they would have here.
    """

    def __init__(self, path: str, exchange: Exchange, peer_files: Mapping[str, PeerFile]) -> None:
        super().__init__(path)
        self._exchange = exchange
        self._peer_files = peer_files

    def at(self, path: str) -> SpreadPath:
        return SpreadPath(path, self._exchange, self._peer_files)

    def stat(self) -> DirectoryEntry | None:
        file = self._peer_files.get(self.path)
        return super().stat() if file is None else DirectoryEntry(is_folder=False, size=file.size)

    def read(self, offset: int, size: int, scratch: memoryview | None = None) -> memoryview:
        file = self._peer_files.get(self.path)
        if file is None:
            return super().read(offset, size, scratch)
        buffer = memoryview(bytearray(size)) if scratch is None else scratch[:size]
        self._exchange.read(file.server, self.name, offset, buffer)
        return buffer

    def _read_whole(self) -> bytes:
        file = self._peer_files.get(self.path)
        return super()._read_whole() if file is None else bytes(self.read(0, file.size))
