"""Finding a node with a good copy of each file of one save."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

from layerzero_ckpt.cluster.channels import run_watched
from layerzero_ckpt.cluster.peer_files import Exchange, PeerFile, SpreadPath
from layerzero_ckpt.cluster.topology import Nodes
from layerzero_ckpt.errors import CorruptCheckpoint, StorageError, Unsupported
from layerzero_ckpt.formats.native import commit, manifest
from layerzero_ckpt.formats.native.manifest import FileEntry, Manifest
from layerzero_ckpt.formats.native.rank_file import RankFile
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list, log


class _NodeFiles(NamedTuple):
    """What one node has of a save."""

    files: frozenset[str] = frozenset()
    manifest_size: int = 0  # 0 if it has no good one
    problem: str = ""


class Gathered(NamedTuple):
    """A save as a folder that holds all its files, for as long as `exchange` is open."""

    folder: Location
    exchange: Exchange | None


def gather(nodes: Nodes, folder: Location, save_id: str, *, has_fallback: bool) -> Gathered:
    """Find a good copy of each file of a save. All ranks must call this. Nothing changes on any disk.

    Args:
        nodes: The ranks, by the disk that they see.
        folder: The save's folder on this node, which need not exist.
        save_id: The save's.
        has_fallback: Whether the caller can take another save. If not, a file's only copy is left to the load to check.

    Raises:
        CorruptCheckpoint: Of some file, no node has a good copy.
    """
    coordinator = nodes.coordinator
    files_by_node = nodes.ask(lambda: _look(folder, save_id), dict)
    with_manifest = [node for node, on_node in files_by_node.items() if on_node.manifest_size]
    problems = [_on_node(node, on_node.problem) for node, on_node in files_by_node.items() if on_node.problem]
    if not with_manifest:
        raise CorruptCheckpoint(f"No node has a good {manifest.NAME} of {folder.name}.", problems=problems)
    if coordinator.is_rank_0:
        for problem in problems:
            log.warning("%s Taking another node's.", problem)

    def read_entries() -> Sequence[FileEntry]:
        if coordinator.rank != with_manifest[0]:
            return []
        return Manifest.read(folder).files

    entries = coordinator.all_reduce(read_entries, operator.itemgetter(with_manifest[0]))

    search = _Search(nodes, folder, save_id, entries, files_by_node)
    servers = search.run(checks_only_copies=has_fallback)
    if len(nodes.ranks) == 1:
        return Gathered(folder, None)

    files = {entry.path: PeerFile(server, entry.size) for entry, server in zip(entries, servers)}
    neighbour = with_manifest[list(nodes.ranks).index(nodes.own) % len(with_manifest)]
    manifest_node = nodes.own if nodes.own in with_manifest else neighbour
    files[manifest.NAME] = PeerFile(manifest_node, files_by_node[manifest_node].manifest_size)
    served = {(folder / name).name: folder / name for name, file in files.items() if file.server == coordinator.rank}
    exchange = Exchange(coordinator, served)
    elsewhere = {(folder / name).path: file for name, file in files.items() if nodes.of_rank[file.server] != nodes.own}
    return Gathered(SpreadPath(folder.path, exchange, elsewhere), exchange)


def _look(folder: Location, save_id: str) -> _NodeFiles:
    files: frozenset[str] = frozenset()
    try:
        names = folder.names()
        files = frozenset(filter(commit.RANK_FILE.fullmatch, names))
        own_files = None
        if save_id in names:
            own_files = frozenset(f"{save_id}/{name}" for name in (folder / save_id).names())
        files = own_files or files  # a save that replaces another in place has a subfolder
        if manifest.NAME not in names:
            return _NodeFiles(files)
        if Manifest.read(folder).identity.save_id != save_id:
            return _NodeFiles(own_files or frozenset())
        return _NodeFiles(files, (folder / manifest.NAME).size())
    except (CorruptCheckpoint, StorageError, Unsupported) as error:  # the damage may be in the version's number
        return _NodeFiles(files, problem=str(error))


def _on_node(node: int, problem: str) -> str:
    return f"On the node of rank {node}: {problem}"


class _Search:
    """A search that tries each file's copies in turn. Every rank makes the same choices, and checks its share."""

    def __init__(
        self,
        nodes: Nodes,
        folder: Location,
        save_id: str,
        entries: Sequence[FileEntry],
        files_by_node: dict[int, _NodeFiles],
    ) -> None:
        self._nodes = nodes
        self._folder = folder
        self._save_id = save_id
        self._entries = entries
        holders: dict[str, list[int]] = {entry.path: [] for entry in entries}
        for node, on_node in files_by_node.items():
            for name in on_node.files & holders.keys():
                holders[name].append(node)
        # For each file, the nodes whose copies are left to try. That of its likeliest reader comes first.
        self._copies = [holders[entry.path] for entry in entries]
        for number, copies in enumerate(self._copies):
            copies.sort(key=nodes.of_rank[self._reader_of(number)].__ne__)

    def run(self, *, checks_only_copies: bool) -> list[int]:
        """Return, for each file, the rank that serves a good copy."""
        coordinator = self._nodes.coordinator
        unchecked = [number for number, copies in enumerate(self._copies) if checks_only_copies or len(copies) > 1]
        damage: list[str] = []
        self._require_copies(damage)
        while unchecked:
            problems = self._check_together(unchecked)
            for number, problem in problems.items():
                damage.append(_on_node(self._copies[number].pop(0), problem))
                if self._copies[number] and coordinator.is_rank_0:
                    log.warning("%s Trying its copy on the node of rank %d.", damage[-1], self._copies[number][0])
            self._require_copies(damage)
            unchecked = list(problems)

        servers = [self._server_of(number) for number in range(len(self._entries))]
        of_rank = self._nodes.of_rank
        moved = [number for number, server in enumerate(servers) if of_rank[server] != of_rank[self._reader_of(number)]]
        if moved and coordinator.is_rank_0:
            names = format_list(self._entries[number].path for number in moved)
            log.info("Fetching from other nodes, for %s: %s.", self._folder.name, names)
        return servers

    def _reader_of(self, number: int) -> int:
        """Return the rank that takes over the work of the file's writer."""
        return number * self._nodes.coordinator.size // len(self._entries)

    def _server_of(self, number: int) -> int:
        ranks = self._nodes.ranks[self._copies[number][0]]
        reader = self._reader_of(number)
        if self._nodes.of_rank[reader] == ranks[0]:
            return reader
        return ranks[number % len(ranks)]

    def _check_together(self, numbers: Sequence[int]) -> dict[int, str]:
        """Check the next copy of each of these files, and return the first problem of each bad one, by file number."""
        coordinator = self._nodes.coordinator
        share = [number for number in numbers if self._server_of(number) == coordinator.rank]

        def check_share() -> dict[int, str]:
            problems = {}
            for number in share:
                if problem := self._problem_of(number):
                    problems[number] = problem
            return problems

        def check() -> dict[int, str]:
            return run_watched(coordinator, [check_share])[0]

        def merge(by_rank: list[dict[int, str]]) -> dict[int, str]:
            problems = {}
            for of_rank in by_rank:
                problems.update(of_rank)
            return problems

        return coordinator.all_reduce(check, merge)

    def _problem_of(self, number: int) -> str | None:
        entry = self._entries[number]
        try:
            return next(RankFile(self._folder / entry.path, entry, self._save_id, number).problems(), None)
        except (CorruptCheckpoint, StorageError) as error:
            return str(error)

    def _require_copies(self, damage: Sequence[str]) -> None:
        lost = [entry.path for entry, copies in zip(self._entries, self._copies) if not copies]
        if lost:
            summary = f"No node has a good copy of {format_list(lost)} of {self._folder.name}."
            raise CorruptCheckpoint(summary, problems=damage)
