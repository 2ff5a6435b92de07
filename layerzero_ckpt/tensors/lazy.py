"""Whole tensors that are still in their files, and views that rearrange them without reading."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.sharding.boxes import Box, Shape, dense_strides, flat_range, is_dense, span
from layerzero_ckpt.sharding.coverage import Sharding
from layerzero_ckpt.tensors.records import Record


class Extent(NamedTuple):
    """Where stored elements begin."""

    record: Record | None  # None stands for zeros, which are stored nowhere
    at: int  # in elements, from the start of the record
    dtype: torch.dtype  # as stored

    def advanced(self, elements: int) -> Extent:
        """Return the extent that begins this many elements later."""
        return Extent(self.record, self.at + elements, self.dtype)


class StoredRegion(NamedTuple):
    """Where a box of a tensor is stored: its first element is at `extent`, and the others follow by `strides`."""

    box: Box
    extent: Extent
    strides: Shape

    def within(self, box: Box) -> StoredRegion:
        """Return the region of a box that lies inside this region's box."""
        return StoredRegion(box, self.extent.advanced(self.box.distance(box, self.strides)), self.strides)


class LazyTensor(ABC):
    """A whole tensor that can say where any box of it is stored. No method reads data; `tensors.reader` does."""

    __slots__ = ("dtype", "shape")

    def __init__(self, dtype: torch.dtype, shape: Sequence[int]) -> None:
        self.dtype = dtype
        self.shape = tuple(shape)

    @abstractmethod
    def regions(self, box: Box) -> Iterable[StoredRegion]:
        """Return the stored regions that fill this box of the tensor exactly once."""

    @property
    def numel(self) -> int:
        """Return the number of elements in the tensor."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Return the size of the tensor in its dtype, which may differ from the dtype in the file."""
        return self.numel * self.dtype.itemsize

    def narrow(self, dim: int, start: int, length: int) -> LazyTensor:
        """Return a view of `length` entries from `start` on along `dim`, as `torch.narrow` makes one.

        Raises:
            Mismatch: The range reaches outside the tensor.
        """
        if not 0 <= start <= start + length <= self.shape[dim]:
            raise Mismatch(f"cannot take {start}..{start + length} along dimension {dim} of shape {list(self.shape)}")
        return self.part(Box.whole(self.shape).along(dim, start, length))

    def part(self, box: Box) -> LazyTensor:
        """Return a view of one box of the tensor."""
        return CompositeTensor(self.dtype, box.shape, [Tile(Box.whole(box.shape), self, box.offset)])

    def select(self, index: int, dim: int = 0) -> LazyTensor:
        """Return a view of entry `index` along `dim`, without that dimension."""
        return _Selected(self, index, dim)

    def unsqueezed(self, dim: int) -> LazyTensor:
        """Return a view with a further dimension of size 1, which is then `dim`."""
        return _Unsqueezed(self, dim)

    def reshaped(self, shape: Shape) -> LazyTensor:
        """Return a view of the same elements in row-major order, in another shape.

        Raises:
            Mismatch: That shape has another number of elements.
        """
        source = self.in_stored_shape()
        if math.prod(shape) != self.numel:
            raise Mismatch(f"cannot view shape {list(self.shape)} as {list(shape)}")
        if shape == source.shape:
            return source
        return _Reshaped(source, shape)

    def in_stored_shape(self) -> LazyTensor:
        """Return the tensor without any `reshaped`. It has the same elements in the same order, and fewer regions."""
        return self

    def transposed(self) -> LazyTensor:
        """Return a view with the dimensions in reverse order."""
        return self.permuted(tuple(reversed(range(len(self.shape)))))

    def permuted(self, order: Shape) -> LazyTensor:
        """Return a view with the dimensions in this order, as `torch.permute` makes one."""
        return _Permuted(self, order)

    def cast(self, dtype: torch.dtype) -> LazyTensor:
        """Return a view whose elements are rounded to `dtype` as they are read."""
        if dtype == self.dtype:
            return self
        origin = (0,) * len(self.shape)
        return CompositeTensor(dtype, self.shape, [Tile.at(self, origin)])

    def with_rows(self, rows: int) -> LazyTensor:
        """Return a view that is cut to this many rows, or padded to it with zeros."""
        missing_rows = rows - self.shape[0]
        if missing_rows == 0:
            return self
        if missing_rows < 0:
            return self.narrow(0, 0, rows)
        return concatenate([self, zeros(self.dtype, (missing_rows, *self.shape[1:]))])


