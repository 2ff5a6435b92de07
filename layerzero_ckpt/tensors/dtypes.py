"""The names under which files and messages give torch's dtypes."""

from __future__ import annotations

import functools

import torch


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    """Return a dtype's name, such as `bfloat16`."""
    return str(dtype).removeprefix("torch.")
