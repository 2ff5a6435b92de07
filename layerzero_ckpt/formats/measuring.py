"""Statistics and differences of stored tensors, in bounded memory."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..storage import reader
from ..storage.stored import Stored

_ELEMENTS = 1 << 20


def _wide(slab: torch.Tensor) -> torch.Tensor:
    return slab.to(torch.complex128 if slab.is_complex() else torch.float64)


def statistics(label: str, stored: Stored) -> dict[str, Any]:
    """The norm and the largest magnitude are those of the finite elements."""
    squares, largest, nans, infinities = 0.0, 0.0, 0, 0
    for slab in reader.slabs(label, stored, _ELEMENTS):
        sizes = _wide(slab).abs()
        nans, infinities = nans + int(sizes.isnan().sum()), infinities + int(sizes.isinf().sum())
        sizes.nan_to_num_(0.0, 0.0)
        squares, largest = squares + float(sizes.dot(sizes)), max(largest, float(sizes.max()))
    return {"norm": math.sqrt(squares), "max_abs": largest, "nan": nans, "inf": infinities}


def largest_difference(label: str, first: Stored, second: Stored) -> float:
    """For tensors of one shape. NaNs in the same places are equal; elsewhere they differ infinitely."""
    largest = 0.0
    for a, b in zip(reader.slabs(label, first, _ELEMENTS), reader.slabs(label, second, _ELEMENTS)):
        if a.dtype == b.dtype and torch.equal(a.view(torch.uint8), b.view(torch.uint8)):
            continue
        x, y = _wide(a), _wide(b)
        gaps = torch.where((x == y) | (x.isnan() & y.isnan()), 0.0, (x - y).abs().nan_to_num(math.inf, math.inf))
        whole_numbers = a.dtype == b.dtype and not (a.is_floating_point() or a.is_complex())
        largest = max(largest, float(gaps.max()), float(whole_numbers))  # float64 cannot tell large integers apart
    return largest