class StridedLazyTensor(LazyTensor):
    """A tensor in one record. Without `strides` it is contiguous there."""

    __slots__ = ("extent", "strides")

    def __init__(self, extent: Extent, shape: Sequence[int], strides: Sequence[int] | None = None) -> None:
        super().__init__(extent.dtype, shape)
        self.extent = extent
        self.strides = dense_strides(shape) if strides is None else tuple(strides)

    def regions(self, box: Box) -> Iterable[StoredRegion]:
        if not box.numel:
            return ()
        whole = StoredRegion(Box.whole(self.shape), self.extent, self.strides)
        return (whole.within(box),)


class ShardedLazyTensor(LazyTensor):
    """A tensor that is stored in shards.

    `locate_shard` takes a shard's number in `sharding` and returns where that shard is stored. It is asked only for
    the shards that are read, so the files of the others are never opened.
    """

    __slots__ = ("locate_shard", "sharding")

    def __init__(self, dtype: torch.dtype, sharding: Sharding, locate_shard: Callable[[int], Extent]) -> None:
        super().__init__(dtype, sharding.shape)
        self.sharding = sharding
        self.locate_shard = locate_shard

    def regions(self, box: Box) -> Iterator[StoredRegion]:
        for overlap in self.sharding.plan(box):
            extent = self.locate_shard(overlap.shard)
            if overlap.start:
                extent = extent.advanced(overlap.start)
            yield StoredRegion(overlap.box, extent, overlap.strides)


class Tile(NamedTuple):
    """A part of a `CompositeTensor`: its `box` shows the box of the same shape at `origin` in `source`."""

    box: Box
    source: LazyTensor
    origin: Shape

    @classmethod
    def at(cls, source: LazyTensor, offset: Sequence[int]) -> Tile:
        """Return the tile that shows all of `source`, from `offset` in the composite on."""
        return cls(Box(tuple(offset), source.shape), source, (0,) * len(offset))


class CompositeTensor(LazyTensor):
    """A tensor put together from parts of others. The caller answers for the tiles covering it exactly once."""

    __slots__ = ("tiles",)

    def __init__(self, dtype: torch.dtype, shape: Sequence[int], tiles: Sequence[Tile]) -> None:
        super().__init__(dtype, shape)
        self.tiles = tiles

    def regions(self, box: Box) -> Iterator[StoredRegion]:
        for tile_box, source, origin in self.tiles:
            overlap = tile_box.overlap(box)
            if overlap:
                for region in source.regions(overlap.moved(tile_box.offset, origin)):
                    yield StoredRegion(region.box.moved(origin, tile_box.offset), region.extent, region.strides)


class _Selected(LazyTensor):
    __slots__ = ("dim", "index", "source")

    def __init__(self, source: LazyTensor, index: int, dim: int) -> None:
        super().__init__(source.dtype, _without(source.shape, dim))
        self.source = source
        self.index = index
        self.dim = dim

    def regions(self, box: Box) -> Iterator[StoredRegion]:
        dim = self.dim
        source_box = Box(_with(box.offset, dim, self.index), _with(box.shape, dim, 1))
        for (offset, shape), extent, strides in self.source.regions(source_box):
            yield StoredRegion(Box(_without(offset, dim), _without(shape, dim)), extent, _without(strides, dim))


class _Unsqueezed(LazyTensor):
    __slots__ = ("dim", "source")

    def __init__(self, source: LazyTensor, dim: int) -> None:
        super().__init__(source.dtype, _with(source.shape, dim, 1))
        self.source = source
        self.dim = dim

    def regions(self, box: Box) -> Iterator[StoredRegion]:
        if not box.numel:
            return
        dim = self.dim
        source_box = Box(_without(box.offset, dim), _without(box.shape, dim))
        for (offset, shape), extent, strides in self.source.regions(source_box):
            yield StoredRegion(Box(_with(offset, dim, 0), _with(shape, dim, 1)), extent, _with(strides, dim, 1))


