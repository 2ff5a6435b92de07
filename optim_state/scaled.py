"""Megatron's --use-precision-aware-optimizer: Transformer Engine keeps the masters and the moments scaled.

Those are not read. The optimizer trains the model's 16-bit shards, and makes its masters from them at its first step,
so the weights alone can be saved, and loaded before that step.
"""

from __future__ import annotations

from typing import Any

import torch

from layerzero_ckpt.errors import Unsupported
from optim_state.mode import OptimizerMode, SavedTensor
from optim_state.state_spec import StateSpec

_WHY = "The precision-aware optimizer keeps its masters and moments in a form that cannot be saved or loaded."


class ScaledMode(OptimizerMode):
    """The mode of the precision-aware optimizer. It refuses whatever needs more than the 16-bit weights."""

    @staticmethod
    def serves(wrapper: object) -> bool:
        groups = vars(wrapper).get("shard_fp32_from_float16_groups", ())
        return any(masters and masters[0] is None for masters in groups)

    def master_dtype(self, weight_dtype: torch.dtype) -> torch.dtype:
        return weight_dtype

    def true_values(self, param: torch.Tensor, key: str | None, tensor: torch.Tensor) -> SavedTensor:
        if key is not None:
            raise Unsupported(_WHY, remedy="Pass --no-save-optim.")
        return tensor

    def declared_state_spec(self, options: dict[str, Any]) -> StateSpec:
        raise Unsupported(_WHY, remedy="Pass --no-load-optim.")

    def before_load(self) -> None:
        if any(self.optimizer.state.values()):
            raise Unsupported(_WHY, remedy="Load before its first step.")
