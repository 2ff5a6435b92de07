"""Where a Megatron model's tensors belong under tensor, pipeline and expert parallelism."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from optim_state.names import clean, flat_handle, is_a, is_wrapper_child, walk

from ..errors import Unsupported
from ..layout import stages
from ..layout.assignment import Copies
from ..layout.boxes import Box, Shape
from ..layout.shards import Shard, tensor_parallel
from ..layout.stages import EMBEDDING, OUTPUT
from .slots import Place

_NOTE = "_layerzero_ckpt_regions"
_VOCABULARY = ("word_embeddings.weight", "output_layer.weight", "output_layer.bias")
_PACKED_EXPERTS = re.compile(r"experts\.weight([12])$")

Regions = dict[str, tuple[Shape, Shard]]


class Position(NamedTuple):
    """A rank and the size of its group, in each kind of model parallelism."""

    tp: tuple[int, int]
    expert_tp: tuple[int, int]
    ep: tuple[int, int]

    @property
    def cuts_tensors(self) -> bool:
        return self.tp[1] > 1 or self.expert_tp[1] > 1


def unwrapped(chunk: nn.Module) -> nn.Module:
    while inner := next((child for name, child in chunk._modules.items() if is_wrapper_child(chunk, name)), None):
        chunk = inner
    return chunk


def is_flattened(chunk: nn.Module) -> bool:
    return any(flat_handle(module) or is_a(module, "FSDPModule") for module in chunk.modules())


def note_regions(chunk: nn.Module) -> None:
    """Ask the model's own sharded_state_dict(), which works only until a wrapper flattens the parameters."""
    model = unwrapped(chunk)
    if _NOTE in vars(model) or is_flattened(model):
        return
    regions: Regions = {}
    for module, prefix in _describers(model, "", True):
        for name, entry in module.sharded_state_dict(prefix=prefix).items():
            if isinstance(getattr(entry, "data", None), torch.Tensor) and not name.endswith("_extra_state"):
                shape, shard = _region(name, entry)
                if clean(name) not in regions or shape != tuple(entry.data.shape):
                    regions[clean(name)] = shape, shard
    vars(model)[_NOTE] = regions


def _describers(module: nn.Module, prefix: str, unasked: bool) -> Iterator[tuple[Any, str]]:
    """Megatron takes all below a plain module for replicated, so parallel layers down there are asked themselves."""
    able = hasattr(module, "sharded_state_dict")
    if able and unasked:
        yield module, prefix
    for name, child in module.named_children():
        own_list = able and isinstance(child, nn.ModuleList) and name in ("layers", "local_experts")
        if own_list:
            for index, item in child.named_children():
                yield from _describers(item, f"{prefix}{name}.{index}.", False)
        else:
            yield from _describers(child, f"{prefix}{name}.", not able)


def _region(name: str, entry: Any) -> tuple[Shape, Shard]:
    """A factory cuts the local tensor into parts, each of its own whole; these wholes are stacked."""
    parts = entry.build() if hasattr(entry, "build_fn") else [entry]
    local, boxes, at = tuple(entry.data.shape), [], 0
    starts: dict[str, int] = {}
    shape: Shape = ()
    for part in parts.values() if isinstance(parts, dict) else parts:
        skip = getattr(part, "prepend_axis_num", 0)
        in_order = (
            getattr(part, "data", None) is not None
            and part.data.is_contiguous()
            and (part.data.storage_offset() == entry.data.storage_offset() + at)
        )
        if part is not entry and not (in_order and tuple(part.data.shape[1:]) == local[1:]):
            raise Unsupported(f"{name} is cut in a way that cannot be followed (its parts are not ranges of rows).")
        whole, box = tuple(part.global_shape[skip:]), Box(tuple(part.global_offset[skip:]), tuple(part.data.shape))
        if not local:
            return (), Shard.whole(())
        if part.key not in starts:
            starts[part.key] = shape[0] if shape else 0
            shape = (starts[part.key] + whole[0], *whole[1:])
        boxes.append(box.along(0, starts[part.key] + box.offset[0], box.shape[0]))
        at += box.numel
    if at != entry.data.numel():
        raise Unsupported(f"{name} is cut in a way that cannot be followed (its parts do not add up to it).")
    return shape, Shard.whole(shape) if shape == local else Shard.of(*boxes)


