"""All that one rank saves but the values. Two saves with equal schemas share a plan, so a plan sees nothing else."""

from __future__ import annotations

import argparse
from collections import OrderedDict
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from layerzero_ckpt.formats.dcp.flattening import KeyPath
from layerzero_ckpt.formats.native.document import Document, OptimizerContent, abridged, build_document
from layerzero_ckpt.formats.training_state import StoredState
from layerzero_ckpt.serialization.pickler import Placeholder, TensorStream
from layerzero_ckpt.sharding.assignment import LocalPlan, ReplicaPolicy, WriteItem
from layerzero_ckpt.sharding.boxes import Shape
from layerzero_ckpt.sharding.index import EMA, MODEL
from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.state.local_tensor import GlobalTensorSpec, LocalTensor

NameAndPart = tuple[str, str]


class TensorSpec(NamedTuple):
    """A `LocalTensor` without its tensors, so that a plan can outlive them. The fields are documented there."""

    spec: GlobalTensorSpec
    wrapped_name: str
    local_name: str
    local_shape: Shape
    shard: Shard
    replicas: Hashable
    replica_policy: ReplicaPolicy
    aliases: Mapping[str, str]
    is_param: bool
    is_trainable: bool
    is_flat: bool
    # Megatron's marks on the parameter, which MindSpeed's tools read.
    tensor_model_parallel: bool
    partition_dim: int
    partition_stride: int

    @classmethod
    def of(cls, tensor: LocalTensor) -> TensorSpec:
        """Return the spec of a live tensor."""
        return cls(
            tensor.spec,
            tensor.wrapped_name,
            tensor.local_name,
            tensor.local_shape,
            tensor.shard,
            tensor.replicas,
            tensor.replica_policy,
            tensor.aliases,
            tensor.param is not None,
            tensor.trainable,
            tensor.is_flat,
            bool(getattr(tensor.param, "tensor_model_parallel", False)),
            int(getattr(tensor.param, "partition_dim", -1)),
            int(getattr(tensor.param, "partition_stride", 1)),
        )

    @property
    def name(self) -> str:
        """Return the name in the whole model."""
        return self.spec.name


class SchemaEntry(NamedTuple):
    """One tensor of the snapshot. It is known by its number, which is its position in `SnapshotSchema.entries`."""

    owner: TensorSpec  # the weight that it is, or belongs to
    part: str | None  # None for optimizer state that is not cut like the parameter: each rank writes its own
    dtype: torch.dtype
    shape: torch.Size


class DcpKey(NamedTuple):
    """A leaf of the state dict that torch.distributed.checkpoint is to find, and the entry that it is, if any."""

    path: KeyPath
    number: int | None
    shape_if_empty: tuple[int, ...] | None = None  # that of the whole tensor, if this rank's shard is empty


# One value in a parameter's optimizer state: an entry's number, several for an FSDP1 flat parameter, or no tensor.
StateRef = int | list[int] | Placeholder


class OptimizerSchema(NamedTuple):
    """The optimizer in a rank file. A parameter's key is its position, counted over all groups."""

    trained: Sequence[Sequence[TensorSpec]]  # by key
    state: Mapping[int, Mapping[str, StateRef]]  # by key
    param_groups: Sequence[Mapping[str, Placeholder | list[int]]]
    group_owners: Placeholder
    state_forms: Placeholder


