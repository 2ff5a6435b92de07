"""Saves onto the nodes' own disks. One counts once it has its replicas, and the durable root's record names it."""

from __future__ import annotations

import functools
import hashlib
import os
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.cluster.topology import Nodes, nodes_for_writing
from layerzero_ckpt.engine.save.commit import CommittedSave
from layerzero_ckpt.engine.save.file_copies import FileCopier, FileCopies
from layerzero_ckpt.errors import CorruptCheckpoint, StorageError, UsageError
from layerzero_ckpt.formats import local_record, tracker
from layerzero_ckpt.formats.catalogue import RootReport, current_record
from layerzero_ckpt.formats.local_record import LocalRecord, RootState
from layerzero_ckpt.formats.metadata import SaveIdentity, run_of
from layerzero_ckpt.formats.native import commit, manifest
from layerzero_ckpt.io import mounts
from layerzero_ckpt.io.locations import Location, PathLike, is_url
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.messages import log
from layerzero_ckpt.run.ownership import Ownership
from layerzero_ckpt.run.root import IterationFolder, Root


def locate_local(folder: PathLike) -> Location:
    """Return the location of a node's local folder. Raise `UsageError` for a URL."""
    if is_url(folder):
        raise UsageError(
            "The local tier cannot be at a URL.", remedy="Name a folder on each node's disk or in /dev/shm."
        )
    return locate(folder)


class TierState(NamedTuple):
    """What the root's records say as a save begins.

    Attributes:
        record: The one that a resume would go by.
        is_on_all_nodes: Whether each of the root's nodes has a record of that very save.
        kept: The local saves that must outlast a failure of this one.
        number: That of the next record.
        folder_name: That of the run's folder on each node.
    """

    record: LocalRecord | None
    is_on_all_nodes: bool
    kept: list[SaveIdentity]
    number: int
    folder_name: str


