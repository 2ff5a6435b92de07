"""Copying each rank's file to other nodes' disks, before the save is published."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from layerzero_ckpt.cluster.channels import ChannelGroup, run_watched
from layerzero_ckpt.cluster.topology import Nodes
from layerzero_ckpt.errors import StorageError
from layerzero_ckpt.formats.native import manifest
from layerzero_ckpt.formats.native.manifest import FileEntry, Manifest
from layerzero_ckpt.formats.native.rank_file import RankFile
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.tensors.read_plan import MAX_JOB_BYTES
from layerzero_ckpt.tensors.reader import scratch_buffer


class FileCopies(NamedTuple):
    """How many other nodes keep a copy of each rank file, and which.

    Attributes:
        jump: The distance in ranks from a file to its next copy. Within one node it means the next node.
    """

    copies: int = 0
    jump: int = 0


NO_FILE_COPIES = FileCopies()


class _Transfer(NamedTuple):
    """The ranks that take part in one copy of one file."""

    owner: int  # whose file it is
    sender: int
    keeper: int


class _NodeFiles(NamedTuple):
    """The manifest and the files that one node has of a save."""

    manifest: Manifest
    names: frozenset[str]


def keepers_of_files(disks: Sequence[int], replication: FileCopies) -> list[list[int]]:
    """List for each rank the ranks that keep a copy of its file. Each is on another disk."""
    ranks_by_disk = defaultdict(list)
    for rank, disk in enumerate(disks):
        ranks_by_disk[disk].append(rank)
    nodes = list(ranks_by_disk.values())
    stride = list(ranks_by_disk).index(disks[replication.jump % len(disks)]) or 1
    strides = (count * stride % len(nodes) for count in range(len(nodes)))
    # A stride that comes back to the start too soon is followed by the nodes that it has passed over.
    distances = list(dict.fromkeys([*strides, *range(len(nodes))]))[1 : 1 + replication.copies]
    keepers: list[list[int]] = [[] for _ in disks]
    for number, ranks in enumerate(nodes):
        for distance in distances:
            other_ranks = nodes[(number + distance) % len(nodes)]
            for position, rank in enumerate(ranks):
                keepers[rank].append(other_ranks[position % len(other_ranks)])
    return keepers


class FileCopier:
    """The copier of one root's rank files to other nodes. All ranks make one, and call it together."""

    def __init__(self, nodes: Nodes, replication: FileCopies) -> None:
        coordinator = nodes.coordinator
        disks = nodes.of_rank
        keepers = keepers_of_files(disks, replication)
        self._coordinator = coordinator
        self._disks = disks
        self._copies = replication.copies
        self._has_work = any(keepers)
        self._keepers = keepers[coordinator.rank]
        self._owners = [rank for rank, of_rank in enumerate(keepers) if coordinator.rank in of_rank]

    def probe(self) -> None:
        """Connect each rank to its keepers, so that a closed network stops a job at its start. One collective."""
        if not self._has_work:
            return

        def greet_peers() -> None:
            channels = ChannelGroup(self._coordinator, accepts=bool(self._owners))
            tasks: list[Callable[[], object]] = [channels.accept for _ in self._owners]
            tasks += [functools.partial(channels.connect, keeper) for keeper in self._keepers]
            run_watched(self._coordinator, tasks, channels)

        self._coordinator.run_on_all(greet_peers)

    def copy(self, folder: Location, entry: FileEntry, save_id: str) -> None:
        """Send this rank's file in `folder` to its keepers, and put the files that it keeps there. One collective.

        Raises:
            CheckpointError: A copy could not be sent or written, or does not match its checksums.
        """
        if not self._has_work:
            return
        rank = self._coordinator.rank
        transfers = [_Transfer(rank, rank, keeper) for keeper in self._keepers]
        transfers += [_Transfer(owner, owner, rank) for owner in self._owners]
        self._transfer(transfers, folder, folder, {rank: entry}, save_id)

    def mend(self, source: Location, target: Location, save_id: str) -> None:
        """Bring each file of an earlier save back to its number of copies. This takes up to three collectives.

        Args:
            source: Where this node has the save, if it has it.
            target: Where a node that has nothing of it is to get it.
            save_id: The save's.
        """
        if not self._has_work:
            return
        coordinator = self._coordinator
        is_leading = self._disks[coordinator.rank] == coordinator.rank

        def look() -> _NodeFiles | None:
            if not is_leading or manifest.save_id_in(source) != save_id:
                return None
            return _NodeFiles(Manifest.read(source), frozenset(source.names()))

        def plan(files_by_node: list[_NodeFiles | None]) -> tuple[Manifest | None, list[_Transfer]]:
            stored = next((on_node.manifest for on_node in files_by_node if on_node), None)
            if not stored:
                return None, []
            return stored, _missing_copies(stored, files_by_node, self._disks, self._copies)

        stored, transfers = coordinator.all_reduce(look, plan)
        if stored is None or not transfers:
            return
        own = [transfer for transfer in transfers if coordinator.rank in (transfer.sender, transfer.keeper)]
        is_new_here = bool(own) and manifest.save_id_in(source) != save_id
        folder = target if is_new_here else source

        def prepare_folder() -> None:
            if is_new_here:
                _start_folder(folder, stored)

        coordinator.run_on_all(prepare_folder)
        self._transfer(own, source, folder, dict(enumerate(stored.files)), save_id)

    def _transfer(
        self,
        transfers: Sequence[_Transfer],
        source: Location,
        target: Location,
        entries: Mapping[int, FileEntry],
        save_id: str,
    ) -> None:
        """Send and receive this rank's share of the transfers, each on a new connection. This is a collective."""
        coordinator = self._coordinator

        def move_files() -> None:
            is_keeper = any(transfer.keeper == coordinator.rank for transfer in transfers)
            channels = ChannelGroup(coordinator, accepts=is_keeper)
            tasks = []
            for transfer in transfers:
                if transfer.sender == coordinator.rank:
                    tasks.append(functools.partial(_send, channels, transfer, source, entries[transfer.owner]))
                else:
                    tasks.append(functools.partial(_receive, channels, target, save_id))
            run_watched(coordinator, tasks, channels)

        coordinator.run_on_all(move_files)


