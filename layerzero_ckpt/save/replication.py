"""Copies of each rank's file on other nodes' disks, made before the save is published."""

from __future__ import annotations

import functools
import threading
import uuid
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from layerzero_ckpt.errors import StorageError
from layerzero_ckpt.formats.native.manifest import FileEntry
from layerzero_ckpt.formats.native.rank_file import RankFile
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.runtime.channels import Channel, run_watched
from layerzero_ckpt.runtime.coordinator import Coordinator
from layerzero_ckpt.runtime.failures import Interrupted
from layerzero_ckpt.tensors.read_plan import MAX_JOB_BYTES
from layerzero_ckpt.tensors.reader import scratch_buffer


class Replication(NamedTuple):
    """How many other nodes keep a copy of each file, and which.

    Attributes:
        jump: The distance in ranks from a file to its next copy. Within one node it means the next node.
    """

    replicas: int = 0
    jump: int = 0


NO_REPLICAS = Replication()


def keepers_of_files(disks: Sequence[int], replication: Replication) -> list[list[int]]:
    """For each rank, the ranks that keep a copy of its file. Each is on another disk."""
    ranks_by_disk = defaultdict(list)
    for rank, disk in enumerate(disks):
        ranks_by_disk[disk].append(rank)
    nodes = list(ranks_by_disk.values())
    stride = list(ranks_by_disk).index(disks[replication.jump % len(disks)]) or 1
    strides = (count * stride % len(nodes) for count in range(len(nodes)))
    # A stride that comes back to the start too soon is followed by the nodes that it has passed over.
    distances = list(dict.fromkeys([*strides, *range(len(nodes))]))[1 : 1 + replication.replicas]
    keepers: list[list[int]] = [[] for _ in disks]
    for number, ranks in enumerate(nodes):
        for distance in distances:
            other_ranks = nodes[(number + distance) % len(nodes)]
            for position, rank in enumerate(ranks):
                keepers[rank].append(other_ranks[position % len(other_ranks)])
    return keepers


class Replicator:
    """Copies the files of one root's saves. All ranks make one, and call it together. Its connections are reused."""

    def __init__(self, coordinator: Coordinator, disks: Sequence[int], replication: Replication) -> None:
        keepers = keepers_of_files(disks, replication)
        self._coordinator = coordinator
        self._has_work = any(keepers)
        self._keepers = keepers[coordinator.rank]
        self._owners = [rank for rank, of_rank in enumerate(keepers) if coordinator.rank in of_rank]
        self._channels: dict[tuple[int, int], Channel] = {}  # by the file's owner and its keeper

    def copy(self, folder: Location, entry: FileEntry, save_id: str) -> None:
        """Send this rank's file in `folder` to its keepers, and put the files that it keeps there. Steps of all ranks.

        Raises:
            CheckpointError: A copy could not be sent or written, or does not match its checksums.
        """
        if not self._has_work:
            return
        coordinator = self._coordinator
        # The channels come back only after a success: one that broke off may be in the middle of a file.
        idle, self._channels = self._channels, {}
        name = ""
        if not coordinator.all_true(bool(idle)):
            idle.clear()
            name = coordinator.run_on_root(lambda: uuid.uuid4().hex)  # not the save's id, which both tiers have
        used = {}
        cancelled = threading.Event()

        def transfer(owner: int, keeper: int) -> None:
            is_sending = owner == coordinator.rank
            peer = keeper if is_sending else owner
            channel = idle.pop((owner, keeper), None)
            channel = channel or Channel(coordinator, f"copies/{name}/{owner}/{keeper}", peer, cancelled)
            if is_sending:
                _send(channel, folder, entry, cancelled)
            else:
                _receive(channel, folder, save_id, owner, cancelled)
            used[owner, keeper] = channel

        tasks = [functools.partial(transfer, coordinator.rank, keeper) for keeper in self._keepers]
        tasks += [functools.partial(transfer, owner, coordinator.rank) for owner in self._owners]
        coordinator.run_on_all(lambda: run_watched(coordinator, tasks, cancelled))
        self._channels = used

    def close(self) -> None:
        """Drop the connections."""
        self._channels = {}


def _send(channel: Channel, folder: Location, entry: FileEntry, cancelled: threading.Event) -> None:
    channel.send_note(entry)
    with scratch_buffer() as scratch:
        for start in range(0, entry.size, MAX_JOB_BYTES):
            _stop_if(cancelled)
            channel.send((folder / entry.path).read(start, min(MAX_JOB_BYTES, entry.size - start), scratch))


def _receive(channel: Channel, folder: Location, save_id: str, owner: int, cancelled: threading.Event) -> None:
    entry = FileEntry(*channel.receive_note())
    file = folder / entry.path
    with scratch_buffer() as scratch, file.create(entry.size, is_new=True) as sink:
        for start in range(0, entry.size, MAX_JOB_BYTES):
            chunk = scratch[: min(MAX_JOB_BYTES, entry.size - start)]
            channel.receive_into(chunk)
            _stop_if(cancelled)
            sink.write(chunk)
    problem = next(RankFile(file, entry, save_id, owner).problems(), None)
    if problem:
        raise StorageError(
            f"The copy of rank {owner}'s file has arrived damaged: {problem}",
            remedy="Check the disks and the network of both nodes.",
        )


def _stop_if(cancelled: threading.Event) -> None:
    if cancelled.is_set():
        raise Interrupted("another rank has reported a failure")
