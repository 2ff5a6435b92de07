"""A run's saves: the engine writes each, and the run chooses its folder, keeps the tracker and prunes."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.cluster.topology import nodes_for_writing
from layerzero_ckpt.engine.background import PendingSave
from layerzero_ckpt.engine.save.commit import CommittedSave, commit, report
from layerzero_ckpt.engine.save.file_copies import NO_FILE_COPIES, FileCopies
from layerzero_ckpt.engine.save.frozen import FindSupplied
from layerzero_ckpt.engine.save.saver import PreparedSave, SaveMode, Saver
from layerzero_ckpt.engine.save.staging import Staging
from layerzero_ckpt.errors import StorageError
from layerzero_ckpt.formats import tracker
from layerzero_ckpt.formats.catalogue import RootReport
from layerzero_ckpt.formats.metadata import CheckpointMetadata
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import log
from layerzero_ckpt.run import pins
from layerzero_ckpt.run.claim import Claim
from layerzero_ckpt.run.lineage import Lineage
from layerzero_ckpt.run.local_tier import LocalTier, TierState, tier_state
from layerzero_ckpt.run.ownership import Ownership
from layerzero_ckpt.run.retention import Policy
from layerzero_ckpt.run.root import IterationFolder, Root
from layerzero_ckpt.state.rank_state import RankState


class SaveRequest(NamedTuple):
    """What a front end asks of a run, beside the state to save.

    Attributes:
        metadata: What the front end knows of the save.
        is_release: Whether its folder is `release`, and not an iteration's.
        is_local: Whether it goes to the local tier alone.
        base: The checkpoint that has the frozen weights which the save leaves out.
        find_supplied: Tells which of the frozen weights that base has.
    """

    iteration: int
    metadata: CheckpointMetadata
    mode: SaveMode = SaveMode.BLOCKING
    is_release: bool = False
    is_local: bool = False
    base: Location | None = None
    find_supplied: FindSupplied | None = None


class Run:
    """Saves into one root, and into its local tier if it has one. All ranks make one, and call its methods together.

    Args:
        root: Where the saves go.
        coordinator: The ranks.
        keep: The policies of retention.
        staging: Host memory that the run shares with others, which never write at the same time.
        remedy: What to tell a job that would write over another run.
        local: This node's folder of the local tier.
        replication: How many other nodes keep each file.
        folder_prefix: What the name of an iteration's folder starts with.

    Attributes:
        lineage: The job's place among the root's saves. The front end notes each load there.
        saver: The engine's.
    """

    def __init__(
        self,
        root: Location,
        coordinator: Coordinator,
        keep: Sequence[Policy] = (),
        staging: Staging | None = None,
        *,
        remedy: str,
        local: Location | None = None,
        replication: FileCopies = NO_FILE_COPIES,
        folder_prefix: str = tracker.FOLDER_PREFIX,
    ) -> None:
        self.lineage = Lineage(root)
        self.saver = Saver(coordinator, staging)
        self._location = root
        self._coordinator = coordinator
        self._keep = keep
        self._folder_prefix = folder_prefix
        self._replication = replication
        self._ownership = Ownership.of(root)
        self._claim = Claim(root, self.lineage, remedy)
        self._root: Root | None = None
        self._tier = LocalTier(local, coordinator, replication) if local else None

    def probe(self) -> None:
        """Raise `StorageError` on every rank if any cannot write into the root or the local tier."""
        self._probed_root()
        if self._tier:
            self._tier.probe()

    def require_claim(self, iteration: int) -> None:
        """Raise now what a first save of this iteration would raise for the saves in the root."""
        root = self._probed_root()
        root.nodes.ask(lambda: self._claim.check(root.ownership.history, iteration), dict)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Enclose one save, from the collecting of its state on. This process's earlier saves there end first."""
        self.saver.wait()
        self._ownership.wait_for_pending()
        with self.saver.turn():
            yield

    def can_rely_on(self, base: Location, iteration: int) -> bool:
        """Pin a base against pruning, and tell whether a save of this iteration can depend on it.

        Call it within a turn.
        """

        def pin() -> bool:
            if not pins.is_in_root(base, self._location):
                return pins.pin(base, self._location)
            self._ownership.wait_for_cleanup()  # the last save may not have needed it, and be pruning it
            tag = tracker.tag_of(base.name)
            may_be_replaced = isinstance(tag, int) and tag >= iteration
            return not may_be_replaced and pins.pin(base, self._location)

        return self._coordinator.run_on_rank_0(pin)

    def save(self, state: RankState, request: SaveRequest) -> str:
        """Make a blocking save, and return the checkpoint's folder. Call it within a turn."""
        return self._commit(self._prepare(state, request), request)

    def start_save(self, state: RankState, request: SaveRequest) -> PendingSave:
        """Copy the state to the host, and write it in the background. Call it within a turn."""
        prepared = self._prepare(state, request)
        request = request._replace(find_supplied=None)  # it holds the live model
        pending = self.saver.in_background(functools.partial(self._commit, prepared, request))
        self._ownership.pending = weakref.ref(pending)
        return pending

    def settle(self) -> None:
        """Wait until nothing in the root is changing."""
        try:
            self.saver.wait()
        finally:
            if not self.saver.is_busy:
                self._ownership.wait_for_cleanup()
                if self._tier:
                    self._tier.wait_for_cleanup()

    def close(self) -> None:
        """Settle, leave the root, and free the host copy and the plan."""
        try:
            self.saver.wait()
        finally:
            self.saver.free()
            if not self.saver.is_busy:
                if self._root:
                    self._root.close()
                if self._tier:
                    self._tier.close()

    def _probed_root(self) -> Root:
        if self._root is None:
            nodes = nodes_for_writing(self._coordinator, self._location)
            root = Root(self._location, nodes, self._replication, self._claim, self._ownership)
            root.file_copier.probe()
            self._root = root
            self._ownership.note_root()
        return self._root

    def _prepare(self, state: RankState, request: SaveRequest) -> PreparedSave:
        destinations = [self._probed_root().nodes]
        if self._tier:
            try:
                destinations.append(self._tier.probe())
            except StorageError as error:
                if request.is_local:
                    raise
                if self._coordinator.is_rank_0:
                    log.warning("Iteration %s gets no copy in the local tier: %s", request.iteration, error)
        prepared = self.saver.prepare(state, request.iteration, destinations, request.mode, request.find_supplied)
        self.lineage.inherit(request.iteration)
        return prepared

    def _commit(self, save: PreparedSave, request: SaveRequest) -> str:
        with self._ownership.turn if self._coordinator.is_rank_0 else nullcontext():
            try:
                committed = self._write_tiers(save, request)
            except BaseException:
                self._ownership.may_have_leftovers = True
                raise
        report(save, committed)
        return str(committed.folder)

    def _write_tiers(self, save: PreparedSave, request: SaveRequest) -> CommittedSave:
        """Write a save into the root, the local tier or both, and then name it in the root's record and prune."""
        root = self._probed_root()
        iteration = save.iteration
        tier = None if request.is_release else self._tier
        save_id, state = root.nodes.ask(
            functools.partial(self._take_root, request, has_tier=tier is not None),
            functools.partial(self._name_save, iteration),
        )
        metadata = self._full_metadata(save, request)

        durable = None
        if not request.is_local:
            durable = IterationFolder.of(
                root, tracker.RELEASE if request.is_release else iteration, self._folder_prefix
            )
            durable.parent = self.lineage.parent_of(iteration)
        local = tier.begin(root, state, save_id, iteration, durable) if tier and state else None
        by_destination = commit(save, metadata, save_id, [each for each in (durable, local) if each])

        committed = next(iter(by_destination.values()))
        if durable:
            self.lineage.note_save(committed.identity, is_durable=True)
        if tier and state:
            local_copy = by_destination.get(local) if local else None
            tier.finish(root, state, local_copy, committed, self.lineage.parent_of(iteration), metadata.chosen_start)
        if durable:
            root.start_pruning(self._keep)
        else:
            self.lineage.note_save(committed.identity, is_durable=False)
        return committed

    def _take_root(self, request: SaveRequest, *, has_tier: bool) -> RootReport | None:
        """Take the fence, and check that the save replaces no base.

        Report the root to a local tier. Call it on each leader.
        """
        self._probed_root().take_fence(request.iteration)
        parent = self.lineage.parent_of(request.iteration)
        is_repeated = parent is not None and parent.iteration == request.iteration  # it has the same weights
        if not (request.is_release or request.is_local or is_repeated):
            pins.require_not_needed(self._location / tracker.folder_name(request.iteration, self._folder_prefix))
        return RootReport.of(self._location) if has_tier else None

    def _name_save(self, iteration: int, by_node: dict[int, RootReport | None]) -> tuple[str, TierState | None]:
        save_id = self._claim.new_save_id(iteration)
        reports = [each for each in by_node.values() if each]
        return save_id, tier_state(self._probed_root(), reports, save_id) if reports else None

    def _full_metadata(self, save: PreparedSave, request: SaveRequest) -> CheckpointMetadata:
        ancestor = self.lineage.ancestor_of(request.iteration)
        metadata = dataclasses.replace(request.metadata, chosen_start=ancestor.chosen if ancestor else None)
        if request.base is None or not save.left_out:
            return metadata
        in_root = request.base.name if pins.is_in_root(request.base, self._location) else None
        return dataclasses.replace(metadata, base=str(request.base), base_in_root=in_root)
