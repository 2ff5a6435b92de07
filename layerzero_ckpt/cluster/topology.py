"""Which ranks see the same folder, found without writing anything."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.io.locations import Location

Report = TypeVar("Report")
Answer = TypeVar("Answer")


class Nodes:
    """The ranks, grouped by the folder that they see under a path. Making one is a step of all ranks.

    A node is named by its lowest rank, which looks at the folder for all. Hosts that share a network file system
    count as nodes of their own, which happen to hold the same files.

    Attributes:
        of_rank: Each rank's node.
        ranks: Each node's ranks.
    """

    def __init__(self, coordinator: Coordinator, folder: Location) -> None:
        self.coordinator = coordinator
        self.of_rank = coordinator.all_reduce(lambda: _key_of(folder), _lowest_rank_with_same_key)
        self.ranks: dict[int, list[int]] = {}
        for rank, node in enumerate(self.of_rank):
            self.ranks.setdefault(node, []).append(rank)

    @property
    def own(self) -> int:
        """This rank's node."""
        return self.of_rank[self.coordinator.rank]

    def ask(self, look: Callable[[], Report], combine: Callable[[dict[int, Report]], Answer]) -> Answer:
        """A step of all ranks: each node looks once, and rank 0 combines the reports, by node, into one answer."""
        is_lowest = self.own == self.coordinator.rank
        return self.coordinator.all_reduce(
            lambda: [look()] if is_lowest else [],
            lambda reports: combine({node: reports[node][0] for node in self.ranks}),
        )


def _key_of(folder: Location) -> tuple[object, ...]:
    if not folder.renames:  # an object store is the same from everywhere
        return ()
    host = [socket.gethostname()]
    with suppress(OSError):
        host.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    try:
        status = os.stat(folder.path)
    except OSError:
        return (*host, None)
    return (*host, status.st_dev, status.st_ino)


def _lowest_rank_with_same_key(keys: list[tuple[object, ...]]) -> list[int]:
    lowest: dict[tuple[object, ...], int] = {}
    return [lowest.setdefault(key, rank) for rank, key in enumerate(keys)]
