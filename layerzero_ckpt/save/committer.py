"""The second half of a save: from a prepared save to a durable checkpoint in one root, and the pruning after it."""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch

from layerzero_ckpt.errors import CheckpointError, InternalError
from layerzero_ckpt.formats import tracker
from layerzero_ckpt.formats.caveats import Caveats
from layerzero_ckpt.formats.checkpoint import Diverged
from layerzero_ckpt.formats.metadata import CheckpointMetadata, SaveIdentity, current_time
from layerzero_ckpt.formats.native import commit
from layerzero_ckpt.formats.native.commit import Commit
from layerzero_ckpt.formats.native.manifest import FileEntry, Manifest
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import log
from layerzero_ckpt.runtime.coordinator import Coordinator
from layerzero_ckpt.save.background import BackgroundThread
from layerzero_ckpt.save.filesystems import find_disks
from layerzero_ckpt.save.plan import SavePlan, TensorBytes
from layerzero_ckpt.save.replicas import SharedChecksums, SharedValue, shared_checksums, unequal_shared
from layerzero_ckpt.save.retention import History, Policy


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedSave:
    """All that a write needs, wherever it goes. For a background save, nothing in it belongs to the live job.

    Attributes:
        is_release: Whether its folder is `release`, and not an iteration's.
        metadata: What the caller knows of the save. The write adds the rest.
        caveats: On rank 0. Which copies have diverged is known only after the write.
        values, shared_values, ema_in_optimizer: As in `Snapshot`.
        open_tensors: Gives access to the tensors' bytes. It is called in a step, so that its error is every rank's.
    """

    iteration: int
    is_release: bool
    metadata: CheckpointMetadata
    caveats: Caveats
    plan: SavePlan
    values: Mapping[int, object]
    shared_values: Sequence[SharedValue]
    ema_in_optimizer: bool
    open_tensors: Callable[[], TensorBytes]


class CommittedSave(NamedTuple):
    """A durable checkpoint. Only rank 0 knows its size and what has diverged."""

    folder: Location
    size: int
    diverged: Diverged


class _WrittenFile(NamedTuple):
    """What a rank tells rank 0 of its file."""

    entry: FileEntry
    copy_checksums: list[int]
    shared_checksums: SharedChecksums
    ema_in_optimizer: bool


