"""Latent attention's projections up, cut in two for a job with --mla-mm-split."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.expert_forms import rearranged
from layerzero_ckpt.models.mapping.latent import whole_projection_of
from layerzero_ckpt.sharding.boxes import Shape
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.tensors.lazy import LazyTensor, concatenate


class Half(NamedTuple):
    """The rows that one of a job's layers has of each head of a whole projection."""

    whole: str
    first_row: int
    rows: int
    rows_per_head: int


def halves_in(shapes: Mapping[str, Shape], heads: int) -> dict[str, Half]:
    """Find the halves of projections among a job's tensors, which are given by name with their whole shapes."""
    halves = {}
    for first, shape in shapes.items():
        others = whole_projection_of(first)
        if others is None or others[0] not in shapes:
            continue
        second, whole = others
        first_rows = shape[0] // heads
        second_rows = shapes[second][0] // heads
        halves[first] = Half(whole, 0, first_rows, first_rows + second_rows)
        halves[second] = Half(whole, first_rows, second_rows, first_rows + second_rows)
    return halves


def with_halves(checkpoint: Checkpoint, halves: Mapping[str, Half], heads: int) -> Checkpoint:
    """Show whole projections as these halves, in all parts. One of another size stays, for the load to refuse."""
    weights = checkpoint.tensors[MODEL]
    fitting = {}
    for name, half in halves.items():
        if half.whole in weights and weights[half.whole].shape[0] == heads * half.rows_per_head:
            fitting[name] = half
    if not fitting:
        return checkpoint

    def cut(part: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        tensors = dict(part)
        for name, half in fitting.items():
            if half.whole not in part or part[half.whole].shape != weights[half.whole].shape:
                continue
            starts = range(half.first_row, heads * half.rows_per_head, half.rows_per_head)
            tensors[name] = concatenate([part[half.whole].narrow(0, start, half.rows) for start in starts])
            tensors.pop(half.whole, None)
        return tensors

    return rearranged(checkpoint, cut, {name: (half.whole,) for name, half in fitting.items()})
