"""Rectangular parts of an n-dimensional tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    offset: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: Box) -> Box | None:
        if self == other:
            return self if self.numel else None
        offset, shape = [], []
        for a, n, b, m in zip(self.offset, self.shape, other.offset, other.shape):
            low, high = max(a, b), min(a + n, b + m)
            if high <= low:
                return None
            offset.append(low)
            shape.append(high - low)
        return Box(tuple(offset), tuple(shape))

    def along(self, dim: int, start: int, length: int) -> Box:
        """This box with another extent in one dimension."""
        return Box(
            (*self.offset[:dim], start, *self.offset[dim + 1 :]), (*self.shape[:dim], length, *self.shape[dim + 1 :])
        )

    def moved(self, origin: Shape, to: Shape) -> Box:
        """This box after the shift that takes the point `origin` to the point `to`."""
        return Box(tuple(x - a + b for x, a, b in zip(self.offset, origin, to)), self.shape)

    def distance(self, inner: Box, strides: Shape) -> int:
        """Elements from this box's first to `inner`'s first, in memory with these strides."""
        return sum((b - a) * stride for a, b, stride in zip(self.offset, inner.offset, strides))


def dense_strides(shape: Sequence[int]) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


def span(shape: Shape, strides: Shape) -> int:
    """Elements from the first to the last of a non-empty strided box, both included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def is_dense(shape: Shape, strides: Shape) -> bool:
    step = 1
    for size, stride in zip(reversed(shape), reversed(strides)):
        if size != 1 and stride != step:
            return False
        step *= size
    return True


def flat_range(box: Box, start: int, stop: int, dim: int = 0) -> Iterator[Box]:
    """Elements start..stop of a box in row-major order, as at most 2n - 1 contiguous boxes in that order."""
    if start >= stop:
        return
    if stop - start == box.numel:
        yield box
        return
    row, base = box.numel // box.shape[dim], box.offset[dim]
    first, head = divmod(start, row)
    last, tail = divmod(stop, row)
    if first == last:
        yield from flat_range(box.along(dim, base + first, 1), head, tail, dim + 1)
        return
    if head:
        yield from flat_range(box.along(dim, base + first, 1), head, row, dim + 1)
        first += 1
    if last > first:
        yield box.along(dim, base + first, last - first)
    yield from flat_range(box.along(dim, base + last, 1), 0, tail, dim + 1)
