"""Fused tensors of a video model that was saved under tensor parallelism.

Each rank has a slice of the queries, of the keys and of the values. MindSpeed-MM declares those as one plain slice,
so a format that follows the declaration has them rank by rank.
"""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.discovery import MINDSPEED, OURS, TORCH_DIST
from layerzero_ckpt.models.families.registry import family_with_cuts
from layerzero_ckpt.models.mapping.cuts import split_of
from layerzero_ckpt.models.mapping.diffusion import DiffusionFamily
from layerzero_ckpt.models.megatron.tensor_parallel import TensorParallelSplit
from layerzero_ckpt.sharding.index import MODEL


def with_sections_for(checkpoint: Checkpoint, tp: int = 1) -> Checkpoint:
    """Arrange such tensors, in all parts, as a job of this TP size declares them. At 1, each section is whole."""
    layout = checkpoint.metadata.layout
    stored_tp = layout.tp if layout and checkpoint.format in (OURS, MINDSPEED, TORCH_DIST) else 1
    if stored_tp == tp:
        return checkpoint
    weights = checkpoint.tensors[MODEL]
    family = family_with_cuts(weights)
    if not isinstance(family, DiffusionFamily):
        return checkpoint

    parts = {part: dict(tensors) for part, tensors in checkpoint.tensors.items()}
    for name, weight in weights.items():
        split = split_of(name, weights, family)
        if split is None or split.sections == 1:
            continue
        declared = TensorParallelSplit(split.dim)
        for tensors in parts.values():
            if name in tensors and tensors[name].shape == weight.shape:
                whole = split.join([declared.slice(tensors[name], rank, stored_tp) for rank in range(stored_tp)])
                tensors[name] = declared.join([split.slice(whole, rank, tp) for rank in range(tp)])
    return dataclasses.replace(checkpoint, tensors=parts)
