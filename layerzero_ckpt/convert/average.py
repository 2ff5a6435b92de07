"""The weighted mean of several checkpoints of one model, computed as it is read."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from layerzero_ckpt.convert.completeness import Remedies, require_complete
from layerzero_ckpt.convert.targets import TARGETS
from layerzero_ckpt.errors import Mismatch, UsageError
from layerzero_ckpt.formats.caveats import Caveats
from layerzero_ckpt.formats.checkpoint import WEIGHT_PARTS, Checkpoint
from layerzero_ckpt.formats.discovery import MEGATRON
from layerzero_ckpt.formats.export_plan import ExportOptions
from layerzero_ckpt.formats.hf.translation import carried_config
from layerzero_ckpt.formats.registry import open_offline
from layerzero_ckpt.formats.sections import with_sections_for
from layerzero_ckpt.formats.training_state import StoredState
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.families.registry import family_of
from layerzero_ckpt.models.mapping import rope
from layerzero_ckpt.models.mapping.language import LanguageFamily
from layerzero_ckpt.models.megatron.arguments import has_trained, is_multimodal
from layerzero_ckpt.models.megatron.names import spellings
from layerzero_ckpt.models.megatron.vocabulary import is_vocabulary, real_vocabulary
from layerzero_ckpt.models.settings import converted, multimodal
from layerzero_ckpt.models.settings.changes import Change
from layerzero_ckpt.models.settings.configs import config_changes
from layerzero_ckpt.models.settings.flags import flag_changes
from layerzero_ckpt.models.wrapper_names import bare_name
from layerzero_ckpt.sharding.index import EMA, MODEL
from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.computed import computed
from layerzero_ckpt.tensors.lazy import LazyTensor

Weights = Mapping[str, LazyTensor]

_MOST_COLUMNS = 1 << 18  # a longer row, as of stacked experts, is computed in parts


class Averaging(NamedTuple):
    """What to average a conversion's source with.

    Attributes:
        others: The further checkpoints.
        shares: The weight of the source, and then that of each other one. They need not add up to 1.
    """

    others: Sequence[Location]
    shares: Sequence[float]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AveragedCheckpoint(Checkpoint):
    """The mean of several checkpoints. All that is no float tensor is the first one's, and there is no optimizer."""

    first: Checkpoint

    def stored_state(self, rank: int) -> StoredState:
        return self.first.stored_state(0).only("args", "hf_config", "model_files", "iteration", "checkpoint_version")

    @property
    def extra_state_names(self) -> Collection[str]:
        return self.first.extra_state_names

    def extra_state(self, names: Collection[str] | None = None) -> dict[str, Any]:
        return self.first.extra_state(names)

    def whole_on_every_tp_rank(self) -> set[str]:
        return self.first.whole_on_every_tp_rank()


def averaged(
    source: Checkpoint, averaging: Averaging, destination: Location, options: ExportOptions, remedies: Remedies
) -> Checkpoint:
    """Return the mean of a source and others, under the source's names. Nothing is read but to compare tied weights.

    Raises:
        UsageError: The shares or the options do not suit an average, or the output would replace a source.
        Mismatch: The sources are not all one whole model.
    """
    shares = _normalised(averaging.shares, 1 + len(averaging.others))
    if options.part not in (None, *WEIGHT_PARTS):
        raise UsageError(f"Only weights are averaged, and not {options.part}.", remedy="Leave out --part.")
    opened = [open_offline(other, None, "the folder of iteration {}").checkpoint for other in averaging.others]
    for other in opened:
        if f"{other.location.identity()}/".startswith(f"{destination.identity()}/"):
            raise UsageError(f"Writing to {destination} would overwrite {other.location}, which is averaged.")
    first, *others = (_prepared(checkpoint, options, remedies) for checkpoint in (source, *opened))
    for other in others:
        _require_same_settings(first, other)

    first = min(_views_of(first), key=lambda view: sum(_count_unmatched(view, other) for other in others))
    mean = _mean_checkpoint(first, others, shares, options.part or MODEL)
    own_names = first.under_own_names
    if own_names and not any(_count_unmatched(own_names, other) for other in others):
        mean = dataclasses.replace(mean, under_own_names=_mean_checkpoint(own_names, others, shares, MODEL))
    return mean


