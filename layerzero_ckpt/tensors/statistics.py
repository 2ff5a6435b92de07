"""Statistics and differences of stored tensors, in bounded memory."""

from __future__ import annotations

import math

import torch

from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.lazy import LazyTensor

_SLAB_ELEMENTS = 1 << 20


def statistics(label: str, stored: LazyTensor) -> dict[str, float]:
    """Return a tensor's `norm` and `max_abs`, both of its finite elements, and its counts of `nan` and `inf`."""
    sum_of_squares = 0.0
    largest = 0.0
    nans = 0
    infinities = 0
    for slab in reader.slabs(label, stored, _SLAB_ELEMENTS):
        magnitudes = _in_double_precision(slab).abs()
        nans += int(magnitudes.isnan().sum())
        infinities += int(magnitudes.isinf().sum())
        magnitudes.nan_to_num_(nan=0.0, posinf=0.0)
        sum_of_squares += float(magnitudes.dot(magnitudes))
        largest = max(largest, float(magnitudes.max()))
    return {"norm": math.sqrt(sum_of_squares), "max_abs": largest, "nan": nans, "inf": infinities}


def largest_difference(label: str, first: LazyTensor, second: LazyTensor) -> float:
    """Return the largest absolute difference between the elements of two tensors of one shape.

    NaNs in the same places are equal; elsewhere they differ infinitely.
    """
    pairs = zip(reader.slabs(label, first, _SLAB_ELEMENTS), reader.slabs(label, second, _SLAB_ELEMENTS))
    return max((_slab_difference(one, other) for one, other in pairs), default=0.0)


def _slab_difference(first: torch.Tensor, second: torch.Tensor) -> float:
    same_dtype = first.dtype == second.dtype
    if same_dtype and torch.equal(first.view(torch.uint8), second.view(torch.uint8)):
        return 0.0
    one = _in_double_precision(first)
    other = _in_double_precision(second)
    is_equal = (one == other) | (one.isnan() & other.isnan())
    differences = (one - other).abs().nan_to_num(nan=math.inf, posinf=math.inf)
    largest = float(torch.where(is_equal, 0.0, differences).max())
    are_integers = same_dtype and not (first.is_floating_point() or first.is_complex())
    if are_integers:
        return max(largest, 1.0)  # float64 cannot tell large integers apart
    return largest


def _in_double_precision(slab: torch.Tensor) -> torch.Tensor:
    return slab.to(torch.complex128 if slab.is_complex() else torch.float64)