def tier_state(root: Root, reports: Sequence[RootReport], save_id: str) -> TierState:
    """Combine the reports of the root's nodes, for the save with this id. Call it on rank 0."""
    found = [report.record for report in reports if report.record]
    valid, _ = current_record(reports)
    # A node that has left may hold a record that no other got. By the clock, later ones still outrank it.
    number = max([time.time_ns() // 1_000_000, *(record.number + 1 for record in found)])
    agreeing = [record for record in found if valid and record.save == valid.save]
    kept = _named_by([valid] if valid else found)
    return TierState(valid, len(agreeing) == len(reports), kept, number, _folder_name(root, save_id))


class LocalTier:
    """The local tier of one root: a further destination of its saves. All ranks call its methods together."""

    def __init__(self, folder: Location, coordinator: Coordinator, replication: FileCopies) -> None:
        self._folder = folder
        self._coordinator = coordinator
        self._replication = replication
        self._nodes: Nodes | None = None
        self._own_root: Root | None = None  # the run's folder, whose name the first save tells
        self._mended: SaveIdentity | None = None  # the last finite save, once it has all its replicas again

    def probe(self) -> Nodes:
        """Return the tier's nodes, with a warning at first if they are too few for the replicas.

        Raises:
            StorageError: Some rank cannot write into its folder.
            CheckpointError: Some rank cannot reach one that is to keep its replica.
        """
        if self._nodes:
            return self._nodes
        nodes = nodes_for_writing(self._coordinator, self._folder)
        FileCopier(nodes, self._replication).probe()
        self._nodes = nodes
        count = len(self._nodes)
        if count <= self._replication.copies and self._coordinator.is_rank_0:
            log.warning(
                "The ranks see %d disk(s) under %s, so each local file gets %d replica(s) and not %d.",
                count,
                self._folder,
                count - 1,
                self._replication.copies,
            )
        return self._nodes

    def begin(
        self, root: Root, state: TierState, save_id: str, iteration: int, durable: IterationFolder | None
    ) -> IterationFolder | None:
        """Return the local destination of a save, or None if the tier cannot be written.

        Args:
            root: The run's root.
            state: What its records say.
            save_id: The save's.
            iteration: The save's.
            durable: The save's destination in the root, if it has one. That is worth more than its local copy.
        """
        if state.record:
            # Without word of the durable save, the record would count as overtaken once that is in the root.
            begun = SaveIdentity(save_id, iteration, sequence=0) if durable else None
            renewed = state.record._replace(number=state.number, begun=begun)
            write_record = functools.partial(root.write_record, renewed, iteration)
            if not state.is_on_all_nodes:  # no node may name a save that this one is about to delete
                root.nodes.ask(write_record, dict)
            elif durable:
                durable.before = write_record
        if self._nodes is None:
            return None
        own_root = self._root_at(self._folder / state.folder_name, self._nodes)
        destination = IterationFolder.of(own_root, iteration)
        destination.before = functools.partial(_make_room, own_root, iteration, state.kept)
        destination.is_optional = durable is not None
        destination.gets_dcp_view = False
        return destination

    def finish(
        self,
        root: Root,
        state: TierState,
        local_copy: CommittedSave | None,
        save: CommittedSave,
        parent: SaveIdentity | None,
        chosen_start: int | None,
    ) -> None:
        """Name a finished save in the root's record, and start to delete the local saves before it.

        The record names a durable save only once the root has it. A run that resumed from its local copy before then
        would never make it again, though it may be the last, or one to be kept for good.

        Args:
            root: The run's root.
            state: What its records said as the save began.
            local_copy: The save in this tier, unless that has failed.
            save: The save in the root if it is durable, and else the local one.
            parent: The run's last durable save.
            chosen_start: As in the manifest.
        """
        identity = (local_copy or save).identity
        record = LocalRecord(
            number=state.number + 1,
            folder=state.folder_name,
            save=identity,
            last_finite=identity if save.is_finite else _finite_before(identity, state.record),
            parent=parent,
            root=RootState(None, None, []),  # each node fills in its own
            chosen_start=chosen_start,
        )
        if local_copy and not save.is_finite:
            self._mend_last_finite(record)
        root.nodes.ask(functools.partial(root.write_record, record, identity.iteration), dict)
        if local_copy and self._own_root:
            self._own_root.start_clearing_all_but({named.save_id for named in _named_by([record])})

    def wait_for_cleanup(self) -> None:
        """Wait until the last local save has cleared the one before it."""
        if self._own_root:
            self._own_root.ownership.wait_for_cleanup()

    def close(self) -> None:
        """Leave the nodes' folders."""
        if self._own_root:
            self._own_root.close()

    def _root_at(self, folder: Location, nodes: Nodes) -> Root:
        if self._own_root is None or str(self._own_root.location) != str(folder):
            self.close()
            ownership = Ownership.of(folder)
            ownership.is_scratch = True  # /dev/shm and /tmp have cleaners
            self._own_root = Root(folder, nodes, self._replication, None, ownership)
        return self._own_root

    def _mend_last_finite(self, record: LocalRecord) -> None:
        """Restore the replicas of the last finite save. A diverged run keeps it for long, while nodes may be lost."""
        save = record.last_finite
        own_root = self._own_root
        if save is None or save == self._mended or own_root is None:
            return
        source = local_record.folder_on_node(self._folder, record, save)
        parent = own_root.fence.guarded_root if own_root.fence else own_root.location  # only leaders write
        try:
            own_root.file_copier.mend(source, parent / tracker.folder_name(save.iteration), save.save_id)
        except (CorruptCheckpoint, StorageError) as error:
            self._coordinator.run_on_all(functools.partial(own_root.explain, error))
            raise
        self._mended = save


def _folder_name(root: Root, save_id: str) -> str:
    """Return the name of a run's folder on the nodes.

    A root that is moved, mounted elsewhere or reached with new credentials keeps that name. A copy of a root
    gets another, so that it deletes nothing of the original's.
    """
    place: object = root.location
    if root.location.renames and len(root.nodes) == 1:
        place = mounts.inode_of(root.location)
    digest = hashlib.sha256(os.fsencode(f"{run_of(save_id)} {place}")).hexdigest()
    return f"run_{digest[:16]}"


def _named_by(records: Sequence[LocalRecord]) -> list[SaveIdentity]:
    return [save for record in records for save in (record.save, record.last_finite) if save]


def _finite_before(save: SaveIdentity, previous: LocalRecord | None) -> SaveIdentity | None:
    last_finite = previous.last_finite if previous else None
    if last_finite and last_finite.iteration <= save.iteration and run_of(last_finite) == run_of(save):
        return last_finite
    return None


def _make_room(own_root: Root, iteration: int, kept: Collection[SaveIdentity]) -> None:
    """Delete what failed and killed saves have left. With those, a disk with room for two would stay full."""
    root = own_root.take_fence(iteration).guarded_root
    visible = [(tag, root / name) for name in root.names() if (tag := tracker.tag_of(name)) is not None]
    for tag, folder in [*visible, *commit.siblings(root, commit.SAVING), *commit.siblings(root, commit.REPLACED)]:
        with commit.warning_if_stuck(folder):
            save_id = manifest.save_id_in(folder)  # without one, its rank files may still be a kept save's
            if not any(tag == save.iteration and save_id in (None, save.save_id) for save in kept):
                commit.delete_folder(folder)
