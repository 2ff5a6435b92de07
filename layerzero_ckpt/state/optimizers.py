"""A live optimizer's groups, and its state sorted into what is cut like the parameters and what is not."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.state.local_tensor import LocalModelState, LocalTensor
from layerzero_ckpt.tensors import composite_state, dtensor
from optim_state import torch_private
from optim_state.mode import OptimizerMode
from optim_state.protocols import OptimizerLike
from optim_state.state_spec import has_stepped, is_portable
from optim_state.wrappers import inner_optimizers


class TrainedParam(NamedTuple):
    """A member of a parameter group, and the model's tensors that it stands for."""

    param: torch.Tensor
    tensors: list[LocalTensor]  # several only for an FSDP1 flat parameter


class ParamGroup(NamedTuple):
    """One parameter group of a live optimizer."""

    mode: OptimizerMode
    options: dict[str, Any]  # the group itself, as torch keeps it
    params: list[TrainedParam]
    wrapped: torch.optim.Optimizer  # what has the groups; `optimizer` is inside it only under ZeroRedundancyOptimizer

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """Return the optimizer that keeps this group's state."""
        return self.mode.optimizer

    @property
    def wrapper(self) -> object:
        """Return what the job calls step() on."""
        return self.mode.wrapper

    def tensors(self) -> Iterator[LocalTensor]:
        """Yield the model's tensors that this group trains."""
        for trained in self.params:
            yield from trained.tensors


def groups_of(model: LocalModelState, optimizer: OptimizerLike | None) -> Iterator[ParamGroup]:
    """Yield the parameter groups of all torch optimizers inside `optimizer`.

    Raises:
        Unsupported: A group has a tensor that the model lacks, or that another group has too.
    """
    tensors_of: dict[int, list[LocalTensor]] = defaultdict(list)
    for tensor in model.tensors:
        tensors_of[id(tensor.param)].append(tensor)
    in_earlier_groups: set[int] = set()
    for mode, inner in zip(model.optimizer_modes, inner_optimizers(optimizer), strict=True):
        for options in inner.param_groups:
            params = options["params"]
            unknown_shapes = [list(param.shape) for param in params if id(param) not in tensors_of]
            if unknown_shapes:
                raise Unsupported(
                    f"{type(inner).__name__} trains tensors that are not parameters of the model, with shapes "
                    f"{format_list(unknown_shapes)}.",
                    remedy="Pass every module that it trains, and make it after wrapping the model.",
                )
            trained_twice = [tensors_of[id(param)][0].name for param in params if id(param) in in_earlier_groups]
            if trained_twice:
                raise Unsupported(
                    f"Two optimizers train {format_list(trained_twice)}.",
                    remedy="Pass the second as state={...: PerRank(...)}.",
                )
            in_earlier_groups.update(map(id, params))
            yield ParamGroup(mode, options, [TrainedParam(param, tensors_of[id(param)]) for param in params], inner)


def with_stepped_as_trainable(model: LocalModelState, optimizer: OptimizerLike | None) -> LocalModelState:
    """Return the model's state with each parameter that was stepped and then frozen counted as trainable."""
    stepped = []
    for group in groups_of(model, optimizer):
        for param, tensors in group.params:
            if has_stepped(group.optimizer.state.get(param)):
                stepped += [tensor._replace(trainable=True) for tensor in tensors if not tensor.trainable]
    return model.with_tensors(stepped)


def is_elementwise(key: str, state: object, param: torch.Tensor, tensor: LocalTensor) -> bool:
    """Return whether this state of a parameter has one value for each of its elements, as Adam's moments do."""
    if not isinstance(state, torch.Tensor) or key == "step":
        return False
    if not state.ndim and is_portable(key, state):
        return False
    if type(state) is torch.Tensor and state.shape == tensor.data.shape:  # the usual case, so it comes early
        return state.layout == torch.strided
    if composite_state.is_composite(torch_private.local_tensor(state)):
        return False
    if dtensor.is_dtensor(state):
        return dtensor.is_cut_like(state, param)
    return state.layout == torch.strided and state.shape in (torch_private.local_tensor(param).shape, tensor.data.shape)


def share_of(state: torch.Tensor, tensor: LocalTensor) -> torch.Tensor:
    """Return the part of an elementwise state that belongs to this tensor of the model."""
    local = torch_private.local_tensor(state)
    if tensor.flat_offset is None:
        return local
    return local[tensor.flat_offset : tensor.flat_offset + tensor.shard.numel]
