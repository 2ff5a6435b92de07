"""What one rank holds of one tensor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.sharding.boxes import Box, Shape, flat_range


class Piece(NamedTuple):
    """A box of the whole tensor that is contiguous in a shard."""

    box: Box
    start: int  # in elements, from the start of the shard


class Shard(NamedTuple):
    """Elements start..stop of `boxes`, each flattened and laid end to end.

    A TP slice is one box and a SwiGLU slice two, stacked along dimension 0; ZeRO then keeps a range of that.
    """

    boxes: tuple[Box, ...]
    start: int
    stop: int

    @classmethod
    def of(cls, *boxes: Box) -> Shard:
        """Return the shard that is all of these boxes."""
        numel = sum(box.numel for box in boxes)
        return cls(boxes, 0, numel) if numel else NOTHING

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Shard:
        """Return the shard that is all of a tensor of this shape."""
        return cls.of(Box.whole(shape))

    @property
    def numel(self) -> int:
        """Return the number of elements in the shard."""
        return self.stop - self.start

    def narrow(self, start: int, stop: int) -> Shard:
        """Return elements start..stop of this shard."""
        if stop > start:
            return Shard(self.boxes, self.start + start, self.start + stop)
        return NOTHING

    def select(self, local: Box) -> Shard:
        """Return the shard for the box `local` of the rank's own tensor, in which this shard's boxes are stacked."""
        if not local.shape:
            return self
        selected = []
        row = 0
        for box in self.boxes:
            local_offset = (row,) + (0,) * (len(box.shape) - 1)
            overlap = Box(local_offset, box.shape).overlap(local)
            if overlap:
                selected.append(overlap.moved(local_offset, box.offset))
            row += box.shape[0]
        return Shard.of(*selected)

    def pieces(self) -> Iterator[Piece]:
        """Yield the shard as contiguous boxes of the whole tensor, in the order of its elements."""
        box_start = 0
        piece_start = 0
        for box in self.boxes:
            start_in_box = max(self.start - box_start, 0)
            stop_in_box = min(self.stop - box_start, box.numel)
            for part in flat_range(box, start_in_box, stop_in_box):
                yield Piece(part, piece_start)
                piece_start += part.numel
            box_start += box.numel


NOTHING = Shard((), 0, 0)  # every empty shard is this one


def tensor_parallel(local: Sequence[int], dim: int, rank: int, size: int, stride: int = 1) -> tuple[Shape, Shard]:
    """Return the shape of a tensor that tensor parallelism has split, and one rank's shard of it.

    Args:
        local: The shape of the rank's own tensor.
        dim: The dimension that is split.
        rank: The rank within the TP group.
        size: The size of the TP group.
        stride: The number of sections, such as gate and up, of each of which every rank has a slice.

    Raises:
        Unsupported: The dimension or the stride does not fit the shape.
    """
    box = Box.whole(local)
    if size == 1:
        return box.shape, Shard.of(box)
    if not 0 <= dim < len(local) or stride < 1 or local[dim] % stride or (stride > 1 and dim != 0):
        raise Unsupported(f"cannot place a slice of shape {box.shape} cut along dimension {dim} with stride {stride}")
    slice_length = local[dim] // stride
    section_length = slice_length * size
    slices = (box.along(dim, section * section_length + rank * slice_length, slice_length) for section in range(stride))
    whole = box.along(dim, 0, local[dim] * size)
    return whole.shape, Shard.of(*slices)
