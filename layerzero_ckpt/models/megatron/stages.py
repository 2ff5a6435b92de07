"""Each pipeline stage numbers its layers from 0. This module finds their numbers in the whole model."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

# The stack of layers in Megatron's language models. A multimodal model has it under a prefix.
DECODER = "decoder.layers."

_LAYER = re.compile(r"((?:[^.]+\.)*?\w*(?:layers|blocks)\.)([0-9]+)(\..+)")
_NUMBERED_MODULE = re.compile(r"\.[0-9]+\.[^.]+\.")


class LayerName(NamedTuple):
    """The name of a layer's tensor in parts: `decoder.layers.`, 3 and `.mlp.weight`."""

    stack: str
    number: int
    rest: str

    def with_number(self, number: int) -> str:
        """Return the name of the same tensor in another layer."""
        return f"{self.stack}{number}{self.rest}"


class StageLayers(NamedTuple):
    """Where the layers of one stage lie in the whole model.

    Attributes:
        first: By stack, how many layers the earlier stages have.
        noops: By stack, the stage's own numbers of its no-op layers, which the whole model lacks.
    """

    first: Mapping[str, int]
    noops: Mapping[str, Collection[int]]

    def global_name(self, name: str) -> str:
        """Return the name in the whole model of the tensor that the stage calls `name`."""
        layer = split_layer(name)
        if layer is None:
            return name
        real_layers_before = _real_layers_below(layer.number, self.noops.get(layer.stack, ()))
        return layer.with_number(self.first.get(layer.stack, 0) + real_layers_before)


class EndModules(NamedTuple):
    """The modules outside a model's layers, as regular expressions for a part of a name that starts at a dot.

    Attributes:
        first: Matches the tensors that the first pipeline stage holds.
        last: Matches those of the last.
        towers: The prefixes of modules that the first stage holds whole, although they have layers.
    """

    first: str
    last: str
    towers: tuple[str, ...] = ()


_LANGUAGE_MODEL_ENDS = EndModules(first=r"embedding\.", last=r"final_layernorm\.|output_layer\.|hc_head\.")


def split_layer(name: str) -> LayerName | None:
    """Return the name of a layer's tensor in parts, or None for a tensor outside any list of `layers` or `blocks`."""
    match = _LAYER.fullmatch(name)
    if match is None:
        return None
    return LayerName(match[1], int(match[2]), match[3])


def looks_like_layer(name: str) -> bool:
    """Return whether a tensor lies deep in a numbered module, as a layer's does, whatever their list is called."""
    return _NUMBERED_MODULE.search(name) is not None


def count_layers(names: Iterable[str]) -> Counter[str]:
    """Count the layers of each stack: the highest layer number in these names, plus one."""
    counts: Counter[str] = Counter()
    for layer in filter(None, map(split_layer, names)):
        counts[layer.stack] = max(counts[layer.stack], layer.number + 1)
    return counts


def layer_numbers(names: Iterable[str], stack: str) -> list[int]:
    """List the numbers of one stack's layers that these names belong to, in order of first appearance."""
    layers = filter(None, map(split_layer, names))
    return list(dict.fromkeys(layer.number for layer in layers if layer.stack == stack))


def schedule_order(ranks: int, chunks: int, *, v_shaped: bool) -> list[tuple[int, int]]:
    """List the stages in the order in which a forward pass visits them.

    Args:
        ranks: The size of pipeline parallelism.
        chunks: The number of model chunks on each rank.
        v_shaped: An interleaved schedule goes down the ranks once for each chunk. DualPipeV goes down, then back up.

    Returns:
        The pipeline rank and the chunk of each stage.
    """
    order: list[tuple[int, int]] = []
    for chunk in range(chunks):
        goes_up = v_shaped and chunk % 2 == 1
        visited = reversed(range(ranks)) if goes_up else range(ranks)
        order += [(rank, chunk) for rank in visited]
    return order


def number_stages(counts: Sequence[Counter[str]], noops: Sequence[Mapping[str, Collection[int]]]) -> list[StageLayers]:
    """Give each layer the next number of its stack, so that the stages cover the model exactly once.

    Args:
        counts: The `count_layers` of each stage, in the schedule's order.
        noops: For each stage and by stack, its own numbers of its no-op layers.

    Returns:
        The numbering of each stage.
    """
    numbered = []
    earlier: Counter[str] = Counter()
    for stage_counts, stage_noops in zip(counts, noops, strict=True):
        numbered.append(StageLayers(dict(earlier), stage_noops))
        for stack, count in stage_counts.items():
            earlier[stack] += _real_layers_below(count, stage_noops.get(stack, ()))
    return numbered


def divide_layers(count: int, noops: Collection[int], stage_count: int) -> list[tuple[int, int]]:
    """Deal layers out to stages of equal length. The inverse of `number_stages`.

    Args:
        count: The number of layers, no-op layers included. A multiple of `stage_count`.
        noops: The no-op layers, by their place among all `count`.
        stage_count: The number of stages, virtual ones included.

    Returns:
        For each layer with weights, its stage and its number there.
    """
    stage_size = count // stage_count
    return [divmod(position, stage_size) for position in range(count) if position not in noops]


def end_stage_of(name: str, other_models: Iterable[EndModules] = ()) -> int | None:
    """Tell which stage holds a tensor outside the layers.

    Args:
        name: The tensor's name.
        other_models: The ends of models other than Megatron's own language model.

    Returns:
        0 for the first stage, -1 for the last, and None if the name does not tell.
    """
    models = [_LANGUAGE_MODEL_ENDS, *other_models]
    if any(re.search(rf"(^|\.)({ends.first})", name) for ends in models):
        return 0
    if any(re.search(rf"(^|\.)({ends.last})", name) for ends in models):
        return -1
    return None


def _real_layers_below(number: int, noops: Collection[int]) -> int:
    skipped = [noop for noop in noops if noop < number]
    return number - len(skipped)
