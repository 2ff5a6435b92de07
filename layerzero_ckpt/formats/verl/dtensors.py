"""Whole tensors from the DTensors that each rank has pickled."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.serialization.builders import OpaqueObject
from layerzero_ckpt.serialization.json_files import require
from layerzero_ckpt.tensors.lazy import LazyTensor, concatenate

_REMEDY = "Have verl write the whole model, with `hf_model` in save_contents, and name its `huggingface` folder."


class RankShard(NamedTuple):
    """One rank's part of a DTensor.

    Attributes:
        local: The rank's own tensor.
        shape: The shape of the whole tensor.
        coordinate: The rank's place in the device mesh.
        cuts: For each dimension of the mesh, the tensor's dimension that it cuts, or None if it has replicas.
    """

    local: LazyTensor
    shape: tuple[int, ...]
    coordinate: tuple[int, ...]
    cuts: tuple[int | None, ...]


def is_distributed(value: object) -> bool:
    """Tell whether an entry of a state dict is a pickled DTensor, or another subclass of tensor."""
    return isinstance(value, OpaqueObject) and value.name.endswith("_rebuild_wrapper_subclass")


def shard_of(label: str, value: Any) -> RankShard:
    """Take a pickled DTensor apart. Call this inside `treat_as_corrupt`."""
    kind = value.args[0].name.rpartition(".")[2]
    if kind != "DTensor":
        raise Unsupported(f"{label} is a {kind}, which is not read.", remedy=_REMEDY)
    fields = value.state[1] if isinstance(value.state, tuple) else value.state
    spec = fields["_spec"].state
    cuts = []
    for placement in spec["placements"]:
        kind = placement.name.rpartition(".")[2]
        if kind not in ("Shard", "Replicate"):
            raise Unsupported(f"{label} has the placement {kind}, which is not read.", remedy=_REMEDY)
        cuts.append(placement.state["dim"] if kind == "Shard" else None)
    coordinate = tuple(spec["mesh"].state["_coordinate_on_dim"])
    return RankShard(fields["_local_tensor"], tuple(value.args[2]), coordinate, tuple(cuts))


def join(label: str, values: Sequence[Any]) -> LazyTensor:
    """Join all ranks' pickles of one DTensor. Call this inside `treat_as_corrupt`.

    Raises:
        Unsupported: Its mesh does not span the ranks, so nothing tells how the meshes' tensors belong together.
    """
    shards = [shard_of(label, value) for value in values]
    if len({shard.coordinate for shard in shards}) < len(shards):
        raise Unsupported(
            f"{label} has one place in its mesh on several ranks: the job had expert parallelism, or one rank's file "
            "is a copy of another's.",
            remedy=_REMEDY,
        )
    first = shards[0]
    require(all((shard.shape, shard.cuts) == (first.shape, first.cuts) for shard in shards), f"a shard of {label}")
    whole = _joined(shards, 0)
    require(whole.shape == first.shape, f"the shape of {label}")
    return whole


def _joined(shards: Sequence[RankShard], mesh_dim: int) -> LazyTensor:
    """Join the shards that agree in their coordinates before this dimension of the mesh."""
    cuts = shards[0].cuts
    if mesh_dim == len(cuts):
        return shards[0].local
    by_index = defaultdict(list)
    for shard in shards:
        by_index[shard.coordinate[mesh_dim]].append(shard)
    dim = cuts[mesh_dim]
    if dim is None:
        return _joined(by_index[min(by_index)], mesh_dim + 1)
    parts = [_joined(by_index[index], mesh_dim + 1) for index in sorted(by_index)]
    filled = [part for part in parts if part.numel]  # an empty shard may have any shape
    return concatenate(filled, dim) if filled else parts[0]
