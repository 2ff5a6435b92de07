"""The frozen weights of a LoRA that began with PiSSA or OLoRA, which take the adapter's first values out of the base.

peft's folder does not hold those weights. peft works them out again when it loads the folder, and so does this
module, but without ever holding a whole weight.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.computed import computed
from layerzero_ckpt.tensors.lazy import LazyTensor

PISSA = "pissa"
OLORA = "olora"
REMEDY = (
    "Convert a Checkpointer's save of the whole model, or a folder that peft saved with "
    "path_initial_model_for_weight_conversion."
)

_SLAB_ELEMENTS = 1 << 19
_SPARE_VECTORS = 8  # searched for beside the wanted ones, which then converge sooner
_MOST_SEARCH_ELEMENTS = 8192 * (64 + _SPARE_VECTORS)  # the search holds about 20 times as many, in float64
_MOST_PASSES = 1000
_CONVERGED = 1e-10  # relative to the largest eigenvalue
_INDISTINCT = 1e-7  # values that differ by less than this share are equal in fp32


class _Start(NamedTuple):
    """What is taken out of one weight: `scale * left @ right`."""

    left: torch.Tensor
    right: torch.Tensor
    scale: float


def residual(name: str, weight: LazyTensor, method: str, rank: int, scale: float, *, is_transposed: bool) -> LazyTensor:
    """Return a base's weight as the start of its adapter left it. Nothing is read yet.

    Args:
        name: The weight's name.
        weight: The base's matrix.
        method: `PISSA` or `OLORA`.
        rank: The adapter's rank.
        scale: The factor on the adapter's product.
        is_transposed: Whether the matrix is stored as [inputs, outputs].

    Raises:
        Unsupported: The work would take more memory than a conversion may. A read of the result raises it too, if
            the weight does not determine the start.
    """
    if method == PISSA and min(weight.shape) * (rank + _SPARE_VECTORS) > _MOST_SEARCH_ELEMENTS:
        raise Unsupported(
            f"PiSSA's start of rank {rank} for {name} takes more memory than a conversion may.",
            remedy=f"{REMEDY} Or use peft's merge_and_unload.",
        )

    def rows(first: int, count: int) -> torch.Tensor:
        start = _start(name, weight, method, rank, scale, is_transposed)
        values = reader.read(name, weight.narrow(0, first, count)).float()
        return values.addmm_(start.left[first : first + count], start.right, alpha=-start.scale)

    return computed(name, weight.dtype, weight.shape, rows)


@functools.lru_cache(maxsize=3)  # Megatron's fused QKV is read from three weights in turn
def _start(name: str, weight: LazyTensor, method: str, rank: int, scale: float, is_transposed: bool) -> _Start:
    """Work out an adapter's first values. Both methods project the weight's rows or columns on a few directions."""
    if method == PISSA:
        scale = 1.0  # PiSSA divides its first values by the scale
        projects_rows = weight.shape[1] <= weight.shape[0]
    else:
        projects_rows = is_transposed
    matrix = weight if projects_rows else weight.transposed()
    directions = _principal_directions(name, matrix, rank) if method == PISSA else _first_directions(name, matrix, rank)
    coordinates = torch.cat([(slab @ directions).float() for slab in _slabs(name, matrix)])
    if projects_rows:
        return _Start(coordinates, directions.float().T, scale)
    return _Start(directions.float(), coordinates.T, scale)


def _first_directions(name: str, matrix: LazyTensor, rank: int) -> torch.Tensor:
    """Return orthonormal columns that span the first rows of a matrix."""
    first_rows = reader.read(name, matrix.narrow(0, 0, min(rank, matrix.shape[0]))).double()
    directions, triangle = torch.linalg.qr(first_rows.T)
    lengths = triangle.diagonal().abs()
    if lengths.min() <= _INDISTINCT * lengths.max():
        raise _undetermined(name)
    orthonormal: torch.Tensor = directions
    return orthonormal


def _principal_directions(name: str, matrix: LazyTensor, rank: int) -> torch.Tensor:
    """Return the right singular vectors of a matrix's largest singular values, as columns.

    They are eigenvectors of `matrix.T @ matrix`. Each pass over the matrix takes the best vectors in the span of the
    present ones, the previous ones and the present errors (the method is known as LOBPCG).
    """
    width = matrix.shape[1]
    count = min(rank + _SPARE_VECTORS, width)
    span = [torch.randn(width, count, dtype=torch.float64, generator=torch.Generator().manual_seed(0))]
    for _ in range(_MOST_PASSES):
        basis = torch.linalg.qr(torch.cat(span, dim=1)).Q
        span.clear()
        images = torch.zeros_like(basis)
        for slab in _slabs(name, matrix):
            images.addmm_(slab.T, slab @ basis)
        if not images.isfinite().all():
            break
        values, mixtures = torch.linalg.eigh(basis.T @ images)
        values, mixtures = values.flip(0)[:count], mixtures.flip(1)[:, :count]
        vectors: torch.Tensor = basis @ mixtures
        errors = images @ mixtures - vectors * values
        if errors[:, :rank].norm(dim=0).max() <= _CONVERGED * values[0]:
            if _has_tie(values, rank):
                break
            return vectors[:, :rank]
        span = [vectors, errors, basis[:, :count].clone()]
        del basis, images
    raise _undetermined(name)


def _has_tie(eigenvalues: torch.Tensor, rank: int) -> bool:
    """Tell whether the last direction that is taken could as well be the first that is left. Zeros do not count."""
    if rank >= len(eigenvalues) or eigenvalues[rank - 1] <= _INDISTINCT**2 * eigenvalues[0]:
        return False
    return bool(eigenvalues[rank - 1] - eigenvalues[rank] <= _INDISTINCT * eigenvalues[rank - 1])


def _slabs(name: str, matrix: LazyTensor) -> Iterator[torch.Tensor]:
    row_count, width = matrix.shape
    step = max(1, _SLAB_ELEMENTS // width)
    for first in range(0, row_count, step):
        yield reader.read(name, matrix.narrow(0, first, min(step, row_count - first))).double()


def _undetermined(name: str) -> Unsupported:
    return Unsupported(f"The base's {name} does not determine the values that its adapter began with.", remedy=REMEDY)
