"""MindSpeed's --virtual-optimizer: the moments are in host memory that is mapped to the device.

Only kernels may touch that memory. MindSpeed reroutes `copy_` for the tensors that it has marked, but a view or a
slice loses the mark. So a save reads them through a multiplication, and a load writes each whole.
"""

from __future__ import annotations

import sys
from typing import Any

import torch

from optim_state.mode import DerivedTensor, OptimizerMode, SavedTensor
from optim_state.packed import PackedMode
from optim_state.state_spec import StateSpec, adam_state_spec

_FEATURE = "mindspeed.core.optimizer.virtual_optimizer.adaptor"
_MOMENTS = ("exp_avg", "exp_avg_sq")


class VirtualMode(OptimizerMode):
    """The mode of --virtual-optimizer. A save or a load puts at most one moment at a time into device memory."""

    @staticmethod
    def serves(wrapper: object) -> bool:
        optimizer = getattr(wrapper, "optimizer", wrapper)
        if not isinstance(optimizer, torch.optim.Optimizer) or _FEATURE not in sys.modules:
            return False
        # Megatron's own loader maps the moments of any optimizer, from the first on.
        first_state = next(iter(optimizer.state.values()), None)
        return _maps_as_it_steps(optimizer) or (
            isinstance(first_state, dict) and _is_mapped(first_state.get("exp_avg"))
        )

    def state(self, param: torch.Tensor) -> dict[str, Any]:
        """Return the parameter's state without MindSpeed's marks, which must not reach an ordinary optimizer."""
        state = super().state(param)
        unmarked = dict(state)
        for key, value in state.items():
            if _is_mapped(value):
                unmarked[key] = value.view_as(value)
        return unmarked

    def true_values(self, param: torch.Tensor, key: str | None, tensor: torch.Tensor) -> SavedTensor:
        values = super().true_values(param, key, tensor)
        if key in _MOMENTS and isinstance(values, torch.Tensor):  # a derived one is computed by kernels anyway
            return DerivedTensor(values, [values], _read_with_kernel)
        return values

    def declared_state_spec(self, options: dict[str, Any]) -> StateSpec | None:
        """Return Adam's state without a trial step, which would spend some of the flag's memory budget."""
        if _maps_as_it_steps(self.optimizer):
            return adam_state_spec(options)
        return None

    def state_to_fill(self, param: torch.Tensor, key: str, dtype: torch.dtype) -> torch.Tensor | None:
        if key in _MOMENTS:
            return torch.empty(param.shape, dtype=dtype, device="cpu")
        return None

    def set_state(self, param: torch.Tensor, state: dict[str, Any]) -> None:
        """Move the moments into mapped memory. `state` is changed in place, so that each host copy is freed at once."""
        existing = super().state(param)
        for key in _MOMENTS:
            if key not in state:
                continue
            moment = existing.get(key)
            if moment is None:  # the allocator never gives its budget back
                moment = sys.modules[_FEATURE].get_global_virtual_allocator().create(param)
            moment.copy_(state[key])
            state[key] = moment
        super().set_state(param, state)


class PackedVirtualMode(VirtualMode, PackedMode):
    """The mode of --virtual-optimizer together with --reuse-fp32-param."""

    @staticmethod
    def serves(wrapper: object) -> bool:
        return VirtualMode.serves(wrapper) and PackedMode.serves(wrapper)


def _maps_as_it_steps(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer).step.__module__ == _FEATURE


def _is_mapped(value: object) -> bool:
    return bool(getattr(value, "swap_tensor", False))


def _read_with_kernel(values: torch.Tensor) -> torch.Tensor:
    return torch.ones_like(values).mul_(values)
