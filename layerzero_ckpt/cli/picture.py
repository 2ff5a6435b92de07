"""A drawing of which rank holds which part of a tensor, for `layerzero-ckpt inspect --picture`."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from typing import TypedDict

from rich.console import Console
from rich.text import Text

from layerzero_ckpt.errors import printable

_COLOURS = ("red", "green", "yellow", "blue", "magenta", "cyan")
_SYMBOLS = string.digits + string.ascii_letters
_MAX_ROWS = 16
_MAX_COLUMNS = 64


class StoredPiece(TypedDict):
    """A box of a tensor, and the ranks whose files hold it, as the JSON output has them."""

    offset: list[int]
    shape: list[int]
    ranks: list[int]


def draw(name: str, shape: Sequence[int], pieces: Sequence[StoredPiece]) -> None:
    """Print a tensor's picture. Rows are its first dimension, and columns all the others, flattened."""
    if not pieces or not shape:
        return
    drawing = Text(f"\n{printable(name)} {list(shape)}\n")
    shown_ranks = set()
    for row in _ranks_of_cells(shape, pieces):
        for rank in row:
            drawing.append(_symbol(rank), style=f"black on {_COLOURS[rank % len(_COLOURS)]}")
        drawing.append("\n")
        shown_ranks.update(row)
    drawing.append("  ".join(f"{_symbol(rank)} = rank {rank}" for rank in sorted(shown_ranks)))
    Console().print(drawing)


def _ranks_of_cells(shape: Sequence[int], pieces: Sequence[StoredPiece]) -> list[list[int]]:
    """Return, for each cell of the picture, the first rank that holds the element at its centre."""
    import numpy as np

    height = shape[0] if len(shape) > 1 else 1
    width = math.prod(shape) // height
    row_starts = np.multiply(_centres(height, _MAX_ROWS), width)
    columns = _centres(width, _MAX_COLUMNS)
    flat_indices = np.add.outer(row_starts, columns)
    elements = np.stack(np.unravel_index(flat_indices, shape), axis=-1)
    ranks = np.zeros(flat_indices.shape, int)
    for piece in pieces:
        start = piece["offset"]
        stop = np.add(start, piece["shape"])
        is_inside = ((start <= elements) & (elements < stop)).all(axis=-1)
        ranks[is_inside] = piece["ranks"][0]
    rows: list[list[int]] = ranks.tolist()
    return rows


def _centres(length: int, max_cells: int) -> list[int]:
    """Divide `length` elements into equal cells, and return the index at the centre of each."""
    cells = min(length, max_cells)
    half_cells = 2 * cells
    return [half_cell * length // half_cells for half_cell in range(1, half_cells, 2)]


def _symbol(rank: int) -> str:
    return _SYMBOLS[rank % len(_SYMBOLS)]