class _Reshaped(LazyTensor):
    __slots__ = ("source",)

    def __init__(self, source: LazyTensor, shape: Shape) -> None:
        super().__init__(source.dtype, shape)
        self.source = source

    def in_stored_shape(self) -> LazyTensor:
        return self.source

    def cast(self, dtype: torch.dtype) -> LazyTensor:
        return self.source.cast(dtype).reshaped(self.shape)

    def regions(self, box: Box) -> Iterator[StoredRegion]:
        if not box.numel:
            return
        whole = Box.whole(self.shape)
        strides = dense_strides(self.shape)
        first = whole.distance(box, strides)
        for start, length, extent, step in self._runs(first, first + span(box.shape, strides)):
            stored_strides = tuple(stride * step for stride in strides)
            for part in flat_range(whole, start, start + length):
                overlap = part.overlap(box)
                if overlap:
                    skipped = whole.distance(overlap, strides) - start
                    yield StoredRegion(overlap, extent.advanced(skipped * step), stored_strides)

    def _runs(self, start: int, stop: int) -> Iterator[_Run]:
        whole = Box.whole(self.source.shape)
        for box in flat_range(whole, start, stop):
            for region in self.source.regions(box):
                yield from _runs_of(region, whole)


class _Run(NamedTuple):
    """Consecutive elements of a tensor that are stored `step` elements apart."""

    start: int
    length: int
    extent: Extent
    step: int


def _runs_of(region: StoredRegion, whole: Box) -> Iterator[_Run]:
    box = region.box
    strides = dense_strides(whole.shape)
    long_dims = [dim for dim, size in enumerate(box.shape) if size > 1]
    step = region.strides[long_dims[-1]] if long_dims else 1
    is_evenly_stored = all(region.strides[dim] == strides[dim] * step for dim in long_dims)
    if is_dense(box.shape, strides) and is_evenly_stored:
        yield _Run(whole.distance(box, strides), box.numel, region.extent, step)
        return
    outermost = long_dims[0]
    for index in range(box.offset[outermost], box.offset[outermost] + box.shape[outermost]):
        yield from _runs_of(region.within(box.along(outermost, index, 1)), whole)


def _with(numbers: Shape, dim: int, number: int) -> Shape:
    return (*numbers[:dim], number, *numbers[dim:])


def _without(numbers: Shape, dim: int) -> Shape:
    return (*numbers[:dim], *numbers[dim + 1 :])


class _Permuted(LazyTensor):
    __slots__ = ("order", "source")

    def __init__(self, source: LazyTensor, order: Shape) -> None:
        super().__init__(source.dtype, _in_order(source.shape, order))
        self.source = source
        self.order = order

    def regions(self, box: Box) -> Iterator[StoredRegion]:
        order = self.order
        back = tuple(order.index(dim) for dim in range(len(order)))
        source_box = Box(_in_order(box.offset, back), _in_order(box.shape, back))
        for (offset, shape), extent, strides in self.source.regions(source_box):
            own_box = Box(_in_order(offset, order), _in_order(shape, order))
            yield StoredRegion(own_box, extent, _in_order(strides, order))


def _in_order(numbers: Shape, order: Shape) -> Shape:
    return tuple(numbers[dim] for dim in order)


def zeros(dtype: torch.dtype, shape: Sequence[int]) -> LazyTensor:
    """Return a tensor of zeros, which takes no file and no memory."""
    return StridedLazyTensor(Extent(None, 0, dtype), shape)


def concatenate(parts: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
    """Return a view of these tensors joined along `dim`, as `torch.cat` joins them.

    Raises:
        Mismatch: The tensors differ in dtype, or in their size in another dimension.
    """
    first = parts[0]
    first_box = Box.whole(first.shape)
    tiles = []
    length = 0
    for part in parts:
        shape_fits = dim < len(part.shape) and first_box.along(dim, 0, part.shape[dim]).shape == part.shape
        if not shape_fits or part.dtype != first.dtype:
            described = ", ".join(f"{each.dtype} {list(each.shape)}" for each in parts)
            raise Mismatch(f"cannot join tensors along dimension {dim}: {described}")
        tiles.append(Tile.at(part, first_box.along(dim, length, 0).offset))
        length += part.shape[dim]
    return CompositeTensor(first.dtype, first_box.along(dim, 0, length).shape, tiles)


def stack(parts: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
    """Return a view of these tensors along a new dimension, as `torch.stack` makes one.

    The errors are `concatenate`'s.
    """
    return concatenate([part.unsqueezed(dim) for part in parts], dim)
