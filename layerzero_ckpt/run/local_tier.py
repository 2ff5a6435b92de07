"""Saves onto the nodes' own disks. One counts once it has its replicas, and the durable root's record names it."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import os
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.cluster.filesystems import find_disks
from layerzero_ckpt.engine.save.contents import PreparedSave
from layerzero_ckpt.engine.save.planner import Planner
from layerzero_ckpt.engine.save.replication import Replication
from layerzero_ckpt.engine.save.snapshot import Snapshot
from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint, StorageError, Superseded, UsageError
from layerzero_ckpt.formats import local_record, tracker
from layerzero_ckpt.formats.local_record import LocalRecord, RootState, Sighting, judge
from layerzero_ckpt.formats.metadata import SaveIdentity, run_of
from layerzero_ckpt.formats.native import commit, manifest
from layerzero_ckpt.io import mounts
from layerzero_ckpt.io.locations import Location, PathLike, is_url
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.messages import log
from layerzero_ckpt.run.committer import CommittedSave, Committer


def locate_local(folder: PathLike) -> Location:
    """The location of a node's local folder. Raises `UsageError` for a URL."""
    if is_url(folder):
        raise UsageError(
            "The local tier cannot be at a URL.", remedy="Name a folder on each node's disk or in /dev/shm."
        )
    return locate(folder)


class _Standing(NamedTuple):
    """What the root's records say as a save begins."""

    record: LocalRecord | None  # the one that a resume would go by
    is_on_all_disks: bool  # whether each of the root's disks has a record of that very save
    kept: list[SaveIdentity]  # the local saves that must outlast a failure of this one
    number: int  # for the next record


