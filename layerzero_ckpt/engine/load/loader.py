"""A load: check everything on every rank, then read each rank's own bytes into place."""

from __future__ import annotations

import enum
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.engine.load.base_check import check_bases
from layerzero_ckpt.engine.load.buffer_shapes import with_stored_shapes
from layerzero_ckpt.engine.load.experts import with_experts_of_job
from layerzero_ckpt.engine.load.matcher import Matcher, PlannedRead, stored_aliases
from layerzero_ckpt.engine.load.module_state import ModuleStateLoad, read_module_state
from layerzero_ckpt.engine.load.opening import refuse_if_pruned_anywhere, with_recovery_hint
from layerzero_ckpt.engine.load.optimizer.planner import OptimizerPlanner
from layerzero_ckpt.engine.load.optimizer.restore import OptimizerLoad
from layerzero_ckpt.engine.load.options import LoadOptions, matches_any
from layerzero_ckpt.engine.load.reading import fill_on_all_ranks
from layerzero_ckpt.engine.load.report import LoadReport
from layerzero_ckpt.engine.load.unsaved_buffers import plan_unsaved_buffers
from layerzero_ckpt.engine.load.verdict import RankFindings, require_fit
from layerzero_ckpt.engine.load.weights import WeightsPlanner, check_new_adapters
from layerzero_ckpt.errors import CorruptCheckpoint, Pruned, StorageError
from layerzero_ckpt.formats.caveats import OPTIMIZER
from layerzero_ckpt.formats.checkpoint import Checkpoint, Diverged
from layerzero_ckpt.formats.registry import OpenedCheckpoint
from layerzero_ckpt.messages import log, throughput
from layerzero_ckpt.sharding.assignment import LocalPlan
from layerzero_ckpt.sharding.index import EMA, MODEL
from layerzero_ckpt.state.local_tensor import LocalModelState
from layerzero_ckpt.state.unsaved_buffers import BufferRecord
from layerzero_ckpt.tensors.garbage import without_garbage_collection
from layerzero_ckpt.tensors.read_plan import Request
from optim_state.protocols import OptimizerLike


class OptimizerScope(enum.Enum):
    """How much of the optimizer's state a load restores."""

    ALL = enum.auto()
    EMA = enum.auto()  # only the EMA weights, for an optimizer that keeps them
    NONE = enum.auto()


@dataclass(frozen=True, eq=False, kw_only=True)
class LoadTarget:
    """What a load fills on this rank.

    Attributes:
        optimizer: The job's optimizer, or None.
        ema: A separate average of the model.
        ema_from_weights: Start that average from the stored weights.
        unsaved_buffers: What the model's non-persistent buffers should hold, as far as that is known.
    """

    model: LocalModelState
    optimizer: OptimizerLike | None = None
    optimizer_scope: OptimizerScope = OptimizerScope.NONE
    ema: LocalModelState | None = None
    ema_from_weights: bool = False
    unsaved_buffers: Mapping[str, BufferRecord] = field(default_factory=dict)


