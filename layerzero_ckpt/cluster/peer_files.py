"""Reading files on other nodes' disks. Only the bytes that a rank asks for move, and its reader checks them."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from layerzero_ckpt.cluster.channels import Channel, wind_down
from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint
from layerzero_ckpt.io.local import LocalPath
from layerzero_ckpt.io.locations import DirectoryEntry, Location
from layerzero_ckpt.tensors.read_plan import MAX_JOB_BYTES
from layerzero_ckpt.tensors.reader import scratch_buffer

_READS_AT_ONCE = 4  # bounds the memory of a rank that many others read from
_POLLS_PER_SECOND = 5000  # of all ranks together, at the job's store
_MOST_ERROR_CHARACTERS = 300


class PeerFile(NamedTuple):
    """A file on another node."""

    server: int  # the rank that reads it there
    size: int


class Exchange:
    """One rank's part in the reading of one save: it serves its node's files, and connects to those whose it needs.

    Args:
        coordinator: The ranks that load together.
        name: The same on all ranks, and never used before.
        served: The files that other ranks may ask this one for, by name.
    """

    def __init__(self, coordinator: Coordinator, name: str, served: Mapping[str, Location]) -> None:
        assert coordinator.store is not None, "a single process has no peers"
        self._coordinator = coordinator
        self._store = coordinator.store
        self._name = name
        self._served = served
        self._closed = threading.Event()
        self._channels: dict[int, Channel] = {}  # by server
        self._turns: dict[int, threading.Lock] = defaultdict(threading.Lock)
        self._turns_lock = threading.Lock()
        self._buffers = threading.Semaphore(_READS_AT_ONCE)
        self._threads: list[threading.Thread] = []
        if served:
            self._start(threading.Thread(target=self._listen, name="layerzero-listen", daemon=True))

    def read(self, server: int, name: str, offset: int, buffer: memoryview) -> None:
        """Fill the buffer from a peer's file. Any thread may call this."""
        with self._turns_lock:
            turn = self._turns[server]
        with turn:
            channel = self._channels.pop(server, None) or self._connect(server)  # a broken one is not put back
            problem = None
            for start in range(0, len(buffer), MAX_JOB_BYTES):
                chunk = buffer[start : start + MAX_JOB_BYTES]
                channel.send_note([name, offset + start, len(chunk)])
                problem = channel.receive_note()
                if problem:
                    break
                channel.receive_into(chunk)
            self._channels[server] = channel
        if problem:
            raise CorruptCheckpoint(f"On the node of rank {server}: {problem}")

    def close(self) -> None:
        """Drop the connections. Call it once no rank reads any more."""
        self._closed.set()
        while self._channels:
            with suppress(CheckpointError):
                self._channels.popitem()[1].send_note(None)
        wind_down(self._threads)

    def _connect(self, server: int) -> Channel:
        calls = f"{self._name}/calls/{server}"
        call = f"{calls}/{self._store.add(calls, 1)}"
        self._store.add(f"{call}/caller", self._coordinator.rank + 1)
        return Channel(self._coordinator, call, server, self._closed)

    def _listen(self) -> None:
        calls = f"{self._name}/calls/{self._coordinator.rank}"
        pause = max(0.005, self._coordinator.size / _POLLS_PER_SECOND)
        answered = 0
        with suppress(RuntimeError):  # the store has gone with its node, and the coordinator tells of that
            while not self._closed.wait(pause):
                while caller := self._store.add(f"{calls}/{answered + 1}/caller", 0):
                    answered += 1
                    arguments = (f"{calls}/{answered}", caller - 1)
                    self._start(
                        threading.Thread(target=self._serve, args=arguments, name="layerzero-serve", daemon=True)
                    )

    def _serve(self, call: str, caller: int) -> None:
        with suppress(CheckpointError):  # the caller meets the same broken connection, and reports it
            channel = Channel(self._coordinator, call, caller, self._closed)
            while request := channel.receive_note():
                self._answer(channel, *request)

    def _answer(self, channel: Channel, name: str, offset: int, size: int) -> None:
        with self._buffers, scratch_buffer() as scratch:
            try:
                data = self._served[name].read(offset, size, scratch)
            except CheckpointError as error:
                channel.send_note(str(error)[-_MOST_ERROR_CHARACTERS:])
                return
            channel.send_note(None)
            channel.send(data)

    def _start(self, thread: threading.Thread) -> None:
        thread.start()
        self._threads.append(thread)


class SpreadPath(LocalPath):
    """A path on this node, beside which some files are read from peers. It is for reading only.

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
