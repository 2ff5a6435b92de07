"""Invertible rearrangements between the Hugging Face tensors and Megatron's. None of them reads any data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.tensors.lazy import LazyTensor, concatenate

Config = Mapping[str, Any]  # the settings in a config.json


class TensorNames(NamedTuple):
    """The name of one of Megatron's tensors, and the names of the Hugging Face tensors that it is made of."""

    megatron: str
    hf: tuple[str, ...]


class AttentionHeads(NamedTuple):
    """The heads of a layer's attention.

    Attributes:
        queries: The number of query heads.
        groups: The number of key heads, which is also that of value heads.
        size: The size of one head.
    """

    queries: int
    groups: int
    size: int


class Operation(Protocol):
    """One step from the Hugging Face tensors to Megatron's. Both methods raise `Mismatch` if a shape does not fit."""

    def to_megatron(self, parts: list[LazyTensor], names: TensorNames, config: Config) -> list[LazyTensor]:
        """Take the step. After a rule's last step, one tensor is left."""

    def to_hf(self, parts: list[LazyTensor], names: TensorNames, config: Config) -> list[LazyTensor]:
        """Undo `to_megatron`."""


@dataclass(frozen=True)
class Transpose:
    """transformers stores the weight as [inputs, outputs]. A bias stays as it is."""

    def to_megatron(self, parts: list[LazyTensor], names: TensorNames, config: Config) -> list[LazyTensor]:
        return [part.transposed() for part in parts]

    def to_hf(self, parts: list[LazyTensor], names: TensorNames, config: Config) -> list[LazyTensor]:
        return [part.transposed() for part in parts]


@dataclass(frozen=True)
class Concatenate:
    """Megatron has tensors of one shape, such as a gate and an up projection, one below the other."""

    def to_megatron(self, parts: list[LazyTensor], names: TensorNames, config: Config) -> list[LazyTensor]:
        if len({part.shape for part in parts}) > 1:
            raise Mismatch(f"{format_list(names.hf)} differ in shape.")
        return [concatenate(parts)]

    def to_hf(self, parts: list[LazyTensor], names: TensorNames, config: Config) -> list[LazyTensor]:
        (whole,) = parts
        count = len(names.hf)
        rows = whole.shape[0] // count
        return _split_rows(names.megatron, whole, [rows] * count)


@dataclass(frozen=True)
class SideBySide:
    """Megatron has matrices of one shape beside one another, so that one layer takes all their inputs."""

    def to_megatron(self, parts: list[LazyTensor], names: TensorNames, config: Config) -> list[LazyTensor]:
        (whole,) = Concatenate().to_megatron([part.transposed() for part in parts], names, config)
        return [whole.transposed()]

    def to_hf(self, parts: list[LazyTensor], names: TensorNames, config: Config) -> list[LazyTensor]:
        (whole,) = parts
        return [part.transposed() for part in Concatenate().to_hf([whole.transposed()], names, config)]


@dataclass(frozen=True)
class ConcatenateUnequal:
    """Megatron has tensors with different numbers of rows one below the other.

    Attributes:
        rows_of: Gives the rows of each in a model with this config.
    """

    rows_of: Callable[[Config], Sequence[int]]

    def to_megatron(self, parts: list[LazyTensor], names: TensorNames, config: Config) -> list[LazyTensor]:
        checked = zip(names.hf, parts, self.rows_of(config))
        return [concatenate([piece for name, part, rows in checked for piece in _split_rows(name, part, [rows])])]

    def to_hf(self, parts: list[LazyTensor], names: TensorNames, config: Config) -> list[LazyTensor]:
        (whole,) = parts
        return _split_rows(names.megatron, whole, self.rows_of(config))


@dataclass(frozen=True)
class Reorder:
    """Megatron has the same blocks of rows in another order, such as a shift and a scale. All blocks have one size.

    Attributes:
        order: For each of Megatron's blocks, its number among those of the Hugging Face tensors, one below the other.
    """

    order: tuple[int, ...]

    def to_megatron(self, parts: list[LazyTensor], names: TensorNames, config: Config) -> list[LazyTensor]:
        (whole,) = Concatenate().to_megatron(parts, names, config)
        blocks = self._blocks(names.hf[0], whole)
        return [concatenate([blocks[number] for number in self.order])]

    def to_hf(self, parts: list[LazyTensor], names: TensorNames, config: Config) -> list[LazyTensor]:
        (whole,) = parts
        by_number = dict(zip(self.order, self._blocks(names.megatron, whole)))
        restored = concatenate([by_number[number] for number in sorted(by_number)])
        return Concatenate().to_hf([restored], names, config)

    def _blocks(self, name: str, whole: LazyTensor) -> list[LazyTensor]:
        count = len(self.order)
        return _split_rows(name, whole, [whole.shape[0] // count] * count)


@dataclass(frozen=True)
class InterleaveQKV:
    """Megatron has, for each query group in turn, its query heads, its key head and its value head.

    transformers has the queries, the keys and the values in three tensors, or one below the other in a single one.

    Attributes:
        heads_of: Gives the heads of a model with this config.
    """

    heads_of: Callable[[Config], AttentionHeads]

    def to_megatron(self, parts: list[LazyTensor], names: TensorNames, config: Config) -> list[LazyTensor]:
        heads = self.heads_of(config)
        group_rows = _rows_in_group(heads)
        if len(parts) == 1:
            parts = _split_rows(names.hf[0], parts[0], [heads.groups * rows for rows in group_rows])
        queries, keys, values = (
            _split_rows(names.megatron, part, [rows] * heads.groups) for part, rows in zip(parts, group_rows)
        )
        pieces: list[LazyTensor] = []
        for group in zip(queries, keys, values):
            pieces += group
        return [concatenate(pieces)]

    def to_hf(self, parts: list[LazyTensor], names: TensorNames, config: Config) -> list[LazyTensor]:
        (whole,) = parts
        heads = self.heads_of(config)
        pieces = _split_rows(names.megatron, whole, _rows_in_group(heads) * heads.groups)
        queries = concatenate(pieces[0::3])
        keys = concatenate(pieces[1::3])
        values = concatenate(pieces[2::3])
        if len(names.hf) == 1:
            return [concatenate([queries, keys, values])]
        return [queries, keys, values]


def _rows_in_group(heads: AttentionHeads) -> list[int]:
    """Return the rows of one group's queries, of its key and of its value."""
    queries_in_group = heads.queries // heads.groups
    return [queries_in_group * heads.size, heads.size, heads.size]


def _split_rows(name: str, tensor: LazyTensor, row_counts: Sequence[int]) -> list[LazyTensor]:
    total = sum(row_counts)
    if tensor.shape[:1] != (total,):
        raise Mismatch(f"{name} has the shape {list(tensor.shape)}, but the model's settings call for {total} rows.")
    pieces = []
    start = 0
    for count in row_counts:
        pieces.append(tensor.narrow(0, start, count))
        start += count
    return pieces
