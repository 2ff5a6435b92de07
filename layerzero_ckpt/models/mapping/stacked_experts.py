"""Experts that transformers' files have in one tensor for a layer, as [experts, inputs, outputs]."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.models.mapping.operations import Config, TensorNames
from layerzero_ckpt.tensors.lazy import LazyTensor, concatenate, stack

_MARK = "#"
EXPERT_PIECE = _MARK + "{expert}"  # after the name of a stack, a rule's way to name one expert's matrix in it

StackShape = tuple[int, int, int]


@dataclass(frozen=True)
class StackedExperts:
    """The stacks of one family.

    Attributes:
        shapes_of: Gives, by the end of a stack's name, its shape in a model with this config.
    """

    shapes_of: Callable[[Config], Mapping[str, StackShape]]

    def shape_of(self, name: str, config: Config) -> StackShape | None:
        """Return the shape of the stack of this name, or None for another tensor."""
        return next((shape for ending, shape in self.shapes_of(config).items() if name.endswith(ending)), None)

    def matrices(self, name: str, tensor: LazyTensor, config: Config) -> list[LazyTensor]:
        """Return each expert's matrix, as [inputs, outputs]. transformers 5 saves them the other way round."""
        shape = self.shape_of(name, config)
        assert shape is not None
        experts, inputs, outputs = shape
        if tensor.shape == shape:
            return [tensor.select(expert) for expert in range(experts)]
        if tensor.shape == (experts, outputs, inputs):
            return [tensor.select(expert).transposed() for expert in range(experts)]
        raise _other_shape(name, tensor, shape)

    def unstacked(self, tensors: Mapping[str, LazyTensor], config: Config) -> dict[str, LazyTensor]:
        """Return a model with each expert's matrices under names of their own."""
        separate = {}
        for name, tensor in tensors.items():
            if self.shape_of(name, config) is None:
                separate[name] = tensor
                continue
            for expert, matrix in enumerate(self.matrices(name, tensor, config)):
                separate[name + EXPERT_PIECE.format(expert=expert)] = matrix
        return separate

    def restacked(self, tensors: Mapping[str, LazyTensor], config: Config) -> dict[str, LazyTensor]:
        """Undo `unstacked`. The experts come in the order of their numbers."""
        matrices = defaultdict(list)
        for name, tensor in tensors.items():
            if _MARK in name:
                matrices[name.partition(_MARK)[0]].append(tensor)
        model = {name: tensor for name, tensor in tensors.items() if _MARK not in name}
        for name, parts in matrices.items():
            model[name] = stack(parts)
            if model[name].shape != self.shape_of(name, config):
                raise _other_shape(name, model[name], self.shape_of(name, config))
        return model

    def is_ambiguous(self, config: Config) -> bool:
        """Return whether some matrices are square.

        Only the shape tells transformers 5 which way round a file has them.
        """
        return any(inputs == outputs for _, inputs, outputs in self.shapes_of(config).values())

    def with_inputs_first(self, tensors: Mapping[str, LazyTensor], config: Config) -> dict[str, LazyTensor]:
        """Turn a file's square matrices round if its other stacks show that transformers 5 has saved it."""
        for name, tensor in tensors.items():
            shape = self.shape_of(name, config)
            if shape and tensor.shape != shape and tensor.shape == (shape[0], shape[2], shape[1]):
                return self.transposed(tensors, config)
        return dict(tensors)

    def transposed(self, tensors: Mapping[str, LazyTensor], config: Config) -> dict[str, LazyTensor]:
        """Transpose each expert's matrices in a model."""
        turned = dict(tensors)
        for name, tensor in tensors.items():
            if self.shape_of(name, config) and len(tensor.shape) == 3:
                turned[name] = stack([tensor.select(expert).transposed() for expert in range(tensor.shape[0])])
        return turned


@dataclass(frozen=True)
class JoinExperts:
    """The operation for a stack that Megatron's side has as one matrix, with the experts one below the other."""

    stacks: StackedExperts

    def to_megatron(self, parts: list[LazyTensor], names: TensorNames, config: Config) -> list[LazyTensor]:
        (whole,) = parts
        return [concatenate(self.stacks.matrices(names.hf[0], whole, config))]

    def to_hf(self, parts: list[LazyTensor], names: TensorNames, config: Config) -> list[LazyTensor]:
        (whole,) = parts
        shape = self.stacks.shape_of(names.hf[0], config)
        assert shape is not None
        experts, inputs, outputs = shape
        if whole.shape != (experts * inputs, outputs):
            raise _other_shape(names.megatron, whole, (experts * inputs, outputs))
        return [stack([whole.narrow(0, expert * inputs, inputs) for expert in range(experts)])]


def _other_shape(name: str, tensor: LazyTensor, expected: tuple[int, ...] | None) -> Mismatch:
    return Mismatch(f"{name} has the shape {list(tensor.shape)}, but the settings call for {list(expected or ())}.")
