"""One pipeline stage's whole tensors, from the slices in its tensor- and expert-parallel ranks' files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from layerzero_ckpt.errors import CorruptCheckpoint, Mismatch, Unsupported
from layerzero_ckpt.formats.megatron.files import MegatronFiles
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.extra_state import EXTRA_STATE
from layerzero_ckpt.models.families.registry import family_with_cuts
from layerzero_ckpt.models.mapping.cuts import split_of
from layerzero_ckpt.models.megatron import experts, packed_experts
from layerzero_ckpt.models.megatron.expert_layout import ExpertShare
from layerzero_ckpt.models.megatron.packed_experts import PackedName, split_packed
from layerzero_ckpt.sharding.boxes import Shape
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.lazy import LazyTensor

_TP_COPIES_DIFFER = "differs between tensor-parallel ranks"
_EP_COPIES_DIFFER = "differs between expert-parallel ranks"

StateDict = Mapping[str, Any]


class Stage(NamedTuple):
    """A model chunk in the files: its pipeline rank, and the key of its state dict in that rank's files."""

    pp_rank: int
    key: str


class Joined(NamedTuple):
    """Whole tensors by name, and for those whose copies are not equal, between which ranks they differ."""

    tensors: dict[str, LazyTensor]
    diverged: dict[str, str]


def first_state_dict(files: MegatronFiles, stage: Stage) -> StateDict:
    """Return a stage's state dict on its first rank. Its other ranks have the same names."""
    state_dict: StateDict = files.dense_document(0, stage.pp_rank)[stage.key]
    return state_dict


def join_stage(files: MegatronFiles, stage: Stage) -> Joined:
    """Put a stage's tensors together. They keep its own layer numbers, and get the whole model's expert numbers.

    Raises:
        CorruptCheckpoint: A file is missing, or the slices do not fit together.
        Unsupported: The files do not tell how a tensor was cut.
    """
    tp_ranks = range(files.sizes["tp"])
    state_dicts = [_unpacked(files, files.dense_document(tp_rank, stage.pp_rank)[stage.key]) for tp_rank in tp_ranks]
    tensors, diverged = _join_slices(files.folder, state_dicts, of_experts=False)
    diverged.update(dict.fromkeys(_differing_between_expert_ranks(files, stage), _EP_COPIES_DIFFER))

    names = state_dicts[0]
    unnumbered = [name for name in names if experts.is_unnumbered(name) or split_packed(name)]
    if unnumbered and files.sizes["tp"] * files.sizes["ep"] > 1:
        raise Unsupported(
            f"{files.folder}: {unnumbered[0]} packs several experts, and the files do not tell how many.",
            remedy="Save with --ckpt-format torch_dist, or with `import patches`.",
        )
    experts_per_group = experts.count_experts(names)
    if experts_per_group:
        for group in range(files.expert_layout.groups):
            joined = _join_experts(files, stage, group)
            first_expert = group * experts_per_group
            for name, tensor in joined.tensors.items():
                tensors[experts.shift_expert(name, first_expert)] = tensor
            for name, difference in joined.diverged.items():
                diverged[experts.shift_expert(name, first_expert)] = difference
    return Joined(tensors, diverged)


def has_packed_experts(files: MegatronFiles, stage: Stage) -> bool:
    """Return whether `join_stage` takes packed matrices of this stage apart."""
    return bool(_packed_shapes(files, first_state_dict(files, stage)))


def _packed_shapes(files: MegatronFiles, state_dict: StateDict) -> dict[PackedName, Shape]:
    weights = {name: value for name, value in state_dict.items() if _is_weight(name, value)}
    experts_per_group, rest = divmod(files.args.get("num_experts") or 0, files.expert_layout.groups)
    return {} if rest else packed_experts.stacked_shapes(weights, experts_per_group)


def _unpacked(files: MegatronFiles, state_dict: StateDict) -> StateDict:
    return packed_experts.unpack(state_dict, _packed_shapes(files, state_dict))


def _join_experts(files: MegatronFiles, stage: Stage, group: int) -> Joined:
    shares = (ExpertShare(group, slice_rank) for slice_rank in range(files.expert_layout.slices))
    state_dicts = [_unpacked(files, files.expert_document(share, stage.pp_rank)[stage.key]) for share in shares]
    return _join_slices(files.folder, state_dicts, of_experts=True)


def _differing_between_expert_ranks(files: MegatronFiles, stage: Stage) -> list[str]:
    """Find the experts' tensors without an expert number that differ between expert ranks.

    Only one expert rank's copy of those is read.
    """
    first, *others = (
        document[stage.key] for rank, document in files.documents.items() if rank.tp == 0 and rank.pp == stage.pp_rank
    )
    differing = []
    for name, value in first.items():
        if not _is_weight(name, value) or not experts.is_routed(name):
            continue
        if experts.split_expert(name) or experts.is_unnumbered(name) or split_packed(name):
            continue
        if not all(reader.equal(name, value, other[name]) for other in others):
            differing.append(name)
    return differing


def _join_slices(folder: Location, state_dicts: Sequence[StateDict], *, of_experts: bool) -> Joined:
    """Join the numbered experts' tensors, or all others, over the state dicts of the tensor-parallel ranks."""
    joined = Joined({}, {})
    without_rule = []
    slices_by_name = _slices_by_name(folder, state_dicts, of_experts=of_experts)
    family = family_with_cuts(slices_by_name) if len(state_dicts) > 1 else None
    for name, slices in slices_by_name.items():
        split = split_of(name, state_dicts[0], family)
        if split is not None and split.dim is not None:
            try:
                joined.tensors[name] = split.join(slices)
            except Mismatch as error:
                raise CorruptCheckpoint(f"{folder}: {name}: {error}.") from None
            continue
        joined.tensors[name] = slices[0]
        if all(reader.equal(name, slices[0], other) for other in slices[1:]):
            continue
        if split is None:
            without_rule.append(name)
        else:
            joined.diverged[name] = _TP_COPIES_DIFFER
    if without_rule:
        raise Unsupported(
            f"{folder}: the files do not say how these tensors were cut for tensor parallelism: "
            f"{format_list(without_rule)}.",
            remedy="Save with --ckpt-format torch_dist, or with `import patches`.",
        )
    return joined


def _slices_by_name(
    folder: Location, state_dicts: Sequence[StateDict], *, of_experts: bool
) -> dict[str, list[LazyTensor]]:
    slices_by_name: dict[str, list[LazyTensor]] = defaultdict(list)
    for state_dict in state_dicts:
        for name, value in state_dict.items():
            if _is_weight(name, value) and bool(experts.split_expert(name)) == of_experts:
                slices_by_name[name].append(value)
    uneven = []
    for name, slices in slices_by_name.items():
        shapes = {tensor.shape for tensor in slices}
        if len(slices) != len(state_dicts) or len(shapes) > 1:
            uneven.append(name)
    if uneven:
        raise CorruptCheckpoint(f"{folder}: the tensor-parallel ranks' files differ in {format_list(uneven)}.")
    return slices_by_name


def _is_weight(name: str, value: object) -> bool:
    return isinstance(value, LazyTensor) and not name.endswith(EXTRA_STATE)
