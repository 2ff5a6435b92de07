"""The first half of a save, for which training pauses: the snapshot, the plan, and the host copy if there is one.

A client enters `Saver.turn`, calls `prepare`, and hands the result to `commit.commit`: at once, or through
`in_background`.
"""

from __future__ import annotations

import enum
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.cluster.topology import Nodes
from layerzero_ckpt.engine import signals
from layerzero_ckpt.engine.background import PendingSave
from layerzero_ckpt.engine.save.dcp_view import DcpValue
from layerzero_ckpt.engine.save.finiteness import DivergenceCheck
from layerzero_ckpt.engine.save.frozen import FindSupplied, FrozenWeights
from layerzero_ckpt.engine.save.overlap import LateCopy
from layerzero_ckpt.engine.save.plan import SavePlan, make_plan
from layerzero_ckpt.engine.save.replicas import SharedValue, summaries_agree
from layerzero_ckpt.engine.save.schema import NameAndPart
from layerzero_ckpt.engine.save.snapshot import Snapshot, SnapshotBuilder
from layerzero_ckpt.engine.save.staging import LiveTensors, StagedTensors, Staging, StagingCopy, TensorSource
from layerzero_ckpt.errors import UsageError
from layerzero_ckpt.formats.caveats import LeftOut
from layerzero_ckpt.messages import format_list, log
from layerzero_ckpt.serialization import limits
from layerzero_ckpt.state.rank_state import RankState
from layerzero_ckpt.tensors.garbage import without_garbage_collection
from optim_state.mode import SavedTensor


class SaveMode(enum.Enum):
    """How long training waits for a save."""

    BLOCKING = enum.auto()  # until it is durable; the files are written straight from the live tensors
    BACKGROUND = enum.auto()  # until the tensors are copied to the host
    OVERLAPPED = enum.auto()  # the same, but the optimizer's next step waits for the copy of its own tensors

    @classmethod
    def in_background(cls, *, overlap: bool) -> SaveMode:
        """Return the mode of a background save."""
        return cls.OVERLAPPED if overlap else cls.BACKGROUND


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedSave:
    """All that a commit needs, wherever it goes. For a background save, nothing in it belongs to the live job.

    Attributes:
        tensors: Gives the bytes of the plan's entries.
        values, shared_values, ema_in_optimizer, dcp_values, dcp_files: As in `Snapshot`.
        left_out: What the manifest records of the frozen weights that the save leaves to a base.
        started: When the save began, by `time.perf_counter`.
        pause: For a background save, the seconds for which training has waited.
        saver: The saver that has prepared it.
    """

    iteration: int
    plan: SavePlan
    tensors: TensorSource
    values: Mapping[int, object]
    shared_values: Sequence[SharedValue]
    ema_in_optimizer: bool
    dcp_values: Sequence[DcpValue]
    dcp_files: Mapping[str, bytes]
    left_out: dict[str, LeftOut]
    started: float
    pause: float | None
    saver: Saver


class _RankStatus(NamedTuple):
    """What a rank tells rank 0 of its snapshot."""

    iteration: int
    fits_plan: bool
    replica_summaries: dict[Hashable, int]
    has_stale_digests: bool


class _Needs(NamedTuple):
    """What must be done before a save can be written."""

    new_plan: bool
    full_comparison: bool
    new_digests: bool


