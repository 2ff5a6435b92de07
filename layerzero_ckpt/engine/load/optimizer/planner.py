"""The plan for a whole optimizer: each parameter's state, the groups' options, and what it keeps apart from those."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from layerzero_ckpt.engine.load.matcher import PlannedRead
from layerzero_ckpt.engine.load.optimizer.param_state import ParamPlanner, step_of
from layerzero_ckpt.engine.load.optimizer.restore import OptimizerPlan
from layerzero_ckpt.engine.load.options import LoadOptions
from layerzero_ckpt.engine.load.report import LoadReport
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.serialization.values import holds_arrays
from layerzero_ckpt.state.local_tensor import LocalModelState
from layerzero_ckpt.state.optimizers import ParamGroup, groups_of
from optim_state import extras
from optim_state.groups import LiveGroup, SavedParam, saved_options
from optim_state.protocols import OptimizerLike, is_a
from optim_state.state_spec import in_form_of, kind_of


class OptimizerPlanner:
    """The planner of an optimizer's load. It reports what does not fit, and leaves the optimizer alone."""

    def __init__(
        self,
        model: LocalModelState,
        optimizer: OptimizerLike | None,
        checkpoint: Checkpoint,
        weight_reads: Sequence[PlannedRead],
        options: LoadOptions,
        report: LoadReport,
    ) -> None:
        """Prepare to plan state for those of `weight_reads` that come from `checkpoint`."""
        self._checkpoint = checkpoint
        self._options = options
        self._report = report
        self._groups = list(groups_of(model, optimizer))
        self._matches = {read.tensor.name: read.match for read in weight_reads if read.match.checkpoint is checkpoint}
        self._param_planner = ParamPlanner(checkpoint, self._matches, options, report)

    @torch.inference_mode(False)  # training must be able to update what is made here
    def plan_everything(self) -> OptimizerPlan:
        """Return the plan for all of the optimizer's state."""
        saved = self._read_saved_params()
        live_groups = []
        for group in self._groups:
            entries = [saved[tensor.name] for tensor in group.tensors() if tensor.name in saved]
            live_groups.append(LiveGroup(group.options, kind_of(group.optimizer), entries))
        options_by_group, not_restorable = saved_options(live_groups, self._options.group_options)
        for option in not_restorable:
            heading = "The parameter groups are cut differently, so these options stay as the job set them"
            self._report.warning(heading, option)

        stepped_here = self._params_stepped_here()
        params = []
        group_options = []
        own_state: dict[int, tuple[ParamGroup, SavedParam]] = {}  # by the optimizer's id()
        for group, options, live_group in zip(self._groups, options_by_group, live_groups):
            for trained in group.params:
                if id(trained.param) in stepped_here:
                    params.append(self._param_planner.plan(group, options, trained, saved))
            if live_group.saved:
                options = {**options, **self._plan_group_step(group, options, live_group.saved)}
                own_state.setdefault(id(group.optimizer), (group, self._plan_own_state(group, live_group.saved)))
            group_options.append((group, options))
        return OptimizerPlan(params, self._matches, group_options, list(own_state.values()))

    def plan_ema(self) -> OptimizerPlan:
        """Return the plan for the EMA weights alone, for an optimizer that keeps them."""
        params = []
        for group in self._groups:
            plans = (self._param_planner.plan_ema(group, trained) for trained in group.params)
            params += [plan for plan in plans if plan is not None]
        return OptimizerPlan(params, self._matches, [(group, {}) for group in self._groups], own_state=[])

    def _read_saved_params(self) -> dict[str, SavedParam]:
        """Return the saved optimizer's entries, by the names of the model's tensors."""
        stored_names = {}
        shards = {}
        for group in self._groups:
            for tensor in group.tensors():
                if tensor.name in self._matches:
                    stored_name = self._matches[tensor.name].name
                    stored_names[tensor.name] = stored_name
                    shards[stored_name] = tensor.shard
        self._report.trained = set(shards)
        entries = self._checkpoint.saved_params(shards)
        return {name: entries[stored_name] for name, stored_name in stored_names.items() if stored_name in entries}

    def _params_stepped_here(self) -> set[int]:
        """Return the id() of each parameter that this rank steps.

        ZeroRedundancyOptimizer lists all, but steps a share.
        """
        optimizers = {id(group.optimizer): group.optimizer for group in self._groups}
        stepped: set[int] = set()
        for optimizer in optimizers.values():
            for options in optimizer.param_groups:
                stepped.update(map(id, options["params"]))
        return stepped

    def _plan_group_step(
        self, group: ParamGroup, options: Mapping[str, object], entries: Sequence[SavedParam]
    ) -> dict[str, object]:
        """Return the `step` option, for an optimizer that counts steps by group, as fused ones do."""
        first = group.params[0]
        spec = self._param_planner.state_spec(group, options, first.param, entries[0])
        if spec:
            template = spec.group_step
        else:
            template = group.options.get("step", entries[0].group.get("step"))
        steps = {step for step in map(step_of, entries) if step is not None}
        if not steps and "step" in group.options:  # saved before the first step, and loaded later
            return {"step": in_form_of(group.options["step"], 0)}
        if not steps or template is None:
            return {}
        if len(steps) > 1:
            self._param_planner.refuse("in a group that keeps one step, but saved at several", first.tensors[0].name)
        return {"step": in_form_of(template, max(steps))}

    def _plan_own_state(self, group: ParamGroup, entries: Sequence[SavedParam]) -> SavedParam:
        """Return the saved state of the optimizer and its wrapper themselves, without what has no place in them."""
        saved = entries[0]
        wrapper_name = type(group.wrapper).__name__
        has_wrapper_state = extras.wrapper_state_of(group.wrapper, group.wrapped) is not None
        if has_wrapper_state and saved.wrapper_state is None:
            heading = "The own state of this optimizer wrapper is not stored, so it starts afresh"
            self._report.warning(heading, wrapper_name)
        if saved.wrapper_state is not None and not _takes_wrapper_state(group):
            self._report.leave_out("optimizer_wrapper", self._options)
            saved = saved._replace(wrapper_state=None)
        if saved.kind != kind_of(group.optimizer):
            for key in (*saved.attributes, *saved.shared_state):
                self._report.leave_out(str(key), self._options)
            saved = saved._replace(attributes={}, shared_state={})
        is_same_shard = all(entry.same_shard for entry in entries)
        if not is_same_shard and holds_arrays((saved.shared_state, saved.wrapper_state)):
            self._param_planner.refuse("with state of its own that cannot be re-cut for another layout", wrapper_name)
        return saved


def _takes_wrapper_state(group: ParamGroup) -> bool:
    is_wrapped = group.wrapper is not group.wrapped and not is_a(group.wrapper, "MegatronOptimizer")
    return is_wrapped and hasattr(group.wrapper, "load_state_dict")
