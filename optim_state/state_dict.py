"""An optimizer-like view of a state dict that is keyed by parameter name, as PyTorch's `get_state_dict` returns.

So it is stored like a live optimizer's state, and either form loads what the other has saved.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from optim_state.mode import OptimizerMode
from optim_state.state_spec import StateSpec

STATE_DICT_KIND = f"{__name__}.StateDictOptimizer"  # what a save records for the class, which is not known
_STATE = "state"
_GROUPS = "param_groups"


def trained_names(value: object) -> list[str]:
    """List the parameters in an optimizer's state dict. The list is empty for any other value."""
    if not isinstance(value, Mapping):
        return []
    if value.keys() == {_STATE, _GROUPS}:
        groups = value[_GROUPS]
        if not isinstance(groups, list) or not all(isinstance(group, Mapping) for group in groups):
            return []
        names = []
        for group in groups:
            names.extend(group.get("params", ()))
        if all(isinstance(name, str) for name in names):
            return names
        return []
    if all(str(key).startswith((f"{_STATE}.", f"{_GROUPS}.")) for key in value):
        return list(_rows(value, _GROUPS))
    return []


class StateDictOptimizer(torch.optim.Optimizer):
    """A nested or flattened optimizer state dict, shown as an optimizer's groups and state. It cannot step.

    Args:
        state_dict: One that `trained_names` recognises.
        params: The tensor that stands for each of its names.
    """

    def __init__(self, state_dict: MutableMapping[str, Any], params: Mapping[str, torch.Tensor]) -> None:
        self._state_dict = state_dict
        self._params = params
        self._is_flattened = _GROUPS not in state_dict
        states: Mapping[str, Mapping[str, Any]]
        if self._is_flattened:
            states = _rows(state_dict, _STATE)
            self._groups = [{**options, "params": [name]} for name, options in _rows(state_dict, _GROUPS).items()]
        else:
            states = state_dict[_STATE]
            self._groups = state_dict[_GROUPS]
        # Not `super().__init__`, which refuses tensors that are no leaves.
        vars(self).update(vars(torch.optim.Optimizer([torch.zeros(0, device="cpu")], {})))
        self.state = defaultdict(dict)
        for name, state in states.items():
            self.state[params[name]] = dict(state)
        self.param_groups = []
        for group in self._groups:
            members = [params[name] for name in group["params"]]
            self.param_groups.append({**group, "params": members})

    def write_back(self) -> None:
        """Put the state and the options that a load has restored into the state dict."""
        for group, restored in zip(self._groups, self.param_groups):
            group.update({key: value for key, value in restored.items() if key != "params"})
            for name in group["params"]:
                state = self.state.get(self._params[name], {})
                if self._is_flattened:
                    self._write_flattened(name, state, group)
                elif state or name in self._state_dict[_STATE]:
                    self._state_dict[_STATE][name] = state
        if self._is_flattened:
            self._zero_unrestored()

    def _write_flattened(self, name: str, state: Mapping[str, object], group: Mapping[str, object]) -> None:
        for key, value in state.items():
            self._state_dict[f"{_STATE}.{name}.{key}"] = value
        for key, value in group.items():
            if key != "params":
                self._state_dict[f"{_GROUPS}.{name}.{key}"] = value

    def _zero_unrestored(self) -> None:
        """Reset the state of parameters that were saved before any step. This form cannot leave a key out."""
        for name, state in _rows(self._state_dict, _STATE).items():
            if self.state.get(self._params[name]):
                continue
            for value in state.values():
                if isinstance(value, torch.Tensor):
                    value.zero_()


class StateDictMode(OptimizerMode):
    """The mode of a `StateDictOptimizer`, which needs the state that its state dict already has."""

    @staticmethod
    def serves(wrapper: object) -> bool:
        return isinstance(wrapper, StateDictOptimizer)

    def declared_state_spec(self, options: dict[str, Any]) -> StateSpec | None:
        for param in options["params"]:
            spec = StateSpec({}, {}, options.get("step"))
            for key, value in self.state(param).items():
                if key != "step" and isinstance(value, torch.Tensor) and value.shape == param.shape:
                    spec.elementwise[key] = value.dtype
                else:
                    spec.others[key] = value
            if spec.elementwise or spec.others:
                return spec
        return None


def _rows(flattened: Mapping[str, Any], table: str) -> dict[str, dict[str, Any]]:
    """Group the entries `<table>.<parameter>.<key>` of a flattened state dict by parameter."""
    rows: dict[str, dict[str, Any]] = defaultdict(dict)
    for dotted_key, value in flattened.items():
        if dotted_key.startswith(f"{table}."):
            name, _, key = dotted_key.removeprefix(f"{table}.").rpartition(".")
            rows[name][key] = value
    return rows
