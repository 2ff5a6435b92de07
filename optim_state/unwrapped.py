"""MindSpeed-LLM's `fused_adamw`: beside each DTensor parameter, the moments are plain tensors of the rank's shard."""

from __future__ import annotations

import torch

from optim_state import torch_private
from optim_state.mode import OptimizerMode


class UnwrappedMode(OptimizerMode):
    """The mode in which a load makes plain tensors for the state, whichever optimizer has saved it."""

    @staticmethod
    def serves(wrapper: object) -> bool:
        return any(kind.__name__ == "FunctionalFusedAdamW" for kind in type(wrapper).__mro__)  # it has no attribute

    def state_to_fill(self, param: torch.Tensor, key: str, dtype: torch.dtype) -> torch.Tensor | None:
        if key in self.state(param):
            return None
        return torch.empty_like(torch_private.local_tensor(param).detach(), dtype=dtype)