class Saver:
    """Prepares one save after another, and reuses the plan and the host memory. All ranks call its methods together.

    Args:
        coordinator: The ranks.
        staging: The host memory. Savers that never write at the same time can share it.

    Attributes:
        frozen: What is known of the frozen weights that the saves leave out.
        divergence: Tells a diverged run from weights that are infinite by design.
        pending: The last background save, until its result has been seen.
    """

    def __init__(self, coordinator: Coordinator, staging: Staging | None = None) -> None:
        self.coordinator = coordinator
        self.frozen = FrozenWeights()
        self.divergence = DivergenceCheck()
        self.pending: PendingSave | None = None
        self._staging = staging or Staging()
        self._plan: SavePlan | None = None
        self._unequal: frozenset[NameAndPart] = frozenset()  # declared replicas that have differed in some save
        self._call = ExitStack()  # of the save that is under way
        self._started = 0.0
        self._warnings: set[str] = set()

    @property
    def is_busy(self) -> bool:
        """Tell whether a background save is being written."""
        return self.pending is not None and not self.pending.done()

    def wait(self) -> None:
        """Wait for the background save. Raise its error, unless the caller has seen it."""
        while self.pending is not None:  # a signal handler may start another meanwhile
            pending = self.pending
            try:
                if not pending.seen:
                    pending.result()
            finally:
                if pending.seen and self.pending is pending:  # after Ctrl-C it is still writing, from the staged copy
                    self.pending = None

    def free(self) -> None:
        """Free the host memory and the plan. A save that is still being written keeps what it needs."""
        self._staging = Staging()
        self._plan = None

    def warn_once(self, kind: str, message: str) -> None:
        """Log a warning on rank 0, unless one of this kind has been logged for an earlier save."""
        if self.coordinator.is_rank_0 and kind not in self._warnings:
            self._warnings.add(kind)
            log.warning("%s", message)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Enclose one save. An earlier one ends first. A signal can interrupt that wait; later, its handler waits."""
        started = time.perf_counter()
        self.wait()
        with signals.handlers_held_back(), ExitStack() as call:
            self.wait()
            call.enter_context(self.coordinator.call("A save"))
            self._call = call
            self._started = started
            yield

    def prepare(
        self,
        state: RankState,
        iteration: int,
        destinations: Sequence[Nodes],
        mode: SaveMode,
        find_supplied: FindSupplied | None = None,
    ) -> PreparedSave:
        """Take this rank's snapshot, agree on a plan, and copy the tensors to the host unless the save is blocking.

        An ordinary save takes one collective here, which also compares every byte of the replicas.

        Args:
            state: What this rank holds.
            iteration: The number that the checkpoint records.
            destinations: The nodes of each place that the save may go to.
            mode: How long training waits.
            find_supplied: Tells which of the frozen weights a base has.
        """
        with without_garbage_collection():
            copy = StagingCopy(self._staging)
            try:
                snapshot = self._snapshot(state, iteration, copy if mode is SaveMode.BACKGROUND else None)
                status = self._status(iteration, snapshot, destinations)
                needs = self.coordinator.all_reduce(lambda: status, _decide)
                if needs.new_digests and self._must_save_more(snapshot, find_supplied):
                    copy.wait()  # the next snapshot numbers the tensors otherwise
                    return self.prepare(state, iteration, destinations, mode, find_supplied)
                plan = self._update_plan(snapshot, destinations, needs)
                tensors = self._stage(snapshot, copy, mode)
            except BaseException:
                with suppress(Exception):  # all ranks must raise the first error
                    copy.wait()
                raise
        return PreparedSave(
            iteration=iteration,
            plan=plan,
            tensors=tensors,
            values=snapshot.values,
            shared_values=snapshot.shared_values,
            ema_in_optimizer=snapshot.ema_in_optimizer,
            dcp_values=snapshot.dcp_values,
            dcp_files=snapshot.dcp_files,
            left_out=self.frozen.left_out,
            started=self._started,
            pause=None if mode is SaveMode.BLOCKING else time.perf_counter() - self._started,
            saver=self,
        )

    def in_background(self, commit: Callable[[], str]) -> PendingSave:
        """Run the rest of the present turn in a thread. `commit` returns the checkpoint's folder."""
        rest_of_call = self._call.pop_all()

        def finish() -> str:
            with rest_of_call:
                return commit()

        try:
            self.pending = PendingSave(finish)
        except RuntimeError:  # no thread could be started
            rest_of_call.close()
            raise
        return self.pending

    def _snapshot(self, state: RankState, iteration: int, copy: StagingCopy | None) -> Snapshot:
        """Take the snapshot. Meanwhile start the copy by the last save's plan, which nearly always still holds."""
        with self.coordinator.sharing_errors():
            _require_valid(iteration)
            builder = SnapshotBuilder(state, self.frozen.saved)
            if copy:
                copy.start(self._own(builder.tensors))
            snapshot = builder.finish(is_rank_0=self.coordinator.is_rank_0)
            if copy:
                copy.start(self._own(snapshot.tensors))
        return snapshot

    def _status(self, iteration: int, snapshot: Snapshot, destinations: Sequence[Nodes]) -> _RankStatus:
        plan = self._plan
        with self.coordinator.sharing_errors():
            has_stale_digests = self.frozen.are_stale(snapshot.left_out)
            is_planned_for = plan is not None and plan.files.keys() == {nodes.of_rank for nodes in destinations}
            if plan is None or not is_planned_for or plan.schema != snapshot.schema:
                return _RankStatus(iteration, False, {}, has_stale_digests)
            return _RankStatus(iteration, True, plan.replicas.summarize(snapshot.tensors), has_stale_digests)

    def _must_save_more(self, snapshot: Snapshot, find_supplied: FindSupplied | None) -> bool:
        return self.frozen.refresh(self.coordinator, snapshot.left_out, snapshot.digest_dtypes, find_supplied)

    def _update_plan(self, snapshot: Snapshot, destinations: Sequence[Nodes], needs: _Needs) -> SavePlan:
        nodes = [each.of_rank for each in destinations]
        plan = self._plan
        self._plan = None  # after an error, the next save starts afresh
        if plan is None or needs.new_plan:
            plan = make_plan(self.coordinator, snapshot.schema, nodes, self._unequal)
        if needs.full_comparison:
            unequal = plan.replicas.compare_all(self.coordinator, snapshot.tensors)
            if unequal:
                self._unequal |= unequal
                plan = make_plan(self.coordinator, snapshot.schema, nodes, self._unequal)
        self._plan = plan
        return plan

    def _stage(self, snapshot: Snapshot, copy: StagingCopy, mode: SaveMode) -> TensorSource:
        tensors = self._own(snapshot.tensors)
        if mode is SaveMode.BLOCKING:
            return LiveTensors(tensors)
        if mode is SaveMode.BACKGROUND:
            return StagedTensors(copy, tensors)
        stepped = snapshot.find_stepped()
        if stepped.obstacle:
            message = f"The copy cannot overlap the next step, so each save takes the full pause: {stepped.obstacle}."
            self.warn_once("overlap", message)
        later = {number for number in stepped.numbers if isinstance(tensors.get(number), torch.Tensor)}
        if stepped.obstacle or not later:
            return StagedTensors(copy, tensors)
        late_copy = LateCopy(copy, tensors, stepped._replace(numbers=frozenset(later)))
        self._call.callback(late_copy.wait)  # also after a failed save, since the next one uses the same memory
        return late_copy

    def _own(self, tensors: Sequence[SavedTensor]) -> dict[int, SavedTensor]:
        """Select the tensors that this rank writes by the present plan, by number. The list may be incomplete."""
        if self._plan is None:
            return {}
        count = len(tensors)
        return {number: tensors[number] for number in self._plan.own_entries if number < count}


def _require_valid(iteration: int) -> None:
    if type(iteration) is not int or iteration < 0:
        raise UsageError(f"The iteration must be a whole number of at least 0, not {iteration!r}.")
    if iteration >= 10**limits.ITERATION_DIGITS:
        raise UsageError(f"The iteration may have {limits.ITERATION_DIGITS} digits at most, not {iteration}.")


def _decide(statuses: list[_RankStatus]) -> _Needs:
    iterations = {status.iteration for status in statuses}
    if len(iterations) > 1:
        raise UsageError(f"The ranks are saving different iterations: {format_list(sorted(iterations))}.")
    new_plan = not all(status.fits_plan for status in statuses)
    replicas_differ = not summaries_agree(status.replica_summaries for status in statuses)
    return _Needs(
        new_plan=new_plan,
        full_comparison=new_plan or replicas_differ,
        new_digests=any(status.has_stale_digests for status in statuses),
    )
