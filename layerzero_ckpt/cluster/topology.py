"""Find out which ranks see the same files under a path. Each such group of ranks is a node."""

from __future__ import annotations

import errno
import os
import re
import socket
import time
import uuid
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.errors import StorageError
from layerzero_ckpt.io import mounts
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import log

Report = TypeVar("Report")
Answer = TypeVar("Answer")

_BRANCHES = 16  # the marks form a tree, so that no rank lists those of all the others
_PROBE = re.compile(r"\.probe\.(?P<time>[0-9]{1,12})\.[0-9a-f]{32}")
_PROBE_SECONDS = 24 * 3600  # a younger one may belong to a job that is starting, on a node with another clock
_PASS_THE_URL = "If it is a mounted object store, pass its URL instead, such as s3://bucket/run."

# For each folder that a job has probed: the lowest rank that sees the same files as this one.
_probed: weakref.WeakKeyDictionary[Coordinator, dict[str, int]] = weakref.WeakKeyDictionary()


class Nodes:
    """Group the ranks by the files that they see. A node is named by its lowest rank, which is its leader.

    On a shared file system or an object store there is one node.

    Attributes:
        of_rank: Each rank's node.
        ranks: Each node's ranks.
    """

    def __init__(self, coordinator: Coordinator, of_rank: Sequence[int]) -> None:
        self.coordinator = coordinator
        self.of_rank = tuple(of_rank)
        self.ranks: dict[int, list[int]] = {}
        for rank, node in enumerate(self.of_rank):
            self.ranks.setdefault(node, []).append(rank)

    def __len__(self) -> int:
        return len(self.ranks)

    @property
    def own(self) -> int:
        """Return this rank's node."""
        return self.of_rank[self.coordinator.rank]

    @property
    def is_leader(self) -> bool:
        """Tell whether this rank acts for its node."""
        return self.own == self.coordinator.rank

    def ask(self, look: Callable[[], Report], combine: Callable[[dict[int, Report]], Answer]) -> Answer:
        """Have each leader look, and rank 0 combine their reports into one answer for all. This is a collective."""

        def look_if_leader() -> list[Report]:
            return [look()] if self.is_leader else []

        def combine_by_node(reports: list[list[Report]]) -> Answer:
            return combine({node: reports[node][0] for node in self.ranks})

        return self.coordinator.all_reduce(look_if_leader, combine_by_node)


def nodes_for_writing(coordinator: Coordinator, folder: Location) -> Nodes:
    """Find the nodes of a folder by having each rank leave a mark in it. This takes four collectives.

    Raises:
        StorageError: Some rank cannot write into the folder, or the folders in it cannot be renamed.
    """
    probe = folder / coordinator.run_on_rank_0(_probe_name)
    digits = _digits(coordinator.rank, coordinator.size)
    mark = probe / "/".join(map(str, digits))
    try:
        coordinator.run_on_all(lambda: _leave_mark(mark, folder))
        of_rank = coordinator.all_reduce(lambda: _lowest_rank_seen(coordinator, probe, mark), list)
    except StorageError:
        _clear(coordinator, mark, depth=len(digits))
        raise
    _clear(coordinator, mark, depth=len(digits))
    nodes = Nodes(coordinator, of_rank)
    if coordinator.is_rank_0 and mounts.is_mounted_bucket(folder):
        log.warning(
            "%s is a mounted bucket, where a rename is not atomic: a kill as a save is published can leave half of "
            "its folder. Pass the bucket's URL instead, such as obs://bucket/run.",
            folder,
        )
    _probed.setdefault(coordinator, {})[str(folder)] = nodes.own
    return nodes


def nodes_for_reading(coordinator: Coordinator, folder: Location) -> Nodes:
    """Find the nodes of a folder without writing into it. This is a collective.

    For a folder that the job writes into, the answer is that of `nodes_for_writing`. For any other, hosts that share a
    network file system count as separate nodes, which happen to hold the same files.
    """
    probed = _probed.get(coordinator, {}).get(str(folder))

    def group(by_rank: list[tuple[int | None, Hashable]]) -> list[int]:
        known = [node for node, _ in by_rank if node is not None]
        if len(known) == len(by_rank):
            return known
        lowest: dict[Hashable, int] = {}
        return [lowest.setdefault(key, rank) for rank, (_, key) in enumerate(by_rank)]

    return Nodes(coordinator, coordinator.all_reduce(lambda: (probed, folder_key(folder)), group))


def folder_key(folder: Location) -> Hashable:
    """Return a value that is equal only for processes which surely see the same folder under this path."""
    if not folder.renames:  # an object store is the same from everywhere
        return ()
    try:
        status = os.stat(folder.path)
    except OSError:
        return (host_key(), None)
    return (host_key(), status.st_dev, status.st_ino)


def host_key() -> Hashable:
    """Return a value that is equal for the processes of one host."""
    host = [socket.gethostname()]
    with suppress(OSError):
        host.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    return tuple(host)


def is_abandoned_probe(name: str) -> bool:
    """Tell whether a name is that of a folder of marks which a killed job has left."""
    match = _PROBE.fullmatch(name)
    return match is not None and int(match["time"]) < time.time() - _PROBE_SECONDS


def _probe_name() -> str:
    return f".probe.{int(time.time())}.{uuid.uuid4().hex}"


def _leave_mark(mark: Location, folder: Location) -> None:
    try:
        mark.parent.make_folder()
        mark.replace_with(b"")
    except StorageError as error:
        is_unsupported = getattr(error.__cause__, "errno", None) in (errno.ENOSYS, errno.EOPNOTSUPP)
        remedy = _PASS_THE_URL if is_unsupported else ""
        raise StorageError(f"The save folder {folder} cannot be written: {error}", remedy=remedy) from error


def _lowest_rank_seen(coordinator: Coordinator, probe: Location, mark: Location) -> int:
    branch = probe
    lowest = 0
    for _ in _digits(coordinator.rank, coordinator.size):
        numbers = [int(name) for name in branch.names() if name.isdigit()]
        if not numbers or mark.stat() is None:
            raise StorageError(f"A file written into {probe} has vanished. Is something else clearing {probe.parent}?")
        branch /= str(min(numbers))
        lowest = lowest * _BRANCHES + min(numbers)
    if lowest == coordinator.rank and probe.renames:
        _try_rename(probe, probe.parent)
    return lowest


def _digits(rank: int, size: int) -> list[int]:
    """Write a rank's number in base `_BRANCHES`, with as many digits as the highest needs."""
    digits = [rank % _BRANCHES]
    while _BRANCHES ** len(digits) < size:
        digits.insert(0, rank // _BRANCHES ** len(digits) % _BRANCHES)
    return digits


def _try_rename(probe: Location, root: Location) -> None:
    before = probe / "before"
    after = probe / "after"
    try:
        before.make_folder()
        (before / "file").replace_with(b"")
        before.rename(after)
    except StorageError as error:
        raise StorageError(
            f"A folder in {root} cannot be renamed, and every save ends with that: {error}",
            remedy=_PASS_THE_URL,
        ) from error
    finally:
        with suppress(StorageError):
            before.remove()
            after.remove()


def _clear(coordinator: Coordinator, mark: Location, depth: int) -> None:
    """Remove this rank's mark. The last rank to leave a folder removes that too."""
    with suppress(StorageError):
        mark.remove()
    coordinator.barrier()
    for _ in range(depth):
        mark = mark.parent
        mark.remove_if_empty()
