"""Saves onto the nodes' own disks. One counts once it has its replicas, and the durable root's record names it."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Sequence
from contextlib import suppress

from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint, Superseded, UsageError
from layerzero_ckpt.formats import local_record
from layerzero_ckpt.formats.local_record import LocalRecord, RootState
from layerzero_ckpt.formats.metadata import SaveIdentity, new_save_id, run_of
from layerzero_ckpt.io.locations import Location, PathLike, is_url, locate
from layerzero_ckpt.messages import log
from layerzero_ckpt.runtime.coordinator import Coordinator
from layerzero_ckpt.save.committer import CommittedSave, Committer, PreparedSave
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
        """Plan the local files of the save that is beginning."""
        self._planner.begin(iteration, lambda: snapshot, self.prepare())

    def commit(self, save: PreparedSave) -> CommittedSave:
        """Write a save into this tier. A durable one then goes on into the root, from the same bytes."""
        previous = self._coordinator.all_reduce(self._take_root, _newest)
        follows = self._durable.parent_of(save.iteration) or (previous.save if previous else None)
        save = dataclasses.replace(save, save_id=self._coordinator.run_on_root(lambda: new_save_id(follows)))
        if save.is_local:
            return self._commit_here(save, previous)[0]

        # A durable save is worth more than its local copy, and does not fail with that.
        record = None
        try:
            _, record = self._commit_here(save, previous)
        except Superseded:
            raise
        except CheckpointError as error:
            if self._coordinator.is_root:
                log.warning("Iteration %d gets no copy in the local tier: %s", save.iteration, error)
        committed = self._durable.commit(save)
        if record:  # from now on, a tracker that names the save before this one shows a rewind
            self._write(record._replace(number=record.number + 1, parent=committed.identity))
        return committed

    def wait_for_cleanup(self) -> None:
        """Wait until the last local save has cleared the one before it."""
        self._committer.ownership.wait_for_cleanup()

    def close(self) -> None:
        """Leave the nodes' folders, and free the plan."""
        self._planner = Planner(self._coordinator)
        self._committer.close()

    def _take_root(self) -> LocalRecord | None:
        if self._durable.take_fence():
            with suppress(CorruptCheckpoint):  # it is about to be replaced
                return LocalRecord.read(self._durable.root)
        return None

    def _commit_here(self, save: PreparedSave, previous: LocalRecord | None) -> tuple[CommittedSave, LocalRecord]:
        assert self._planner.plan is not None, "plan() comes first"
        committed = self._committer.commit(dataclasses.replace(save, plan=self._planner.plan), cleans_up=False)
        if self._coordinator.is_root:
            self._planner.note_diverged(committed.caveats.diverged)
        is_finite = self._coordinator.run_on_root(lambda: not committed.caveats.non_finite.tensors)
        record = LocalRecord(
            number=previous.number + 1 if previous else 1,
            folder=self._committer.root.name,
            save=committed.identity,
            last_finite=committed.identity if is_finite else _finite_before(save.iteration, previous),
            parent=self._durable.parent_of(save.iteration),
            root=RootState(None, None, []),  # each disk fills in its own
        )
        self._write(record)
        self._committer.clear_all_but({kept.save_id for kept in (record.save, record.last_finite) if kept})
        return committed, record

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


def _newest(records: list[LocalRecord | None]) -> LocalRecord | None:
    """Of the records on the root's disks. If they are of several runs, it is only good for its number."""
    found = [record for record in records if record]
    newest = max(found, key=lambda record: record.number, default=None)
    if newest and len({run_of(record.save) for record in found}) > 1:
        return newest._replace(save=newest.save._replace(save_id=new_save_id(None)), last_finite=None)
    return newest


def _finite_before(iteration: int, previous: LocalRecord | None) -> SaveIdentity | None:
    last_finite = previous.last_finite if previous else None
    return last_finite if last_finite and last_finite.iteration < iteration else None
