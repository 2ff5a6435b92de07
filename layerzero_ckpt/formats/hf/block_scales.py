"""Weights in FP8 with a scale for each block, as DeepSeek publishes them. Without its scales such a weight is wrong."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import torch

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.computed import computed
from layerzero_ckpt.tensors.lazy import LazyTensor

_SCALES = "_scale_inv"  # follows the weight's name
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def dequantised(config: Config, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """A file's tensors with each such weight multiplied out, in bf16. Nothing is read yet.

    Raises:
        Mismatch: A weight in FP8 has no scales, or none that fit the config's blocks.
    """
    block = (config.get("quantization_config") or {}).get("weight_block_size") or []
    plain = dict(tensors)
    for name, weight in tensors.items():
        if weight.dtype not in _FP8:
            continue
        scales = plain.pop(name + _SCALES, None)
        if scales is None or not _fit(weight, scales, block):
            raise Mismatch(f"{name} is in FP8, without a scale for each block of the config's weight_block_size.")
        rows = functools.partial(_scaled_rows, name, weight, scales, block)
        plain[name] = computed(name, torch.bfloat16, weight.shape, rows)
    return plain


def _fit(weight: LazyTensor, scales: LazyTensor, block: object) -> bool:
    if not isinstance(block, list) or not len(block) == len(weight.shape) == 2 or not scales.dtype.is_floating_point:
        return False
    if not all(type(size) is int and size > 0 for size in block):
        return False
    return scales.shape == tuple(math.ceil(length / size) for length, size in zip(weight.shape, block))


def _scaled_rows(
    name: str, weight: LazyTensor, scales: LazyTensor, block: list[int], first: int, count: int
) -> torch.Tensor:
    block_rows, block_columns = block
    row_blocks = torch.arange(first, first + count) // block_rows
    column_blocks = torch.arange(weight.shape[1]) // block_columns
    first_block = first // block_rows
    needed = scales.narrow(0, first_block, int(row_blocks[-1]) - first_block + 1)
    factors = reader.read(name + _SCALES, needed).float()[:, column_blocks][row_blocks - first_block]
    return factors.mul_(reader.read(name, weight.narrow(0, first, count)).float())