class Committer:
    """Writes prepared saves into one root. All ranks make one, and call its methods together.

    Ranks may see different file systems under the root's path. On each, the lowest rank leads: it alone makes and
    renames folders, writes the manifest and the tracker, and prunes.

    Attributes:
        parent: The save that this run last wrote or resumed from. Retention follows these links.
    """

    def __init__(self, root: Location, coordinator: Coordinator, keep: Sequence[Policy]) -> None:
        self.root = root
        self.parent: SaveIdentity | None = None
        self._coordinator = coordinator
        self._keep = keep
        self._history = History(root)
        self._disks: list[int] = []
        self._last_sequence: int | None = None
        self._cleanup: BackgroundThread | None = None
        self._has_cleaned_up = False

    def probe(self) -> Sequence[int]:
        """For each rank, the rank that leads on its file system. The first call is a step of all ranks.

        Raises:
            StorageError: Some rank cannot write into the root.
        """
        if not self._disks:
            self._disks = find_disks(self._coordinator, self.root)
        return self._disks

    def commit(self, save: PreparedSave) -> CommittedSave:
        """Write every rank's file, then make the folder and the tracker show the save. A kill may come anywhere."""
        identity = self._new_identity(save.iteration)
        tag = tracker.RELEASE if save.is_release else save.iteration
        transaction = Commit(self.root, tag, identity.save_id)
        try:
            committed = self._write_and_seal(transaction, save, identity)
        except (CheckpointError, InternalError):
            with suppress(CheckpointError):
                transaction.abandon()
            raise
        self._run_on_leaders(transaction.swap)
        self._history.forget(transaction.folder.name)
        self._run_on_leaders(lambda: tracker.write_tracker(self.root, tag))
        self.parent = identity
        if self._leads:
            self._cleanup = BackgroundThread("layerzero-prune", lambda: self._clean_up(transaction))
        return committed

    def wait_for_cleanup(self) -> None:
        """Wait until the pruning after the last save has ended."""
        if self._cleanup:
            self._cleanup.wait()

    @property
    def _leads(self) -> bool:
        return self._disks[self._coordinator.rank] == self._coordinator.rank

    def _run_on_leaders(self, work: Callable[[], None]) -> None:
        self._coordinator.run_on_all(lambda: work() if self._leads else None)

    def _new_identity(self, iteration: int) -> SaveIdentity:
        identity = self._coordinator.all_reduce(
            lambda: self._highest_sequence() if self._leads else 0,
            lambda highest: SaveIdentity(uuid.uuid4().hex, iteration, max(highest) + 1),
        )
        self._last_sequence = identity.sequence
        return identity

    def _highest_sequence(self) -> int:
        self.wait_for_cleanup()
        if self._last_sequence is None:
            self._last_sequence = max((save.identity.sequence for save in self._history.saves()), default=0)
        return max(self._last_sequence, self.parent.sequence if self.parent else 0)

    def _write_and_seal(self, transaction: Commit, save: PreparedSave, identity: SaveIdentity) -> CommittedSave:
        coordinator = self._coordinator
        committed = CommittedSave(transaction.folder, 0, {})

        def conclude(files: list[_WrittenFile]) -> list[Manifest | None]:
            nonlocal committed
            diverged = _find_diverged(save.plan, files)
            committed = CommittedSave(transaction.folder, sum(file.entry.size for file in files), diverged)
            manifest = self._manifest(save, identity, files, diverged)
            return [manifest if leader == rank else None for rank, leader in enumerate(self._disks)]

        workplace = coordinator.reduce_scatter(
            lambda: transaction.begin() if self._leads else "",
            lambda workplaces: [workplaces[leader] for leader in self._disks],
        )
        manifest = coordinator.reduce_scatter(lambda: self._write_file(save, workplace, identity.save_id), conclude)
        coordinator.run_on_all(lambda: transaction.seal(manifest) if manifest else None)
        return committed

    def _write_file(self, save: PreparedSave, workplace: str, save_id: str) -> _WrittenFile:
        tensor_bytes = save.open_tensors()

        def until_another_rank_fails(number: int) -> Iterator[memoryview]:
            for chunk in tensor_bytes(number):
                self._coordinator.check()
                yield chunk

        entry, checksums = save.plan.write(self.root / workplace, save_id, save.values, until_another_rank_fails)
        return _WrittenFile(
            entry=entry._replace(disk=self._disks[self._coordinator.rank]),
            copy_checksums=checksums,
            shared_checksums=shared_checksums(save.shared_values),
            ema_in_optimizer=save.ema_in_optimizer,
        )

    def _manifest(
        self, save: PreparedSave, identity: SaveIdentity, files: Sequence[_WrittenFile], diverged: Diverged
    ) -> Manifest:
        metadata = dataclasses.replace(
            save.metadata,
            created=current_time(),
            versions={"layerzero-ckpt": _own_version(), "torch": str(torch.__version__)},
            has_optimizer=save.plan.schema.optimizer is not None,
            ema_in_optimizer=any(file.ema_in_optimizer for file in files),
        )
        caveats = dataclasses.replace(save.caveats, diverged=diverged)
        entries = [file.entry for file in files]
        return Manifest(
            identity, self.parent, metadata.to_about(), entries, save.plan.encoded_index, caveats=caveats.encode()
        )

    def _clean_up(self, transaction: Commit) -> None:
        """The save is already durable, so a failure here only leaves more on the disk."""
        try:
            commit.finish(transaction, first=not self._has_cleaned_up)
            self._has_cleaned_up = True
            for save in self._history.prunable(self._keep):
                commit.delete_checkpoint(save.folder)
        except CheckpointError as error:
            log.warning("Could not clear old checkpoints: %s", error)


def _find_diverged(plan: SavePlan, files: Sequence[_WrittenFile]) -> Diverged:
    diverged = plan.comparison.find_diverged([file.copy_checksums for file in files])
    for key, how in unequal_shared([file.shared_checksums for file in files]):
        diverged.setdefault(key.part, {})[key.name] = how
    return diverged


@functools.cache
def _own_version() -> str:
    try:
        return importlib.metadata.version("layerzero-ckpt")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"
