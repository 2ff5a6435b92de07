"""The second half of a save: from a prepared save to a durable checkpoint in one root, and the pruning after it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import NamedTuple

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.cluster.filesystems import find_disks
from layerzero_ckpt.engine.background import BackgroundThread
from layerzero_ckpt.engine.save import finiteness
from layerzero_ckpt.engine.save.contents import PreparedSave, WrittenFile, find_diverged, full_metadata, write_file
from layerzero_ckpt.engine.save.replication import Replication, Replicator
from layerzero_ckpt.errors import (
    CheckpointError,
    CorruptCheckpoint,
    RootInUse,
    RootVanished,
    StorageError,
    Superseded,
    Unsupported,
)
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
from layerzero_ckpt.run import pins
from layerzero_ckpt.run.claim import check_claim, require_not_overtaken
from layerzero_ckpt.run.lineage import Lineage
from layerzero_ckpt.run.ownership import Ownership
from layerzero_ckpt.run.retention import Policy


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
        lineage: Which save the next one follows.
    """

    def __init__(
        self,
        root: Location,
        coordinator: Coordinator,
        keep: Sequence[Policy],
        replication: Replication,
        *,
        remedy: str | None,
        disks: Sequence[int] = (),
    ) -> None:
        """Prepare the writing, and change nothing on any disk.

        Args:
            root: Where the saves go.
            coordinator: The ranks that save together.
            keep: The policies of retention.
            replication: How many other nodes keep each file.
            remedy: What to tell a job that would write over another run. None if the root is this run's alone.
            disks: What `probe` gives, if that is known.
        """
        self.root = root
        self.lineage = Lineage(root)
        self._remedy = remedy
        self._others: Mapping[int, Location] = {}  # on a leader: the folders of other runs
        self._joined_run: str | None = None  # on a leader
        self.ownership = Ownership.of(root)
        self._coordinator = coordinator
        self._keep = keep
        self._replication = replication
        self._disks = list(disks)
        self._replicator = Replicator(coordinator, disks, replication) if disks else None
        self._transaction: Commit | None = None  # on a leader: that of the last save
        self._fence: Fence | None = None  # on a leader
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
            self.ownership.note_root()
        return self._disks

    def require_claim(self, iteration: int) -> None:
        """Raise now what a first save of this iteration would raise for the saves in the root. A step of all ranks."""
        self._coordinator.run_on_all(lambda: self._check_claim(iteration) if self._is_leading() else None)

    def take_fence(self, iteration: int) -> Fence | None:
        """Return the fence for a save of this iteration, as `Ownership.fence_for` does. None unless this rank leads."""
        if not self._is_leading():
            return None
        is_first = self._fence is None
        self._fence = self.ownership.fence_for(self, lambda: self._check_first_save(iteration))
        other = self._others.get(iteration)
        if other and other.stat():
            raise RootInUse(
                f"{other} is another run's, and this save would replace it.", remedy="Move that folder out of the root."
            )
        if is_first and self._others and self._coordinator.is_rank_0 and not self.lineage.run_at(iteration):
            log.warning(
                "This is a new run. The one before it stays in %s, up to %s, and is never pruned.",
                self.root,
                self._others[max(self._others)],
            )
        ahead = [each for each in self._others if each > iteration]
        if is_first and ahead and self._coordinator.is_rank_0:
            log.warning(
                "Move %s away: it is another run's, and a save of its iteration will fail.", self._others[min(ahead)]
            )
        return self._fence

    def new_save_id(self, iteration: int) -> str:
        """On rank 0, after `take_fence`: make the id of a save, which begins with that of its run."""
        return new_save_id(self.lineage.run_at(iteration) or self._joined_run)

    def _is_leading(self) -> bool:
        return self._disks[self._coordinator.rank] == self._coordinator.rank

    def commit(self, save: PreparedSave, *, cleans_up: bool = True) -> CommittedSave:
        """Write every rank's file, then make the folder and the tracker show the save. A kill may come anywhere.

        Without `cleans_up`, earlier saves stay until `clear_all_but`.

        Raises:
            Superseded: Another job has taken the root, or has got further there.
            RootInUse: The save would write over another run's.
        """
        with self.ownership.turn if self._coordinator.is_rank_0 else nullcontext():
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
            self.lineage.note_save(identity, is_durable=True)
            self._transaction = transaction
            if cleans_up:
                self._start_cleanup(self._prune)
        return committed

    def clear_all_but(self, save_ids: Collection[str]) -> None:
        """After a commit: start to delete all other saves."""
        self._start_cleanup(lambda transaction: transaction.clear_all_but(save_ids))

    def mend_replicas(self, folder: Location, save: SaveIdentity) -> None:
        """Copy the files of an earlier save to further nodes, where lost ones have left too few. Steps of all ranks.

        Args:
            folder: Where this node has the save, if it has it.
            save: Which one it is.
        """
        assert self._replicator is not None, "probe() comes first"
        self._replicator.mend(folder, self.root / tracker.folder_name(save.iteration), save.save_id)

    def close(self) -> None:
        """Leave the root, once its pruning has ended."""
        self.ownership.wait_for_cleanup()
        self.ownership.leave(self)
        if self._replicator:
            self._replicator.close()

    def _check_first_save(self, iteration: int) -> None:
        if self._remedy is not None:
            require_not_overtaken(self.root, self.lineage, iteration)
            self._check_claim(iteration)

    def _check_claim(self, iteration: int) -> None:
        self._others, self._joined_run = check_claim(
            self.ownership.history, self.lineage, iteration, self._remedy or ""
        )

    def _new_identity(self, save: PreparedSave) -> SaveIdentity:
        parent = self.lineage.parent_of(save.iteration)

        def highest_sequence() -> int:
            if self.take_fence(save.iteration) is None:
                return 0
            self._spare_base_of_others(save, parent)
            return max([self.ownership.highest_sequence, parent.sequence if parent else 0])

        def next_identity(highest: list[int]) -> SaveIdentity:
            save_id = save.save_id or self.new_save_id(save.iteration)
            return SaveIdentity(save_id, save.iteration, max(highest) + 1)

        identity = self._coordinator.all_reduce(highest_sequence, next_identity)
        if self._fence:
            self.ownership.note_save(identity.save_id, identity.sequence)
        return identity

    def _spare_base_of_others(self, save: PreparedSave, parent: SaveIdentity | None) -> None:
        is_repeated = parent is not None and parent.iteration == save.iteration  # it has the same weights
        if self._remedy is not None and not save.is_release and not is_repeated:
            pins.require_not_needed(self.root / tracker.folder_name(save.iteration))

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
        except (StorageError, CorruptCheckpoint) as error:
            self._raise_cause(error)
            raise
        return committed

    def _raise_cause(self, error: CheckpointError) -> None:
        """A job that has lost the root meets all kinds of errors. It is told their cause instead."""
        try:
            self._coordinator.run_on_all(lambda: self.ownership.explain(error, self._fence) if self._fence else None)
        except (Superseded, RootVanished):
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
            parent=self.lineage.parent_of(identity.iteration),
            about=full_metadata(save, files).to_about(),
            files=[file.entry for file in files],
            contents=save.plan.encoded_index,
            caveats=caveats.encode(),
            earlier=self.ownership.history.to_record(),
        )

    def _parent_folder(self, save: PreparedSave) -> Location | None:
        parent = self.lineage.parent_of(save.iteration)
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
