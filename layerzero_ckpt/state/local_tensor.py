"""What one rank holds of a model: its tensors, and where each belongs in a whole one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import nn

from layerzero_ckpt.sharding.assignment import ReplicaPolicy, WriteItem
from layerzero_ckpt.sharding.boxes import Shape
from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.state.module_state import CustomModule
from layerzero_ckpt.tensors.dtypes import dtype_name
from optim_state.mode import OptimizerMode, SavedTensor


class GlobalTensorSpec(NamedTuple):
    """Where a module's tensor belongs, before a data-parallel wrapper cuts it further."""

    name: str  # in the whole model
    shape: Shape  # of the whole tensor
    region: Shard  # the module's part of it
    replicas: Hashable = None  # set where the model itself declares them: see `WriteItem.replicas`
    replica_policy: ReplicaPolicy = ReplicaPolicy.MUST_AGREE
    stage: int = 0  # of the pipeline
    padded: bool = False  # dimension 0 is a vocabulary, padded to suit the layout
    tied_to: str | None = None  # the weight of another pipeline stage that this one is a copy of
    unused: bool = False  # the model allocates it and never reads it, so it is not saved
    is_scratch: bool = False  # it is registered as a parameter, but holds nothing between steps
    also_named: tuple[str, ...] = ()  # its names on the other expert ranks that share it

    def write_item(
        self, part: str, dtype: torch.dtype, shard: Shard, replicas: Hashable, replica_policy: ReplicaPolicy
    ) -> WriteItem:
        """Return what the planner needs to know of a shard of this tensor."""
        return WriteItem(
            part, dtype_name(dtype), dtype.itemsize, self.shape, shard, replicas, replica_policy, self.stage
        )


SpecResolver = Callable[[str, Shape], GlobalTensorSpec]  # from the unwrapped name and the shape on this rank


class LocalTensor(NamedTuple):
    """This rank's shard of one parameter or buffer. Tell two apart by `name`: `==` would compare their values."""

    spec: GlobalTensorSpec
    wrapped_name: str  # with the wrappers' pieces
    local_name: str  # without them, but with this pipeline stage's own layer numbers
    local_shape: Shape  # the module's, before a data-parallel wrapper cuts it
    shard: Shard
    data: torch.Tensor  # the shard's master copy, a plain tensor
    param: torch.Tensor | None  # what an optimizer would hold; None for a buffer
    replicas: Hashable = None  # see `WriteItem.replicas`
    replica_policy: ReplicaPolicy = ReplicaPolicy.MUST_AGREE
    trainable: bool = False
    ignored: bool = False  # frozen, and left out by the wrapper
    is_flat: bool = False  # such wrappers give an empty shard no gradient, and so no optimizer state
    flat_offset: int | None = None  # where the shard starts in `param`, if that is several parameters flattened
    buffer_of: tuple[nn.Module, str] | None = None  # the module that has this buffer, and its name there
    aliases: Mapping[str, str] = MappingProxyType({})  # further names, each with its name as wrapped
    optimizer_mode: OptimizerMode | None = None  # of the optimizer whose master this is

    @property
    def name(self) -> str:
        """Return the tensor's name in the whole model. No other tensor of this rank has the same."""
        return self.spec.name

    @property
    def all_names(self) -> tuple[str, ...]:
        """Return the name and the aliases."""
        return (self.spec.name, *self.aliases)

    def true_values(self) -> SavedTensor:
        """Return what a save stores: `data`, unless the optimizer keeps that packed."""
        if self.optimizer_mode is None or self.param is None:
            return self.data
        return self.optimizer_mode.true_values(self.param, None, self.data)

    def write_item(self, part: str) -> WriteItem:
        """Return what the planner needs to know of this shard."""
        return self.spec.write_item(part, self.data.dtype, self.shard, self.replicas, self.replica_policy)


class ExtraStateOwner(NamedTuple):
    """A module that has `get_extra_state`."""

    wrapped_name: str  # of its entry in a state dict
    module: nn.Module


@dataclass(frozen=True, eq=False)
class LocalModelState:
    """All that one rank holds of a model.

    Attributes:
        extra_state: By the name that the entry has in the whole model.
        custom_modules: Those whose state dicts are of their own making.
        unsaved_buffers: The non-persistent ones, by name.
        optimizer_modes: One for each torch optimizer inside the job's optimizer.
        after_load: What brings the wrappers' derived copies up to date. These may use collectives.
        forward_changes_weights: Whether it has a layer of torch's that is known to.
    """

    tensors: Sequence[LocalTensor]
    extra_state: Mapping[str, ExtraStateOwner]
    custom_modules: Sequence[CustomModule]
    unsaved_buffers: Mapping[str, torch.Tensor]
    is_layerzero: bool
    optimizer_modes: Sequence[OptimizerMode] = ()
    after_load: Sequence[Callable[[], None]] = ()
    forward_changes_weights: bool = False

    def with_tensors(
        self, changed: Iterable[LocalTensor], after_load: Iterable[Callable[[], None]] = ()
    ) -> LocalModelState:
        """Return a copy in which `changed` replace the tensors of the same names, and `after_load` is appended."""
        by_name = {tensor.name: tensor for tensor in changed}
        tensors = self.tensors
        if by_name:
            tensors = [by_name.get(tensor.name, tensor) for tensor in self.tensors]
        return dataclasses.replace(self, tensors=tensors, after_load=(*self.after_load, *after_load))
