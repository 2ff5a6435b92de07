"""The second half of a save: from a prepared save to a durable checkpoint in one root, and the pruning after it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext, suppress
from typing import NamedTuple

from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint, StorageError, Superseded, Unsupported
from layerzero_ckpt.formats import tracker
from layerzero_ckpt.formats.caveats import Caveats, NonFinite
from layerzero_ckpt.formats.metadata import SaveIdentity, new_save_id
from layerzero_ckpt.formats.native import commit
from layerzero_ckpt.formats.native.commit import Commit
from layerzero_ckpt.formats.native.fence import Fence
from layerzero_ckpt.formats.native.loadable import require_loadable
from layerzero_ckpt.formats.native.manifest import Manifest
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import log
from layerzero_ckpt.runtime.coordinator import Coordinator
from layerzero_ckpt.save import finiteness
from layerzero_ckpt.save.background import BackgroundThread
from layerzero_ckpt.save.contents import PreparedSave, WrittenFile, find_diverged, full_metadata, write_file
from layerzero_ckpt.save.filesystems import find_disks
from layerzero_ckpt.save.ownership import Ownership
from layerzero_ckpt.save.replication import Replication, Replicator
from layerzero_ckpt.save.retention import Policy


class CommittedSave(NamedTuple):
    """A durable checkpoint. Only rank 0 knows more than its folder and its identity."""

    folder: Location
    identity: SaveIdentity
    size: int = 0
    caveats: Caveats = Caveats()


class Committer:
    """Writes prepared saves into one root. All ranks make one, and call its methods together.

    Ranks may see different file systems under the root's path. On each, the lowest rank leads: it alone holds the
    fence, makes and renames folders, writes the manifest and the tracker, and prunes.

    Attributes:
        ownership: What it shares with this process's other committers of the root.
    """

    def __init__(
        self, root: Location, coordinator: Coordinator, keep: Sequence[Policy], replication: Replication
    ) -> None:
        self.root = root
        self.ownership = Ownership.of(root)
        self._coordinator = coordinator
        self._keep = keep
        self._replication = replication
        self._replicator: Replicator | None = None
        self._disks: list[int] = []
        self._transaction: Commit | None = None  # on a leader: that of the last save
        self._fence: Fence | None = None  # on a leader
        self._parents: list[SaveIdentity] = []  # the saves that the next one may follow
        self._last_save_seen: SaveIdentity | None = self.ownership.last_save
        self._verdict = finiteness.Verdict()
        self._loadable_index = b""

    def probe(self) -> Sequence[int]:
        """For each rank, the rank that leads on its file system. The first call is a step of all ranks.

        Raises:
            StorageError: Some rank cannot write into the root.
        """
        if not self._disks:
            self._disks = find_disks(self._coordinator, self.root)
            self._replicator = Replicator(self._coordinator, self._disks, self._replication)
        return self._disks

    def take_fence(self) -> Fence | None:
        """On a leader, the fence, as `Ownership.fence_for` gives it. None on any other rank."""
        if self._disks[self._coordinator.rank] == self._coordinator.rank:
            self._fence = self.ownership.fence_for(self)
        return self._fence

    def note_load(self, identity: SaveIdentity | None, *, is_resume: bool) -> None:
        """Take note of a save that the run has loaded. Retention follows the line from each save to its parent.

        Args:
            identity: None for a checkpoint of another tool.
            is_resume: False if it may have gone into another model. The next save's iteration then tells.
        """
        if is_resume:
            self._parents = []
            self._last_save_seen = self.ownership.last_save
        if identity:
            self._parents.append(identity)

    def commit(self, save: PreparedSave, *, cleans_up: bool = True) -> CommittedSave:
        """Write every rank's file, then make the folder and the tracker show the save. A kill may come anywhere.

        Without `cleans_up`, earlier saves stay until `clear_all_but`.

        Raises:
            Superseded: A newer job has taken the root.
        """
        with self.ownership.turn if self._coordinator.is_root else nullcontext():
            identity = self._new_identity(save)
            tag = tracker.RELEASE if save.is_release else save.iteration
            transaction = Commit(self._fence, tag, identity.save_id) if self._fence else None
            try:
                committed = self._publish(transaction, save, identity, self.root / tracker.folder_name(tag))
            except BaseException:
                self.ownership.may_have_leftovers = True
                with suppress(CheckpointError):
                    _if_leading(transaction, Commit.abandon)
                raise
            self.ownership.last_save = identity
            self.note_load(identity, is_resume=True)
            self._transaction = transaction
            if cleans_up:
                self._start_cleanup(self._prune)
        return committed

    def clear_all_but(self, save_ids: Collection[str]) -> None:
        """After a commit: start to delete all other saves."""
        self._start_cleanup(lambda transaction: transaction.clear_all_but(save_ids))

    def close(self) -> None:
        """Leave the root, once its pruning has ended."""
        self.ownership.wait_for_cleanup()
        self.ownership.leave(self)
        if self._replicator:
            self._replicator.close()

    def _new_identity(self, save: PreparedSave) -> SaveIdentity:
        def highest_sequence() -> int:
            if self.take_fence() is None:
                return 0
            return max([self.ownership.highest_sequence, *(parent.sequence for parent in self._parents)])

        def next_identity(highest: list[int]) -> SaveIdentity:
            save_id = save.save_id or new_save_id(self.parent_of(save.iteration))
            return SaveIdentity(save_id, save.iteration, max(highest) + 1)

        identity = self._coordinator.all_reduce(highest_sequence, next_identity)
        if self._fence:
            self.ownership.note_save(identity.save_id, identity.sequence)
        return identity

    def _publish(
        self, transaction: Commit | None, save: PreparedSave, identity: SaveIdentity, folder: Location
    ) -> CommittedSave:
        coordinator = self._coordinator
        committed = CommittedSave(folder, identity)
        written: list[WrittenFile] = []  # this rank's

        def write() -> WrittenFile:
            disk = self._disks[coordinator.rank]
            written.append(write_file(coordinator, save, self.root / workplace, identity.save_id, disk))
            return written[0]

        def conclude(files: list[WrittenFile]) -> list[Manifest | None]:
            nonlocal committed
            non_finite = self._verdict.judge((file.non_finite for file in files), lambda: self._parent_folder(save))
            caveats = dataclasses.replace(save.caveats, diverged=find_diverged(save.plan, files), non_finite=non_finite)
            committed = CommittedSave(folder, identity, sum(file.entry.size for file in files), caveats)
            self._spare_only_way_back(folder, non_finite)
            manifest = self._manifest(save, identity, files, caveats)
            require_loadable(manifest, folder, with_contents=save.plan.encoded_index is not self._loadable_index)
            self._loadable_index = save.plan.encoded_index
            return [manifest if leader == rank else None for rank, leader in enumerate(self._disks)]

        try:
            workplace = coordinator.reduce_scatter(
                lambda: transaction.begin() if transaction else "",
                lambda workplaces: [workplaces[leader] for leader in self._disks],
            )
            manifest = coordinator.reduce_scatter(write, conclude)
            if self._replicator:
                self._replicator.copy(self.root / workplace, written[0].entry, identity.save_id)
            coordinator.run_on_all(lambda: transaction.seal(manifest) if transaction and manifest else None)
            coordinator.run_on_all(lambda: _if_leading(transaction, Commit.swap))
            coordinator.run_on_all(lambda: _if_leading(transaction, Commit.point_tracker))
        except (StorageError, CorruptCheckpoint):
            self._blame_newer_job()
            raise
        return committed

    def _blame_newer_job(self) -> None:
        """A job that has lost the root meets all kinds of errors. It is told their cause instead."""
        try:
            self._coordinator.run_on_all(lambda: self._fence.require() if self._fence else None)
        except Superseded:
            raise
        except CheckpointError:
            pass  # the first error says more

    def _spare_only_way_back(self, folder: Location, non_finite: NonFinite) -> None:
        if not non_finite.tensors:
            return
        finite = [str(save.folder) for save in self.ownership.history.saves() if not save.non_finite]
        if finite == [str(folder)]:
            raise Unsupported(
                f"This save has NaN or infinity in {non_finite}, and would replace {folder}, the only finite one.",
                remedy="Resume from that one, or save under another iteration.",
            )

    def _manifest(
        self, save: PreparedSave, identity: SaveIdentity, files: Sequence[WrittenFile], caveats: Caveats
    ) -> Manifest:
        return Manifest(
            identity=identity,
            parent=self.parent_of(identity.iteration),
            about=full_metadata(save, files).to_about(),
            files=[file.entry for file in files],
            contents=save.plan.encoded_index,
            caveats=caveats.encode(),
            earlier=self.ownership.history.to_record(),
        )

    def parent_of(self, iteration: int) -> SaveIdentity | None:
        """The save in this root that one of this iteration would follow."""
        last_save = self.ownership.last_save
        if last_save and last_save != self._last_save_seen:  # another committer of this process has had its turn
            self._parents.append(last_save)
            self._last_save_seen = last_save
        earlier = [parent for parent in self._parents if parent.iteration <= iteration]
        return max(earlier or self._parents[-1:], key=lambda parent: parent.iteration, default=None)

    def _parent_folder(self, save: PreparedSave) -> Location | None:
        parent = self.parent_of(save.iteration)
        return next((each.folder for each in self.ownership.history.saves() if each.identity == parent), None)

    def _start_cleanup(self, prune: Callable[[Commit], None]) -> None:
        if transaction := self._transaction:
            self.ownership.cleanup = BackgroundThread("layerzero-prune", lambda: self._clean_up(transaction, prune))

    def _prune(self, transaction: Commit) -> None:
        for save in self.ownership.history.prunable(self._keep):
            with commit.warning_if_stuck(save.folder):
                transaction.prune(save.folder.name, save.identity)

    def _clean_up(self, transaction: Commit, prune: Callable[[Commit], None]) -> None:
        """The save is already durable, so a failure here only leaves more on the disk."""
        try:
            transaction.finish(search_folders=self.ownership.may_have_leftovers)
            self.ownership.may_have_leftovers = False
            prune(transaction)
        except CheckpointError as error:
            log.warning("Could not clear old checkpoints: %s", error)


def _if_leading(transaction: Commit | None, step: Callable[[Commit], None]) -> None:
    if transaction:
        step(transaction)
