"""How one whole tensor is split into shards: the coverage check, and the planner of reads."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from layerzero_ckpt.messages import format_list
from layerzero_ckpt.sharding.boxes import Box, Shape, dense_strides
from layerzero_ckpt.sharding.shards import Piece, Shard

_CACHED_PLANS = 64


class ShardOverlap(NamedTuple):
    """Where in one shard a box of the whole tensor lies."""

    shard: int  # the shard's number in its Sharding
    box: Box
    start: int  # in elements, from the start of the shard
    strides: Shape


class Sharding:
    """The shards of a tensor. Tensors that are split alike share one, so its check and its plans are made once."""

    def __init__(self, shape: Shape, shards: Sequence[Shard]) -> None:
        self.shape = shape
        self.shards = tuple(shards)
        self._plans: dict[Box, list[ShardOverlap]] = {}

    def plan(self, box: Box) -> list[ShardOverlap]:
        """Return which elements of which shards fill this box."""
        overlaps = self._plans.get(box)
        if overlaps is None:
            overlaps = list(self._overlaps(box))
            if len(self._plans) >= _CACHED_PLANS:
                self._plans.clear()
            self._plans[box] = overlaps
        return overlaps

    def flaw(self, holders: Sequence[Sequence[int]], holder: str = "rank") -> str | None:
        """Describe the first gap or overlap, or return None if the shards cover the tensor exactly once.

        Args:
            holders: For each shard, the numbers of those that hold it.
            holder: The word for one of them, such as "rank" or "chunk".
        """
        element = self._first_flaw
        if element is None:
            return None
        overlaps = self.plan(Box(element, (1,) * len(element)))
        covering = format_list(sorted(itertools.chain.from_iterable(holders[overlap.shard] for overlap in overlaps)))
        where = f"element {list(element)} of shape {list(self.shape)}"
        if any(index >= size for index, size in zip(element, self.shape)):
            return f"{holder}s {covering} hold {where}, which is out of bounds"
        if covering:
            return f"overlap: {holder}s {covering} all hold {where}, in shards that are not replicas"
        others = format_list(sorted(set(itertools.chain.from_iterable(holders))))
        return f"gap: no {holder} holds {where} ({holder}s that hold other parts: {others or 'none'})"

    @cached_property
    def _pieces(self) -> list[tuple[int, Piece]]:
        """Return every piece, with the number of its shard."""
        pieces = []
        for number, shard in enumerate(self.shards):
            pieces += [(number, piece) for piece in shard.pieces()]
        return pieces

    def _overlaps(self, box: Box) -> Iterator[ShardOverlap]:
        for number, piece in self._pieces:
            overlap = piece.box.overlap(box)
            if overlap:
                strides = dense_strides(piece.box.shape)
                yield ShardOverlap(number, overlap, piece.start + piece.box.distance(overlap, strides), strides)

    @cached_property
    def _first_flaw(self) -> Shape | None:
        """Return the first element that is not covered exactly once.

        A box is the running sum of +1 and -1 marks at its corners, so boxes tile the whole exactly if their marks
        cancel the whole's. That is exact, and linear in the number of boxes.
        """
        whole = Box.whole(self.shape)
        boxes = [piece.box for _, piece in self._pieces]
        if not whole.numel:
            return boxes[0].offset if boxes else None
        is_split = [_is_split(boxes, dim, size) for dim, size in enumerate(self.shape)]
        marks: Counter[Shape] = Counter()
        for corner, mark in _corner_marks(whole, is_split):
            marks[corner] -= mark
        for box in boxes:
            for corner, mark in _corner_marks(box, is_split):
                marks[corner] += mark
        return min((corner for corner, mark in marks.items() if mark), default=None)


def _is_split(boxes: Sequence[Box], dim: int, size: int) -> bool:
    return any(box.offset[dim] or box.shape[dim] != size for box in boxes)


def _corner_marks(box: Box, is_split: Sequence[bool]) -> Iterator[tuple[Shape, int]]:
    """Yield a box's corners with their marks: +1 at its offset, and the other sign with each step to a far side.

    A dimension that no box splits would only double the corners, so it is left out.
    """
    sides: list[Shape] = []
    for start, size, split in zip(box.offset, box.shape, is_split):
        sides.append((start, start + size) if split else (0,))
    for corner in itertools.product(*sides):
        far_sides = [index for index, start in zip(corner, box.offset) if index != start]
        yield corner, (-1) ** len(far_sides)
