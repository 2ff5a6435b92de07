"""Where ZeRO has put each parameter in the ranks' flat tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from layerzero_ckpt.serialization.json_files import require
from layerzero_ckpt.tensors.lazy import LazyTensor, concatenate

Shapes = Mapping[str, Sequence[int]]  # of one group's parameters, in their order


def split_group(partitions: Sequence[LazyTensor], shapes: Shapes, gaps: Sequence[int] | None) -> dict[str, LazyTensor]:
    """Name the tensors of stages 1 and 2, which lay a group's parameters end to end and give each rank a range.

    `gaps` has the padding after each parameter. Raises ValueError if the sizes do not add up.
    """
    flat = concatenate(partitions)
    sizes = [math.prod(shape) for shape in shapes.values()]
    gaps = gaps or [0] * len(sizes)
    padding = flat.numel - sum(sizes) - sum(gaps)
    require(0 <= padding < 2 * len(partitions), "the size of a group's partitions")
    tensors = {}
    start = 0
    for name, size, gap in zip(shapes, sizes, gaps, strict=True):
        tensors[name] = flat.narrow(0, start, size).reshaped(tuple(shapes[name]))
        start += size + gap
    return tensors


def split_each(partitions: Sequence[LazyTensor], shapes: Shapes) -> dict[str, LazyTensor]:
    """Name the tensors of stage 3, which gives each rank an equal range of every parameter.

    Raises ValueError if the sizes do not add up.
    """
    lengths = [-(-math.prod(shape) // len(partitions)) for shape in shapes.values()]
    require(all(partition.shape == (sum(lengths),) for partition in partitions), "the size of a group's partitions")
    tensors = {}
    start = 0
    for (name, shape), length in zip(shapes.items(), lengths):
        padded = concatenate([partition.narrow(0, start, length) for partition in partitions])
        tensors[name] = padded.narrow(0, 0, math.prod(shape)).reshaped(tuple(shape))
        start += length
    return tensors
