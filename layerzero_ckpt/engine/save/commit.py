"""The second half of a save: each rank writes its file, and each node publishes the checkpoint.

A kill at any moment leaves either the earlier checkpoint or the new one. A save with several destinations takes each
step for all of them in the same collective.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from zlib_ng.zlib_ng import crc32

from layerzero_ckpt.cluster import failures
from layerzero_ckpt.cluster.failures import Failure
from layerzero_ckpt.cluster.topology import Nodes
from layerzero_ckpt.engine.save import finiteness
from layerzero_ckpt.engine.save.dcp_view import DcpChunk, DcpIndex
from layerzero_ckpt.engine.save.file_copies import FileCopier
from layerzero_ckpt.engine.save.replicas import SharedChecksums, shared_checksums, unequal_shared
from layerzero_ckpt.engine.save.saver import PreparedSave
from layerzero_ckpt.engine.save.schema import NameAndPart
from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint, RootVanished, StorageError, Superseded
from layerzero_ckpt.formats.caveats import Caveats, NonFinite
from layerzero_ckpt.formats.dcp.flattening import KeyPath
from layerzero_ckpt.formats.metadata import CheckpointMetadata, SaveIdentity, current_time
from layerzero_ckpt.formats.native.commit import Commit
from layerzero_ckpt.formats.native.loadable import require_loadable
from layerzero_ckpt.formats.native.manifest import FileEntry, Manifest, OtherFile, SaveSummary
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list, log, throughput


@dataclasses.dataclass(eq=False, kw_only=True)
class Destination(ABC):
    """One place that one save goes to. Its client decides what may be written there, and what follows.

    Attributes:
        folder: The checkpoint's folder.
        fenced: The folder that `begin` takes the fence of: that one, or the root that holds it.
        nodes: The ranks, by the files that they see there.
        file_copier: Copies each file to other nodes.
        parent: The save that this one follows.
        is_optional: Whether the save goes on without this destination if its storage fails.
        gets_dcp_view: Whether the save's view for torch.distributed.checkpoint is written here, if it has one.
    """

    folder: Location
    fenced: Location
    nodes: Nodes
    file_copier: FileCopier | None = None
    parent: SaveIdentity | None = None
    is_optional: bool = False
    gets_dcp_view: bool = True

    @abstractmethod
    def begin(self, save_id: str) -> tuple[Commit, int]:
        """Return the commit to use, and the number that the save gets among those of this place.

        Call it on each leader.
        """

    @abstractmethod
    def finish(self, commit: Commit) -> None:
        """Do what follows once every node shows the checkpoint. Call it on each leader."""

    @abstractmethod
    def explain(self, error: CheckpointError) -> None:
        """Raise `Superseded` or `RootVanished` if that is the cause of a failed write. Call it on each leader."""

    @abstractmethod
    def require_room_for_diverged(self, non_finite: NonFinite) -> None:
        """Raise if a save with NaN or infinity would replace the only finite one. Call it on rank 0."""

    def find_parent(self) -> Location | None:
        """Return the folder of `parent`, if it is still there. Call it on rank 0."""
        return None

    def earlier_saves(self) -> Mapping[str, SaveSummary]:
        """Return what the manifest is to tell of the other saves beside this one. Call it on rank 0."""
        return {}


class CommittedSave(NamedTuple):
    """A durable checkpoint. Only rank 0 knows its size and its caveats."""

    folder: Location
    identity: SaveIdentity
    is_finite: bool
    size: int
    caveats: Caveats


class _WrittenFile(NamedTuple):
    """What a rank tells rank 0 of its file."""

    entry: FileEntry
    copy_checksums: list[int]
    shared_checksums: SharedChecksums
    ema_in_optimizer: bool
    non_finite: dict[NameAndPart, finiteness.Found]
    other_files: dict[str, OtherFile]
    dcp_chunks: list[DcpChunk | KeyPath]  # only at a plan's first save


def commit(
    save: PreparedSave, metadata: CheckpointMetadata, save_id: str, destinations: Sequence[Destination]
) -> dict[Destination, CommittedSave]:
    """Write a prepared save into each destination, and make it durable there. This takes five collectives.

    Args:
        save: What `Saver.prepare` gave.
        metadata: What the client knows of the save. The commit adds the rest.
        save_id: The same on all ranks, and never used before.
        destinations: Where it goes.

    Returns:
        The checkpoint in each destination. An optional one that has failed is left out, with a warning.

    Raises:
        Mismatch: Copies of a weight that must agree do not.
        StorageError: A write has failed. Earlier checkpoints are intact.
    """
    writes = [_Write(save, metadata, save_id, destination) for destination in destinations]
    try:
        for write, begun in _step(writes, _Write.begin, _Write.choose_sequence):
            write.work_folder, write.sequence = begun
        for write, concluded in _step(writes, _Write.write_file, _Write.conclude):
            write.note_conclusion(*concluded)
        _replicate(writes)
        _step(writes, _Write.seal)
        _step(writes, _Write.publish)
        _step(writes, _Write.finish)
    except BaseException as error:
        _give_up(writes, error)
        raise
    return {write.destination: write.result() for write in writes}


def report(save: PreparedSave, committed: CommittedSave) -> None:
    """Log the line of a finished save on rank 0, after its warnings."""
    if not save.saver.coordinator.is_rank_0:
        return
    differences = []
    for part, by_name in committed.caveats.diverged.items():
        differences += [f"{name} ({part}) {how}" for name, how in by_name.items()]
    if differences:
        save.saver.warn_once(
            "copies",
            f"Copies that should be equal differ: {format_list(differences)}. Each rank's is saved, and this layout "
            "resumes exactly. Another layout or a conversion stops until it is told to take the first copy.",
        )
    if finiteness.device_saturates():
        save.saver.warn_once(
            "saturation",
            "This NPU saturates in place of giving NaN or infinity, so a save of a diverged run is not marked as one. "
            "Keep enough checkpoints to go back.",
        )
    if not committed.is_finite:
        log.warning(
            "%s has NaN or infinity in %s: the run has diverged. The newest finite checkpoint is never pruned.",
            committed.folder,
            committed.caveats.non_finite,
        )
    seconds = time.perf_counter() - save.started
    speed = throughput(committed.size, seconds)
    pause = save.pause or seconds
    log.info("Saved iteration %d to %s: %s, pause %.2f s", save.iteration, committed.folder, speed, pause)


class _Write:
    """One rank's part in the save into one destination. The methods are in the order of the steps."""

    def __init__(
        self, save: PreparedSave, metadata: CheckpointMetadata, save_id: str, destination: Destination
    ) -> None:
        self.save = save
        self.destination = destination
        self.work_folder = ""  # from the fenced folder
        self.sequence = 0
        self.manifest: Manifest | None = None  # on a leader
        self.is_finite = True
        self._metadata = metadata
        self._save_id = save_id
        self._nodes = destination.nodes
        self._plan = save.plan.files[destination.nodes.of_rank]
        self._has_dcp_view = destination.gets_dcp_view and save.plan.schema.dcp_keys is not None
        self._commit: Commit | None = None  # on a leader
        self._entry: FileEntry | None = None
        self._size = 0  # on rank 0, as is the next
        self._caveats = Caveats()

    def begin(self) -> tuple[str, int]:
        """Create the folder to write into. Call it on each leader."""
        if not self._nodes.is_leader:
            return "", 0
        self._commit, sequence = self.destination.begin(self._save_id)
        return self._commit.begin(), sequence

    def choose_sequence(self, by_rank: list[tuple[str, int]]) -> list[tuple[str, int]]:
        """Give each rank its leader's folder, and all the highest of the nodes' numbers. Call it on rank 0."""
        highest = max(sequence for _, sequence in by_rank)
        return [(by_rank[leader][0], highest) for leader in self._nodes.of_rank]

    def write_file(self) -> _WrittenFile:
        """Write this rank's file, and search its bytes for NaN on the way."""
        save = self.save
        tensor_bytes = save.tensors.open()
        search = finiteness.Search(save.plan.schema.entries)

        def until_another_rank_fails(number: int) -> Iterator[memoryview]:
            for chunk in tensor_bytes(number):
                save.saver.coordinator.check()
                yield chunk
                search.add(number, chunk)  # after the writer's copy, which leaves it in the processor's cache

        entry, checksums = self._plan.write(self._folder(), self._save_id, save.values, until_another_rank_fails)
        self._entry = entry._replace(disk=self._nodes.own)
        shared = shared_checksums(save.shared_values)
        others = self._write_other_files(save.dcp_files) if self._has_dcp_view else {}
        chunks = self._plan.dcp_chunks() if self._has_dcp_view and not self._plan.has_sent_dcp_chunks else []
        return _WrittenFile(self._entry, checksums, shared, save.ema_in_optimizer, search.result(), others, chunks)

    def conclude(self, files: list[_WrittenFile]) -> list[tuple[Manifest | None, bool]]:
        """Compare the ranks' copies, and make the manifest for the leaders. Call it on rank 0."""
        save = self.save
        destination = self.destination
        non_finite = save.saver.divergence.conclude([file.non_finite for file in files], destination.find_parent)
        diverged = self._plan.comparison.find_diverged([file.copy_checksums for file in files])
        for key, how in unequal_shared([file.shared_checksums for file in files]):
            diverged.setdefault(key.part, {})[key.name] = how
        if non_finite.tensors:
            destination.require_room_for_diverged(non_finite)
        self._caveats = Caveats(left_out=save.left_out, diverged=diverged, non_finite=non_finite)
        self._size = sum(file.entry.size for file in files)

        seconds = time.perf_counter() - save.started
        metadata = dataclasses.replace(
            self._metadata,
            created=current_time(),
            seconds=round(seconds, 3),
            pause=round(save.pause or seconds, 3),
            versions={"layerzero-ckpt": _own_version(), "torch": str(torch.__version__)},
            has_optimizer=save.plan.schema.optimizer is not None,
            ema_in_optimizer=any(file.ema_in_optimizer for file in files),
        )
        manifest = Manifest(
            identity=self._identity(),
            parent=destination.parent,
            about=metadata.to_about(),
            files=[file.entry for file in files],
            contents=self._plan.encoded_index,
            caveats=self._caveats.encode(),
            earlier=destination.earlier_saves(),
            other_files=self._write_dcp_view(files) if self._has_dcp_view else {},
        )
        require_loadable(manifest, destination.folder, with_contents=not self._plan.is_index_checked)
        self._plan.is_index_checked = True
        answers: list[tuple[Manifest | None, bool]] = [(None, not non_finite.tensors)] * len(files)
        for_leaders = (manifest, not non_finite.tensors)
        for leader in self._nodes.ranks:
            answers[leader] = for_leaders
        return answers

    def note_conclusion(self, manifest: Manifest | None, is_finite: bool) -> None:
        """Keep rank 0's answer."""
        self.manifest = manifest
        self.is_finite = is_finite
        self._plan.has_sent_dcp_chunks |= self._has_dcp_view

    def replicate(self) -> None:
        """Copy this rank's file to other nodes. This takes collectives of its own."""
        if self.destination.file_copier and self._entry:
            self.destination.file_copier.copy(self._folder(), self._entry, self._save_id)

    def seal(self) -> None:
        if self._commit and self.manifest:
            self._commit.seal(self.manifest)

    def publish(self) -> None:
        if self._commit:
            self._commit.publish()

    def finish(self) -> None:
        if self._commit:
            self.destination.finish(self._commit)

    def explain(self, error: CheckpointError) -> None:
        if self._commit:
            self.destination.explain(error)

    def abandon(self) -> None:
        if self._commit:
            with suppress(CheckpointError):
                self._commit.abandon()

    def result(self) -> CommittedSave:
        return CommittedSave(self.destination.folder, self._identity(), self.is_finite, self._size, self._caveats)

    def _write_dcp_view(self, files: Sequence[_WrittenFile]) -> dict[str, OtherFile]:
        """Write `.metadata`, and return all ranks' files that are no rank files. Call it on rank 0."""
        if self._plan.dcp_index is None or not self._plan.has_sent_dcp_chunks:
            self._plan.dcp_index = DcpIndex([file.dcp_chunks for file in files])
        subfolder = self._save_id if self._folder().name == self._save_id else ""
        listed = self._write_other_files(self._plan.dcp_index.files(self.save.dcp_values, subfolder))
        for file in files:
            listed.update(file.other_files)
        return listed

    def _write_other_files(self, contents: Mapping[str, bytes]) -> dict[str, OtherFile]:
        for path, data in contents.items():
            file = self._folder() / path
            file.parent.make_folder()
            file.replace_with(data)
        return {path: OtherFile(len(data), crc32(data)) for path, data in contents.items()}

    def _identity(self) -> SaveIdentity:
        return SaveIdentity(self._save_id, self.save.iteration, self.sequence)

    def _folder(self) -> Location:
        fenced = self.destination.fenced
        return fenced / self.work_folder if self.work_folder else fenced


