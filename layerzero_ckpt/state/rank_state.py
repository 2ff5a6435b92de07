"""What the engine takes for a save: all that one rank holds of a job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from layerzero_ckpt.formats.training_state import StoredState
from layerzero_ckpt.state.local_tensor import LocalModelState
from optim_state.protocols import OptimizerLike


@dataclass(frozen=True)
class DcpView:
    """How a save is also to be a checkpoint of torch.distributed.checkpoint, with no tensor stored twice.

    Attributes:
        state: What the job would pass to `dcp.save`. Its tensors must share their memory with those that are saved.
        files: Further files of this rank that the job's own loader expects, by their paths in the checkpoint's folder.
    """

    state: Mapping[str, object]
    files: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, kw_only=True)
class RankState:
    """One rank's live tensors, as named shards, and a copy of its small values.

    Attributes:
        model: The weights and buffers.
        optimizer: The job's optimizer, or None.
        training_state: The small values, such as RNG states and a scheduler's state.
        ema: A separate average of the model.
        save_optimizer: If false, only EMA weights are taken from the optimizer.
        frozen: The weights that the save may leave to a base, each with the dtype to take its digest in.
        other_optimizers: Those whose state is among the small values. They may train the same weights.
        dtype: The dtype to store floating-point weights and buffers in. By default their own.
        dcp_view: How the checkpoint is to look to torch.distributed.checkpoint, if at all.
    """

    model: LocalModelState
    optimizer: OptimizerLike | None = None
    training_state: StoredState = field(default_factory=StoredState)
    ema: LocalModelState | None = None
    save_optimizer: bool = True
    frozen: Mapping[str, torch.dtype] = field(default_factory=dict)
    other_optimizers: Sequence[torch.optim.Optimizer] = ()
    dtype: torch.dtype | None = None
    dcp_view: DcpView | None = None
