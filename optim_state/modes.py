"""The optimizer modes, and the choice of each optimizer's adapter."""

from __future__ import annotations

import torch

from optim_state.adapter import OptimizerAdapter
from optim_state.offloaded import OffloadedAdapter
from optim_state.packed import PackedAdapter
from optim_state.protocols import OptimizerLike
from optim_state.scaled import ScaledAdapter
from optim_state.state_dict import StateDictAdapter
from optim_state.swapped import SwappedAdapter
from optim_state.virtual import PackedVirtualAdapter, VirtualAdapter
from optim_state.wrappers import inner_optimizers, members, stepper_of

# The first that serves an optimizer is taken. The last serves any.
MODES: tuple[type[OptimizerAdapter], ...] = (
    StateDictAdapter,
    PackedVirtualAdapter,
    PackedAdapter,
    SwappedAdapter,
    OffloadedAdapter,
    ScaledAdapter,
    VirtualAdapter,
    OptimizerAdapter,
)


def adapters_for(optimizer: OptimizerLike | None) -> list[OptimizerAdapter]:
    """An adapter for each of the optimizer's `members`, in their order.

    Raises:
        UsageError: The argument is no optimizer.
        Unsupported: Some optimizer keeps its masters or its state in a way that is not known.
    """
    pairs = zip(members(optimizer), inner_optimizers(optimizer))
    return [_adapter_for(wrapper, stepper_of(inner)) for wrapper, inner in pairs]


def _adapter_for(wrapper: object, optimizer: torch.optim.Optimizer) -> OptimizerAdapter:
    mode = next(mode for mode in MODES if mode.serves(wrapper))
    return mode(wrapper, optimizer)
