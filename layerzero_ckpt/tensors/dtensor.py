"""DTensors: FSDP2, HSDP and PyTorch's tensor parallelism. Their package is slow to import, so it is done late."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import torch

from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.sharding.boxes import Box, dense_strides
from optim_state import torch_private

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement

# The words of a packed DTensor.
_TAG = "dtensor"
_SAME_AS_PARAM = "same"
_REPLICATE = "replicate"


def is_dtensor(tensor: object) -> TypeGuard[DTensor]:
    """Return whether a value is a DTensor, without importing that class."""
    return type(tensor).__name__ == "DTensor"


def is_cut_like(tensor: DTensor, param: torch.Tensor) -> bool:
    """Return whether each rank has the same box of `tensor` as of `param`."""
    return is_dtensor(param) and tensor.shape == param.shape and tensor.placements == param.placements


def local_box(tensor: DTensor, name: str) -> tuple[Box | None, Hashable]:
    """Return this rank's box, and a key that the ranks with replicas of it share. Outside the mesh both are None.

    Raises:
        Unsupported: It holds partial sums, or its local shape does not follow from its placements.
    """
    box, replicas = _local_box(tensor.shape, tensor.device_mesh, tensor.placements)
    if any(placement.is_partial() for placement in tensor.placements):
        raise Unsupported(f"{name} holds partial sums.", remedy="Redistribute it to Shard or Replicate first.")
    local = torch_private.local_tensor(tensor)
    if box and box.numel != local.numel():
        raise Unsupported(f"{name}: the local shape {list(local.shape)} does not follow from {tensor.placements}.")
    return box, replicas


def pack(tensor: DTensor, param: DTensor) -> dict[str, object]:
    """Return a DTensor in an optimizer's state that is not cut like its parameter, as plain values."""
    placements = [_pack_placement(own, of_param) for own, of_param in zip(tensor.placements, param.placements)]
    return {_TAG: torch_private.local_tensor(tensor), "shape": tensor.shape, "placements": placements}


def is_packed(value: object) -> bool:
    """Return whether a value is a result of `pack`."""
    return isinstance(value, dict) and _TAG in value


def unpack(packed: Mapping[str, Any], param: DTensor) -> torch.Tensor:
    """Rebuild a DTensor from the result of `pack`, on the parameter's device."""
    from torch.distributed.tensor import DTensor

    pairs = zip(packed["placements"], param.placements, strict=True)
    placements = [_unpack_placement(stored, of_param) for stored, of_param in pairs]
    local = packed[_TAG].to(param.device)
    shape = packed["shape"]
    return DTensor.from_local(local, param.device_mesh, placements, shape=shape, stride=dense_strides(shape))


@functools.lru_cache(maxsize=4096)
def _local_box(shape: torch.Size, mesh: DeviceMesh, placements: Sequence[Placement]) -> tuple[Box | None, Hashable]:
    if mesh.get_coordinate() is None:
        return None, None
    _refuse_scattered_shards(mesh, placements)
    size, offset = torch_private.local_shape_and_offset(shape, mesh, placements)
    lowest_rank = int(mesh.mesh.min())
    return Box(offset, size), lowest_rank


def _refuse_scattered_shards(mesh: DeviceMesh, placements: Sequence[Placement]) -> None:
    """Raise `Unsupported` if a strided shard is not one box. It is one only under the later cuts that FSDP2 sets."""
    cut_dims = [getattr(placement, "dim", None) for placement in placements]
    for axis, placement in enumerate(placements):
        later_axes = [later for later in range(axis + 1, len(placements)) if cut_dims[later] == cut_dims[axis]]
        later_cuts = math.prod(mesh.size(later) for later in later_axes)
        if getattr(placement, "split_factor", 1) not in (1, later_cuts):
            raise Unsupported(
                f"The placements {placements} give a rank several separate slices, which is not supported."
            )


def _pack_placement(placement: Placement, of_param: Placement) -> str | int:
    from torch.distributed.tensor import Shard

    if placement == of_param:
        return _SAME_AS_PARAM
    if placement.is_replicate():
        return _REPLICATE
    if type(placement) is Shard:
        return placement.dim
    raise Unsupported(f"Optimizer state with the placement {placement} cannot be saved.")


def _unpack_placement(stored: str | int, of_param: Placement) -> Placement:
    from torch.distributed.tensor import Replicate, Shard

    if stored == _SAME_AS_PARAM:
        return of_param
    if stored == _REPLICATE:
        return Replicate()
    return Shard(int(stored))
