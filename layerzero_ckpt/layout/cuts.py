"""How one whole tensor is cut into shards: the coverage check and the planner."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from ..errors import some
from .boxes import Box, Shape, dense_strides
from .shards import Piece, Shard

_CACHED_PLANS = 64


class Overlap(NamedTuple):
    """`box` lies in shard number `shard`, from element `at` on, with these strides."""

    shard: int
    box: Box
    at: int
    strides: Shape


class Cut:
    """Tensors of one shape are mostly cut alike, so they share a Cut, and its check and plans are made once."""

    def __init__(self, shape: Shape, shards: Sequence[Shard]) -> None:
        self.shape, self.shards = shape, tuple(shards)
        self._plans: dict[Box, list[Overlap]] = {}

    @cached_property
    def _pieces(self) -> list[tuple[int, Piece]]:
        return [(index, piece) for index, shard in enumerate(self.shards) for piece in shard.pieces()]

    def plan(self, box: Box) -> list[Overlap]:
        """Which stored elements fill this box."""
        if (found := self._plans.get(box)) is None:
            found = []
            for index, piece in self._pieces:
                if part := piece.box.overlap(box):
                    strides = dense_strides(piece.box.shape)
                    found.append(Overlap(index, part, piece.at + piece.box.distance(part, strides), strides))
            if len(self._plans) >= _CACHED_PLANS:
                self._plans.clear()
            self._plans[box] = found
        return found

    @cached_property
    def _first_flaw(self) -> Shape | None:
        """The first element that is not covered exactly once.

        A box is the running sum of +1 and -1 marks at its corners, so boxes tile the whole exactly if their marks
        cancel the whole's. That is exact, and linear in the number of boxes.
        """
        whole = Box.whole(self.shape)
        boxes = [piece.box for _, piece in self._pieces]
        if not whole.numel:
            return boxes[0].offset if boxes else None
        cut = [any(box.offset[d] or box.shape[d] != size for box in boxes) for d, size in enumerate(self.shape)]
        marks: Counter[Shape] = Counter()
        for sign, box in ((-1, whole), *((1, box) for box in boxes)):
            ends = [(low, low + size) if is_cut else (0,) for low, size, is_cut in zip(*box, cut)]
            for corner in itertools.product(*ends):
                flips = sum(x != low for x, low in zip(corner, box.offset))
                marks[corner] += -sign if flips % 2 else sign
        return min((corner for corner, mark in marks.items() if mark), default=None)

    def flaw(self, ranks: Sequence[Sequence[int]]) -> str | None:
        """A gap or an overlap in words, or None. `ranks` lists the holders of each shard."""
        if (element := self._first_flaw) is None:
            return None
        covering = [r for hit in self.plan(Box(element, (1,) * len(element))) for r in ranks[hit.shard]]
        where = f"element {list(element)} of shape {list(self.shape)}"
        if any(x >= size for x, size in zip(element, self.shape)):
            return f"ranks {some(sorted(covering))} hold {where}, which is out of bounds"
        if covering:
            return f"overlap: ranks {some(sorted(covering))} all hold {where}, in shards that are not replicas"
        holders = sorted({rank for group in ranks for rank in group})
        return f"gap: no rank holds {where} (ranks that hold other parts: {some(holders) or 'none'})"
