"""MindSpeed's --swap-optimizer: between steps, masters and moments are in pinned copies on the host."""

from __future__ import annotations

from typing import Any

import torch

from layerzero_ckpt.errors import Unsupported
from optim_state.mode import OptimizerMode
from optim_state.state_spec import StateSpec, adam_state_spec


class SwappedMode(OptimizerMode):
    """The mode in which device tensors keep their shapes but have no storage. Saves and loads use the host copies."""

    @staticmethod
    def serves(wrapper: object) -> bool:
        return hasattr(wrapper, "param_to_cpu_states_map") and hasattr(wrapper, "main_param_to_model_param_map")

    def master(self, param: torch.Tensor) -> torch.Tensor:
        master: torch.Tensor = self._current(param, "param", param)
        return master

    def state(self, param: torch.Tensor) -> dict[str, Any]:
        on_device = super().state(param)
        return {key: self._current(param, key, value) for key, value in on_device.items() if value is not None}

    def set_state(self, param: torch.Tensor, state: dict[str, Any]) -> None:
        """Fill the existing state tensors in place, since the optimizer keeps other references to them."""
        for key, current in self.state(param).items():
            if key not in state:
                current.zero_()
            elif state[key] is not current:
                current.copy_(state[key])

    def declared_state_spec(self, options: dict[str, Any]) -> StateSpec:
        """Return Adam's state without a trial step.

        This optimizer finds its parameters in a table of its own, so a scratch copy would step the real ones.
        """
        return adam_state_spec(options)

    def after_load(self) -> None:
        for masters in self.wrapper.shard_fp32_from_float16_groups:
            for master in masters:
                self.wrapper.main_param_to_model_param_map[master].copy_(self.master(master))

    def _current(self, param: torch.Tensor, key: str, on_device: Any) -> Any:
        """Return the host copy of a swapped-out value, or else `on_device`.

        An fp32 weight is never swapped out, and a weight without a gradient may not have been.
        """
        if not _is_swapped_out(on_device):
            return on_device
        on_host = self.wrapper.param_to_cpu_states_map.get(param, {}).get(key)
        if on_host is None or on_host.shape != on_device.shape or on_host.dtype != on_device.dtype:
            raise Unsupported(
                f"{type(self.wrapper).__name__} has swapped out a {key!r} that has no twin on the host.",
                remedy="Drop --swap-optimizer.",
            )
        return on_host


def _is_swapped_out(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() > 0 and value.untyped_storage().nbytes() == 0