@dataclass(frozen=True, kw_only=True)
class SnapshotSchema:
    """One rank's file, with numbers in place of tensors and placeholders in place of other values.

    Attributes:
        uses_wrapped_names: A single LayerZeRO3 keeps MindSpeed's names, so that MindSpeed's tools read the file.
        optimizer: None if its state is not saved.
        extra_state_keys: The wrapped names of all modules' extra state.
        extra_state_names: The global names of that which is not empty.
        dcp_keys: None unless the save has a view for torch.distributed.checkpoint.
    """

    uses_wrapped_names: bool
    entries: Sequence[SchemaEntry]
    optimizer: OptimizerSchema | None
    extra_state_keys: Sequence[str]
    extra_state_names: Sequence[str]
    extra_state: Placeholder
    ema_extra_state: Placeholder | None
    training_state: StoredState
    dcp_keys: Sequence[DcpKey] | None = None

    def write_items(self, unequal: Container[NameAndPart] = ()) -> Iterator[tuple[int, str, WriteItem]]:
        """Yield the number, the name and the item of each entry that is a shard of a named tensor.

        Args:
            unequal: Declared replicas that have turned out to be none.
        """
        for number, (owner, part, dtype, _) in enumerate(self.entries):
            if part is None:
                continue
            name = owner.spec.name
            replicas = None if (name, part) in unequal else owner.replicas
            yield number, name, owner.spec.write_item(part, dtype, owner.shard, replicas, owner.replica_policy)

    def unsharded_state(self) -> Iterator[tuple[int, str]]:
        """Yield the number and the key of each entry that is optimizer state not cut like its parameter."""
        if self.optimizer is None:
            return
        for state in self.optimizer.state.values():
            for key, ref in state.items():
                if isinstance(ref, int) and self.entries[ref].part is None:
                    yield ref, key

    def local_plan(self, unequal: Container[NameAndPart] = ()) -> LocalPlan:
        """Return what this rank tells rank 0 that it holds."""
        weights = [entry.owner for entry in self.entries if entry.part == MODEL]
        return LocalPlan.of(
            ((name, item) for _, name, item in self.write_items(unequal)),
            aliases={alias: weight.name for weight in weights for alias in weight.aliases},
            ties={weight.name: weight.spec.tied_to for weight in weights if weight.spec.tied_to},
            extra_state=self.extra_state_names,
        )

    def document(self, streams: Mapping[int, TensorStream]) -> Document:
        """Return the rank file's dict. An entry without a stream is another rank's to write, and is left empty."""
        dtypes = {entry.dtype for entry in self.entries}
        empty = {dtype: TensorStream(dtype, (0,), list) for dtype in dtypes}
        leaves = [streams.get(number) or empty[entry.dtype] for number, entry in enumerate(self.entries)]

        weights = self._state_dict(MODEL, leaves)
        if self.uses_wrapped_names:
            weights.update(dict.fromkeys(self.extra_state_keys))
        averages = self._state_dict(EMA, leaves)
        return build_document(
            weights=weights,
            ema_weights=OrderedDict({**weights, **averages}) if averages else {},
            shard_infos=self._shard_infos(streams),
            extra_state=self.extra_state,
            ema_extra_state=self.ema_extra_state,
            optimizer=self._optimizer_content(leaves),
            state=self.training_state,
        )

    def abridge(self, document: Document) -> Document:
        """Return what a load needs of the rank file's dict, beside the index."""
        states = self.optimizer.state if self.optimizer else {}
        elementwise = {}
        for key, refs in states.items():
            elementwise[key] = [name for name, ref in refs.items() if self._is_part(ref)]
        return abridged(document, elementwise)

    def _is_part(self, ref: StateRef) -> bool:
        return isinstance(ref, list) or (isinstance(ref, int) and self.entries[ref].part is not None)

    def _state_dict(self, part: str, leaves: Sequence[TensorStream]) -> dict[str, object]:
        state_dict: dict[str, object] = OrderedDict()
        for entry, leaf in zip(self.entries, leaves):
            if entry.part != part:
                continue
            if self.uses_wrapped_names:
                names = (entry.owner.wrapped_name, *entry.owner.aliases.values())
            else:
                names = (entry.owner.name, *entry.owner.aliases)
            state_dict.update(dict.fromkeys(names, leaf))
        return state_dict

    def _shard_infos(self, written: Container[int]) -> dict[str, argparse.Namespace]:
        infos = {}
        for number, (owner, part, _, shape) in enumerate(self.entries):
            if part == MODEL and owner.is_param and (owner.is_flat or not self.uses_wrapped_names):
                infos[self._name_for_mindspeed(owner)] = _shard_info(owner, shape, is_written=number in written)
        return infos

    def _optimizer_content(self, leaves: Sequence[TensorStream]) -> OptimizerContent | None:
        if self.optimizer is None:
            return None
        state = {}
        for key, refs in self.optimizer.state.items():
            state[key] = {name: _resolve(ref, leaves) for name, ref in refs.items()}
        names = {}
        local_names = {}
        for key, owners in enumerate(self.optimizer.trained):
            names[key] = [owner.name for owner in owners]
            local_names[key] = [self._name_for_mindspeed(owner) for owner in owners]
        return OptimizerContent(
            state=state,
            param_groups=self.optimizer.param_groups,
            names=names,
            local_names=local_names,
            group_owners=self.optimizer.group_owners,
            state_forms=self.optimizer.state_forms,
        )

    def _name_for_mindspeed(self, owner: TensorSpec) -> str:
        return owner.local_name if self.uses_wrapped_names else owner.name


def _resolve(ref: StateRef, leaves: Sequence[TensorStream]) -> object:
    if isinstance(ref, Placeholder):
        return ref
    if isinstance(ref, int):
        return leaves[ref]
    return [leaves[number] for number in ref]


def _shard_info(owner: TensorSpec, data_shape: torch.Size, *, is_written: bool) -> argparse.Namespace:
    """Return a shard, under the attribute names of MindSpeed's ShardFlattenInfo."""
    shard = owner.shard
    is_flat_range = shard.boxes == owner.spec.region.boxes or not shard.numel
    return argparse.Namespace(
        in_shard=is_written,
        numel=shard.numel if is_written else None,
        intra_param_start_idx=shard.start if is_written else None,
        intra_param_end_idx=shard.stop - 1 if is_written else None,
        shape=torch.Size(owner.local_shape if is_flat_range else data_shape),
        tensor_model_parallel=owner.tensor_model_parallel,
        partition_dim=owner.partition_dim,
        partition_stride=owner.partition_stride,
    )
