"""What one rank holds of one tensor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..errors import Unsupported
from .boxes import Box, Shape, flat_range


class Piece(NamedTuple):
    """A box of the whole tensor that is contiguous in a shard, from element `at` on."""

    box: Box
    at: int


class Shard(NamedTuple):
    """Elements start..stop of `boxes`, each flattened and laid end to end.

    A TP slice is one box and a SwiGLU slice two, stacked along dimension 0; ZeRO then keeps a range of that.
    """

    boxes: tuple[Box, ...]
    start: int
    stop: int

    @classmethod
    def of(cls, *boxes: Box) -> Shard:
        numel = sum(box.numel for box in boxes)
        return cls(boxes, 0, numel) if numel else NOTHING

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Shard:
        return cls.of(Box.whole(shape))

    @property
    def numel(self) -> int:
        return self.stop - self.start

    def narrow(self, start: int, stop: int) -> Shard:
        """A flat range of this shard."""
        return Shard(self.boxes, self.start + start, self.start + stop) if stop > start else NOTHING

    def select(self, local: Box) -> Shard:
        """A box of the rank-local tensor that this shard's boxes form."""
        if not local.shape:
            return self
        found, row = [], 0
        for box in self.boxes:
            origin = (row, *(0,) * (len(box.shape) - 1))
            if part := Box(origin, box.shape).overlap(local):
                found.append(part.moved(origin, box.offset))
            row += box.shape[0]
        return Shard.of(*found)

    def pieces(self) -> Iterator[Piece]:
        begin = at = 0
        for box in self.boxes:
            for part in flat_range(box, max(self.start - begin, 0), min(self.stop - begin, box.numel)):
                yield Piece(part, at)
                at += part.numel
            begin += box.numel


NOTHING = Shard((), 0, 0)


def tensor_parallel(local: Sequence[int], dim: int, rank: int, size: int, stride: int = 1) -> tuple[Shape, Shard]:
    """The whole shape, and one rank's slice. With a stride, each rank has a slice of each of that many sections."""
    box = Box.whole(local)
    if size == 1:
        return box.shape, Shard.of(box)
    if not 0 <= dim < len(local) or stride < 1 or local[dim] % stride or (stride > 1 and dim):
        raise Unsupported(f"cannot place a slice of shape {box.shape} cut along dimension {dim} with stride {stride}")
    length = local[dim] // stride
    boxes = (box.along(dim, (section * size + rank) * length, length) for section in range(stride))
    return box.along(dim, 0, local[dim] * size).shape, Shard.of(*boxes)
