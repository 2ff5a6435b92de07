"""A checkpoint's experts in the other form: separate where they were stored packed, or packed as a job has them.

Nothing is read or copied. The new tensors are views of the stored ones.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.models.megatron import packed_experts
from layerzero_ckpt.models.megatron.experts import count_experts
from layerzero_ckpt.models.megatron.packed_experts import PackedName, split_packed
from layerzero_ckpt.models.wrapper_names import bare_name
from layerzero_ckpt.sharding.boxes import Shape
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.lazy import LazyTensor

Part = Mapping[str, LazyTensor]


class ExpertForms(NamedTuple):
    """How a model keeps its experts.

    Attributes:
        packed: The shape of each packed matrix, by its name without wrappers.
        per_layer: The number of experts in a layer. 0 if its tensors do not tell.
    """

    packed: Mapping[str, Shape]
    per_layer: int

    @classmethod
    def of(cls, shapes: Mapping[str, Shape]) -> ExpertForms:
        """Return the expert forms of a model whose whole tensors have these names and shapes."""
        packed_shapes = {}
        count = count_experts(shapes)
        for name, shape in shapes.items():
            packed = split_packed(name)
            if packed:
                packed_shapes[bare_name(name)] = shape
                count = max(count, shape[0] if packed.matrix.is_stacked(shape) else 0)
        return cls(packed_shapes, count)

    @classmethod
    def merged(cls, by_rank: Sequence[ExpertForms]) -> ExpertForms:
        """Return the whole model's expert forms, from those of each rank's tensors."""
        packed = {name: shape for forms in by_rank for name, shape in forms.packed.items()}
        return cls(packed, max(forms.per_layer for forms in by_rank))


def with_separate_experts(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with a weight for each expert, under the names that sequential experts have."""
    return in_forms(checkpoint, ExpertForms({}, 0))


def with_packed_experts(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with its separate experts in the matrices that a single rank's grouped GEMM has."""
    groups = packed_experts.group_by_matrix(checkpoint.tensors[MODEL])
    origins = {packed.name: tuple(names) for packed, names in groups.items()}
    return rearranged(checkpoint, packed_experts.pack, origins) if groups else checkpoint


def in_forms(checkpoint: Checkpoint, wanted: ExpertForms) -> Checkpoint:
    """Return the checkpoint with the experts packed that a model has packed, and all others separate.

    Raises:
        Mismatch: Stored experts are not alike, or the model has one tensor for some that differ.
    """
    return _packed(_unpacked(checkpoint, wanted), wanted)


def _unpacked(checkpoint: Checkpoint, wanted: ExpertForms) -> Checkpoint:
    """Return the checkpoint with packed matrices taken apart into experts.

    Matrices that are stored just as they are wanted stay, so that each rank can get its own copy.
    """
    weights = checkpoint.tensors[MODEL]
    matrices = {name: tensor for name, tensor in weights.items() if split_packed(name)}
    others = {name for name, tensor in matrices.items() if wanted.packed.get(bare_name(name)) != tensor.shape}
    if not others:
        return checkpoint
    count = wanted.per_layer or getattr(checkpoint.args, "num_experts", None)
    shapes = packed_experts.stacked_shapes(matrices, count)
    layers = {packed.layer for packed in shapes if packed.name in others}
    shapes = {packed: shape for packed, shape in shapes.items() if packed.layer in layers}
    if not shapes:
        return checkpoint
    origins = {}
    for packed, names in packed_experts.names_unpacked(shapes).items():
        origins.update(dict.fromkeys(names, (packed.name,)))
    unpacked = rearranged(checkpoint, lambda part: packed_experts.unpack(part, shapes), origins)
    return dataclasses.replace(unpacked, was_packed=True)


def _packed(checkpoint: Checkpoint, wanted: ExpertForms) -> Checkpoint:
    if not wanted.packed:
        return checkpoint
    groups = packed_experts.group_by_matrix(checkpoint.tensors[MODEL])
    groups = {packed: names for packed, names in groups.items() if bare_name(packed.name) in wanted.packed}
    if not groups:
        return checkpoint

    def pack(part: Part) -> Part:
        tensors = dict(part)
        complete = {packed: names for packed, names in groups.items() if all(name in part for name in names)}
        in_megatrons_shapes = {}
        for packed, names in complete.items():
            weights = {name: tensors.pop(name) for name in names}
            shape = wanted.packed[bare_name(packed.name)]
            if packed.matrix.is_stacked(shape):
                tensors[packed.name] = _stack(checkpoint, packed, weights, shape, wanted.per_layer)
            else:  # as a model outside Megatron's training loop has them
                in_megatrons_shapes.update(weights)
        return tensors | packed_experts.pack(in_megatrons_shapes)

    return rearranged(checkpoint, pack, {packed.name: tuple(names) for packed, names in groups.items()})


def _stack(checkpoint: Checkpoint, packed: PackedName, weights: Part, shape: Shape, experts: int) -> LazyTensor:
    """Return the stacked tensor of one packed matrix.

    A matrix that the job's expert ranks share is shorter than its layer, and the stored weights must repeat.
    """
    names = list(weights)
    kept = shape[0] if len(names) == experts else len(names)
    for number, name in enumerate(names[kept:], start=kept):
        twin = names[number % kept]
        if weights[name] is not weights[twin] and not reader.equal(name, weights[name], weights[twin]):
            raise Mismatch(
                f"{checkpoint.location} has different values in {twin} and {name}, but this job has one tensor for "
                f"both: it does not mark {packed.attribute} as expert-parallel.",
                remedy="Use the expert-parallel size of the save, or leave out --use-distributed-optimizer.",
            )
    return packed.matrix.stack_of([weights[name] for name in names[:kept]], packed.matrix.sections_in(shape))


def rearranged(
    checkpoint: Checkpoint, rearrange: Callable[[Part], Part], origins: Mapping[str, tuple[str, ...]]
) -> Checkpoint:
    """Return the checkpoint with each part rearranged. `origins` has, for each new name, those that it is made of."""
    replaced = {name for names in origins.values() for name in names}
    diverged = {}
    for part, differences in checkpoint.caveats.diverged.items():
        diverged[part] = {name: text for name, text in differences.items() if name not in replaced}
        for name, sources in origins.items():
            diverged[part].update((name, differences[source]) for source in sources if source in differences)

    views = {name: stored for name, stored in checkpoint.views.items() if name not in replaced}
    for name, sources in origins.items():
        stored_names = (stored for source in sources for stored in checkpoint.views.get(source, (source,)))
        views[name] = tuple(dict.fromkeys(stored_names))
    return dataclasses.replace(
        checkpoint,
        tensors={name: rearrange(part) for name, part in checkpoint.tensors.items()},
        caveats=dataclasses.replace(checkpoint.caveats, diverged=diverged),
        views=views,
        as_stored=checkpoint.as_stored or checkpoint,
    )