class LocalTier:
    """The local tier of one durable root. All ranks make one, and call its methods together.

    It has a plan of its own, since each node's disk gets a copy of the tensors that the ranks hold alike.
    """

    def __init__(
        self, folder: Location, durable: Committer, coordinator: Coordinator, replication: Replication
    ) -> None:
        self._folder = folder
        self._coordinator = coordinator
        self._durable = durable
        self._replication = replication
        self._disks: list[int] = []
        self._committer: Committer | None = None  # of the run's own folder, whose name the first save tells
        self._planner = Planner(coordinator)
        self._mended: SaveIdentity | None = None  # the last finite save, once it has all its replicas again
        self._obstacle: StorageError | None = None  # why the present save has no plan here

    @property
    def own_entries(self) -> Sequence[int]:
        """The numbers of the entries that this rank writes by the present plan."""
        return self._planner.plan.own_entries if self._planner.plan else ()

    def prepare(self) -> Sequence[int]:
        """As `Committer.probe`, with a warning if there are too few nodes for the replicas."""
        if self._disks:
            return self._disks
        self._disks = find_disks(self._coordinator, self._folder)
        nodes = len(set(self._disks))
        if nodes <= self._replication.replicas and self._coordinator.is_rank_0:
            log.warning(
                "The ranks see %d disk(s) under %s, so each local file gets %d replica(s) and not %d.",
                nodes,
                self._folder,
                nodes - 1,
                self._replication.replicas,
            )
        return self._disks

    def plan(self, iteration: int, snapshot: Snapshot) -> None:
        """Plan the local files of the save that is beginning. A folder that cannot be written is left to `commit`."""
        self._obstacle = None
        try:
            disks = self.prepare()
        except StorageError as error:
            self._obstacle = error
        else:
            without_frozen = dataclasses.replace(snapshot, left_out=())  # the root's planner has their digests
            self._planner.begin(iteration, lambda: without_frozen, disks)

    def commit(self, save: PreparedSave) -> CommittedSave:
        """Write a save into this tier. A durable one then goes on into the root, from the same bytes.

        The record names a durable save only once the root has it. A run that resumed from its local copy before then
        would never make it again, though it may be the last, or one to be kept for good.
        """
        coordinator = self._coordinator
        look = functools.partial(self._look_at_root, save.iteration)
        previous, is_on_all_disks, kept, number = coordinator.all_reduce(look, self._standing)
        save_id, name = coordinator.run_on_rank_0(lambda: self._name_save(save.iteration))
        save = dataclasses.replace(save, save_id=save_id)
        begun = None if save.is_local else SaveIdentity(save_id, save.iteration, sequence=0)
        if previous and (begun or not is_on_all_disks):
            self._write(previous._replace(number=number, begun=begun), save.iteration)

        here: CommittedSave | None
        if save.is_local:
            committed = here = self._commit_here(save, name, kept)
        else:
            here = self._try_commit_here(save, name, kept)
            committed = self._durable.commit(save)

        identity = (here or committed).identity
        is_finite = coordinator.run_on_rank_0(lambda: not committed.caveats.non_finite.tensors)
        record = LocalRecord(
            number=number + 1,
            folder=name,
            save=identity,
            last_finite=identity if is_finite else _finite_before(identity, previous),
            parent=self._durable.lineage.parent_of(save.iteration),
            root=RootState(None, None, []),  # each disk fills in its own
            chosen_start=save.metadata.chosen_start,
        )
        if here and not is_finite:
            self._mend_last_finite(record)
        self._write(record, save.iteration)
        if save.is_local:
            self._durable.lineage.note_save(identity, is_durable=False)
        if here and self._committer:
            self._committer.clear_all_but({named.save_id for named in _named_by([record])})
        return committed

    def wait_for_cleanup(self) -> None:
        """Wait until the last local save has cleared the one before it."""
        if self._committer:
            self._committer.ownership.wait_for_cleanup()

    def close(self) -> None:
        """Leave the nodes' folders, and free the plan."""
        self._planner = Planner(self._coordinator)
        if self._committer:
            self._committer.close()

    def _look_at_root(self, iteration: int) -> Sighting | None:
        return Sighting.of(self._durable.root) if self._durable.take_fence(iteration) else None

    def _name_save(self, iteration: int) -> tuple[str, str]:
        """Make the save's id, and the name of its run's folder on the nodes.

        A root that is moved, mounted elsewhere or reached with new credentials keeps that name. A copy of a root
        gets another, so that it deletes nothing of the original's.
        """
        save_id = self._durable.new_save_id(iteration)
        root = self._durable.root
        has_one_disk = not any(self._durable.probe())
        place = mounts.inode_of(root) if root.renames and has_one_disk else str(root)
        digest = hashlib.sha256(os.fsencode(f"{run_of(save_id)} {place}")).hexdigest()
        return save_id, f"run_{digest[:16]}"

    def _mend_last_finite(self, record: LocalRecord) -> None:
        """A diverged run keeps that save for long, and nodes that are lost meanwhile take copies of it with them."""
        save = record.last_finite
        if save and save != self._mended and self._committer:
            folder = local_record.folder_on_node(self._folder, record, save)
            self._committer.mend_replicas(folder, save)
            self._mended = save

    def _standing(self, by_rank: list[Sighting | None]) -> _Standing:
        sightings = [sighting for sighting in by_rank if sighting]
        found = [sighting.record for sighting in sightings if sighting.record]
        valid = judge(sightings).record
        # A node that has left may hold a record that no other got. By the clock, later ones still outrank it.
        number = max([time.time_ns() // 1_000_000, *(record.number + 1 for record in found)])
        agreeing = [record for record in found if valid and record.save == valid.save]
        return _Standing(valid, len(agreeing) == len(sightings), _named_by([valid] if valid else found), number)

    def _try_commit_here(self, save: PreparedSave, name: str, kept: Collection[SaveIdentity]) -> CommittedSave | None:
        """A durable save is worth more than its local copy, and does not fail with that."""
        try:
            return self._commit_here(save, name, kept)
        except Superseded:
            raise
        except (StorageError, CorruptCheckpoint) as error:
            if self._coordinator.is_rank_0:
                log.warning("Iteration %d gets no copy in the local tier: %s", save.iteration, error)
            return None

    def _commit_here(self, save: PreparedSave, name: str, kept: Collection[SaveIdentity]) -> CommittedSave:
        if self._obstacle:
            raise self._obstacle
        assert self._planner.plan is not None, "plan() comes first"
        committer = self._committer_of(self._folder / name)
        self._coordinator.run_on_all(lambda: _make_room(committer, save.iteration, kept))
        return committer.commit(dataclasses.replace(save, plan=self._planner.plan), cleans_up=False)

    def _committer_of(self, folder: Location) -> Committer:
        if self._committer is None or str(self._committer.root) != str(folder):
            if self._committer:
                self._committer.close()
            self._committer = Committer(
                folder, self._coordinator, (), self._replication, remedy=None, disks=self._disks
            )
            self._committer.ownership.is_scratch = True  # /dev/shm and /tmp have cleaners
        return self._committer

    def _write(self, record: LocalRecord, iteration: int) -> None:
        def write() -> None:
            fence = self._durable.take_fence(iteration)
            if fence is None:
                return
            self._durable.ownership.note_local_save(record.save.save_id)
            try:
                data = record._replace(root=RootState.of(fence.root)).dumps()
                fence.require()  # or that may have been the state of an empty mount point
                (fence.guarded_root / local_record.NAME).replace_with(data)
            except CheckpointError as error:
                self._durable.ownership.explain(error, fence)
                raise

        self._coordinator.run_on_all(write)


def _named_by(records: Sequence[LocalRecord]) -> list[SaveIdentity]:
    return [save for record in records for save in (record.save, record.last_finite) if save]


def _finite_before(save: SaveIdentity, previous: LocalRecord | None) -> SaveIdentity | None:
    last_finite = previous.last_finite if previous else None
    if last_finite and last_finite.iteration <= save.iteration and run_of(last_finite) == run_of(save):
        return last_finite
    return None


def _make_room(committer: Committer, iteration: int, kept: Collection[SaveIdentity]) -> None:
    """Delete what failed and killed saves have left. With those, a disk with room for two would stay full."""
    fence = committer.take_fence(iteration)
    if fence is None:
        return
    root = fence.guarded_root
    visible = [(tag, root / name) for name in root.names() if (tag := tracker.tag_of(name)) is not None]
    for tag, folder in [*visible, *commit.siblings(root, commit.SAVING), *commit.siblings(root, commit.REPLACED)]:
        with commit.warning_if_stuck(folder):
            save_id = manifest.save_id_in(folder)  # without one, its rank files may still be a kept save's
            if not any(tag == save.iteration and save_id in (None, save.save_id) for save in kept):
                folder.remove()