def _normalised(shares: Sequence[float], count: int) -> list[float]:
    if len(shares) != count:
        raise UsageError(f"There are {count} checkpoints to average, and {len(shares)} weights.")
    if not all(math.isfinite(share) and share >= 0 for share in shares) or not sum(shares):
        raise UsageError("The weights of an average must be numbers of at least 0, and not all 0.")
    return [share / math.fsum(shares) for share in shares]


def _prepared(checkpoint: Checkpoint, options: ExportOptions, remedies: Remedies) -> Checkpoint:
    """Return a source as one whole model, with its fused tensors in the order that they have at TP 1."""
    if checkpoint.has_adapters:
        raise Mismatch(
            f"{checkpoint.location} has adapters, and the mean of their factors is not that of the models.",
            remedy="Merge each source first, with --to hf or --to megatron, and average those.",
        )
    whole = require_complete(checkpoint, TARGETS[MEGATRON], options, remedies)
    arranged = with_sections_for(whole)
    layout = arranged.metadata.layout
    if arranged is whole or layout is None:
        return whole
    metadata = dataclasses.replace(arranged.metadata, layout=dataclasses.replace(layout, tp=1))
    return dataclasses.replace(arranged, metadata=metadata)


def _require_same_settings(first: Checkpoint, other: Checkpoint) -> None:
    changes = _changed_settings(first, other)
    if changes:
        raise Mismatch(
            f"{first.location} and {other.location} are not one model: they differ in "
            f"{format_list(dict.fromkeys(change.name for change in changes))}.",
            remedy="Average only checkpoints that were trained with the same settings.",
        )


def _changed_settings(first: Checkpoint, other: Checkpoint) -> list[Change]:
    """Compare what both sources record: the arguments of their runs, or else their configs."""
    one, two = (vars(each.args) if each.args else {} for each in (first, other))
    if is_multimodal(one) and is_multimodal(two):
        sections = [multimodal.recorded_sections(args) for args in (one, two)]
        return multimodal.section_changes(sections[0], sections[1], is_same_run=False) if all(sections) else []
    if has_trained(one) and has_trained(two):
        return flag_changes(one, two if one.get(rope.RECORD) else {**two, rope.RECORD: None})
    for args, counterpart in ((one, other), (two, first)):
        config = carried_config(counterpart)
        family = family_of(config)
        if has_trained(args) and not is_multimodal(args) and isinstance(family, LanguageFamily):
            return converted.changes_from_config(family, family.complete(config), args)
    return config_changes(carried_config(first), carried_config(other))


def _views_of(checkpoint: Checkpoint) -> list[Checkpoint]:
    """List a checkpoint under each set of names that it has. A Hugging Face folder has Megatron's, and its own."""
    return [checkpoint, checkpoint.under_own_names] if checkpoint.under_own_names else [checkpoint]


def _count_unmatched(first: Checkpoint, other: Checkpoint) -> int:
    return min(_count_missing(view, first.tensors[MODEL]) for view in _views_of(other))


def _count_missing(checkpoint: Checkpoint, weights: Weights) -> int:
    return sum(_name_in(checkpoint, name) is None for name in weights)


def _name_in(checkpoint: Checkpoint, name: str) -> str | None:
    """Find the name that another source has for a tensor, under other wrappers or the other kind of layers."""
    if name in checkpoint.tensors[MODEL]:
        return name
    bare = bare_name(name)
    for spelling in (bare, *spellings(bare)):
        found = checkpoint.by_bare_name.get(spelling, [])
        if len(found) == 1:
            return found[0]
    return None


