"""Saves onto the nodes' own disks. One counts once it has its replicas, and the durable root's record names it."""

from __future__ import annotations

import dataclasses
import hashlib
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from layerzero_ckpt.errors import CheckpointError, StorageError, Superseded, UsageError
from layerzero_ckpt.formats import local_record, tracker
from layerzero_ckpt.formats.local_record import LocalRecord, RootState, Sighting, judge
from layerzero_ckpt.formats.metadata import SaveIdentity, new_save_id
from layerzero_ckpt.formats.native import commit, manifest
from layerzero_ckpt.io.locations import Location, PathLike, is_url, locate
from layerzero_ckpt.messages import log
from layerzero_ckpt.runtime.coordinator import Coordinator
from layerzero_ckpt.save.committer import CommittedSave, Committer
from layerzero_ckpt.save.contents import PreparedSave
from layerzero_ckpt.save.planner import Planner
from layerzero_ckpt.save.replication import Replication
from layerzero_ckpt.save.snapshot import Snapshot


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
        # Jobs with different roots can share the nodes' folders.
        name = coordinator.run_on_root(lambda: hashlib.sha256(durable.root.identity().encode()).hexdigest()[:16])
        self._coordinator = coordinator
        self._durable = durable
        self._replicas = replication.replicas
        self._committer = Committer(folder / f"run_{name}", coordinator, (), replication)
        self._planner = Planner(coordinator)
        self._is_prepared = False
        self._obstacle: StorageError | None = None  # why the present save has no plan here

    @property
    def own_entries(self) -> Sequence[int]:
        """The numbers of the entries that this rank writes by the present plan."""
        return self._planner.plan.own_entries if self._planner.plan else ()

    def prepare(self) -> Sequence[int]:
        """As `Committer.probe`, with a warning if there are too few nodes for the replicas."""
        disks = self._committer.probe()
        nodes = len(set(disks))
        if nodes <= self._replicas and not self._is_prepared and self._coordinator.is_root:
            log.warning(
                "The ranks see %d disk(s) under %s, so each local file gets %d replica(s) and not %d.",
                nodes,
                self._committer.root.parent,
                nodes - 1,
                self._replicas,
            )
        self._is_prepared = True
        return disks

    def plan(self, iteration: int, snapshot: Snapshot) -> None:
        """Plan the local files of the save that is beginning. A folder that cannot be written is left to `commit`."""
        self._obstacle = None
        try:
            disks = self.prepare()
        except StorageError as error:
            self._obstacle = error
        else:
            self._planner.begin(iteration, lambda: snapshot, disks)

    def commit(self, save: PreparedSave) -> CommittedSave:
        """Write a save into this tier. A durable one then goes on into the root, from the same bytes.

        The record names a durable save only once the root has it. A run that resumed from its local copy before then
        would never make it again, though it may be the last, or one to be kept for good.
        """
        coordinator = self._coordinator
        previous, is_on_all_disks, kept, number = coordinator.all_reduce(self._look_at_root, self._standing)
        follows = self._durable.parent_of(save.iteration) or (previous.save if previous else None)
        save_id = coordinator.run_on_root(lambda: new_save_id(follows))
        save = dataclasses.replace(save, save_id=save_id)
        begun = None if save.is_local else SaveIdentity(save_id, save.iteration, sequence=0)
        if previous and (begun or not is_on_all_disks):
            self._write(previous._replace(number=number, begun=begun))

        here: CommittedSave | None
        if save.is_local:
            committed = here = self._commit_here(save, kept)
        else:
            here = self._try_commit_here(save, kept)
            committed = self._durable.commit(save)

        identity = (here or committed).identity
        is_finite = coordinator.run_on_root(lambda: not committed.caveats.non_finite.tensors)
        record = LocalRecord(
            number=number + 1,
            folder=self._committer.root.name,
            save=identity,
            last_finite=identity if is_finite else _finite_before(save.iteration, previous),
            parent=self._durable.parent_of(save.iteration),
            root=RootState(None, None, []),  # each disk fills in its own
        )
        self._write(record)
        if here:
            self._committer.clear_all_but({named.save_id for named in _named_by([record])})
        return committed

    def wait_for_cleanup(self) -> None:
        """Wait until the last local save has cleared the one before it."""
        self._committer.ownership.wait_for_cleanup()

    def close(self) -> None:
        """Leave the nodes' folders, and free the plan."""
        self._planner = Planner(self._coordinator)
        self._committer.close()

    def _look_at_root(self) -> Sighting | None:
        return Sighting.of(self._durable.root) if self._durable.take_fence() else None

    def _standing(self, by_rank: list[Sighting | None]) -> _Standing:
        sightings = [sighting for sighting in by_rank if sighting]
        found = [sighting.record for sighting in sightings if sighting.record]
        valid = judge(self._durable.root, sightings).record
        # A node that has left may hold a record that no other got. By the clock, later ones still outrank it.
        number = max([time.time_ns() // 1_000_000, *(record.number + 1 for record in found)])
        agreeing = [record for record in found if valid and record.save == valid.save]
        return _Standing(valid, len(agreeing) == len(sightings), _named_by([valid] if valid else found), number)

    def _try_commit_here(self, save: PreparedSave, kept: Collection[SaveIdentity]) -> CommittedSave | None:
        """A durable save is worth more than its local copy, and does not fail with that."""
        try:
            return self._commit_here(save, kept)
        except Superseded:
            raise
        except CheckpointError as error:
            if self._coordinator.is_root:
                log.warning("Iteration %d gets no copy in the local tier: %s", save.iteration, error)
            return None

    def _commit_here(self, save: PreparedSave, kept: Collection[SaveIdentity]) -> CommittedSave:
        if self._obstacle:
            raise self._obstacle
        assert self._planner.plan is not None, "plan() comes first"
        self._coordinator.run_on_all(lambda: self._make_room(kept))
        return self._committer.commit(dataclasses.replace(save, plan=self._planner.plan), cleans_up=False)

    def _make_room(self, kept: Collection[SaveIdentity]) -> None:
        """Delete what failed and killed saves have left. With those, a disk with room for two would stay full."""
        fence = self._committer.take_fence()
        if fence is None:
            return
        root = fence.guarded_root
        visible = [(tag, root / name) for name in root.names() if (tag := tracker.tag_of(name)) is not None]
        for tag, folder in [*visible, *commit.siblings(root, commit.SAVING), *commit.siblings(root, commit.REPLACED)]:
            with commit.warning_if_stuck(folder):
                save_id = manifest.save_id_in(folder)  # without one, its rank files may still be a kept save's
                if not any(tag == save.iteration and save_id in (None, save.save_id) for save in kept):
                    folder.remove()

    def _write(self, record: LocalRecord) -> None:
        def write() -> None:
            fence = self._durable.take_fence()
            if fence is None:
                return
            data = record._replace(root=RootState.of(fence.root)).dumps()
            self._durable.ownership.note_local_save(record.save.save_id)
            try:
                (fence.guarded_root / local_record.NAME).replace_with(data)
            except CheckpointError:
                fence.require()  # a newer job is the likelier cause
                raise

        self._coordinator.run_on_all(write)


def _named_by(records: Sequence[LocalRecord]) -> list[SaveIdentity]:
    return [save for record in records for save in (record.save, record.last_finite) if save]


def _finite_before(iteration: int, previous: LocalRecord | None) -> SaveIdentity | None:
    last_finite = previous.last_finite if previous else None
    return last_finite if last_finite and last_finite.iteration < iteration else None