def _step(
    writes: list[_Write],
    work: Callable[[_Write], Any],
    combine: Callable[[_Write, list[Any]], Sequence[Any]] | None = None,
) -> list[tuple[_Write, Any]]:
    """Take one step for all writes in one collective, and remove each optional write that fails in it.

    Args:
        writes: Those that are still going on.
        work: What each rank does for a write.
        combine: What rank 0 does with the ranks' results. It returns an answer for each rank.

    Returns:
        Each remaining write, with this rank's answer.
    """

    def work_on_each() -> list[Any]:
        return [_attempt(write, work) for write in writes]

    def combine_for_each(by_rank: list[list[Any]]) -> list[tuple[Any, ...]]:
        answers_by_write = []
        for write, results in zip(writes, zip(*by_rank)):
            failed = {rank: result for rank, result in enumerate(results) if isinstance(result, Failure)}
            if failed:
                failure = Failure(failures.merge(failed, name_ranks=len(results) > 1))
                answers_by_write.append([failure] * len(results))
            else:
                answers_by_write.append(list(combine(write, list(results)) if combine else results))
        distinct: dict[tuple[int, ...], tuple[Any, ...]] = {}  # so that a manifest is pickled once for all leaders
        return [distinct.setdefault(tuple(map(id, answers)), answers) for answers in zip(*answers_by_write)]

    answers = writes[0].save.saver.coordinator.reduce_scatter(work_on_each, combine_for_each)
    remaining = []
    for write, answer in zip(writes.copy(), answers):
        if isinstance(answer, Failure):
            _drop(writes, write, answer.error)
        else:
            remaining.append((write, answer))
    return remaining


