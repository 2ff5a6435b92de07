"""Which region of a whole tensor a rank holds, as a Megatron model's own sharded_state_dict() tells it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.models.extra_state import EXTRA_STATE
from layerzero_ckpt.models.megatron.packed_experts import split_packed
from layerzero_ckpt.sharding.boxes import Box, Shape
from layerzero_ckpt.sharding.shards import Shard
from optim_state.names import clean
from optim_state.protocols import is_a

# The lists whose items the parent's sharded_state_dict() asks itself.
_ASKED_LISTS = ("layers", "local_experts")
# These only number layers and tie embeddings, which fails under MindSpeed's uneven stages and dualpipev.
_CONTAINERS = ("LanguageModule", "LanguageModelEmbedding", "TransformerBlock", "MultiTokenPredictionBlock")


class ParallelPosition(NamedTuple):
    """A rank and the size of its group, in each kind of model parallelism."""

    tp: tuple[int, int]
    expert_tp: tuple[int, int]
    ep: tuple[int, int]

    @property
    def cuts_tensors(self) -> bool:
        """Return whether any tensor is cut for tensor parallelism."""
        _, tp_size = self.tp
        _, expert_tp_size = self.expert_tp
        return tp_size > 1 or expert_tp_size > 1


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
    with _without_lora(model) as lora_layers:
        regions = _ask(model)
    for prefix, layer in lora_layers.items():
        _add_lora_regions(regions, clean(prefix), layer)
    return regions


def _ask(model: nn.Module) -> dict[str, Region]:
    regions: dict[str, Region] = {}
    for name, entry in _entries(model, "", is_asked_by_parent=False):
        if not isinstance(getattr(entry, "data", None), torch.Tensor) or name.endswith(EXTRA_STATE):
            continue
        if split_packed(name):  # see local_experts.py
            continue
        region = _region_of(name, entry)
        is_cut = region.whole_shape != tuple(entry.data.shape)
        if is_cut or clean(name) not in regions:
            regions[clean(name)] = region
    return regions


def _entries(module: nn.Module, prefix: str, *, is_asked_by_parent: bool) -> Iterator[tuple[str, Any]]:
    """Yield the sharded_state_dict() entries of a module and of all modules below it.

    Megatron takes everything below a plain module as replicated, so parallel layers down there are asked directly.
    """
    # Not hasattr(module): peft's wrappers pass the call on, and the answer would lack their part of the names.
    has_answered = hasattr(type(module), "sharded_state_dict") or "sharded_state_dict" in vars(module)
    if has_answered and not is_asked_by_parent:
        answer = _sharded_state_dict(module, prefix)
        has_answered = answer is not None
        yield from (answer or {}).items()
    for name, child in module.named_children():
        if has_answered and isinstance(child, nn.ModuleList) and name in _ASKED_LISTS:
            for index, item in child.named_children():
                yield from _entries(item, f"{prefix}{name}.{index}.", is_asked_by_parent=True)
        else:
            yield from _entries(child, f"{prefix}{name}.", is_asked_by_parent=has_answered)


def _sharded_state_dict(module: Any, prefix: str) -> dict[str, Any] | None:
    """Return a module's sharded_state_dict(), or None if that fails and its children can be asked instead."""
    try:
        return dict(module.sharded_state_dict(prefix=prefix))
    except Exception as error:
        has_no_parameters = next(module.parameters(), None) is None
        if has_no_parameters or is_a(module, *_CONTAINERS):
            return None
        raise Unsupported(
            f"The model cannot say how tensor parallelism has cut {prefix.rstrip('.') or 'it'}: "
            f"{type(module).__name__}.sharded_state_dict() ends in {error!r}.",
            remedy="Give each of its parallel layers a sharded_state_dict(), or use TP 1.",
        ) from error


@contextmanager
def _without_lora(model: nn.Module) -> Iterator[dict[str, Any]]:
    """Replace peft's layers, which have no sharded_state_dict(), by their base layers. Yield peft's by name."""
    modules = model.named_modules(remove_duplicate=False)
    lora_layers = {name: module for name, module in modules if is_a(module, "LoraLayer")}
    places = {name: name.rpartition(".") for name in lora_layers}
    parents = {name: model.get_submodule(parent) for name, (parent, _, _) in places.items()}
    try:
        for name, layer in lora_layers.items():
            setattr(parents[name], places[name][2], layer.base_layer)
        yield lora_layers
    finally:
        for name, layer in lora_layers.items():
            setattr(parents[name], places[name][2], layer)


def _add_lora_regions(regions: dict[str, Region], name: str, layer: Any) -> None:
    """Add the regions of a LoRA layer. A is cut like the inputs of its base layer, and B like the outputs."""
    for leaf, _ in layer.base_layer.named_parameters():
        if f"{name}.{leaf}" in regions:
            regions[f"{name}.base_layer.{leaf}"] = regions.pop(f"{name}.{leaf}")
    base = regions.get(f"{name}.base_layer.weight")
    if base is None or len(base.whole_shape) != 2:
        return
    for piece, kept_dim in (("lora_A", 1), ("lora_B", 0)):
        for leaf, weight in getattr(layer, piece).named_parameters():
            local_size = layer.base_layer.weight.shape[kept_dim]
            is_cut = weight.dim() == 2 and weight.shape[kept_dim] == local_size < base.whole_shape[kept_dim]
            if is_cut:
                rank_dim = 1 - kept_dim
                whole = Box.whole(base.whole_shape).along(rank_dim, 0, weight.shape[rank_dim])
                boxes = (box.along(rank_dim, 0, weight.shape[rank_dim]) for box in base.shard.boxes)
                regions[f"{name}.{piece}.{leaf}"] = Region(whole.shape, Shard.of(*boxes))


def _region_of(name: str, entry: Any) -> Region:
    """Return the region of one sharded_state_dict() entry.

    A factory cuts the local tensor into parts, each of a whole tensor of its own. Those whole tensors are stacked.
    """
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
    """Return whether a factory's part is the rows of the local tensor that begin at element `start`."""
    data = getattr(part, "data", None)
    if data is None or not data.is_contiguous():
        return False
    starts_there: bool = data.storage_offset() == local.storage_offset() + start
    return starts_there and tuple(data.shape[1:]) == tuple(local.shape[1:])
