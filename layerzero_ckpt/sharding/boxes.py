"""Rectangular parts of an n-dimensional tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]  # also for offsets and strides, which have a number for each dimension too


class Box(NamedTuple):
    """A rectangular part of a tensor: the index of its first element, and its size in each dimension."""

    offset: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Box:
        """Return the box that is all of a tensor of this shape."""
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        """Return the number of elements in the box."""
        return math.prod(self.shape)

    def overlap(self, other: Box) -> Box | None:
        """Return the elements that are in both boxes, or None if there are none."""
        if self == other:
            return self if self.numel else None
        offset = []
        shape = []
        for start, size, other_start, other_size in zip(self.offset, self.shape, other.offset, other.shape):
            low = max(start, other_start)
            high = min(start + size, other_start + other_size)
            if high <= low:
                return None
            offset.append(low)
            shape.append(high - low)
        return Box(tuple(offset), tuple(shape))

    def along(self, dim: int, start: int, length: int) -> Box:
        """Return this box with another start and length in one dimension."""
        offset = (*self.offset[:dim], start, *self.offset[dim + 1 :])
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return Box(offset, shape)

    def moved(self, origin: Shape, to: Shape) -> Box:
        """Return this box after the shift that takes the point `origin` to the point `to`."""
        return Box(tuple(index - old + new for index, old, new in zip(self.offset, origin, to)), self.shape)

    def slices(self) -> tuple[slice, ...]:
        """Return the index that selects this box of a tensor."""
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.shape))

    def distance(self, inner: Box, strides: Shape) -> int:
        """Return the number of elements from this box's first to `inner`'s first, in memory with these strides."""
        return sum((index - start) * stride for start, index, stride in zip(self.offset, inner.offset, strides))


def dense_strides(shape: Sequence[int]) -> Shape:
    """Return the strides of a contiguous, row-major tensor of this shape."""
    strides = []
    step = 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


def span(shape: Shape, strides: Shape) -> int:
    """Return the number of elements from the first to the last of a non-empty strided box, both included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def is_dense(shape: Shape, strides: Shape) -> bool:
    """Return whether these strides lay a box of this shape out in row-major order, without gaps."""
    step = 1
    for size, stride in zip(reversed(shape), reversed(strides)):
        if size != 1 and stride != step:
            return False
        step *= size
    return True


def flat_range(box: Box, start: int, stop: int, dim: int = 0) -> Iterator[Box]:
    """Yield elements start..stop of a box in row-major order, as at most 2n - 1 contiguous boxes.

    The range is the end of one row, then whole rows, then the start of another. Each partial row is split in the
    same way along the next dimension: `dim` is for that recursion.
    """
    if start >= stop:
        return
    if stop - start == box.numel:
        yield box
        return
    row_size = box.numel // box.shape[dim]
    first_row, start_in_row = divmod(start, row_size)
    last_row, stop_in_row = divmod(stop, row_size)
    first_row += box.offset[dim]
    last_row += box.offset[dim]
    if first_row == last_row:
        yield from flat_range(box.along(dim, first_row, 1), start_in_row, stop_in_row, dim + 1)
        return
    if start_in_row:
        yield from flat_range(box.along(dim, first_row, 1), start_in_row, row_size, dim + 1)
        first_row += 1
    if last_row > first_row:
        yield box.along(dim, first_row, last_row - first_row)
    yield from flat_range(box.along(dim, last_row, 1), 0, stop_in_row, dim + 1)
