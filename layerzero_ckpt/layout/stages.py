"""Global layer and expert numbers from those that a pipeline stage or an expert rank uses."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence

# The weights that Megatron can tie: the first stage holds one, and the last stage the other.
EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"

_LAYER = re.compile(r"((?:[^.]+\.)*?\w*(?:layers|blocks)\.)([0-9]+)(\..+)")
_EXPERT = re.compile(r"(.*\blocal_experts\.)([0-9]+)(\..+)|(.*\bexperts\.linear_fc[12]\.(?:weight|bias))([0-9]+)()")


def split_layer(name: str) -> tuple[str, int, str] | None:
    """`decoder.layers.3.mlp.weight` as `decoder.layers.`, 3 and `.mlp.weight`."""
    found = _LAYER.fullmatch(name)
    return (found[1], int(found[2]), found[3]) if found else None


def split_expert(name: str) -> tuple[str, int, str] | None:
    if not (found := _EXPERT.fullmatch(name)):
        return None
    head, number, tail = (piece for piece in found.groups() if piece is not None)
    return head, int(number), tail


def count_layers(names: Iterable[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for stack, number, _ in filter(None, map(split_layer, names)):
        counts[stack] = max(counts[stack], number + 1)
    return counts


def layer_offsets(stages: Sequence[Counter[str]]) -> list[Counter[str]]:
    """Every stage numbers its layers from 0, so its first one comes after all those of earlier stages."""
    offsets: list[Counter[str]] = [Counter()]
    for counts in stages[:-1]:
        offsets.append(offsets[-1] + counts)
    return offsets


def shift_layer(name: str, offsets: Counter[str]) -> str:
    found = split_layer(name) if offsets else None
    return f"{found[0]}{found[1] + offsets[found[0]]}{found[2]}" if found else name


def shift_expert(name: str, offset: int) -> str:
    found = split_expert(name) if offset else None
    return f"{found[0]}{found[1] + offset}{found[2]}" if found else name
