"""Megatron's one tie: the output layer may share the embedding's weight. The last stage then holds a copy of it.

Under multi-token prediction that stage has a copy of the embedding as well. This copy serves as the head, and the
output layer's own weight is never trained.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.models.megatron.names import EMBEDDING, OUTPUT
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.lazy import LazyTensor

UNTIE = "untie_embeddings_and_output_weights"


class WithoutCopies(NamedTuple):
    """A model without the output layers that only repeat an embedding.

    Attributes:
        tensors: The remaining tensors.
        has_drifted: Whether an output layer that should have been a copy has values of its own, and so remains.
    """

    tensors: dict[str, LazyTensor]
    has_drifted: bool


def output_of(name: str) -> str | None:
    """Return the name of the output layer that can share this embedding's weight, or None if `name` is no embedding."""
    if not name.endswith(EMBEDDING):
        return None
    return name.removesuffix(EMBEDDING) + OUTPUT


def find_ties(last_stage: Iterable[str], first_stage: Container[str]) -> dict[str, str]:
    """Map each output layer among the names of `last_stage` to its embedding, if `first_stage` has that."""
    ties = {}
    for name in last_stage:
        if name.endswith(OUTPUT):
            embedding = name.removesuffix(OUTPUT) + EMBEDDING
            if embedding in first_stage:
                ties[name] = embedding
    return ties


def drop_tied_copies(tensors: Mapping[str, LazyTensor], args: Arguments) -> WithoutCopies:
    """Leave an output layer only where it has values of its own. Reads the weights that the arguments call tied."""
    remaining = dict(tensors)
    has_drifted = False
    if args.get(UNTIE) is False:
        for output, embedding in find_ties(tensors, tensors).items():
            if not reader.equal(output, tensors[output], tensors[embedding]):
                has_drifted = True
                break
            del remaining[output]
    return WithoutCopies(remaining, has_drifted)
