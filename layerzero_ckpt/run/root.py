"""A folder with a series of saves, as its writer sees it: its fence, its tracker, and the clearing after a save."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from layerzero_ckpt.cluster import topology
from layerzero_ckpt.cluster.topology import Nodes
from layerzero_ckpt.engine.background import BackgroundThread
from layerzero_ckpt.engine.save.commit import Destination
from layerzero_ckpt.engine.save.file_copies import FileCopier, FileCopies
from layerzero_ckpt.errors import CheckpointError, Unsupported
from layerzero_ckpt.formats import local_record, tracker
from layerzero_ckpt.formats.caveats import NonFinite
from layerzero_ckpt.formats.local_record import LocalRecord, RootState
from layerzero_ckpt.formats.native import commit, manifest
from layerzero_ckpt.formats.native.commit import Commit, InPlaceCommit, RenameCommit
from layerzero_ckpt.formats.native.fence import Fence
from layerzero_ckpt.formats.native.manifest import SaveSummary
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import log
from layerzero_ckpt.run.claim import Claim
from layerzero_ckpt.run.ownership import Ownership
from layerzero_ckpt.run.retention import Policy


class Root:
    """A run's root, or its folder in the local tier. Every rank makes one, which changes nothing on any disk.

    On each node, only the leader holds the fence, writes the tracker and deletes.

    Args:
        location: The folder.
        nodes: The ranks, by the files that they see there.
        replication: How many other nodes keep each file.
        claim: Keeps the job from writing over another run. None if the folder is this run's alone.
        ownership: What it shares with this process's other writers of the folder.

    Attributes:
        fence: On a leader, once it has begun to save.
        last_commit: On a leader: that of the last save which succeeded.
    """

    def __init__(
        self, location: Location, nodes: Nodes, replication: FileCopies, claim: Claim | None, ownership: Ownership
    ) -> None:
        self.location = location
        self.nodes = nodes
        self.file_copier = FileCopier(nodes, replication)
        self.ownership = ownership
        self.fence: Fence | None = None
        self.last_commit: Commit | None = None
        self._claim = claim

    def take_fence(self, iteration: int) -> Fence:
        """Return the fence for a save of this iteration.

        The first call takes it from any other job. Call it on a leader.

        Raises:
            Superseded: Another job has taken the root, or has got further there.
            RootInUse: The save would write over another run's.
        """
        claim = self._claim
        if claim is None:
            self.fence = self.ownership.fence_for(self, lambda: None)
            return self.fence
        is_first = self.fence is None
        self.fence = self.ownership.fence_for(self, lambda: claim.check_first_save(self.ownership.history, iteration))
        claim.require_free(iteration)
        if is_first and self.nodes.coordinator.is_rank_0:
            claim.warn_of_other_runs(iteration)
        return self.fence

    def write_record(self, record: LocalRecord, iteration: int) -> None:
        """Write the file that names the run's save in the local tier. Call it on a leader."""
        fence = self.take_fence(iteration)
        self.ownership.note_save(record.save.save_id)
        try:
            data = record._replace(root=RootState.of(fence.root)).dumps()
            fence.require()  # or that may have been the state of an empty mount point
            (fence.guarded_root / local_record.NAME).replace_with(data)
        except CheckpointError as error:
            self.explain(error)
            raise

    def explain(self, error: CheckpointError) -> None:
        """Raise the cause of a failed write, if the folder has vanished or another job has taken it."""
        if self.fence:
            self.ownership.explain(error, self.fence)

    def start_pruning(self, keep: Sequence[Policy]) -> None:
        """Start to delete the saves that no policy keeps. Call it after a save."""

        def prune(fence: Fence) -> None:
            for save in self.ownership.history.prunable(keep):
                with commit.warning_if_stuck(save.folder):
                    fence.require()
                    commit.delete_checkpoint(fence.guarded_root / save.folder.name, save.identity)

        self._start_cleanup(prune)

    def start_clearing_all_but(self, save_ids: Collection[str]) -> None:
        """Start to delete every other iteration's folder, damaged ones too. Call it after a save."""

        def clear(fence: Fence) -> None:
            root = fence.guarded_root
            for name in root.names():
                if tracker.tag_of(name) is not None and manifest.save_id_in(root / name) not in save_ids:
                    with commit.warning_if_stuck(root / name):
                        commit.delete_folder(root / name)

        self._start_cleanup(clear)

    def close(self) -> None:
        """Leave the root, once its pruning has ended."""
        self.ownership.wait_for_cleanup()
        self.ownership.leave(self)

    def _start_cleanup(self, delete_saves: Callable[[Fence], None]) -> None:
        fence = self.fence
        last_commit = self.last_commit
        if fence is None or last_commit is None:
            return

        def clean_up() -> None:
            try:
                last_commit.clear_replaced()
                root = fence.guarded_root
                commit.clear_leftovers(root, search_folders=self.ownership.may_have_leftovers)
                self.ownership.may_have_leftovers = False
                for name in filter(topology.is_abandoned_probe, root.names()):
                    with commit.warning_if_stuck(root / name):
                        (root / name).remove()
                delete_saves(fence)
            except CheckpointError as error:  # the save is already durable, so this only leaves more on the disk
                log.warning("Could not clear old checkpoints: %s", error)

        self.ownership.cleanup = BackgroundThread("layerzero-prune", clean_up)


@dataclass(eq=False, kw_only=True)
class IterationFolder(Destination):
    """The destination of a save in a root whose fence is taken. The tracker names it in the end.

    Attributes:
        tag: The iteration, or "release".
        before: What each leader does first.
    """

    root: Root
    tag: tracker.Tag
    before: Callable[[], object] | None = None

    @classmethod
    def of(cls, root: Root, tag: tracker.Tag, prefix: str = tracker.FOLDER_PREFIX) -> IterationFolder:
        """Return the destination with this tag in a root."""
        folder = root.location / tracker.folder_name(tag, prefix)
        return cls(
            folder=folder, fenced=root.location, nodes=root.nodes, file_copier=root.file_copier, root=root, tag=tag
        )

    def begin(self, save_id: str) -> tuple[Commit, int]:
        if self.before:
            self.before()
        assert self.root.fence is not None, "take_fence() comes first"
        ownership = self.root.ownership
        ownership.note_save(save_id)
        if self.parent:
            ownership.highest_sequence = max(ownership.highest_sequence, self.parent.sequence)
        ownership.highest_sequence += 1
        kind = RenameCommit if self.fenced.renames else InPlaceCommit
        return kind(self.root.fence, self.folder.name, save_id), ownership.highest_sequence

    def finish(self, commit: Commit) -> None:
        assert self.root.fence is not None, "take_fence() comes first"
        if self.fenced.renames:
            self.root.fence.require()
        tracker.write_tracker(self.root.fence.guarded_root, self.tag)
        self.root.last_commit = commit

    def explain(self, error: CheckpointError) -> None:
        self.root.explain(error)

    def require_room_for_diverged(self, non_finite: NonFinite) -> None:
        finite = [str(save.folder) for save in self.root.ownership.history.saves() if not save.non_finite]
        if finite == [str(self.folder)]:
            raise Unsupported(
                f"This save has NaN or infinity in {non_finite}, and would replace {self.folder}, the only finite one.",
                remedy="Resume from that one, or save under another iteration.",
            )

    def find_parent(self) -> Location | None:
        for save in self.root.ownership.history.saves():
            if save.identity == self.parent:
                return save.folder
        return None

    def earlier_saves(self) -> Mapping[str, SaveSummary]:
        return self.root.ownership.history.to_record()
