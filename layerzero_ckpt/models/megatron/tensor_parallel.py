"""How tensor parallelism cuts the tensors of Megatron's own modules, told from their names and shapes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from layerzero_ckpt.models.megatron.vocabulary import is_vocabulary
from layerzero_ckpt.tensors.lazy import LazyTensor, concatenate

FC1 = "linear_fc1"
GATED_SECTIONS = 2  # a gated linear_fc1 is [gate; up], and each rank has a slice of both


class HasShape(Protocol):
    """A tensor, or a record that describes one."""

    @property
    def shape(self) -> tuple[int, ...]: ...


class TensorParallelSplit(NamedTuple):
    """How one tensor is divided among the tensor-parallel ranks.

    Attributes:
        dim: The dimension that is cut. None if every rank has the whole tensor.
        sections: The tensor is this many sections along `dim`, and each rank has a slice of each.
    """

    dim: int | None
    sections: int = 1

    def slice(self, whole: LazyTensor, rank: int, size: int) -> LazyTensor:
        """The slice of a whole tensor that one of `size` ranks holds."""
        if self.dim is None or size == 1:
            return whole
        length = whole.shape[self.dim] // (size * self.sections)
        pieces = []
        for section in range(self.sections):
            start = (section * size + rank) * length
            pieces.append(whole.narrow(self.dim, start, length))
        return concatenate(pieces, self.dim)

    def join(self, slices: list[LazyTensor]) -> LazyTensor:
        """The whole tensor from all ranks' slices. Raises `Mismatch` if they do not fit together."""
        if self.dim is None or len(slices) == 1:
            return slices[0]
        length = slices[0].shape[self.dim] // self.sections
        if self.sections == 1:
            return concatenate(slices, self.dim)
        pieces: list[LazyTensor] = []
        for section in range(self.sections):
            pieces += [tensor.narrow(self.dim, section * length, length) for tensor in slices]
        return concatenate(pieces, self.dim)


REPLICATED = TensorParallelSplit(None)
BY_ROWS = TensorParallelSplit(0)
BY_COLUMNS = TensorParallelSplit(1)
GATED = TensorParallelSplit(0, GATED_SECTIONS)

# By the end of the name. A number at the very end is a grouped expert's.
_SPLITS = {
    re.compile(r"attention\.linear_(qkv|q|kv|q_proj|q_up_proj|kv_up_proj)\.(weight|bias)$"): BY_ROWS,
    re.compile(r"core_attention\.softmax_offset$"): BY_ROWS,
    re.compile(r"(attention\.linear_proj|linear_fc2)\.weight[0-9]*$"): BY_COLUMNS,
    re.compile(r"(attention\.linear_proj|linear_fc2)\.bias[0-9]*$"): REPLICATED,
    re.compile(r"(layernorm\.|\.layer_norm_)(weight|bias)$"): REPLICATED,
    re.compile(r"embedding\.(position|tokentype)_embeddings\.weight$"): REPLICATED,
    re.compile(r"mlp\.(router\.\w+|shared_experts\.gate_weight)$"): REPLICATED,
}
_FC1_TENSOR = re.compile(rf"(?P<mlp>.*){FC1}\.(?:weight|bias)(?P<expert>[0-9]*)")


def split_of(name: str, tensors: Mapping[str, HasShape]) -> TensorParallelSplit | None:
    """Tell how Megatron cuts a tensor.

    Args:
        name: One of `tensors`.
        tensors: The model's whole tensors, or one rank's slices.

    Returns:
        The split, or None if the name and the shapes do not tell.
    """
    if is_vocabulary(name):
        return BY_ROWS
    fc1 = _FC1_TENSOR.fullmatch(name)
    if fc1:
        fc2_weight = tensors.get(f"{fc1['mlp']}linear_fc2.weight{fc1['expert']}")
        return _fc1_split(tensors[name], fc2_weight)
    for pattern, split in _SPLITS.items():
        if pattern.search(name):
            is_matrix = len(tensors[name].shape) == 2
            return split if is_matrix or split != BY_COLUMNS else None
    return None


def _fc1_split(fc1: HasShape, fc2_weight: HasShape | None) -> TensorParallelSplit | None:
    """No mark says that a linear_fc1 is gated, but it then gives twice as many values as linear_fc2 takes."""
    if fc2_weight is None or len(fc2_weight.shape) != 2 or not fc1.shape:
        return None
    outputs = fc1.shape[0]
    inputs = fc2_weight.shape[1]
    if outputs == GATED_SECTIONS * inputs:
        return GATED
    if outputs == inputs:
        return BY_ROWS
    return None
