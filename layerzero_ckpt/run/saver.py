"""A save from its start: the snapshot, the plan, for a background save the host copy, and then the commit."""

from __future__ import annotations

import dataclasses
import time
import weakref
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.engine import signals
from layerzero_ckpt.engine.background import PendingSave
from layerzero_ckpt.engine.save.contents import PreparedSave
from layerzero_ckpt.engine.save.frozen import FindSupplied, FrozenWeights
from layerzero_ckpt.engine.save.overlap import LateCopy
from layerzero_ckpt.engine.save.plan import SavePlan, TensorBytes
from layerzero_ckpt.engine.save.planner import Planner
from layerzero_ckpt.engine.save.replication import NO_REPLICAS, Replication
from layerzero_ckpt.engine.save.snapshot import Snapshot, Watcher
from layerzero_ckpt.engine.save.staging import Staging, StagingCopy
from layerzero_ckpt.formats import tracker
from layerzero_ckpt.formats.caveats import Caveats
from layerzero_ckpt.formats.checkpoint import Diverged
from layerzero_ckpt.formats.metadata import CheckpointMetadata
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list, log, throughput
from layerzero_ckpt.run import pins
from layerzero_ckpt.run.committer import Committer
from layerzero_ckpt.run.lineage import Lineage
from layerzero_ckpt.run.local_tier import LocalTier
from layerzero_ckpt.run.retention import Policy
from layerzero_ckpt.tensors import devices
from layerzero_ckpt.tensors.garbage import without_garbage_collection
from optim_state.adapter import SavedTensor

_ACTIVITY = "A save"


class SaveRequest(NamedTuple):
    """What a front end asks of a `Saver`."""

    iteration: int
    # Takes this rank's snapshot, with the frozen tensors of these names in it. Its errors become every rank's.
    capture: Callable[[Watcher, Set[str]], Snapshot]
    metadata: CheckpointMetadata
    is_release: bool = False
    is_local: bool = False  # for the local tier alone
    base: Location | None = None  # the checkpoint that has the frozen tensors which the snapshot leaves out
    find_supplied: FindSupplied | None = None


