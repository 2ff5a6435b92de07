"""The plan of an optimizer's load, and the changes to the optimizer that carry it out."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from layerzero_ckpt.engine.load.matcher import Match, PlannedRead
from layerzero_ckpt.engine.load.report import LoadReport
from layerzero_ckpt.formats.checkpoint import part_of
from layerzero_ckpt.state.local_tensor import LocalTensor
from layerzero_ckpt.state.optimizers import ParamGroup, is_elementwise, share_of
from layerzero_ckpt.tensors import composite_state
from layerzero_ckpt.tensors.composite_state import Form
from layerzero_ckpt.tensors.memory import why_unwritable
from optim_state import extras, torch_private
from optim_state.groups import SavedParam, set_option


class ParamPlan(NamedTuple):
    """The state that one member of a group gets. All is empty for one that had not been stepped."""

    group: ParamGroup
    param: torch.Tensor
    tensors: Sequence[LocalTensor]
    dtypes: Mapping[str, torch.dtype]  # of the elementwise state, by key
    read_keys: Collection[str]  # the elementwise state that is read; the rest starts at zero
    forms: Mapping[str, Form]  # of the elementwise state that is not laid out like its parameter
    other_state: Mapping[str, object]  # such as `step`, ready to be put in


class OptimizerPlan(NamedTuple):
    """All that a load changes in the job's optimizer."""

    params: Sequence[ParamPlan]
    matches: Mapping[str, Match]  # by the name of the model's tensor
    group_options: Sequence[tuple[ParamGroup, Mapping[str, object]]]
    own_state: Sequence[tuple[ParamGroup, SavedParam]]  # what each optimizer keeps apart from any parameter


class OptimizerLoad:
    """The execution of an `OptimizerPlan`: `allocate` gives the tensors to read into, and `finish` hands them over."""

    def __init__(self, plan: OptimizerPlan, ema_updates: int | None) -> None:
        self._plan = plan
        self._ema_updates = ema_updates
        self._states: list[dict[str, object]] = []  # for each of the plan's params

    def reads(self) -> Iterator[PlannedRead]:
        """Yield each stored state that the load takes, elementwise or not."""
        for param_plan in self._plan.params:
            tensors = [tensor for tensor in param_plan.tensors if tensor.shard.numel]
            for key in (*param_plan.read_keys, *param_plan.other_state):
                for tensor in tensors:
                    if tensor.name in self._plan.matches:
                        yield PlannedRead(tensor, self._plan.matches[tensor.name], part_of(key))

    def check_targets(self, report: LoadReport) -> None:
        """Report existing state that cannot be filled where it is. The optimizer may hold other references to it."""
        for param_plan in self._plan.params:
            for key in param_plan.dtypes:
                existing = _reusable_state(param_plan, key)
                if existing is None:
                    continue
                reason = why_unwritable(torch_private.local_tensor(existing))
                if reason:
                    report.problem(f"impossible to fill, since {reason}", f"{param_plan.tensors[0].name} ({key})")

    def allocate(self) -> Iterator[tuple[PlannedRead, torch.Tensor]]:
        """Make the elementwise state, or take what exists. Yield each read with the tensor that it fills."""
        for param_plan in self._plan.params:
            state = dict(param_plan.other_state)
            self._states.append(state)
            for key in param_plan.dtypes:
                state_tensor = _state_tensor(param_plan, key)
                state[key] = state_tensor
                if key not in param_plan.read_keys:
                    continue
                for tensor in param_plan.tensors:
                    if tensor.shard.numel:
                        read = PlannedRead(tensor, self._plan.matches[tensor.name], part_of(key))
                        yield read, share_of(state_tensor, tensor)

    def finish(self) -> None:
        """Give the optimizer its state, once the tensors of `allocate` are filled."""
        for param_plan, state in zip(self._plan.params, self._states, strict=True):
            param_plan.group.mode.set_state(param_plan.param, state)
        for group, options in self._plan.group_options:
            for key, value in options.items():
                set_option(group.options, key, value)
            counts_ema_updates = getattr(group.optimizer, "num_updates", -1) >= 0  # -1 means no warm-up
            if counts_ema_updates and self._ema_updates is not None:
                vars(group.optimizer)["num_updates"] = max(self._ema_updates, 0)
        for group, saved in self._plan.own_state:
            _restore_own_state(group, saved)


def _state_tensor(plan: ParamPlan, key: str) -> torch.Tensor:
    with torch.inference_mode(False):  # training must be able to update it
        tensor = plan.group.mode.state_to_fill(plan.param, key, plan.dtypes[key])
        if tensor is None:
            tensor = _reusable_state(plan, key)
        if tensor is None:
            tensor = composite_state.empty_in_form(plan.forms.get(key, {}), plan.param, plan.dtypes[key])
    has_padding = plan.tensors[0].flat_offset is not None
    if has_padding or key not in plan.read_keys:
        tensor.zero_()
    return tensor


def _reusable_state(plan: ParamPlan, key: str) -> torch.Tensor | None:
    existing = plan.group.mode.state(plan.param).get(key)
    if not isinstance(existing, torch.Tensor) or not is_elementwise(key, existing, plan.param, plan.tensors[0]):
        return None
    if existing.is_meta or existing.dtype != plan.dtypes[key]:
        return None
    form = plan.forms.get(key)
    if form and ("attributes" in form or form != composite_state.form_of(existing, plan.param)):
        return None
    return existing


def _restore_own_state(group: ParamGroup, saved: SavedParam) -> None:
    for name, value in saved.attributes.items():
        setattr(group.optimizer, name, value)
    for key, value in saved.shared_state.items():
        # A tensor goes to the device of the one that it replaces. A new one stays on the host, as counters do.
        replaced = group.optimizer.state.get(key)
        if isinstance(value, torch.Tensor) and isinstance(replaced, torch.Tensor):
            value = value.to(replaced.device)
        group.optimizer.state[key] = value
    if saved.wrapper_state is not None:
        wrapper_state = composite_state.unpack(saved.wrapper_state, group.params[0].param)
        extras.restore_wrapper(group.wrapper, group.wrapped, wrapper_state)