def _attempt(write: _Write, work: Callable[[_Write], Any]) -> Any:
    try:
        return work(write)
    except (StorageError, CorruptCheckpoint) as error:
        if isinstance(error, Superseded) or not write.destination.is_optional:
            raise
        return failures.failure_of(error)


def _replicate(writes: list[_Write]) -> None:
    for write in writes.copy():
        outcome = _attempt(write, _Write.replicate)  # its error is every rank's
        if isinstance(outcome, Failure):
            _drop(writes, write, outcome.error)


def _drop(writes: list[_Write], write: _Write, error: BaseException) -> None:
    """Go on without an optional destination, unless a newer job has taken that."""
    writes.remove(write)
    try:
        _give_up([write], error)
    except RootVanished as cause:
        error = cause
    if write.save.saver.coordinator.is_rank_0:
        log.warning("Iteration %d gets no copy in the local tier: %s", write.save.iteration, error)


def _give_up(writes: Sequence[_Write], error: BaseException) -> None:
    """Abandon these writes. A job that has lost its folder meets all kinds of errors, so raise that cause instead."""
    try:
        for write in writes:
            has_failed = len(writes) == 1 or not write.destination.is_optional
            if has_failed and isinstance(error, StorageError | CorruptCheckpoint):
                write.save.saver.coordinator.run_on_all(functools.partial(write.explain, error))
    except (Superseded, RootVanished):
        raise
    except CheckpointError:
        pass  # the first error says more
    finally:
        for write in writes:
            write.abandon()


@functools.cache
def _own_version() -> str:
    try:
        return importlib.metadata.version("layerzero-ckpt")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"
