"""Mixed precision in Megatron's optimizers: the fp32 master is the weight, and the compute copy is derived."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import torch

from layerzero_ckpt.sharding.shards import NOTHING
from layerzero_ckpt.state.local_tensor import LocalModelState, LocalTensor
from optim_state import torch_private
from optim_state.mode import OptimizerMode
from optim_state.modes import modes_for
from optim_state.protocols import OptimizerLike
from optim_state.wrappers import MainParam, inner_optimizers, main_params_of


def with_optimizer(model: LocalModelState, optimizer: OptimizerLike | None) -> LocalModelState:
    """Return the model's state with the optimizer's modes, and with its masters in place of the compute copies."""
    modes = modes_for(optimizer)
    model = dataclasses.replace(model, optimizer_modes=modes)
    main_params = main_params_of(optimizer)
    is_distributed = any(map(_is_distributed, modes))
    if not main_params and not is_distributed:
        return model

    mode_of = _modes_by_param(modes, optimizer)
    changed = []
    for tensor in model.tensors:
        main_param = main_params.get(id(tensor.param))
        if main_param is not None:
            changed.append(_with_master(tensor, main_param, mode_of.get(id(main_param.tensor))))
        elif is_distributed and tensor.trainable and id(tensor.param) not in mode_of:
            # All of its master is other ranks' share.
            dtype = modes[0].master_dtype(tensor.data.dtype)
            changed.append(tensor._replace(shard=NOTHING, data=tensor.data.new_empty(0, dtype=dtype)))
    return model.with_tensors(changed, after_load=[functools.partial(_derive_compute_copies, modes)])


def _is_distributed(mode: OptimizerMode) -> bool:
    """Return whether a mode serves Megatron's distributed optimizer, which gives each rank a range of the masters."""
    return "model_param_gbuf_map" in vars(mode.wrapper)


def _modes_by_param(modes: Sequence[OptimizerMode], optimizer: OptimizerLike | None) -> dict[int, OptimizerMode]:
    mode_of = {}
    for mode, inner in zip(modes, inner_optimizers(optimizer)):
        for group in inner.param_groups:
            mode_of.update(dict.fromkeys(map(id, group["params"]), mode))
    return mode_of


def _with_master(tensor: LocalTensor, main_param: MainParam, mode: OptimizerMode | None) -> LocalTensor:
    master = mode.master(main_param.tensor) if mode else main_param.tensor
    data = torch_private.local_tensor(master)
    shard = tensor.shard
    if main_param.start is not None:
        shard = shard.narrow(main_param.start, main_param.start + data.numel())
    return tensor._replace(param=main_param.tensor, data=data, shard=shard, optimizer_mode=mode)


@torch.no_grad()
def _derive_compute_copies(modes: Sequence[OptimizerMode]) -> None:
    chunks = []
    for mode in modes:
        mode.after_load()
        if _is_distributed(mode):
            chunks += mode.wrapper.model_chunks
    for chunk in dict.fromkeys(chunks):
        chunk.start_param_sync(force_sync=True)