def _mean_checkpoint(first: Checkpoint, others: Sequence[Checkpoint], shares: Sequence[float], part: str) -> Checkpoint:
    own = first.state_dict(part)
    counterparts = [_counterparts(first, own, other, part) for other in others]
    means: dict[tuple[int, ...], LazyTensor] = {}  # so that tied weights stay one tensor
    weights = {}
    for name, tensor in own.items():
        terms = [tensor, *(of_other[name] for of_other in counterparts)]
        key = tuple(map(id, terms))
        if key not in means:
            means[key] = _mean(name, terms, shares) if tensor.dtype.is_floating_point and tensor.numel else tensor
        weights[name] = means[key]
    metadata = dataclasses.replace(
        first.metadata, has_optimizer=False, optimizer_unavailable_reason=None, ema_in_optimizer=None
    )
    return AveragedCheckpoint(
        location=first.location,
        format=first.format,
        tensors={MODEL: weights, EMA: weights} if part == EMA else {MODEL: weights},
        metadata=metadata,
        buffers=first.buffers,
        caveats=Caveats(left_out=first.caveats.left_out),
        was_packed=first.was_packed,
        first=first,
    )


def _counterparts(first: Checkpoint, own: Weights, other: Checkpoint, part: str) -> dict[str, LazyTensor]:
    """Return another source's tensor for each of the first one's, in its shape."""
    view = min(_views_of(other), key=lambda view: _count_missing(view, own))
    theirs = view.state_dict(part)
    found = {name: theirs[match] for name in own if (match := _name_in(view, name)) in theirs}
    by_own_tensor = {id(own[name]): tensor for name, tensor in found.items()}
    for name, tensor in own.items():  # a tied weight may be stored under one of its names only
        if name not in found and id(tensor) in by_own_tensor:
            found[name] = by_own_tensor[id(tensor)]

    used = set(map(id, found.values()))
    problems = [f"{name} is only in {first.location}" for name in own if name not in found]
    problems += [f"{name} is only in {other.location}" for name, tensor in theirs.items() if id(tensor) not in used]
    padded: dict[int, LazyTensor] = {}
    for name, tensor in found.items():
        shape = own[name].shape
        if tensor.shape != shape and _differs_in_padding(name, shape, tensor.shape, first, other):
            found[name] = padded.setdefault(id(tensor), tensor.with_rows(shape[0]))
        elif tensor.shape != shape:
            problems.append(f"{name} has the shapes {list(shape)} and {list(tensor.shape)}")
    if problems:
        raise Mismatch(
            f"{first.location} and {other.location} are not one model: {format_list(problems, 4)}.",
            remedy="Average only checkpoints of one model.",
        )
    return found


def _differs_in_padding(
    name: str, shape: Sequence[int], other_shape: Sequence[int], first: Checkpoint, other: Checkpoint
) -> bool:
    if not is_vocabulary(name) or shape[1:] != other_shape[1:]:
        return False
    tokens = set()
    for checkpoint, rows in ((first, shape[0]), (other, other_shape[0])):
        tokens.add(real_vocabulary(checkpoint.args) or rows)
    return len(tokens) == 1


def _mean(name: str, terms: Sequence[LazyTensor], shares: Sequence[float]) -> LazyTensor:
    """Return the weighted mean, which is summed in float64 and rounded once, to at least float32."""
    shape = terms[0].shape
    dtype = torch.float64 if any(term.dtype == torch.float64 for term in terms) else torch.float32
    columns = math.prod(shape[1:]) if len(shape) > 1 and math.prod(shape[1:]) <= _MOST_COLUMNS else 1

    def rows(start: int, count: int) -> torch.Tensor:
        shard = Shard.whole(shape).narrow(start * columns, (start + count) * columns)
        total = torch.zeros(shard.numel, dtype=torch.float64, device="cpu")
        for term, share in zip(terms, shares):
            if share:
                (values,) = reader.slabs(name, term, shard.numel, shard=shard)
                total.add_(values, alpha=share)
        return total.view(count, columns).to(dtype)

    return computed(name, dtype, (terms[0].numel // columns, columns), rows).reshaped(shape)