def _missing_copies(
    stored: Manifest, files_by_node: Sequence[_NodeFiles | None], disks: Sequence[int], copies: int
) -> list[_Transfer]:
    """Plan the transfers for each file with too few copies, from a node that has it to the next nodes without it."""
    nodes = sorted(set(disks))
    names = {node: on_node.names for node, on_node in enumerate(files_by_node) if on_node}
    transfers = []
    for owner, entry in enumerate(stored.files):
        holders = [node for node in names if entry.path in names[node]]
        if not holders:
            continue
        start = nodes.index(holders[0])
        free = [node for node in nodes[start:] + nodes[:start] if node not in holders]
        wanted = max(copies + 1 - len(holders), 0)
        transfers += [_Transfer(owner, holders[0], keeper) for keeper in free[:wanted]]
    return transfers


def _start_folder(folder: Location, stored: Manifest) -> None:
    folder.remove()
    folder.make_folder()
    (folder / manifest.NAME).replace_with(stored.dumps())


def _send(channels: ChannelGroup, transfer: _Transfer, folder: Location, entry: FileEntry) -> None:
    channel = channels.connect(transfer.keeper)
    channel.send_json([transfer.owner, entry])
    with scratch_buffer() as scratch:
        for start in range(0, entry.size, MAX_JOB_BYTES):
            channel.send((folder / entry.path).read(start, min(MAX_JOB_BYTES, entry.size - start), scratch))
    channel.receive_json()  # once the socket is closed, the kernel would not wait long for a slow keeper


def _receive(channels: ChannelGroup, folder: Location, save_id: str) -> None:
    """Write the file of the next rank that connects, and verify it."""
    channel = channels.accept()
    owner, fields = channel.receive_json()
    entry = FileEntry(*fields)
    file = folder.inside(entry.path, f"The copy of rank {owner}'s file")
    with scratch_buffer() as scratch, file.create(entry.size, is_new=True) as sink:
        for start in range(0, entry.size, MAX_JOB_BYTES):
            chunk = scratch[: min(MAX_JOB_BYTES, entry.size - start)]
            channel.receive_into(chunk)
            sink.write(chunk)
    channel.send_json("received")
    problem = next(RankFile(file, entry, save_id, owner).problems(), None)
    if problem:
        raise StorageError(
            f"The copy of rank {owner}'s file has arrived damaged: {problem}",
            remedy="Check the disks and the network of both nodes.",
        )
