"""Where a live Megatron model's tensors belong under tensor, pipeline and expert parallelism."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.megatron.local_experts import LocalExperts
from layerzero_ckpt.megatron.regions import ParallelPosition, Region, declared_regions
from layerzero_ckpt.models.megatron import experts
from layerzero_ckpt.models.megatron.names import ATTENTION_SINK, EMBEDDING, OUTPUT
from layerzero_ckpt.models.megatron.packed_experts import split_packed
from layerzero_ckpt.models.megatron.stages import StageLayers
from layerzero_ckpt.models.megatron.tensor_parallel import FC1, GATED_SECTIONS
from layerzero_ckpt.models.megatron.vocabulary import may_be_padded
from layerzero_ckpt.sharding.assignment import ReplicaPolicy
from layerzero_ckpt.sharding.boxes import Shape
from layerzero_ckpt.sharding.shards import Shard, tensor_parallel
from layerzero_ckpt.state.local_tensor import GlobalTensorSpec
from optim_state import torch_private
from optim_state.names import clean, is_wrapper_child, walk
from optim_state.protocols import is_a

_REGIONS_ATTRIBUTE = "_layerzero_ckpt_regions"
_LORA_OUTPUTS = re.compile(r"\.(base_layer|lora_B\.[^.]+)$")  # these have the rows of the layer that they are in
_UNSET_DIM = -1  # Megatron's `partition_dim` of a parameter that has none


def unwrapped(chunk: nn.Module) -> nn.Module:
    """Return the model inside a chunk's wrappers, such as DDP and Float16Module."""
    for name, child in torch_private.child_modules(chunk).items():
        if child and is_wrapper_child(chunk, name):
            return unwrapped(child)
    return chunk


def is_flattened(chunk: nn.Module) -> bool:
    """Return whether FSDP or LayerZeRO3 has taken over any of a chunk's parameters."""
    return any(torch_private.flat_handle(module) or is_a(module, "FSDPModule") for module in chunk.modules())


def note_regions(chunk: nn.Module) -> None:
    """Store the regions from sharded_state_dict() on the model, before a wrapper flattens the parameters.

    Raises:
        Unsupported: A tensor is cut in a way that cannot be followed.
    """
    model = unwrapped(chunk)
    if _REGIONS_ATTRIBUTE not in vars(model) and not is_flattened(model):
        vars(model)[_REGIONS_ATTRIBUTE] = declared_regions(model)


