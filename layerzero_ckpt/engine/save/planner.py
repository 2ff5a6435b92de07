"""The start of each save: the ranks take their snapshots, and agree on a plan whose premises they have checked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.engine.save.frozen import FindSupplied, FrozenWeights
from layerzero_ckpt.engine.save.plan import SavePlan, make_plan
from layerzero_ckpt.engine.save.replicas import summaries_agree
from layerzero_ckpt.engine.save.schema import NameAndPart
from layerzero_ckpt.engine.save.snapshot import Snapshot
from layerzero_ckpt.errors import UsageError
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.serialization import limits


class _RankStatus(NamedTuple):
    """What a rank tells rank 0 of its snapshot."""

    iteration: int
    fits_plan: bool
    replica_summaries: dict[int, int]
    has_stale_digests: bool


class _Needs(NamedTuple):
    """What must be done before this save can be written."""

    new_plan: bool
    full_comparison: bool
    new_digests: bool


class Planner:
    """Keeps a run's plan from save to save. All ranks make one, and call it together.

    Attributes:
        plan: That of the last save, which nearly always holds for the next.
        frozen: The tensors that the last save left to a base.
    """

    def __init__(self, coordinator: Coordinator) -> None:
        self.plan: SavePlan | None = None
        self.frozen = FrozenWeights()
        self._coordinator = coordinator
        self._unequal: frozenset[NameAndPart] = frozenset()  # declared replicas that have differed in this run

    def begin(
        self,
        iteration: int,
        capture: Callable[[], Snapshot],
        disks: Sequence[int],
        find_supplied: FindSupplied | None = None,
    ) -> tuple[Snapshot, SavePlan]:
        """Take this rank's snapshot with `capture`, and return it with its plan.

        An ordinary save takes one round of messages here, which also compares every byte of the replicas.
        """
        snapshots: list[Snapshot] = []

        def take() -> _RankStatus:
            if type(iteration) is not int or iteration < 0:
                raise UsageError(f"The iteration must be a whole number of at least 0, not {iteration!r}.")
            if iteration >= 10**limits.ITERATION_DIGITS:
                raise UsageError(f"The iteration may have {limits.ITERATION_DIGITS} digits at most, not {iteration}.")
            snapshots.append(capture())
            return self._status(iteration, snapshots[0])

        needs = self._coordinator.all_reduce(take, self._decide)
        snapshot = snapshots[0]
        if needs.new_digests:
            must_save_more = self.frozen.refresh(
                self._coordinator, snapshot.left_out, snapshot.digest_dtypes, find_supplied
            )
            if must_save_more:
                return self.begin(iteration, capture, disks, find_supplied)
        plan = self.plan
        self.plan = None  # after an error, the next save starts afresh
        if plan is None or needs.new_plan:
            plan = make_plan(self._coordinator, snapshot.schema, disks, self._unequal)
        if needs.full_comparison:
            unequal = plan.replicas.compare_all(self._coordinator, snapshot.tensors)
            if unequal:
                self._unequal |= unequal
                plan = make_plan(self._coordinator, snapshot.schema, disks, self._unequal)
        self.plan = plan
        return snapshot, plan

    def _status(self, iteration: int, snapshot: Snapshot) -> _RankStatus:
        fits_plan = self.plan is not None and snapshot.schema == self.plan.schema
        summaries = self.plan.replicas.summarize(snapshot.tensors) if self.plan and fits_plan else {}
        return _RankStatus(iteration, fits_plan, summaries, self.frozen.are_stale(snapshot.left_out))

    def _decide(self, statuses: list[_RankStatus]) -> _Needs:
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
