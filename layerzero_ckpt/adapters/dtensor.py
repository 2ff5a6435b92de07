"""DTensors: FSDP2, HSDP and PyTorch's tensor parallelism."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch

from ..errors import Unsupported
from ..layout.boxes import Box, dense_strides

_TAG = "dtensor"


def is_dtensor(tensor: object) -> bool:
    return type(tensor).__name__ == "DTensor"


def local_box(tensor: Any, name: str) -> tuple[Box | None, Hashable]:
    """This rank's box, and a value that it shares with the ranks that hold replicas of it."""
    box, replicas = _local_box(tensor.shape, tensor.device_mesh, tensor.placements)
    if any(placement.is_partial() for placement in tensor.placements):
        raise Unsupported(f"{name} holds partial sums. Redistribute it to Shard or Replicate first.")
    if box and box.numel != tensor._local_tensor.numel():
        raise Unsupported(
            f"{name}: the local shape {list(tensor._local_tensor.shape)} does not follow from {tensor.placements}."
        )
    return box, replicas


@functools.lru_cache(maxsize=4096)
def _local_box(shape: torch.Size, mesh: Any, placements: Any) -> tuple[Box | None, Hashable]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if mesh.get_coordinate() is None:
        return None, None
    for i, placement in enumerate(placements):
        # A strided shard is one box only under the later cuts that FSDP2 sets it for.
        later = [
            mesh.size(j)
            for j in range(i + 1, len(placements))
            if getattr(placements[j], "dim", None) == getattr(placement, "dim", -1)
        ]
        if getattr(placement, "split_factor", 1) not in (1, int(torch.tensor(later, device="cpu").prod())):
            raise Unsupported(
                f"The placements {placements} give a rank several separate slices, which is not supported."
            )
    size, offset = compute_local_shape_and_global_offset(shape, mesh, placements)
    return Box(tuple(map(int, offset)), tuple(map(int, size))), int(mesh.mesh.min())


def pack(tensor: Any, param: Any) -> dict[str, Any]:
    """A DTensor in an optimizer's state that is not cut like its parameter, as plain values."""
    placements: list[str | int] = []
    for placement, usual in zip(tensor.placements, param.placements):
        if placement == usual or placement.is_replicate():
            placements.append("same" if placement == usual else "replicate")
        elif type(placement).__name__ == "Shard":
            placements.append(placement.dim)
        else:
            raise Unsupported(f"Optimizer state with the placement {placement} cannot be saved.")
    return {_TAG: tensor._local_tensor, "shape": tensor.shape, "placements": placements}


def is_packed(value: object) -> bool:
    return isinstance(value, dict) and _TAG in value


def unpack(packed: dict[str, Any], param: Any) -> torch.Tensor:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    pairs = zip(packed["placements"], param.placements, strict=True)
    placements = [
        usual if kind == "same" else Replicate() if kind == "replicate" else Shard(kind) for kind, usual in pairs
    ]
    shape = packed["shape"]
    return DTensor.from_local(
        packed[_TAG].to(param.device), param.device_mesh, placements, shape=shape, stride=dense_strides(shape)
    )
