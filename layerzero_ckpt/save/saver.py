"""A save from its start: the snapshot, the plan, for a background save the host copy, and then the commit."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from layerzero_ckpt.formats.caveats import Caveats
from layerzero_ckpt.formats.checkpoint import Diverged
from layerzero_ckpt.formats.metadata import CheckpointMetadata, SaveIdentity
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list, log, throughput
from layerzero_ckpt.runtime import devices, signals
from layerzero_ckpt.runtime.coordinator import Coordinator
from layerzero_ckpt.save.background import PendingSave
from layerzero_ckpt.save.committer import Committer
from layerzero_ckpt.save.contents import PreparedSave
from layerzero_ckpt.save.local_tier import LocalTier
from layerzero_ckpt.save.overlap import LateCopy
from layerzero_ckpt.save.plan import SavePlan, TensorBytes
from layerzero_ckpt.save.planner import Planner
from layerzero_ckpt.save.replication import NO_REPLICAS, Replication
from layerzero_ckpt.save.retention import Policy
from layerzero_ckpt.save.snapshot import Snapshot, Watcher
from layerzero_ckpt.save.staging import Staging, StagingCopy
from layerzero_ckpt.tensors.garbage import without_garbage_collection
from optim_state.adapter import SavedTensor

_ACTIVITY = "A save"


class SaveRequest(NamedTuple):
    """What a front end asks of a `Saver`."""

    iteration: int
    capture: Callable[[Watcher], Snapshot]  # takes this rank's snapshot; its errors become every rank's
    metadata: CheckpointMetadata
    is_release: bool = False
    is_local: bool = False  # for the local tier alone


class Saver:
    """Saves into one root, and into its local tier if it has one. All ranks make one, and call its methods together."""

    def __init__(
        self,
        root: Location,
        coordinator: Coordinator,
        keep: Sequence[Policy] = (),
        staging: Staging | None = None,
        *,
        local: Location | None = None,
        replication: Replication = NO_REPLICAS,
    ) -> None:
        """Savers that never write at the same time can share one `staging`."""
        self._coordinator = coordinator
        self._planner = Planner(coordinator)
        self._staging = staging or Staging()
        self._committer = Committer(root, coordinator, keep, replication)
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

    def note_load(self, identity: SaveIdentity | None, *, is_resume: bool = True) -> None:
        """Make this save the parent of the next one. Without `is_resume`, only if the iterations show a rewind."""
        self._committer.note_load(identity, is_resume=is_resume)

    def save(self, request: SaveRequest) -> str:
        """Write straight from the live tensors. Returns the checkpoint's folder once it is durable."""
        started = time.perf_counter()
        with self._turn(), self._coordinator.call(_ACTIVITY):
            snapshot, plan = self._begin(request, watch=lambda tensors: None)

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

    def _begin(self, request: SaveRequest, watch: Watcher) -> tuple[Snapshot, SavePlan]:
        disks = self._committer.probe()
        snapshot, plan = self._planner.begin(request.iteration, lambda: request.capture(watch), disks)
        if self._local:
            self._local.plan(request.iteration, snapshot)
        return snapshot, plan

    def _stage(self, request: SaveRequest) -> PreparedSave:
        copy = StagingCopy(self._staging)
        try:
            # The copy starts by the last save's plan, while this one's is still being checked.
            snapshot, plan = self._begin(request, watch=lambda tensors: copy.start(self._own(tensors)))
            open_staged_tensors = _finish(copy, self._own(snapshot.tensors))
        finally:
            with suppress(Exception):  # only after an error, which all ranks must hear in the same way
                copy.wait()
        return self._prepared(request, snapshot, plan, open_staged_tensors)

    def _stage_with_overlap(self, request: SaveRequest, call: ExitStack) -> PreparedSave:
        snapshot, plan = self._begin(request, watch=lambda tensors: None)
        tensors = self._own(snapshot.tensors)
        stepped = snapshot.find_stepped()
        if stepped.obstacle and not self._has_told_of_full_pause and self._coordinator.is_root:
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
        return PreparedSave(
            iteration=request.iteration,
            is_release=request.is_release,
            is_local=request.is_local,
            metadata=request.metadata,
            caveats=Caveats(left_out=self._planner.digests.left_out, unsaved_buffers=dict(snapshot.unsaved_buffers)),
            plan=plan,
            values=snapshot.values,
            shared_values=snapshot.shared_values,
            ema_in_optimizer=snapshot.ema_in_optimizer,
            open_tensors=open_tensors,
        )

    def _commit(self, prepared: PreparedSave, started: float, pause: float | None) -> str:
        destination = self._local if self._local and not prepared.is_release else self._committer
        folder, _, size, caveats = destination.commit(prepared)
        if self._coordinator.is_root:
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
