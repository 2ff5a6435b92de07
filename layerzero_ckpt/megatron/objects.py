"""The objects that Megatron hands to a save or a load, as far as we use them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import nn

from layerzero_ckpt.formats.training_state import StateDict
from layerzero_ckpt.state.plain import Models, chunks_of
from optim_state.protocols import OptimizerLike


class Scheduler(Protocol):
    """Megatron's OptimizerParamScheduler."""

    optimizer: Any  # anything with `param_groups`
    num_steps: int
    override_opt_param_scheduler: bool

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state_dict: StateDict) -> None: ...

    def step(self, increment: int) -> None: ...


class GradScaler(Protocol):
    """The loss scale of Megatron's or LayerZero's optimizer. A constant one has an empty state."""

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state_dict: StateDict) -> None: ...


class TrainingObjects(NamedTuple):
    """A model and what trains it. The order is that of the arguments of Megatron's `load_checkpoint`."""

    chunks: Sequence[nn.Module]  # one for each virtual pipeline stage of this rank
    optimizer: OptimizerLike | None = None
    scheduler: Scheduler | None = None

    @classmethod
    def of(
        cls, model: Models, optimizer: OptimizerLike | None = None, scheduler: Scheduler | None = None
    ) -> TrainingObjects:
        """Build the objects from a call whose model is one chunk or a list of chunks."""
        return cls(chunks_of(model), optimizer, scheduler)


class Progress(NamedTuple):
    """What Megatron's `load_checkpoint` returns."""

    iteration: int = 0
    flops: float = 0
