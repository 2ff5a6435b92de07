"""Which region of a whole tensor a rank holds, as a Megatron model's own sharded_state_dict() tells it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.models.extra_state import EXTRA_STATE
from layerzero_ckpt.sharding.boxes import Box, Shape
from layerzero_ckpt.sharding.shards import Shard
from optim_state.names import clean

# The lists whose items the parent's sharded_state_dict() asks itself.
_ASKED_LISTS = ("layers", "local_experts")


class Region(NamedTuple):
    """The shape of a whole tensor, and the part of it that this rank's module holds."""

    whole_shape: Shape
    shard: Shard


def declared_regions(model: nn.Module) -> dict[str, Region]:
    """Ask a model for the regions of its tensors.

    Args:
        model: An unwrapped model chunk whose parameters no wrapper has flattened yet.

    Returns:
        The regions by unwrapped name.

    Raises:
        Unsupported: A tensor is cut into parts that are not ranges of its rows.
    """
    regions: dict[str, Region] = {}
    for module, prefix in _modules_to_ask(model, "", is_asked_by_parent=False):
        for name, entry in module.sharded_state_dict(prefix=prefix).items():
            if not isinstance(getattr(entry, "data", None), torch.Tensor) or name.endswith(EXTRA_STATE):
                continue
            region = _region_of(name, entry)
            is_cut = region.whole_shape != tuple(entry.data.shape)
            if is_cut or clean(name) not in regions:
                regions[clean(name)] = region
    return regions


def _modules_to_ask(module: nn.Module, prefix: str, *, is_asked_by_parent: bool) -> Iterator[tuple[Any, str]]:
    """Megatron takes all below a plain module for replicated, so parallel layers down there are asked themselves."""
    can_answer = hasattr(module, "sharded_state_dict")
    if can_answer and not is_asked_by_parent:
        yield module, prefix
    for name, child in module.named_children():
        if can_answer and isinstance(child, nn.ModuleList) and name in _ASKED_LISTS:
            for index, item in child.named_children():
                yield from _modules_to_ask(item, f"{prefix}{name}.{index}.", is_asked_by_parent=True)
        else:
            yield from _modules_to_ask(child, f"{prefix}{name}.", is_asked_by_parent=can_answer)


def _region_of(name: str, entry: Any) -> Region:
    """A factory cuts the local tensor into parts, each of its own whole; these wholes are stacked."""
    local_shape = tuple(entry.data.shape)
    whole_shape: Shape = ()
    first_row_of: dict[str, int] = {}  # by the key of a part's whole
    boxes = []
    covered = 0
    for part in _parts_of(entry):
        if part is not entry and not _is_row_range(part, entry.data, covered):
            raise Unsupported(f"{name} is cut in a way that cannot be followed (its parts are not ranges of rows).")
        if not local_shape:
            return Region((), Shard.whole(()))
        stack_dims = getattr(part, "prepend_axis_num", 0)  # those that number layers and experts
        if part.key not in first_row_of:
            rows, *other_dims = part.global_shape[stack_dims:]
            first_row_of[part.key] = whole_shape[0] if whole_shape else 0
            whole_shape = (first_row_of[part.key] + rows, *other_dims)
        box = Box(tuple(part.global_offset[stack_dims:]), tuple(part.data.shape))
        boxes.append(box.along(0, first_row_of[part.key] + box.offset[0], box.shape[0]))
        covered += box.numel
    if covered != entry.data.numel():
        raise Unsupported(f"{name} is cut in a way that cannot be followed (its parts do not add up to it).")
    if whole_shape == local_shape:
        return Region(whole_shape, Shard.whole(whole_shape))
    return Region(whole_shape, Shard.of(*boxes))


def _parts_of(entry: Any) -> list[Any]:
    if not hasattr(entry, "build_fn"):
        return [entry]
    parts = entry.build()
    return list(parts.values() if isinstance(parts, dict) else parts)


def _is_row_range(part: Any, local: torch.Tensor, start: int) -> bool:
    """Whether a factory's part is the rows of the local tensor that begin at element `start`."""
    data = getattr(part, "data", None)
    if data is None or not data.is_contiguous():
        return False
    starts_there: bool = data.storage_offset() == local.storage_offset() + start
    return starts_there and tuple(data.shape[1:]) == tuple(local.shape[1:])
