"""Flat parameters: MindSpeed's LayerZeRO3 and PyTorch's FSDP1.

Names and data come from the flat parameters, never from state_dict(), which a parent module may override.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from ..errors import Unsupported
from ..layout.boxes import Shape


class FlatShare(NamedTuple):
    """This rank's flat range of one parameter."""

    shape: Shape
    start: int
    data: torch.Tensor
    param: torch.Tensor
    window: int | None
    replicas: Hashable


def is_layerzero(handle: Any) -> bool:
    return hasattr(handle.flat_param, "_zero1_shard")


def shares(unit: nn.Module, handle: Any) -> Iterator[tuple[nn.Module, str, FlatShare]]:
    """A unit's parameters by owner and attribute name. Shared ones come once for each name."""
    flat = handle.flat_param
    if is_layerzero(handle):
        master, replicas = flat._zero1_shard.detach(), None
    else:
        _reshard_fsdp(unit, handle)
        master, replicas = flat.detach(), _fsdp_replicas(unit, handle)
        if any(extension is not None for extension in flat._param_extensions):
            raise Unsupported("FSDP1 around DTensor parameters is not supported. Use FSDP2 (fully_shard) for that.")
    found = {}
    for i, ((name, owner, _), shape, info) in enumerate(zip(flat._param_infos, flat._shapes, flat._shard_param_infos)):
        at, start, numel = (
            (info.offset_in_shard, info.intra_param_start_idx, info.numel_in_shard) if info.in_shard else (0, 0, 0)
        )
        param, window = (flat._params[i], None) if flat._params else (flat, at)
        share = found[id(owner), name] = FlatShare(
            tuple(shape), start, master[at : at + numel], param, window, replicas
        )
        yield owner, name, share
    for name, owner, _, first_name, first_owner, _ in flat._shared_param_infos:
        yield owner, name, found[id(first_owner), first_name]


def _fsdp_replicas(unit: Any, handle: Any) -> Hashable:
    group = getattr(unit, "_inter_node_pg", None) if handle.uses_sharded_strategy else handle.process_group
    return None if group is None else dist.get_global_rank(group, 0)


def _reshard_fsdp(unit: Any, handle: Any) -> None:
    """A forward pass without a backward pass leaves the root gathered."""
    flat = handle.flat_param
    if hasattr(flat, "_local_shard") and flat.data_ptr() != flat._local_shard.data_ptr():
        handle.reshard(True)
        handle.post_reshard()
        handle._prefetched = False
    if flat._params:
        handle._writeback_orig_params()  # in case an optimizer has rebound a parameter's data


def before_load(handle: Any) -> None:
    if is_layerzero(handle):
        if handle.flat_param.data_ptr() != handle.flat_param._zero1_shard.data_ptr():
            handle.reshard(True)
        handle._prefetched = False
        handle._use_sharded_views()


def after_load(handle: Any) -> None:
    """Both keep copies after a forward pass without a backward pass, which the next forward pass would use."""
    if is_layerzero(handle):
        handle._needs_param_sync, handle._param_synced = True, False
        handle.flat_param._zero3_shard = None
    else:
        handle._prefetched = False
        for name in ("_full_param_padded", "_full_prec_full_param_padded"):
            if (gathered := getattr(handle.flat_param, name, None)) is not None:
                gathered.untyped_storage().resize_(0)  # FSDP gathers again when it finds this empty