def parameters(chunk: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield a chunk's parameters with their unwrapped names, whatever state a flat wrapper is in."""
    for module, _, prefix in walk(chunk):
        handle = torch_private.flat_handle(module)
        if handle:
            names = torch_private.flat_parameter_names(handle.flat_param)
            originals = torch_private.flat_parameter_originals(handle.flat_param)
            for index, name in enumerate(names):
                yield prefix + clean(name), originals[index] if originals else handle.flat_param
        for name, param in torch_private.own_parameters(module).items():
            if param is not None and not torch_private.is_flat_parameter(param):
                yield prefix + name, param


def rotary_embedding(chunk: nn.Module) -> dict[str, object] | None:
    """Return the frequencies and interpolation factor of a model's RoPE, or None if they cannot be read.

    A script need not pass the model every flag that it was given, so the arguments do not tell.
    """
    rotary = getattr(unwrapped(chunk), "rotary_pos_emb", None)
    frequencies = getattr(rotary, "inv_freq", None)
    if not isinstance(frequencies, torch.Tensor) or frequencies.is_meta or frequencies.dtype != torch.float32:
        return None
    return {"frequencies": frequencies.tolist(), "interpolation": getattr(rotary, "seq_len_interpolation_factor", None)}


class MegatronSpecResolver:
    """The `SpecResolver` of one model chunk: from a tensor's own name and shape to its place in the whole model.

    Args:
        chunk: The model chunk, wrapped or not.
        position: This rank's place in each kind of model parallelism.
        stage: The chunk's place in the schedule's order.
        layers: The numbers that the chunk's layers have in the whole model.
    """

    def __init__(self, chunk: nn.Module, position: ParallelPosition, stage: int, layers: StageLayers) -> None:
        self._position = position
        self._stage = stage
        self._layers = layers
        self._declared: dict[str, Region] = vars(unwrapped(chunk)).get(_REGIONS_ATTRIBUTE, {})
        self._params: dict[str, nn.Parameter] = {}
        for name, param in parameters(chunk):
            self._params.setdefault(name, param)
        self._experts: dict[str, LocalExperts] = {}  # by the prefix of a layer's experts
        self._shards_masters = getattr(vars(chunk).get("ddp_config"), "use_distributed_optimizer", False)
        self._gated_modules: set[str] = set()
        self._described_by_module: set[str] = set()
        self._ties: dict[str, str] = {}
        self._unused: set[str] = set()
        self._specs: dict[tuple[str, Shape], GlobalTensorSpec] = {}
        for module, _, prefix in walk(chunk):
            self._inspect(module, prefix)

    def __call__(self, name: str, shape: Shape) -> GlobalTensorSpec:
        """Return the spec of the tensor with this unwrapped name. Raise `Unsupported` if it cannot be placed."""
        if (name, shape) not in self._specs:
            self._specs[name, shape] = self._resolve(name, shape)
        return self._specs[name, shape]

    def global_name(self, name: str) -> str:
        """Return one of the chunk's names with the whole model's layer and expert numbers."""
        numbered = self._layers.global_name(name)
        local_experts = self._experts_around(clean(name))
        if local_experts and experts.split_expert(name):
            return local_experts.global_names(numbered, is_shared=False)[0]
        return numbered

    def _inspect(self, module: nn.Module, prefix: str) -> None:
        attributes = vars(module)
        if _describes_own_weights(module):
            self._described_by_module.update((f"{prefix}weight", f"{prefix}bias"))
        if attributes.get("local_expert_indices"):
            self._experts[f"{prefix}experts."] = LocalExperts.of(module, self._position)
        has_gates = getattr(attributes.get("config"), "gated_linear_unit", False)
        if has_gates and FC1 in torch_private.child_modules(module):
            self._gated_modules.add(prefix + FC1)
        if attributes.get("share_embeddings_and_output_weights") and not attributes.get("pre_process", True):
            self._ties[prefix + OUTPUT] = prefix + EMBEDDING
            if attributes.get("mtp_process"):  # see models/megatron/ties.py
                self._unused.add(prefix + OUTPUT)

    def _resolve(self, name: str, local_shape: Shape) -> GlobalTensorSpec:
        global_name = self._layers.global_name(name)
        local_experts = self._experts_around(name)
        packed = None
        if local_experts and len(local_shape) == 2:
            packed = split_packed(name)
        is_numbered = bool(local_experts and experts.split_expert(name))
        param = self._params.get(name)
        is_dense_to_optimizer = getattr(param, "allreduce", True)
        _, ep_size = self._position.ep
        if ep_size > 1 and not is_dense_to_optimizer and not packed and not is_numbered:
            raise Unsupported(f"{name} is expert-parallel, but its name has no expert number.", remedy="Use EP 1.")
        # The distributed optimizer deals such a parameter out over ranks that have other experts.
        is_shared = self._shards_masters and is_dense_to_optimizer and getattr(param, "requires_grad", False)

        also_named: Sequence[str] = ()
        if local_experts and packed:
            region, replicas = local_experts.packed_region(packed, local_shape, is_shared=is_shared)
        else:
            region, replicas = self._region_and_replicas(name, local_shape, is_expert=local_experts is not None)
        if local_experts and is_numbered:
            global_name, *also_named = local_experts.global_names(global_name, is_shared=is_shared)
        return GlobalTensorSpec(
            global_name,
            region.whole_shape,
            region.shard,
            replicas,
            ReplicaPolicy.SHOULD_AGREE,
            stage=self._stage,
            padded=may_be_padded(name),
            tied_to=self._ties.get(name),
            unused=name in self._unused,
            is_scratch=experts.is_scratch(name),
            also_named=tuple(also_named),
        )

    def _experts_around(self, name: str) -> LocalExperts | None:
        """Return this rank's experts of the layer that a tensor belongs to, or None if it is no expert's."""
        for prefix, local_experts in self._experts.items():
            if name.startswith(prefix):
                return local_experts
        return None

    def _region_and_replicas(self, name: str, local_shape: Shape, *, is_expert: bool) -> tuple[Region, int]:
        region = self._tensor_parallel_region(name, local_shape, is_expert=is_expert)
        if region is not None:
            return region, 0
        tp_rank, _ = self._position.tp  # nothing says that TP ranks keep it equal, so each has a copy of its own
        return Region(local_shape, Shard.whole(local_shape)), tp_rank

    def _tensor_parallel_region(self, name: str, local_shape: Shape, *, is_expert: bool) -> Region | None:
        """Return a tensor's region by sharded_state_dict() or else by its TP attributes, or None if neither has it."""
        if name.endswith(ATTENTION_SINK):  # each rank has its own heads', and the model does not say so
            return Region(*tensor_parallel(local_shape, 0, *self._position.tp, 1))
        param = self._params.get(name)
        marked_dim = _marked_dim(param, local_shape)
        declared = self._declared.get(name)
        if declared is not None:
            # Megatron's default sharded_state_dict() calls a module's own parameters whole, whatever their marks say.
            is_whole_by_default = declared.whole_shape == local_shape and name not in self._described_by_module
            if marked_dim == _UNSET_DIM or not is_whole_by_default:
                return declared
        if not getattr(param, "tensor_model_parallel", False):
            return None
        rank, size = self._position.expert_tp if is_expert else self._position.tp
        is_gated = _LORA_OUTPUTS.sub("", name.rpartition(".")[0]) in self._gated_modules
        if is_gated:
            sections = GATED_SECTIONS
        else:
            sections = getattr(param, "partition_stride", 1)
        return Region(*tensor_parallel(local_shape, marked_dim, rank, size, sections))


def _marked_dim(param: nn.Parameter | None, shape: Shape) -> int:
    """Return the dimension that Megatron's marks on a parameter say is cut for tensor parallelism, or `_UNSET_DIM`."""
    if not getattr(param, "tensor_model_parallel", False):
        return _UNSET_DIM
    dim: int = getattr(param, "partition_dim", _UNSET_DIM)
    if dim >= 0:
        return dim
    return 0 if len(shape) == 1 else _UNSET_DIM


def _describes_own_weights(module: nn.Module) -> bool:
    """Return whether a layer has its own sharded_state_dict().

    Transformer Engine marks even a duplicated layer's weight.
    """
    method = getattr(type(module), "sharded_state_dict", None)
    return method is not None and not method.__qualname__.startswith("MegatronModule.")
