"""Whole tensors that are still in their files, and views that rearrange them without reading."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from ..errors import Mismatch
from ..layout.boxes import Box, Shape, dense_strides
from ..layout.cuts import Cut
from .records import Record


class Extent(NamedTuple):
    """Elements of `dtype` in a record, from element `at` on. Without a record they are zeros."""

    record: Record | None
    at: int
    dtype: torch.dtype


class Stretch(NamedTuple):
    """Where a box of a tensor is stored."""

    box: Box
    extent: Extent
    strides: Shape

    def within(self, box: Box) -> Stretch:
        record, at, dtype = self.extent
        return Stretch(box, Extent(record, at + self.box.distance(box, self.strides), dtype), self.strides)


class Stored(ABC):
    __slots__ = ("dtype", "shape")

    def __init__(self, dtype: torch.dtype, shape: Sequence[int]) -> None:
        self.dtype, self.shape = dtype, tuple(shape)

    @abstractmethod
    def stretches(self, box: Box) -> Iterable[Stretch]:
        """Stretches that fill this box exactly once."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def narrow(self, dim: int, start: int, length: int) -> Stored:
        if not 0 <= start <= start + length <= self.shape[dim]:
            raise Mismatch(f"cannot take {start}..{start + length} along dimension {dim} of shape {list(self.shape)}")
        return self.part(Box.whole(self.shape).along(dim, start, length))

    def part(self, box: Box) -> Stored:
        return Mosaic(self.dtype, box.shape, [Tile(Box.whole(box.shape), self, box.offset)])

    def select(self, index: int) -> Stored:
        """Entry `index` along dimension 0, without that dimension."""
        return _Selected(self, index)

    def transposed(self) -> Stored:
        return _Transposed(self)

    def cast(self, dtype: torch.dtype) -> Stored:
        return self if dtype == self.dtype else Mosaic(dtype, self.shape, [Tile.at(self, (0,) * len(self.shape))])

    def with_rows(self, rows: int) -> Stored:
        """Cut to this many rows, or padded to it with zeros."""
        if rows <= self.shape[0]:
            return self if rows == self.shape[0] else self.narrow(0, 0, rows)
        return concatenate([self, zeros(self.dtype, (rows - self.shape[0], *self.shape[1:]))])


class Strided(Stored):
    """A tensor in one record."""

    __slots__ = ("extent", "strides")

    def __init__(self, extent: Extent, shape: Sequence[int], strides: Sequence[int] | None = None) -> None:
        super().__init__(extent.dtype, shape)
        self.extent, self.strides = extent, dense_strides(shape) if strides is None else tuple(strides)

    def stretches(self, box: Box) -> Iterable[Stretch]:
        return (Stretch(Box.whole(self.shape), self.extent, self.strides).within(box),) if box.numel else ()


class Sharded(Stored):
    """A tensor cut into shards. `find` gives a shard's place, and is asked only for those that are read."""

    __slots__ = ("cut", "find")

    def __init__(self, dtype: torch.dtype, cut: Cut, find: Callable[[int], Extent]) -> None:
        super().__init__(dtype, cut.shape)
        self.cut, self.find = cut, find

    def stretches(self, box: Box) -> Iterator[Stretch]:
        for overlap in self.cut.plan(box):
            record, at, dtype = self.find(overlap.shard)
            yield Stretch(overlap.box, Extent(record, at + overlap.at, dtype), overlap.strides)


class Tile(NamedTuple):
    """`box` of a mosaic is the box of the same size at `origin` in `source`."""

    box: Box
    source: Stored
    origin: Shape

    @classmethod
    def at(cls, source: Stored, offset: Sequence[int]) -> Tile:
        return cls(Box(tuple(offset), source.shape), source, (0,) * len(offset))


class Mosaic(Stored):
    """A tensor put together from parts of others. The caller answers for the tiles covering it exactly once."""

    __slots__ = ("tiles",)

    def __init__(self, dtype: torch.dtype, shape: Sequence[int], tiles: Sequence[Tile]) -> None:
        super().__init__(dtype, shape)
        self.tiles = tiles

    def stretches(self, box: Box) -> Iterator[Stretch]:
        for place, source, origin in self.tiles:
            if part := place.overlap(box):
                for found in source.stretches(part.moved(place.offset, origin)):
                    yield found._replace(box=found.box.moved(origin, place.offset))


class _Selected(Stored):
    __slots__ = ("index", "source")

    def __init__(self, source: Stored, index: int) -> None:
        super().__init__(source.dtype, source.shape[1:])
        self.source, self.index = source, index

    def stretches(self, box: Box) -> Iterator[Stretch]:
        for (offset, shape), extent, strides in self.source.stretches(Box((self.index, *box.offset), (1, *box.shape))):
            yield Stretch(Box(offset[1:], shape[1:]), extent, strides[1:])


class _Transposed(Stored):
    __slots__ = ("source",)

    def __init__(self, source: Stored) -> None:
        super().__init__(source.dtype, source.shape[::-1])
        self.source = source

    def stretches(self, box: Box) -> Iterator[Stretch]:
        for (offset, shape), extent, strides in self.source.stretches(Box(box.offset[::-1], box.shape[::-1])):
            yield Stretch(Box(offset[::-1], shape[::-1]), extent, strides[::-1])


def zeros(dtype: torch.dtype, shape: Sequence[int]) -> Stored:
    return Strided(Extent(None, 0, dtype), shape)


def concatenate(parts: Sequence[Stored], dim: int = 0) -> Stored:
    whole, tiles, at = Box.whole(parts[0].shape), [], 0
    for part in parts:
        if (
            dim >= len(part.shape)
            or part.dtype != parts[0].dtype
            or whole.along(dim, 0, part.shape[dim]).shape != part.shape
        ):
            found = ", ".join(f"{part.dtype} {list(part.shape)}" for part in parts)
            raise Mismatch(f"cannot join tensors along dimension {dim}: {found}")
        tiles.append(Tile.at(part, whole.along(dim, at, 0).offset))
        at += part.shape[dim]
    return Mosaic(parts[0].dtype, whole.along(dim, 0, at).shape, tiles)
