"""The matrices of the legacy grouped GEMM, each of which holds all of a rank's experts.

Megatron gives such a matrix two dimensions, but its memory is one transposed weight after another. We store it in the
shape that says so, where each rank's share is one box:

    weight1  [experts, inputs, sections, outputs of a section]   the sections are gate and up, or there is one
    weight2  [experts, inputs, outputs]

MindSpeed-LLM packs the adapters of LoRA in the same way.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from layerzero_ckpt.models.megatron.experts import convert_expert_name, split_expert
from layerzero_ckpt.models.megatron.tensor_parallel import GATED_SECTIONS, HasShape
from layerzero_ckpt.models.wrapper_names import bare_name
from layerzero_ckpt.sharding.boxes import Shape
from layerzero_ckpt.tensors.lazy import LazyTensor, concatenate, stack

_INPUTS = 1
_SECTIONS = 2
_OUTPUTS_OF_SECTION = 3


class Matrix(NamedTuple):
    """One kind of packed matrix.

    Attributes:
        in_expert: The name that one expert's weight has inside a sequential expert.
        grows_along: Which of Megatron's two dimensions counts the experts too.
        cut_dim: The stacked dimension that expert tensor parallelism cuts, if any.
    """

    in_expert: str
    grows_along: int
    cut_dim: int | None

    @property
    def has_sections(self) -> bool:
        """Return whether the matrix's outputs are those of linear_fc1."""
        return self.cut_dim == _OUTPUTS_OF_SECTION

    def stacked_shape(self, shape: Shape, experts: int, sections: int) -> Shape | None:
        """Return the stacked shape of a matrix that Megatron gives this shape.

        Return None if it cannot hold that many experts.
        """
        sections = sections if self.has_sections else 1
        if len(shape) != 2 or experts < 1 or shape[self.grows_along] % (experts * sections):
            return None
        sizes = list(shape)
        sizes[self.grows_along] //= experts * sections
        inputs, outputs = sizes
        return (experts, inputs, sections, outputs) if self.has_sections else (experts, inputs, outputs)

    def is_stacked(self, shape: Shape) -> bool:
        """Return whether this is a stacked shape, and not Megatron's."""
        return len(shape) == (4 if self.has_sections else 3)

    def sections_in(self, stacked_shape: Shape) -> int:
        """Return the number of sections that a stacked shape has."""
        return stacked_shape[_SECTIONS] if self.has_sections else 1

    def in_megatrons_shape(self, stacked: LazyTensor) -> LazyTensor:
        """Return a stacked tensor with the two dimensions that the live model gives it."""
        if self.grows_along == 1:
            inputs = stacked.shape[_INPUTS]
            return stacked.reshaped((inputs, stacked.numel // inputs))
        outputs = stacked.shape[-1]
        return stacked.reshaped((stacked.numel // outputs, outputs))

    def weights_in(self, stacked: LazyTensor) -> list[LazyTensor]:
        """Return each expert's weight, as a sequential expert has it."""
        packed = [stacked.select(number) for number in range(stacked.shape[0])]
        if not self.has_sections:
            return [expert.transposed() for expert in packed]
        sections = range(self.sections_in(stacked.shape))
        weights = []
        for expert in packed:
            weights.append(concatenate([expert.select(section, dim=1).transposed() for section in sections]))
        return weights

    def stack_of(self, weights: Sequence[LazyTensor], sections: int) -> LazyTensor:
        """Return the stacked tensor of these experts' weights. Raises `Mismatch` if they are not all alike."""
        if not self.has_sections:
            return stack([weight.transposed() for weight in weights])
        packed = []
        for weight in weights:
            rows = weight.shape[0] // sections
            parts = [weight.narrow(0, section * rows, rows).transposed() for section in range(sections)]
            packed.append(stack(parts, dim=1))
        return stack(packed)


_MATRICES = {
    "weight1": Matrix("linear_fc1.weight", 1, _OUTPUTS_OF_SECTION),
    "weight2": Matrix("linear_fc2.weight", 0, _INPUTS),
    "weight1_lora_a": Matrix("linear_fc1.lora_A.default.weight", 1, None),
    "weight1_lora_b": Matrix("linear_fc1.lora_B.default.weight", 1, _OUTPUTS_OF_SECTION),
    "weight2_lora_a": Matrix("linear_fc2.lora_A.default.weight", 0, _INPUTS),
    "weight2_lora_b": Matrix("linear_fc2.lora_B.default.weight", 0, None),
}
_BY_NAME_IN_EXPERT = {bare_name(matrix.in_expert): attribute for attribute, matrix in _MATRICES.items()}
# For each matrix with sections, the one that takes a section's outputs.
_FOLLOWED_BY = {"weight1": "weight2", "weight1_lora_b": "weight2_lora_a"}
_PACKED = re.compile(rf"(|.*\.)experts\.({'|'.join(_MATRICES)})")


class PackedName(NamedTuple):
    """The name of a packed matrix, taken apart. `layer` is the prefix of the module that has the experts."""

    layer: str
    attribute: str

    @property
    def name(self) -> str:
        """Return the name, put together again."""
        return f"{self.layer}experts.{self.attribute}"

    @property
    def matrix(self) -> Matrix:
        """Return the kind of the packed matrix."""
        return _MATRICES[self.attribute]

    @property
    def follower(self) -> PackedName | None:
        """Return the matrix whose inputs tell how many sections this one has, or None for one without sections."""
        attribute = _FOLLOWED_BY.get(self.attribute)
        return self._replace(attribute=attribute) if attribute else None

    def of_expert(self, number: int) -> str:
        """Return the name of one expert's weight."""
        return f"{self.layer}experts.local_experts.{number}.{self.matrix.in_expert}"


def split_packed(name: str) -> PackedName | None:
    """Return the name of a packed matrix in parts, or None for any other name."""
    match = _PACKED.fullmatch(name) if "experts.weight" in name else None
    return PackedName(match[1], match[2]) if match else None


def stacked_shapes(tensors: Mapping[str, HasShape], experts: int | None) -> dict[PackedName, Shape]:
    """Find the packed matrices. Another model's tensors may have such names, so the shapes must fit too.

    Args:
        tensors: A model's whole tensors, or one rank's. The matrices may be stacked, or have Megatron's shapes.
        experts: How many a matrix in Megatron's shape holds. Such matrices are not found without it.

    Returns:
        The stacked shape of each.
    """
    by_layer: dict[str, dict[PackedName, Shape]] = defaultdict(dict)
    for name, tensor in tensors.items():
        packed = split_packed(name)
        if packed:
            by_layer[packed.layer][packed] = tensor.shape
    found = {}
    for shapes in by_layer.values():
        sections = _count_sections(shapes)
        if sections is None:
            continue
        for packed, shape in shapes.items():
            is_stacked = packed.matrix.is_stacked(shape)
            stacked = shape if is_stacked else packed.matrix.stacked_shape(shape, experts or 0, sections)
            if stacked:
                found[packed] = stacked
    return found


def _count_sections(shapes: Mapping[PackedName, Shape]) -> int | None:
    """Count the sections of a packed matrix.

    No mark says that linear_fc1 is gated, but it then gives twice as many values as linear_fc2 takes.
    """
    for packed, shape in shapes.items():
        follower = shapes.get(packed.follower) if packed.follower else None
        if follower is None:
            continue
        for sections in (1, GATED_SECTIONS):
            if len(shape) == len(follower) == 2 and shape[1] == sections * follower[0]:
                return sections
            if len(follower) == 3 and shape == (follower[0], follower[2], sections, follower[1]):
                return sections
    return None


def group_by_matrix(names: Iterable[str]) -> dict[PackedName, list[str]]:
    """Group separate experts' weights by the matrix that they would make, in order. A matrix with a gap is left out."""
    numbered: dict[PackedName, dict[int, str]] = defaultdict(dict)
    for name in names:
        expert = split_expert(convert_expert_name(name, grouped=False))
        attribute = _BY_NAME_IN_EXPERT.get(bare_name(expert.tail.removeprefix("."))) if expert else None
        if expert and attribute:
            layer = expert.head.removesuffix("experts.local_experts.")
            numbered[PackedName(layer, attribute)][expert.number] = name
    groups = {}
    for packed, by_number in numbered.items():
        if max(by_number) == len(by_number) - 1:
            groups[packed] = [by_number[number] for number in range(len(by_number))]
    return groups


def unpack(tensors: Mapping[str, LazyTensor], shapes: Mapping[PackedName, Shape]) -> dict[str, LazyTensor]:
    """Return the tensors, with a weight for each expert in place of these matrices of `stacked_shapes`."""
    unpacked = dict(tensors)
    for packed, names in names_unpacked(shapes).items():
        if packed.name in tensors:
            weights = packed.matrix.weights_in(unpacked.pop(packed.name).reshaped(shapes[packed]))
            for number, name in enumerate(names):
                unpacked[name] = weights[number % len(weights)]
    return unpacked


def names_unpacked(shapes: Mapping[PackedName, Shape]) -> dict[PackedName, list[str]]:
    """Return the names of each matrix's weights.

    A matrix that expert ranks shared has fewer weights than its layer, and repeats them.
    """
    in_layer: dict[str, int] = defaultdict(int)
    for packed, shape in shapes.items():
        in_layer[packed.layer] = max(in_layer[packed.layer], shape[0])
    names = {}
    for packed in shapes:
        names[packed] = [packed.of_expert(number) for number in range(in_layer[packed.layer])]
    return names


def pack(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Return the tensors, with Megatron's packed matrices in place of the experts' weights.

    Raises:
        Mismatch: A layer's experts are not all alike.
    """
    groups = group_by_matrix(tensors)
    packed_tensors = dict(tensors)
    for packed, names in groups.items():
        weights = [packed_tensors.pop(name) for name in names]
        sections = 1
        if packed.follower in groups:
            follower = tensors[groups[packed.follower][0]]
            sections = GATED_SECTIONS if weights[0].shape[0] == GATED_SECTIONS * follower.shape[-1] else 1
        packed_tensors[packed.name] = packed.matrix.in_megatrons_shape(packed.matrix.stack_of(weights, sections))
    return packed_tensors
