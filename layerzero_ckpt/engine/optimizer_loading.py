"""Optimizer state by name, put back in the form that the live optimizer keeps it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from optim_state.groups import LiveGroup, SavedParam, saved_options, set_option
from optim_state.habits import EMA_KEY, Habits, has_stepped, in_form_of, is_portable, kind_of, probe

from ..adapters import dtensor
from ..adapters.optimizers import Group, groups_of, is_elementwise, share_of
from ..adapters.slots import Live, Slot, local_of
from ..formats.checkpoint import Checkpoint
from ..formats.ranked import part_of, state_key_of
from ..layout.catalogue import EMA, MODEL
from ..storage.values import transform
from .matching import Findings, Match, Rules


class _Param(NamedTuple):
    group: Group
    param: torch.Tensor
    slots: list[Slot]
    dtypes: dict[str, torch.dtype]  # the elementwise state to make; what is not `stored` is zero
    stored: set[str]
    state: dict[str, Any]


class OptimizerLoad:
    """Planned without touching the optimizer, for all of its state or for its EMA alone."""

    def __init__(
        self,
        live: Live,
        optimizer: Any,
        checkpoint: Checkpoint,
        matches: Mapping[Slot, Match],
        rules: Rules,
        findings: Findings,
    ) -> None:
        self._checkpoint, self._rules, self._findings = checkpoint, rules, findings
        self._groups = list(groups_of(live, optimizer))
        optimizers = {id(group.optimizer): group.optimizer for group in self._groups}.values()
        self._stepped_here = {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}
        self._matches = {slot: match for slot, match in matches.items() if match.checkpoint is checkpoint}
        self._params: list[_Param] = []
        self._options: list[dict[str, Any]] = [{} for _ in self._groups]
        self._attributes: list[tuple[Any, str, Any]] = []
        self._habits: dict[Any, Habits | None] = {}
        self._remedy = f"(to start the optimizer afresh: {rules.no_optimizer_flag})"

    @torch.inference_mode(False)
    def plan_everything(self) -> None:
        trained = [
            slot for group in self._groups for _, slots in group.params for slot in slots if slot in self._matches
        ]
        by_name = self._checkpoint.saved_params({self._matches[slot].name: slot.shard for slot in trained})
        saved = {slot: by_name[name] for slot in trained if (name := self._matches[slot].name) in by_name}
        live = [
            LiveGroup(g.options, kind_of(g.optimizer), [saved[s] for _, slots in g.params for s in slots if s in saved])
            for g in self._groups
        ]
        self._options, left = saved_options(live, self._rules.group_options)
        for key in left:
            self._findings.warning(
                "The parameter groups are cut differently, so these options stay as the job set them", key
            )
        for group, options, (_, kind, sources) in zip(self._groups, self._options, live):
            for param, slots in group.params:
                if id(param) in self._stepped_here:
                    self._plan_param(group, options, param, slots, saved)
            if sources:
                self._plan_group_step(group, options, sources)
                if sources[0].kind == kind:
                    self._attributes += [(group.optimizer, *item) for item in sources[0].attributes.items()]

    def plan_ema(self) -> None:
        """Such an optimizer initialises only an empty state, so the moments are set too, to zero."""
        for group in self._groups:
            for param, slots in group.params:
                if not local_of(param).numel() or not all(
                    EMA in self._parts(slot) for slot in slots if slot.shard.numel
                ):
                    continue
                habits = self._probe(group, {}, param)
                if habits is None and hasattr(group.optimizer, "num_updates"):
                    habits = Habits(dict.fromkeys(("exp_avg", "exp_avg_sq", EMA_KEY), param.dtype), {}, None)
                if habits and EMA_KEY in habits.elementwise:
                    counters = {key: in_form_of(value, 0) for key, value in habits.others.items()}
                    self._params.append(_Param(group, param, slots, habits.elementwise, {EMA_KEY}, counters))

    def _parts(self, slot: Slot) -> list[str]:
        name = self._matches[slot].name if slot in self._matches else None
        return [part for part, tensors in self._checkpoint.tensors.items() if part != MODEL and name in tensors]

    def _probe(self, group: Group, options: dict[str, Any], param: torch.Tensor) -> Habits | None:
        merged = {**group.options, **options}
        switches = tuple((k, bool(v)) for k, v in merged.items() if isinstance(v, bool | int | float) and k != "step")
        key = (type(group.optimizer), switches, param.dtype, param.device, param.ndim > 1)
        if key not in self._habits:
            self._habits[key] = probe(group.optimizer, merged, param)
        return self._habits[key]

    def _habits_for(
        self, group: Group, options: dict[str, Any], param: torch.Tensor, saved: SavedParam
    ) -> Habits | None:
        """None where the stored form is the live one. A foreign step() may use collectives, so it is not run idly."""
        kind = kind_of(group.optimizer)
        if saved.kind == kind and not kind.startswith("torch.optim."):
            return None
        if (habits := self._probe(group, options, param)) is None and saved.kind != kind:
            self._findings.warning(
                "State is restored as it was stored, without a check that it suits the optimizer", kind
            )
        return habits

    def _plan_param(
        self,
        group: Group,
        options: dict[str, Any],
        param: torch.Tensor,
        slots: list[Slot],
        saved: Mapping[Slot, SavedParam],
    ) -> None:
        held = [slot for slot in slots if slot.shard.numel or not slot.is_flat]
        for slot in held:
            if slot not in saved and slot.trainable and not self._rules.excuses(slot.name):
                self._findings.problem(f"trained now, but not by the saved optimizer {self._remedy}", slot.name)
        plan = _Param(group, param, slots, {}, set(), {})
        self._params.append(plan)
        stepped = [s in saved and bool({*self._parts(s)} - {EMA} or saved[s].values) for s in held]
        if any(stepped) and not all(stepped):
            for slot in (slot for slot, has_state in zip(held, stepped) if not has_state):
                self._findings.problem(
                    "without optimizer state, but flattened with parameters that have some (to keep that: "
                    "use_orig_params=True)",
                    slot.name,
                )
            return
        if not held or any(slot not in saved for slot in held):
            return
        first, names = saved[held[0]], ", ".join(slot.name for slot in held)
        from_optimizer = self._checkpoint.about.get("ema_in_optimizer", True)
        parts = {state_key_of(part): part for part in self._parts(held[0]) if all(part in self._parts(s) for s in held)}
        habits = self._habits_for(group, options, param, first)
        if (
            not (parts.keys() - {EMA_KEY})
            and not first.values
            and (first.kind in (None, kind_of(group.optimizer)) or not habits)
        ):
            return  # it has had no gradient yet

        if habits is None:
            tensors = self._checkpoint.tensors
            name = self._matches[held[0]].name
            plan.dtypes.update(
                {key: tensors[part][name].dtype for key, part in parts.items() if part != EMA or from_optimizer}
            )
            wanted = dict(first.values)
        else:
            plan.dtypes.update({key: dtype for key, dtype in habits.elementwise.items() if key in parts})
            for key in parts.keys() & habits.others.keys():  # such as a factored moment of a matrix with one row
                plan.dtypes[key] = self._checkpoint.tensors[parts[key]][self._matches[held[0]].name].dtype
            available = {**first.values, **({} if first.step is None else {"step": first.step})}
            needed = [key for key in (*habits.elementwise, *habits.others) if key not in plan.dtypes]
            wanted = {key: available[key] for key in needed if key in available}
            for key in needed:
                if key not in available:
                    self._findings.problem(f"without the state {key!r} that the optimizer needs {self._remedy}", names)
            for key in parts.keys() - plan.dtypes.keys():
                if key != EMA_KEY or from_optimizer:
                    self._findings.warning("The optimizer does not keep this stored state, so it is left out", key)
        if habits and "step" in habits.others and len({_number(saved[slot].step) for slot in held}) > 1:
            self._findings.problem(f"flattened together, but saved at different steps {self._remedy}", names)
        plan.stored.update(plan.dtypes)
        for key, value in wanted.items():
            if is_portable(key, value):
                plan.state[key] = in_form_of(habits.others.get(key), value) if habits else value
            elif not all(saved[slot].same_shard for slot in held) or (
                dtensor.is_packed(value) and not dtensor.is_dtensor(param)
            ):
                self._findings.problem(
                    f"with the state {key!r}, which cannot be re-cut for another layout {self._remedy}", names
                )
            else:
                plan.state[key] = _on_device_of(param, value)

    def _plan_group_step(self, group: Group, options: dict[str, Any], sources: Any) -> None:
        param = group.params[0][0]
        habits = self._habits_for(group, options, param, sources[0])
        template = habits.group_step if habits else group.options.get("step", sources[0].group.get("step"))
        steps = {_number(source.step) for source in sources} - {None}
        if not steps and "step" in group.options:  # saved before the first step, and loaded later
            options["step"] = in_form_of(group.options["step"], 0)
        if template is None or not steps:
            return
        if len(steps) > 1:
            self._findings.problem(
                f"in a group that keeps one step, but saved at several {self._remedy}", group.params[0][1][0].name
            )
        options["step"] = in_form_of(template, max(steps))

    def targets(self) -> Iterator[tuple[Slot, Match, str, torch.Tensor]]:
        """Makes the state's tensors, reusing those that exist."""
        for group, param, slots, dtypes, stored, state in self._params:
            current = group.optimizer.state.get(param, {})
            for key, dtype in dtypes.items():
                tensor = current.get(key)
                if not is_elementwise(key, tensor, param, slots[0]):
                    with torch.inference_mode(False):  # training must be able to update it
                        tensor = torch.empty_like(param.detach(), dtype=dtype)
                if key not in stored or slots[0].window is not None:
                    tensor.zero_()
                state[key] = tensor
                for slot in slots if key in stored else ():
                    if slot.shard.numel:
                        yield slot, self._matches[slot], part_of(key), share_of(tensor, slot)

    def finish(self, ema_updates: int | None) -> None:
        for plan in self._params:
            states = plan.group.optimizer.state
            if plan.state:
                states[plan.param] = plan.state
            elif has_stepped(states.get(plan.param)):
                del states[plan.param]
        for group, options in zip(self._groups, self._options):
            for key, value in options.items():
                set_option(group.options, key, value)
            if ema_updates is not None and getattr(group.optimizer, "num_updates", -1) >= 0:  # -1 means no warm-up
                vars(group.optimizer)["num_updates"] = max(ema_updates, 0)
        for optimizer, key, value in self._attributes:
            if key in vars(optimizer):
                setattr(optimizer, key, value)


def _number(step: Any) -> Any:
    return step.item() if isinstance(step, torch.Tensor) else step


def _on_device_of(param: torch.Tensor, value: Any) -> Any:
    if dtensor.is_packed(value):
        return dtensor.unpack(value, param)
    return transform(value, lambda leaf: leaf.to(param.device) if isinstance(leaf, torch.Tensor) else leaf)