def parameters(chunk: nn.Module) -> Iterator[tuple[str, Any]]:
    """By unwrapped name, whatever state a flat wrapper is in."""
    for module, _, prefix in walk(chunk):
        if handle := flat_handle(module):
            flat = handle.flat_param
            yield from zip((prefix + clean(fqn) for fqn in flat._fqns), flat._params or [flat] * len(flat._fqns))
        yield from ((prefix + n, p) for n, p in module._parameters.items() if p is not None and not hasattr(p, "_fqns"))


class MegatronPlacer:
    def __init__(self, chunk: nn.Module, position: Position, stage: int, counted: Counter[str]) -> None:
        """`counted` has the layers of earlier stages, for stacks whose layers do not know their own numbers."""
        self._position, self._stage, self._layers = position, stage, Counter(counted)
        self._regions: Regions = vars(unwrapped(chunk)).get(_NOTE, {})
        self._params = dict(reversed(list(parameters(chunk))))
        self._experts: dict[str, int] = {}
        self._gated: set[str] = set()
        self._ties: dict[str, str] = {}
        self._unused: set[str] = set()
        self._known: dict[tuple[str, Shape], Place] = {}
        for module, _, prefix in walk(chunk):
            fields = vars(module)
            if "layer_number" in fields and (found := re.fullmatch(r"(.*\bdecoder\.layers\.)([0-9]+)\.", prefix)):
                self._layers[found[1]] = fields["layer_number"] - 1 - int(found[2])
            if fields.get("local_expert_indices"):
                self._experts[prefix] = fields["local_expert_indices"][0]
            if "linear_fc1" in module._modules and getattr(fields.get("config"), "gated_linear_unit", False):
                self._gated.add(f"{prefix}linear_fc1")
            if fields.get("share_embeddings_and_output_weights") and not fields.get("pre_process", True):
                self._ties[prefix + OUTPUT] = prefix + EMBEDDING
                if fields.get("mtp_process"):  # this stage has a copy of the embedding, and that serves as the head
                    self._unused.add(prefix + OUTPUT)

    def __call__(self, name: str, shape: Shape) -> Place:
        if (name, shape) not in self._known:
            self._known[name, shape] = self._place(name, shape)
        return self._known[name, shape]

    def _place(self, name: str, local: Shape) -> Place:
        position, param = self._position, self._params.get(name)
        owner = next((prefix for prefix in self._experts if name.startswith(f"{prefix}experts.")), None)
        rank, size = position.tp if owner is None else position.expert_tp
        replicas = 0
        if name in self._regions:
            shape, region = self._regions[name]
        elif getattr(param, "tensor_model_parallel", False):
            stride = 2 if name.rpartition(".")[0] in self._gated else getattr(param, "partition_stride", 1)
            shape, region = tensor_parallel(local, getattr(param, "partition_dim", -1), rank, size, stride)
        else:  # nothing says that TP ranks keep it equal
            shape, region, replicas = local, Shard.whole(local), position.tp[0]

        global_name = stages.shift_layer(name, self._layers)
        if owner is not None and stages.split_expert(name):
            global_name = stages.shift_expert(global_name, self._experts[owner])
        elif packed := _PACKED_EXPERTS.search(name):
            shape, region = self._packed(name, local, dim=1 if packed[1] == "1" else 0)
        elif position.ep[1] > 1 and not getattr(param, "allreduce", True):
            raise Unsupported(f"{name} is expert-parallel, but its name has no expert number. Use EP 1.")
        padded, tie, unused = name.endswith(_VOCABULARY), self._ties.get(name), name in self._unused
        return Place(global_name, shape, region, replicas, Copies.SHOULD_AGREE, self._stage, padded, tie, unused)

    def _packed(self, name: str, local: Shape, dim: int) -> tuple[Shape, Shard]:
        """The legacy grouped GEMM keeps a rank's experts one after another in the memory of one matrix."""
        if self._position.expert_tp[1] > 1:
            raise Unsupported(
                f"{name} packs several experts, which cannot be placed under TP. Drop --moe-grouped-gemm."
            )
        (rank, size), box = self._position.ep, Box.whole(local)
        shape = box.along(dim, 0, local[dim] * size).shape
        return shape, Shard.whole(shape).narrow(rank * box.numel, (rank + 1) * box.numel)
