"""Megatron's --optimizer-cpu-offload: a HybridDeviceOptimizer divides the masters among optimizers inside it.

Its own groups have the model's 16-bit shards. The optimizers inside have the fp32 masters and the state, on the host
or on the device. Some of them count the steps for each parameter, and others for each group.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from layerzero_ckpt.errors import Unsupported
from optim_state.mode import OptimizerMode
from optim_state.state_spec import StateSpec, in_form_of, infer_state_spec
from optim_state.wrappers import is_offloading

_MASTER_KEY = "master_param"  # the master once more, among its own state
# Its groups hold these besides the options of the update. They say how the job is set up, and two are classes.
_SETTINGS = frozenset(
    (
        "cpu_optimizer_cls",
        "gpu_optimizer_cls",
        "offload_fraction",
        "overlap_cpu_optimizer_d2h_h2d",
        "param_update_in_fp32",
        "pin_cpu_grads",
        "pin_cpu_params",
    )
)


class _Place(NamedTuple):
    """Where a parameter is trained."""

    master: torch.Tensor
    optimizer: torch.optim.Optimizer
    group: dict[str, Any]
    outer_group: dict[str, Any]


class OffloadedMode(OptimizerMode):
    """The mode of --optimizer-cpu-offload.

    Masters and moments are read and filled where they are. Each parameter's state gets its step, as an integer.
    """

    @staticmethod
    def serves(wrapper: object) -> bool:
        return is_offloading(wrapper)

    def __init__(self, wrapper: Any, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(wrapper, optimizer)
        self._hybrid: Any = optimizer
        self._specs: dict[type, StateSpec] = {}

    def master(self, param: torch.Tensor) -> torch.Tensor:
        return self._places[id(param)].master

    def state(self, param: torch.Tensor) -> dict[str, Any]:
        place = self._places[id(param)]
        own_state = place.optimizer.state.get(place.master, {})
        state = {key: value for key, value in own_state.items() if key != _MASTER_KEY}
        step = state.get("step", place.group.get("step"))
        if state and step is not None:
            state["step"] = int(step)
        return state

    def options(self, group: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in super().options(group).items() if name not in _SETTINGS}

    def declared_state_spec(self, options: dict[str, Any]) -> StateSpec | None:
        place = next(iter(self._places.values()), None)
        if place is None:
            return None
        spec = self._spec_at(place)
        counts_steps = "step" in spec.others or spec.group_step is not None
        return StateSpec(spec.elementwise, others={"step": 0} if counts_steps else {}, group_step=None)

    def state_to_fill(self, param: torch.Tensor, key: str, dtype: torch.dtype) -> torch.Tensor | None:
        existing: torch.Tensor | None = self.state(param).get(key)
        if existing is None:
            return torch.empty_like(self.master(param))
        return existing

    def set_state(self, param: torch.Tensor, state: dict[str, Any]) -> None:
        place = self._places[id(param)]
        if not state:
            place.optimizer.state.pop(place.master, None)
            return
        own_state = dict(state)
        step = own_state.pop("step", None)
        spec = self._spec_at(place)
        if "step" in spec.others:
            own_state["step"] = in_form_of(spec.others["step"], step)
        elif spec.group_step is not None:
            place.group["step"] = in_form_of(spec.group_step, step)
        # It would be handed down at the next step. Where there is none, Megatron 0.12 would never advance a new one.
        if "step" in place.outer_group:
            place.outer_group["step"] = step
        place.optimizer.state[place.master] = own_state

    def after_load(self) -> None:
        self._hybrid._sync_sub_optimizers_state_to_hdo()
        for param, master in self._hybrid.param_to_inner_param.items():
            param.copy_(master)
        super().after_load()

    def after_foreign_load(self) -> None:
        """Copy the weights into the masters. Megatron 0.12 does not, so the next step would undo the load."""
        for param, master in self._hybrid.param_to_inner_param.items():
            master.detach().copy_(param.detach())

    @functools.cached_property
    def _places(self) -> dict[int, _Place]:
        """Return where each parameter of the outer groups is trained, by its id()."""
        owners: dict[int, tuple[torch.optim.Optimizer, dict[str, Any]]] = {}
        for optimizer in self._hybrid.sub_optimizers:
            for group in optimizer.param_groups:
                owners.update((id(master), (optimizer, group)) for master in group["params"])
        places = {}
        for outer_group in self._hybrid.param_groups:
            for param in outer_group["params"]:
                master = self._hybrid.param_to_inner_param[param]
                optimizer, group = owners[id(master)]
                places[id(param)] = _Place(master, optimizer, group, outer_group)
        return places

    def _spec_at(self, place: _Place) -> StateSpec:
        kind = type(place.optimizer)
        spec = self._specs.get(kind) or infer_state_spec(place.optimizer, place.group, place.master)
        if spec is None:
            raise Unsupported(f"Which state {kind.__name__} keeps is not known.", remedy="Pass --no-load-optim.")
        self._specs[kind] = spec
        return spec
