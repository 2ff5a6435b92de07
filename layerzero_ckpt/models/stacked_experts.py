"""The layouts in which transformers and MindSpeed's FSDP2 trainers keep all experts of a layer in two tensors.

One matrix may be square, but never both. So the shapes of the two always tell the layout.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator, Mapping

from layerzero_ckpt.sharding.boxes import Shape
from layerzero_ckpt.tensors.lazy import LazyTensor, concatenate, stack

_GATE_UP = "gate_up_proj"
_DOWN = "down_proj"
_FIRST_EXPERT = re.compile(r"(?P<module>.*\.experts\.)0\.gate_proj\.weight")


class Layout(enum.Enum):
    """The dimensions of a stack of experts."""

    OUTPUTS_FIRST = "[experts, outputs, inputs]"
    INPUTS_FIRST = "[experts, inputs, outputs]"
    FLAT = "[experts * inputs, outputs]"


def as_in(tensors: Mapping[str, LazyTensor], shapes: Mapping[str, Shape]) -> dict[str, LazyTensor]:
    """Return the tensors with each stack of experts in the layout that it has in a model of these shapes."""
    arranged = dict(tensors)
    for gate_up, down in _pairs(tensors):
        if gate_up in shapes and down in shapes:
            _rearrange(arranged, gate_up, down, _layout_of(shapes[gate_up], shapes[down]))
        elif gate_up.removesuffix(_GATE_UP) + "0.gate_proj.weight" in shapes:
            _separate(arranged, gate_up, down)
    return arranged


def rearranged(tensors: Mapping[str, LazyTensor], layout: Layout) -> dict[str, LazyTensor]:
    """Return the tensors with each stack of experts in this layout."""
    arranged = dict(tensors)
    for gate_up, down in _pairs(tensors):
        _rearrange(arranged, gate_up, down, layout)
    return arranged


def in_layout(tensors: Mapping[str, LazyTensor], layout: Layout) -> dict[str, LazyTensor]:
    """Return the tensors with all experts in stacks of this layout, also those that were separate."""
    return rearranged(_stacked(tensors), layout)


def _pairs(tensors: Mapping[str, LazyTensor]) -> Iterator[tuple[str, str]]:
    for name in tensors:
        down = name.removesuffix(_GATE_UP) + _DOWN
        if name.endswith(f".experts.{_GATE_UP}") and down in tensors:
            yield name, down


def _layout_of(gate_up: Shape, down: Shape) -> Layout | None:
    if len(gate_up) == len(down) == 3:
        if gate_up == (down[0], 2 * down[2], down[1]):
            return Layout.OUTPUTS_FIRST
        if gate_up == (down[0], down[2], 2 * down[1]):
            return Layout.INPUTS_FIRST
    if len(gate_up) == len(down) == 2 and down[1]:
        experts, rest = divmod(gate_up[0], down[1])
        if experts and not rest and experts * gate_up[1] == 2 * down[0]:
            return Layout.FLAT
    return None


def _rearrange(tensors: dict[str, LazyTensor], gate_up: str, down: str, wanted: Layout | None) -> None:
    present = _layout_of(tensors[gate_up].shape, tensors[down].shape)
    if present is None or wanted is None or present == wanted:
        return
    experts = tensors[gate_up].shape[0]
    if present == Layout.FLAT:
        experts //= tensors[down].shape[1]
    for name in (gate_up, down):
        tensor = tensors[name]
        if present == Layout.FLAT:
            tensor = stack(_runs_of_rows(tensor, experts))
        if Layout.OUTPUTS_FIRST in (present, wanted):
            tensor = tensor.permuted((0, 2, 1))
        if wanted == Layout.FLAT:
            tensor = concatenate([tensor.select(expert) for expert in range(experts)])
        tensors[name] = tensor


def _separate(tensors: dict[str, LazyTensor], gate_up: str, down: str) -> None:
    if _layout_of(tensors[gate_up].shape, tensors[down].shape) is None:
        return
    _rearrange(tensors, gate_up, down, Layout.OUTPUTS_FIRST)
    gate_ups = tensors.pop(gate_up)
    downs = tensors.pop(down)
    module = gate_up.removesuffix(_GATE_UP)
    for expert in range(downs.shape[0]):
        gate, up = _runs_of_rows(gate_ups.select(expert), 2)
        tensors[f"{module}{expert}.gate_proj.weight"] = gate
        tensors[f"{module}{expert}.up_proj.weight"] = up
        tensors[f"{module}{expert}.down_proj.weight"] = downs.select(expert)


def _runs_of_rows(tensor: LazyTensor, count: int) -> list[LazyTensor]:
    rows = tensor.shape[0] // count
    return [tensor.narrow(0, number * rows, rows) for number in range(count)]


def _stacked(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Stack the experts that have a `gate_proj`, an `up_proj` and a `down_proj` each, as transformers does."""
    stacked = dict(tensors)
    for match in filter(None, map(_FIRST_EXPERT.fullmatch, tensors)):
        module = match["module"]
        gate_ups: list[LazyTensor] = []
        downs: list[LazyTensor] = []
        while True:
            names = [f"{module}{len(downs)}.{matrix}_proj.weight" for matrix in ("gate", "up", "down")]
            if not all(name in stacked for name in names):
                break
            gate, up, down = map(stacked.pop, names)
            gate_ups.append(concatenate([gate, up]))
            downs.append(down)
        if downs:
            stacked[module + _GATE_UP] = stack(gate_ups)
            stacked[module + _DOWN] = stack(downs)
    return stacked
