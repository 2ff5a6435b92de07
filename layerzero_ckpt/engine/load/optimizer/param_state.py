"""The plan for one parameter's optimizer state: which stored states it gets, and in which dtype and form."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from layerzero_ckpt.engine.load.matcher import Match
from layerzero_ckpt.engine.load.optimizer.restore import ParamPlan
from layerzero_ckpt.engine.load.options import LoadOptions
from layerzero_ckpt.engine.load.report import LoadReport
from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.formats.checkpoint import Checkpoint, state_key_of
from layerzero_ckpt.serialization.values import holds_arrays
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.state.local_tensor import LocalTensor
from layerzero_ckpt.state.optimizers import ParamGroup, TrainedParam, is_elementwise
from layerzero_ckpt.tensors import composite_state, dtensor
from layerzero_ckpt.tensors.composite_state import Form
from optim_state import torch_private
from optim_state.groups import SavedParam
from optim_state.state_dict import STATE_DICT_KIND
from optim_state.state_spec import EMA_KEY, StateSpec, in_form_of, infer_state_spec, is_portable, kind_of


class _StoredState(NamedTuple):
    """What the checkpoint has for one member of a group."""

    tensors: Sequence[LocalTensor]  # the model's tensors in it of which this rank has state
    entries: Sequence[SavedParam]  # one for each of them
    dtypes: Mapping[str, torch.dtype]  # of the elementwise states that all of them have, by key
    is_same_kind: bool  # whether an optimizer of this class saved it

    @property
    def label(self) -> str:
        return ", ".join(tensor.name for tensor in self.tensors)


class _Choice(NamedTuple):
    """The stored states that the live optimizer is to get."""

    dtypes: dict[str, torch.dtype]  # of the elementwise ones
    other_state: dict[str, object]


class ParamPlanner:
    """The planner of each parameter's state. It reports what does not fit, and leaves the optimizer alone."""

    def __init__(
        self, checkpoint: Checkpoint, matches: Mapping[str, Match], options: LoadOptions, report: LoadReport
    ) -> None:
        """Take in `matches` the model's tensors that come from this checkpoint, by name."""
        self._checkpoint = checkpoint
        self._matches = matches
        self._options = options
        self._report = report
        self._inferred_specs: dict[tuple[object, ...], StateSpec | None] = {}

    def refuse(self, heading: str, item: str) -> None:
        """Report a problem that starting the optimizer afresh would get round."""
        self._report.problem(f"{heading} (to start the optimizer afresh: {self._options.flags.no_optimizer})", item)

    def plan(
        self, group: ParamGroup, options: Mapping[str, object], trained: TrainedParam, saved: Mapping[str, SavedParam]
    ) -> ParamPlan:
        """Plan the whole state of one parameter, whose group is going to have these `options`."""
        no_state = ParamPlan(group, trained.param, trained.tensors, {}, (), {}, {})
        stored = self._find_stored(group, trained, saved)
        if stored is None:
            return no_state
        first = stored.entries[0]
        spec = self.state_spec(group, options, trained.param, first)
        has_had_gradient = bool(stored.dtypes.keys() - {EMA_KEY} or first.values)
        is_known_kind = first.kind not in (None, STATE_DICT_KIND)
        may_need_other_state = spec is not None and is_known_kind and not stored.is_same_kind
        if not has_had_gradient and not may_need_other_state:
            return no_state

        if spec is None:
            choice = self._choose_all(stored)
        else:
            choice = self._choose_for(spec, stored, trained.param)
        dtypes, forms = self._plan_elementwise(group, trained.param, stored, choice.dtypes)
        other_state = self._plan_other_state(trained.param, stored, spec, choice.other_state)
        return ParamPlan(group, trained.param, trained.tensors, dtypes, dtypes.keys(), forms, other_state)

    def plan_ema(self, group: ParamGroup, trained: TrainedParam) -> ParamPlan | None:
        """Plan the EMA weights alone.

        The moments are set to zero, since the optimizer initialises only an empty state.
        """
        param = trained.param
        tensors = [tensor for tensor in trained.tensors if tensor.shard.numel]
        if not torch_private.local_tensor(param).numel():
            return None
        if not all(EMA_KEY in self._stored_dtypes(tensor) for tensor in tensors):
            return None
        spec = self._live_spec(group, {}, param)
        if spec is None and hasattr(group.optimizer, "num_updates"):
            spec = StateSpec(dict.fromkeys(("exp_avg", "exp_avg_sq", EMA_KEY), param.dtype), {}, None)
        if spec is None or EMA_KEY not in spec.elementwise:
            return None
        counters = {key: in_form_of(template, 0) for key, template in spec.others.items()}
        return ParamPlan(group, param, trained.tensors, spec.elementwise, {EMA_KEY}, {}, counters)

    def state_spec(
        self, group: ParamGroup, options: Mapping[str, object], param: torch.Tensor, saved: SavedParam
    ) -> StateSpec | None:
        """Return the state that the live optimizer keeps, or None where the stored form is taken to be the live one."""
        kind = kind_of(group.optimizer)
        # A foreign step() may use collectives, so it is not tried where the stored state is its own.
        if saved.kind == kind and not kind.startswith("torch.optim."):
            return group.mode.declared_state_spec({**group.options, **options})
        spec = self._live_spec(group, options, param)
        if spec is None and saved.kind != kind:
            heading = "State is restored as it was stored, without a check that it suits the optimizer"
            self._report.warning(heading, kind)
        return spec

    def _live_spec(self, group: ParamGroup, options: Mapping[str, object], param: torch.Tensor) -> StateSpec | None:
        merged = {**group.options, **options}
        declared = group.mode.declared_state_spec(merged)
        if declared:
            return declared
        # Which state an optimizer keeps depends on whether an option is zero, not on its value.
        numbers = {name: value for name, value in merged.items() if isinstance(value, int | float) and name != "step"}
        switches = tuple((name, bool(value)) for name, value in numbers.items())
        key = (type(group.optimizer), switches, param.dtype, param.device, param.ndim > 1)
        if key not in self._inferred_specs:
            self._inferred_specs[key] = infer_state_spec(group.optimizer, merged, param)
        return self._inferred_specs[key]

    def _stored_dtypes(self, tensor: LocalTensor) -> dict[str, torch.dtype]:
        """Return the dtype of each elementwise state that is stored for this tensor, by the optimizer's key."""
        match = self._matches.get(tensor.name)
        if match is None:
            return {}
        dtypes = {}
        for part, tensors in self._checkpoint.tensors.items():
            if part != MODEL and match.name in tensors:
                dtypes[state_key_of(part)] = tensors[match.name].dtype
        return dtypes

    def _find_stored(
        self, group: ParamGroup, trained: TrainedParam, saved: Mapping[str, SavedParam]
    ) -> _StoredState | None:
        """Return a parameter's stored state, or None if the checkpoint has none that serves all its tensors."""
        tensors = _tensors_with_state(trained)
        dtypes_by_tensor = [self._stored_dtypes(tensor) for tensor in tensors]
        unstepped = []
        for tensor, dtypes in zip(tensors, dtypes_by_tensor):
            entry = saved.get(tensor.name)
            if entry is None and tensor.trainable and not self._options.excuses(tensor.name):
                self.refuse("trained now, but not by the saved optimizer", tensor.name)
            if entry is None or not (entry.values or dtypes.keys() - {EMA_KEY}):
                unstepped.append(tensor.name)
        if 0 < len(unstepped) < len(tensors):
            heading = "without optimizer state, but flattened with parameters that have some"
            for name in unstepped:
                self._report.problem(f"{heading} (to keep that: use_orig_params=True)", name)
            return None
        if not tensors or any(tensor.name not in saved for tensor in tensors):
            return None

        entries = [saved[tensor.name] for tensor in tensors]
        first, *others = dtypes_by_tensor
        shared_keys = set(first).intersection(*others)
        common = {key: dtype for key, dtype in first.items() if key in shared_keys}
        return _StoredState(tensors, entries, common, is_same_kind=entries[0].kind == kind_of(group.optimizer))

    def _is_optimizers(self, key: str) -> bool:
        """Return whether a stored state belongs to the optimizer. EMA weights from a separate module do not."""
        return key != EMA_KEY or self._checkpoint.metadata.ema_in_optimizer is not False

    def _choose_all(self, stored: _StoredState) -> _Choice:
        dtypes = {key: dtype for key, dtype in stored.dtypes.items() if self._is_optimizers(key)}
        return _Choice(dtypes, dict(stored.entries[0].values))

    def _choose_for(self, spec: StateSpec, stored: _StoredState, param: torch.Tensor) -> _Choice:
        """Select the state keys to restore: the optimizer's own, and those that user code added."""
        first = stored.entries[0]
        available = dict(first.values)
        if first.step is not None:
            available["step"] = first.step
        choice = _Choice({}, {})
        for key in (*spec.elementwise, *spec.others):
            if key in stored.dtypes:  # also one of the others, such as a factored moment of a matrix with one row
                choice.dtypes[key] = spec.elementwise.get(key, stored.dtypes[key])
            elif key in available:
                choice.other_state[key] = available[key]
            else:
                self.refuse(f"without the state {key!r} that the optimizer needs", stored.label)
        if "step" in spec.others and len({step_of(entry) for entry in stored.entries}) > 1:
            self.refuse("flattened together, but saved at different steps", stored.label)

        further_elementwise = [key for key in stored.dtypes if key not in choice.dtypes and self._is_optimizers(key)]
        further_values = {key: value for key, value in first.values.items() if key not in choice.other_state}
        if stored.is_same_kind:
            choice.dtypes.update(dict.fromkeys(further_elementwise, param.dtype))
            choice.other_state.update(further_values)
            return choice
        further_arrays = [key for key, value in further_values.items() if holds_arrays(value)]
        for key in (*further_elementwise, *further_arrays):
            self._report.leave_out(key, self._options)
        return choice

    def _plan_elementwise(
        self, group: ParamGroup, param: torch.Tensor, stored: _StoredState, chosen: Mapping[str, torch.dtype]
    ) -> tuple[dict[str, torch.dtype], dict[str, Form]]:
        """Return the dtype and the form of each elementwise state.

        The same optimizer on the same weights gets its state as it was. Another gets it in the dtypes that it keeps.
        """
        tensor = stored.tensors[0]
        entry = stored.entries[0]
        stored_weight = self._checkpoint.tensors[MODEL][self._matches[tensor.name].name]
        if stored.is_same_kind and stored_weight.dtype == tensor.data.dtype:
            forms: dict[str, Form] = {key: entry.forms[key] for key in chosen if key in entry.forms}
            for key, form in forms.items():
                self._check_form(key, form, entry, tensor.name)
            return {key: stored.dtypes[key] for key in chosen}, forms

        dtypes = {}
        existing = group.mode.state(param)
        for key, dtype in chosen.items():
            if is_elementwise(key, existing.get(key), param, tensor):
                dtype = existing[key].dtype
            if dtype != stored.dtypes[key] and dtype.itemsize <= stored.dtypes[key].itemsize:
                self._report.warning(f"Optimizer state is rounded from {stored.dtypes[key]} to {dtype}", key)
            dtypes[key] = dtype
        return dtypes, {}

    def _check_form(self, key: str, form: Form, entry: SavedParam, label: str) -> None:
        if holds_arrays(form) and not entry.same_shard:
            self.refuse(f"with the state {key!r}, which cannot be re-cut for another layout", label)
        try:
            composite_state.check_form(form)
        except Unsupported as error:
            self.refuse(f"with the state {key!r}, which cannot be rebuilt: {error}", label)

    def _plan_other_state(
        self, param: torch.Tensor, stored: _StoredState, spec: StateSpec | None, chosen: Mapping[str, object]
    ) -> dict[str, object]:
        """Plan the state that is not elementwise. Only plain numbers suit every layout and optimizer."""
        state = {}
        is_same_shard = all(entry.same_shard for entry in stored.entries)
        for key, value in chosen.items():
            if is_portable(key, value):
                state[key] = in_form_of(spec.others.get(key), value) if spec else value
            elif composite_state.is_packed_composite(value) and not stored.is_same_kind:
                self.refuse(f"with the state {key!r} in another optimizer's own form", stored.label)
            elif not is_same_shard or (dtensor.is_packed(value) and not dtensor.is_dtensor(param)):
                self.refuse(f"with the state {key!r}, which cannot be re-cut for another layout", stored.label)
            else:
                try:
                    state[key] = composite_state.unpack(value, param)
                except Unsupported as error:
                    self.refuse(f"with the state {key!r}, which cannot be rebuilt: {error}", stored.label)
        return state


def step_of(saved: SavedParam) -> float | None:
    """Return a parameter's saved step as a number, or None if it has none."""
    step: float | None = saved.step.item() if isinstance(saved.step, torch.Tensor) else saved.step
    return step


def _tensors_with_state(trained: TrainedParam) -> Sequence[LocalTensor]:
    """Return those of a parameter's tensors that have optimizer state on this rank.

    A flat wrapper gives an empty shard no gradient, but a flat parameter's padding is stepped like the rest.
    """
    tensors = [tensor for tensor in trained.tensors if tensor.shard.numel or not tensor.is_flat]
    if not tensors and trained.tensors[0].flat_offset is not None:
        return trained.tensors[:1]
    return tensors
