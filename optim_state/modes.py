"""The optimizer modes, and the choice of each optimizer's mode."""

from __future__ import annotations

import torch

from optim_state.mode import OptimizerMode
from optim_state.offloaded import OffloadedMode
from optim_state.packed import PackedMode
from optim_state.protocols import OptimizerLike
from optim_state.scaled import ScaledMode
from optim_state.state_dict import StateDictMode
from optim_state.swapped import SwappedMode
from optim_state.unwrapped import UnwrappedMode
from optim_state.virtual import PackedVirtualMode, VirtualMode
from optim_state.wrappers import inner_optimizers, members, stepper_of

# The first that serves an optimizer is taken. The last serves any.
MODES: tuple[type[OptimizerMode], ...] = (
    StateDictMode,
    PackedVirtualMode,
    PackedMode,
    SwappedMode,
    OffloadedMode,
    ScaledMode,
    VirtualMode,
    UnwrappedMode,
    OptimizerMode,
)


def modes_for(optimizer: OptimizerLike | None) -> list[OptimizerMode]:
    """Return a mode for each of the optimizer's `members`, in their order.

    Raises:
        UsageError: The argument is no optimizer.
        Unsupported: Some optimizer keeps its masters or its state in a way that is not known.
    """
    pairs = zip(members(optimizer), inner_optimizers(optimizer))
    return [_mode_for(wrapper, stepper_of(inner)) for wrapper, inner in pairs]


def _mode_for(wrapper: object, optimizer: torch.optim.Optimizer) -> OptimizerMode:
    mode = next(mode for mode in MODES if mode.serves(wrapper))
    return mode(wrapper, optimizer)
