"""Weights in FP8 or MXFP4, multiplied out with their scales as they are read."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.computed import computed
from layerzero_ckpt.tensors.dtypes import dtype_name
from layerzero_ckpt.tensors.lazy import LazyTensor, stack

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)

_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # by the three low bits; the fourth is the sign
_EXPONENT_BIAS = 127
_POWERS_OF_TWO = "float8_e8m0fnu"  # by name, since older releases of torch lack it
_BYTES_PER_GROUP = 16  # 32 values of four bits share a scale


def from_fp8(
    name: str, weight: LazyTensor, scales: LazyTensor, blocks: Sequence[Sequence[int]], dtype: torch.dtype
) -> LazyTensor | None:
    """Return a weight times its scales, or None if they do not fit it.

    Args:
        name: The weight's name, for errors.
        weight: A matrix, or a stack of experts' matrices. With a single scale it may have any shape.
        scales: One for the tensor, for each channel, or for each block.
        blocks: The sizes of a block that the model's config names.
        dtype: What to round the product to.
    """
    if not scales.dtype.is_floating_point or not weight.shape or not weight.numel:
        return None
    if scales.numel == 1:
        matrix = weight.reshaped((weight.shape[0], weight.numel // weight.shape[0]))
        return _scaled(name, matrix, scales.reshaped((1, 1)), matrix.shape, dtype).reshaped(weight.shape)
    if len(weight.shape) == 3 and scales.shape[0] == weight.shape[0]:
        experts = []
        for number in range(weight.shape[0]):
            expert = from_fp8(f"{name}[{number}]", weight.select(number), scales.select(number), blocks, dtype)
            if expert is None:
                return None
            experts.append(expert)
        return stack(experts)
    if len(weight.shape) != 2:
        return None
    rows, columns = weight.shape
    if scales.shape == (rows,):
        scales = scales.unsqueezed(1)
    for block in (*blocks, (1, columns), (rows, 1)):
        if scales.shape == (math.ceil(rows / block[0]), math.ceil(columns / block[1])):
            return _scaled(name, weight, scales, block, dtype)
    return None


def from_mxfp4(name: str, blocks: LazyTensor, scales: LazyTensor, dtype: torch.dtype) -> LazyTensor | None:
    """Return a stack of experts as [experts, inputs, outputs], or None if the two tensors are no MXFP4."""
    is_in_bytes = blocks.dtype == scales.dtype == torch.uint8
    if not is_in_bytes or len(scales.shape) != 3 or blocks.shape != (*scales.shape, _BYTES_PER_GROUP):
        return None
    count, outputs, groups = scales.shape
    experts = []
    for number in range(count):
        label = f"{name}[{number}]"
        rows = functools.partial(_unpacked_rows, label, blocks.select(number), scales.select(number))
        experts.append(computed(label, dtype, (outputs, groups * 2 * _BYTES_PER_GROUP), rows).transposed())
    return stack(experts)


def is_mxfp4_matrix(weight: LazyTensor, scales: LazyTensor) -> bool:
    """Return whether a matrix has two values in each byte and a power of two for every 32, as DeepSeek-V4's experts."""
    if weight.dtype != torch.int8 or dtype_name(scales.dtype) != _POWERS_OF_TWO or len(scales.shape) != 2:
        return False
    return weight.shape == (scales.shape[0], scales.shape[1] * _BYTES_PER_GROUP)


def from_mxfp4_matrix(name: str, weight: LazyTensor, scales: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    """Return the values of a matrix for which `is_mxfp4_matrix` holds."""
    blocks = weight.reshaped((*scales.shape, _BYTES_PER_GROUP))
    rows, columns = weight.shape
    return computed(name, dtype, (rows, 2 * columns), functools.partial(_unpacked_rows, name, blocks, scales))


def _scaled(name: str, weight: LazyTensor, scales: LazyTensor, block: Sequence[int], dtype: torch.dtype) -> LazyTensor:
    return computed(name, dtype, weight.shape, functools.partial(_scaled_rows, name, weight, scales, block))


def _scaled_rows(
    name: str, weight: LazyTensor, scales: LazyTensor, block: Sequence[int], first: int, count: int
) -> torch.Tensor:
    block_rows, block_columns = block
    row_blocks = torch.arange(first, first + count) // block_rows
    column_blocks = torch.arange(weight.shape[1]) // block_columns
    first_block = first // block_rows
    needed = scales.narrow(0, first_block, int(row_blocks[-1]) - first_block + 1)
    factors = reader.read(f"the scales of {name}", needed).float()[:, column_blocks][row_blocks - first_block]
    return factors.mul_(reader.read(name, weight.narrow(0, first, count)).float())


def _unpacked_rows(name: str, blocks: LazyTensor, scales: LazyTensor, first: int, count: int) -> torch.Tensor:
    packed = reader.read(name, blocks.narrow(0, first, count)).view(torch.uint8)
    biased = reader.read(f"the scales of {name}", scales.narrow(0, first, count)).view(torch.uint8)
    exponents = biased.int() - _EXPONENT_BIAS
    codes = torch.stack([packed & 0x0F, packed >> 4], dim=-1).flatten(2)
    magnitudes = torch.tensor(_FP4_MAGNITUDES, dtype=torch.float32, device="cpu")
    values = torch.cat([magnitudes, -magnitudes])[codes.int()]
    return torch.ldexp(values, exponents.unsqueeze(-1)).flatten(1)
