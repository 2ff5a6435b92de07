"""Flat parameters: MindSpeed's LayerZeRO3 and PyTorch's FSDP1, of which it is a fork.

Names and data come from the flat parameters, never from state_dict(), which a parent module may override.
The private names here are LayerZeRO3's own. Those that it has from torch are in `torch_private`.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.sharding.boxes import Shape
from optim_state import torch_private


class FlatShare(NamedTuple):
    """This rank's flat range of one parameter."""

    shape: Shape  # of the whole parameter
    start: int  # the range's first element, counted in the parameter
    data: torch.Tensor  # the range's master copy
    param: torch.Tensor  # what an optimizer holds: the parameter itself, or the flat one
    flat_offset: int | None  # where the range starts in `param`, if that is the flat one
    replicas: Hashable


def shares(unit: nn.Module) -> Iterator[tuple[nn.Module, str, FlatShare]]:
    """Yield this rank's share of each of a unit's parameters, with its owner and attribute. Shared ones repeat.

    Raises:
        Unsupported: The unit is FSDP1 around DTensors.
    """
    handle = torch_private.flat_handle(unit)
    flat = handle.flat_param
    if _is_layerzero(handle):
        master = flat._zero1_shard.detach()
        replicas = None
    else:
        torch_private.fsdp_reshard(handle)
        if torch_private.fsdp_wraps_dtensors(handle):
            raise Unsupported(
                "FSDP1 around DTensor parameters is not supported.", remedy="Use FSDP2 (fully_shard) for that."
            )
        master = flat.detach()
        group = torch_private.fsdp_replica_group(unit)
        replicas = None if group is None else dist.get_global_rank(group, 0)

    originals = torch_private.flat_parameter_originals(flat)
    for number, member in enumerate(torch_private.flat_parameter_members(flat)):
        share = FlatShare(
            shape=tuple(member.shape),
            start=member.start,
            data=master[member.offset_in_shard : member.offset_in_shard + member.numel_in_shard],
            param=originals[number] if originals else flat,
            flat_offset=None if originals else member.offset_in_shard,
            replicas=replicas,
        )
        for owner, attribute in member.registrations:
            yield owner, attribute, share


def before_load(unit: nn.Module) -> None:
    """Make the unit's parameters views of the masters that a load fills."""
    handle = torch_private.flat_handle(unit)
    if not _is_layerzero(handle):
        return
    if handle.flat_param.data_ptr() != handle.flat_param._zero1_shard.data_ptr():
        handle.reshard(True)
    handle._prefetched = False
    handle._use_sharded_views()


def after_load(unit: nn.Module) -> None:
    """Drop the copies that a forward pass without a backward pass has left, and that the next one would use."""
    handle = torch_private.flat_handle(unit)
    if _is_layerzero(handle):
        handle._needs_param_sync = True
        handle._param_synced = False
        handle.flat_param._zero3_shard = None
    else:
        torch_private.fsdp_drop_gathered(handle)


def _is_layerzero(handle: Any) -> bool:
    return hasattr(handle.flat_param, "_zero1_shard")