class Load:
    """One load. All ranks make it together, which plans and checks it and changes nothing. `run` then does it."""

    def __init__(
        self,
        coordinator: Coordinator,
        sources: Sequence[OpenedCheckpoint],
        target: LoadTarget,
        options: LoadOptions,
        *,
        same_layout: bool,
    ) -> None:
        """Plan the load.

        Args:
            coordinator: The ranks that load together.
            sources: The main checkpoint, and then the bases that give the weights which it lacks.
            target: What to fill.
            options: What may be missing, and how remedies are worded.
            same_layout: The job has the layout of the save, and the main checkpoint is `for_rank` of this rank.

        Raises:
            Mismatch: The checkpoint does not fit the job. `problems` has all reasons, of all ranks.
        """
        self._started = time.perf_counter()
        self._coordinator = coordinator
        self._refs = [source.ref for source in sources]
        self._target = target
        self._options = options
        self._same_layout = same_layout
        # The plan.
        self._models: list[LocalModelState] = []
        self._weight_reads: list[PlannedRead] = []
        self._module_states: list[ModuleStateLoad] = []
        self._optimizer: OptimizerLoad | None = None
        self._buffer_steps: list[Callable[[], object]] = []

        with self._explaining_errors():
            self._checkpoints = self._with_diverged([source.checkpoint for source in sources])
            self._checkpoints = with_experts_of_job(coordinator, self._checkpoints, target.model)
            self._main = self._checkpoints[0]
            matchers = [Matcher(model, options) for model in (target.model, target.ema) if model is not None]
            self._base_check = check_bases(coordinator, self._main, self._checkpoints[1:], matchers, options)
            with without_garbage_collection():
                coordinator.all_reduce(self._plan, self._check_fit)

    def run(self) -> None:
        """Fill the job's tensors. All ranks must call this.

        Raises:
            CorruptCheckpoint: Bytes do not match their checksums. Some tensors may have been filled by then.
        """
        coordinator = self._coordinator
        with self._explaining_errors():
            coordinator.run_on_all(self._before_reading)
            size = fill_on_all_ranks(coordinator, self._requests)
        coordinator.run_on_all(self._after_reading)
        if coordinator.is_rank_0:
            log.info("Loaded %s: %s", self._main.location, throughput(size, time.perf_counter() - self._started))

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Add a remedy to the errors of the collectives in the block, and say if a source was pruned meanwhile."""
        with with_recovery_hint(self._coordinator, self._refs[0], self._options.flags.iteration):
            try:
                yield
            except Pruned:
                raise
            except (CorruptCheckpoint, StorageError):  # NFS tells of a deleted file as a stale handle
                refuse_if_pruned_anywhere(self._coordinator, self._refs)
                raise

    def _with_diverged(self, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        """Return the checkpoints with their differing copies noted, except where each rank gets its own copy back."""
        exact = checkpoints[:1] if self._same_layout else []
        others = checkpoints[len(exact) :]

        def find_diverged() -> list[Diverged]:
            return [checkpoint.find_diverged() for checkpoint in others]

        diverged = self._coordinator.run_on_rank_0(find_diverged)
        return exact + [checkpoint.with_diverged(of_one) for checkpoint, of_one in zip(others, diverged)]

    def _plan(self) -> RankFindings:
        report = LoadReport()
        model, reads = self._plan_model(report)
        if self._target.ema is not None:
            self._plan_ema(self._target.ema, report)
        self._buffer_steps = plan_unsaved_buffers(model, self._target.unsaved_buffers, self._options, report)
        if self._target.optimizer is not None:
            self._plan_optimizer(model, reads, report)
        self._check_copies(report)
        return RankFindings(report, self._local_plan(model, reads))

    def _check_fit(self, by_rank: list[RankFindings]) -> None:
        require_fit(by_rank, self._main, self._options, same_layout=self._same_layout)

    def _weights_planner(self, model: LocalModelState, report: LoadReport) -> tuple[LocalModelState, WeightsPlanner]:
        model = with_stored_shapes(Matcher(model, self._options), self._checkpoints)
        self._models.append(model)
        matcher = Matcher(model, self._options)
        return model, WeightsPlanner(matcher, self._checkpoints, self._base_check, self._options, report)

    def _plan_model(self, report: LoadReport) -> tuple[LocalModelState, list[PlannedRead]]:
        options = self._options
        model, planner = self._weights_planner(self._target.model, report)
        reads = planner.plan_model()
        self._weight_reads += reads
        if options.expects_new_adapters:
            check_new_adapters(model, reads, options, report)
        report.has_parameters = any(tensor.param is not None for tensor in model.tensors)
        report.matched_parameters = any(read.tensor.param is not None for read in reads)

        sources = self._checkpoints if options.strict_extra_state else [self._main]
        module_state = ModuleStateLoad(model, read_module_state(model, sources))
        module_state.check(options, report, strict=options.strict_extra_state)
        self._module_states.append(module_state)
        return model, reads

    def _plan_ema(self, ema: LocalModelState, report: LoadReport) -> None:
        ema, planner = self._weights_planner(ema, report)
        self._weight_reads += planner.plan_ema(self._target.model, from_weights=self._target.ema_from_weights)
        if not self._target.ema_from_weights:
            module_state = ModuleStateLoad(ema, self._main.ema_extra_state())
            module_state.check(self._options, report, strict=False)
            self._module_states.append(module_state)

    def _plan_optimizer(self, model: LocalModelState, reads: Sequence[PlannedRead], report: LoadReport) -> None:
        metadata = self._main.metadata
        scope = self._target.optimizer_scope
        has_ema = EMA in self._main.tensors
        if scope is OptimizerScope.NONE or (scope is OptimizerScope.EMA and not has_ema):
            return
        if scope is OptimizerScope.ALL:
            if has_ema and metadata.ema_in_optimizer is False and self._target.ema is None:
                report.leave_out(EMA, self._options)
            if not metadata.has_optimizer:
                reason = metadata.optimizer_unavailable_reason or "It was saved without."
                remedy = f"Pass {self._options.flags.no_optimizer}."
                report.problem("needed, but not in the checkpoint", f"the optimizer's state. {reason} {remedy}")
                return

        planner = OptimizerPlanner(model, self._target.optimizer, self._main, reads, self._options, report)
        if scope is OptimizerScope.ALL:
            plan = planner.plan_everything()
        else:
            plan = planner.plan_ema()
        own_rank = self._coordinator.rank if self._same_layout else 0
        ema_updates = None
        if has_ema:
            ema_updates = self._main.training_state("ema_updates", rank=own_rank).ema_updates
        self._optimizer = OptimizerLoad(plan, ema_updates)
        self._optimizer.check_targets(report)

    def _check_copies(self, report: LoadReport) -> None:
        """Report the tensors that the saving ranks stored differently, where this rank does not get its own copy."""
        if not any(checkpoint.caveats.diverged for checkpoint in self._checkpoints):
            return
        flag = self._options.flags.take_first_copy
        for name, difference in self._reads_of_other_copies(loads_optimizer=report.trained is not None):
            if matches_any(name, self._options.take_first_copy):
                report.warning("The first of several different copies is taken", difference)
            else:
                remedy = f"resume on the layout of the save, or to take the first: {flag}"
                report.problem(f"stored in several different copies ({remedy})", difference)

    def _reads_of_other_copies(self, *, loads_optimizer: bool) -> Iterator[tuple[str, str]]:
        """Yield each diverged tensor of which this rank would not get its own copy: its name, and how it differs."""
        reads = [read for read in self._weight_reads if read.tensor.shard.numel]
        if self._optimizer:
            reads += self._optimizer.reads()
        for tensor, (checkpoint, stored_name), part in reads:
            diverged = checkpoint.caveats.diverged.get(part, {})
            differences = [diverged[name] for name in (stored_name, *tensor.aliases) if name in diverged]
            if differences and not checkpoint.has_own_copy(stored_name, part, tensor.shard):
                yield stored_name, f"{stored_name} ({part}) {differences[0]}"
        if loads_optimizer and not self._same_layout:
            for kind, difference in self._main.caveats.diverged.get(OPTIMIZER, {}).items():
                yield kind, f"{kind} {difference}"

    def _local_plan(self, model: LocalModelState, reads: Sequence[PlannedRead]) -> LocalPlan:
        aliases = {read.match.name: read.tensor.name for read in reads if read.match.name != read.tensor.name}
        for tensor in model.tensors:
            if tensor.aliases:
                aliases.update(dict.fromkeys(stored_aliases(tensor, self._main), tensor.name))
        return LocalPlan.of(
            ((tensor.name, tensor.write_item(MODEL)) for tensor in model.tensors),
            aliases=aliases,
            extra_state={*model.extra_state, *self._module_states[0].stored},
        )

    def _before_reading(self) -> None:
        for module_state in self._module_states:
            module_state.before_weights()
        with torch.no_grad():
            for mode in self._target.model.optimizer_modes:
                mode.before_load()

    @torch.no_grad()
    @without_garbage_collection()
    def _requests(self) -> list[Request]:
        targets = [(read, read.tensor.data) for read in self._weight_reads if read.tensor.shard.numel]
        if self._optimizer:
            targets += self._optimizer.allocate()
        requests = []
        for (tensor, match, part), target in targets:
            requests.append(Request(f"{match.name} ({part})", match.source(tensor, part), tensor.shard, target))
        return requests

    @torch.no_grad()
    def _after_reading(self) -> None:
        if self._optimizer:
            self._optimizer.finish()
        for module_state in self._module_states:
            module_state.after_weights(self._options)
        for fill in self._buffer_steps:
            fill()
        for model in self._models:
            for step in model.after_load:
                step()