class Saver:
    """Saves into one root, and into its local tier if it has one. All ranks make one, and call its methods together."""

    def __init__(
        self,
        root: Location,
        coordinator: Coordinator,
        keep: Sequence[Policy] = (),
        staging: Staging | None = None,
        *,
        remedy: str,
        local: Location | None = None,
        replication: Replication = NO_REPLICAS,
    ) -> None:
        """Savers that never write at the same time can share one `staging`. `remedy` is that of `Committer`."""
        self._coordinator = coordinator
        self._planner = Planner(coordinator)
        self._staging = staging or Staging()
        self._committer = Committer(root, coordinator, keep, replication, remedy=remedy)
        self._local = LocalTier(local, self._committer, coordinator, replication) if local else None
        self._pending: PendingSave | None = None
        self._has_warned = False
        self._has_told_of_full_pause = False

    @property
    def is_busy(self) -> bool:
        """Whether a background save is being written."""
        return self._pending is not None and not self._pending.done()

    def prepare(self) -> None:
        """Raise `StorageError` on every rank if any cannot write into the root or the local tier."""
        self._committer.probe()
        if self._local:
            self._local.prepare()

    @property
    def lineage(self) -> Lineage:
        """Return the job's place among the root's saves. Its front end notes each load there."""
        return self._committer.lineage

    @property
    def frozen(self) -> FrozenWeights:
        """Return what the run knows of the tensors that its saves leave out."""
        return self._planner.frozen

    def forget_frozen(self) -> None:
        """Have the next save find out anew which frozen tensors it can leave out, as after a load."""
        self._planner.frozen = FrozenWeights()

    def can_rely_on(self, base: Location, iteration: int) -> bool:
        """Pin a base against pruning, and tell whether a save of this iteration can leave weights to it.

        It is a step of all ranks, and waits for any earlier save.
        """
        self.wait()
        root = self._committer.root

        def pin() -> bool:
            if not pins.is_in_root(base, root):
                return pins.pin(base, root)
            self.settle()  # the last save may not have needed it, and be pruning it
            tag = tracker.tag_of(base.name)
            may_be_replaced = isinstance(tag, int) and tag >= iteration
            return not may_be_replaced and pins.pin(base, root)

        with signals.handlers_held_back(), self._coordinator.call("The start of a save"):
            return self._coordinator.run_on_rank_0(pin)

    def require_claim(self, iteration: int) -> None:
        """Raise now what a first save of this iteration would raise for the saves in the root. Steps of all ranks."""
        self._committer.probe()
        self._committer.require_claim(iteration)

    def save(self, request: SaveRequest) -> str:
        """Write straight from the live tensors. Returns the checkpoint's folder once it is durable."""
        started = time.perf_counter()
        with self._turn(), self._coordinator.call(_ACTIVITY):
            snapshot, plan = self._begin(request)

            def open_live_tensors() -> TensorBytes:
                reader = devices.HostReader()
                devices.synchronize(devices.working_on(self._own(snapshot.tensors).values()))
                return lambda number: reader.chunks(snapshot.tensors[number])

            return self._commit(self._prepared(request, snapshot, plan, open_live_tensors), started, pause=None)

    def save_async(self, request: SaveRequest, *, overlap: bool = False) -> PendingSave:
        """Copy the tensors to the host, and write from that copy in a thread.

        With `overlap`, those that only the optimizer changes are copied after the return, and its step waits for that.
        """
        started = time.perf_counter()
        with self._turn(), ExitStack() as call:
            call.enter_context(self._coordinator.call(_ACTIVITY))
            with without_garbage_collection():
                prepared = self._stage_with_overlap(request, call) if overlap else self._stage(request)
            pause = time.perf_counter() - started
            rest_of_call = call.pop_all()

            def write() -> str:
                with rest_of_call:
                    return self._commit(prepared, started, pause)

            try:
                pending = PendingSave(write)
            except RuntimeError:  # no thread could be started
                rest_of_call.close()
                raise
            self._pending = pending
            self._committer.ownership.pending = weakref.ref(pending)
        return pending

    def wait(self) -> None:
        """Wait for the background save. Raises its error, unless the caller has seen it."""
        while self._pending is not None:  # a signal handler may start another meanwhile
            pending = self._pending
            try:
                if not pending.seen:
                    pending.result()
            finally:
                if pending.seen and self._pending is pending:  # after Ctrl-C it is still writing, from the staged copy
                    self._pending = None

    def settle(self) -> None:
        """Wait until nothing in the root is changing."""
        try:
            self.wait()
        finally:
            if not self.is_busy:
                self._committer.ownership.wait_for_cleanup()
                if self._local:
                    self._local.wait_for_cleanup()

    def close(self) -> None:
        """Settle, leave the root, and free the host copy and the plan."""
        try:
            self.wait()
        finally:
            self._staging = Staging()
            self._planner = Planner(self._coordinator)
            if not self.is_busy:
                self._committer.close()
                if self._local:
                    self._local.close()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Earlier saves into the root end first, and a signal can interrupt that wait. Then its handler has to wait."""
        self.wait()
        self._committer.ownership.wait_for_pending()
        with signals.handlers_held_back():
            self.wait()
            yield

    def _begin(
        self, request: SaveRequest, make_watcher: Callable[[], Watcher] | None = None
    ) -> tuple[Snapshot, SavePlan]:
        def capture() -> Snapshot:
            watch = make_watcher() if make_watcher else lambda tensors: None
            return request.capture(watch, self.frozen.saved)

        disks = self._committer.probe()
        snapshot, plan = self._planner.begin(request.iteration, capture, disks, request.find_supplied)
        self.lineage.inherit(request.iteration)
        if self._local:
            self._local.plan(request.iteration, snapshot)
        return snapshot, plan

    def _stage(self, request: SaveRequest) -> PreparedSave:
        copies: list[StagingCopy] = []

        def start_copy() -> Watcher:
            """Copy by the last save's plan, while this one's is being checked. A second snapshot has other numbers."""
            if copies:
                copies[-1].wait()
            copies.append(StagingCopy(self._staging))
            return lambda tensors: copies[-1].start(self._own(tensors))

        try:
            snapshot, plan = self._begin(request, start_copy)
            open_staged_tensors = _finish(copies[-1], self._own(snapshot.tensors))
        finally:
            with suppress(Exception):  # only after an error, which all ranks must hear in the same way
                copies[-1].wait()
        return self._prepared(request, snapshot, plan, open_staged_tensors)

    def _stage_with_overlap(self, request: SaveRequest, call: ExitStack) -> PreparedSave:
        snapshot, plan = self._begin(request)
        tensors = self._own(snapshot.tensors)
        stepped = snapshot.find_stepped()
        if stepped.obstacle and not self._has_told_of_full_pause and self._coordinator.is_rank_0:
            self._has_told_of_full_pause = True
            log.warning(
                "The copy cannot overlap the next step, so each save takes the full pause: %s.", stepped.obstacle
            )
        later = {} if stepped.obstacle else {number: tensors[number] for number in stepped.numbers & tensors.keys()}
        copy = StagingCopy(self._staging)
        open_staged_tensors = _finish(copy, tensors, later.keys())
        if not later:
            return self._prepared(request, snapshot, plan, open_staged_tensors)
        late_copy = LateCopy(copy, later, stepped.optimizers)
        call.callback(late_copy.wait)  # also after a failed save, since the next one uses the same memory

        def open_once_copied() -> TensorBytes:
            tensor_bytes = open_staged_tensors()
            late_copy.require()
            return tensor_bytes

        return self._prepared(request, snapshot, plan, open_once_copied)

    def _own(self, tensors: Sequence[SavedTensor]) -> dict[int, SavedTensor]:
        """Those that this rank writes by the present plans, by number. The list may be still incomplete."""
        numbers = self._planner.plan.own_entries if self._planner.plan else ()
        if self._local:  # one staged copy, with one layout, serves both tiers
            numbers = sorted({*numbers, *self._local.own_entries})
        count = len(tensors)
        return {number: tensors[number] for number in numbers if number < count}

    def _prepared(
        self, request: SaveRequest, snapshot: Snapshot, plan: SavePlan, open_tensors: Callable[[], TensorBytes]
    ) -> PreparedSave:
        ancestor = self.lineage.ancestor_of(request.iteration)
        metadata = dataclasses.replace(request.metadata, chosen_start=ancestor.chosen if ancestor else None)
        if request.base and self.frozen.left_out:
            in_root = request.base.name if pins.is_in_root(request.base, self._committer.root) else None
            metadata = dataclasses.replace(metadata, base=str(request.base), base_in_root=in_root)
        return PreparedSave(
            iteration=request.iteration,
            is_release=request.is_release,
            is_local=request.is_local,
            metadata=metadata,
            caveats=Caveats(left_out=self.frozen.left_out),
            plan=plan,
            values=snapshot.values,
            shared_values=snapshot.shared_values,
            ema_in_optimizer=snapshot.ema_in_optimizer,
            open_tensors=open_tensors,
        )

    def _commit(self, prepared: PreparedSave, started: float, pause: float | None) -> str:
        destination = self._local if self._local and not prepared.is_release else self._committer
        folder, _, size, caveats = destination.commit(prepared)
        if self._coordinator.is_rank_0:
            self._warn_of_diverged(caveats.diverged)
            if caveats.non_finite.tensors:
                log.warning(
                    "%s has NaN or infinity in %s: the run has diverged. The newest finite checkpoint is never pruned.",
                    folder,
                    caveats.non_finite,
                )
            seconds = time.perf_counter() - started
            speed = throughput(size, seconds)
            log.info("Saved iteration %d to %s: %s, pause %.2f s", prepared.iteration, folder, speed, pause or seconds)
        return str(folder)

    def _warn_of_diverged(self, diverged: Diverged) -> None:
        if not diverged or self._has_warned:
            return
        self._has_warned = True
        differences = [f"{name} ({part}) {how}" for part, by_name in diverged.items() for name, how in by_name.items()]
        log.warning(
            "Copies that should be equal differ: %s. Each rank's is saved, and this layout resumes exactly. "
            "Another layout or a conversion stops until it is told to take the first copy.",
            format_list(differences),
        )


def _finish(
    copy: StagingCopy, tensors: dict[int, SavedTensor], later: Set[int] = frozenset()
) -> Callable[[], TensorBytes]:
    """Finish the host copy. An error is kept for the write, where the other ranks hear of it and do not wait."""
    try:
        staged = copy.finish(tensors, later)
    except Exception as error:
        failure = error

        def fail() -> TensorBytes:
            raise failure

        return fail

    return lambda: staged.__getitem__
