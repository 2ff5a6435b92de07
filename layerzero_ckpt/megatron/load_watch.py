"""Which tensors Megatron's loader really filled, whatever the model's load_state_dict says or overlooks.

Before the load, the first and last element of each tensor are set to NaN. A tensor that still has one was not filled,
and gets its elements back. Comparing values would not do: a stored tensor may equal the initial one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from layerzero_ckpt.models.extra_state import EXTRA_STATE
from layerzero_ckpt.models.wrapper_names import bare_name
from optim_state import torch_private

_HAS_NAN = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_Result = TypeVar("_Result")


class WatchedTensor(NamedTuple):
    """A parameter or a persistent buffer of the model."""

    name: str  # with this pipeline stage's own layer numbers
    is_parameter: bool
    trainable: bool
    listed: bool  # in the model's own state_dict(), so that its checkpoints are meant to hold it


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What a load did to a model.

    Attributes:
        unplaced: The stored names that the model had no tensor for.
        has_own_loader: The model overrides load_state_dict, and may leave things out on purpose.
    """

    filled: Sequence[WatchedTensor]
    unfilled: Sequence[WatchedTensor]
    unplaced: Sequence[str]
    has_own_loader: bool

    @classmethod
    def merged(cls, outcomes: Sequence[Outcome]) -> Outcome:
        """The outcome on all of these ranks together."""
        return cls(
            filled=[tensor for outcome in outcomes for tensor in outcome.filled],
            unfilled=[tensor for outcome in outcomes for tensor in outcome.unfilled],
            unplaced=[name for outcome in outcomes for name in outcome.unplaced],
            has_own_loader=any(outcome.has_own_loader for outcome in outcomes),
        )


def watch(chunks: Sequence[nn.Module], load: Callable[[], _Result]) -> tuple[_Result, Outcome]:
    """Call `load`. Returns its result, and what it did to these chunks."""
    models = [_without_ddp(chunk) for chunk in chunks]
    described = [pair for model in models for pair in _describe(model)]
    with _noting_unplaced(models) as lists_of_unplaced:
        marks = [_Mark(tensor) for tensor, _ in described]
        try:
            result = load()
        finally:
            overwritten = [mark.remove() for mark in marks]

    present = {id(tensor) for model in models for _, tensor in _stored_tensors(model)}
    filled = []
    unfilled = []
    for (tensor, live), was_overwritten in zip(described, overwritten):
        was_replaced = id(tensor) not in present
        if was_overwritten or was_replaced:
            filled.append(live)
        else:
            unfilled.append(live)
    unplaced = [name for names in lists_of_unplaced.values() for name in names if not name.endswith(EXTRA_STATE)]
    has_own_loader = any(type(model).load_state_dict is not nn.Module.load_state_dict for model in models)
    return result, Outcome(filled=filled, unfilled=unfilled, unplaced=unplaced, has_own_loader=has_own_loader)


class _Mark:
    """Marks a tensor from its making until `remove`."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._stamp = self._write_stamp()
        self._elements: dict[tuple[int, ...], torch.Tensor] = {}
        data = tensor.data
        if _can_hold_nan(data):
            first = (0,) * data.dim()
            last = (-1,) * data.dim()
            self._elements = {index: data[index].clone() for index in (first, last)}
        for index in self._elements:
            data[index] = torch.nan

    def remove(self) -> bool:
        """Put back what the load left marked. Returns whether the tensor was overwritten."""
        if not self._elements:  # integers and quantised weights have no NaN, but torch counts the writes to them
            return self._write_stamp() != self._stamp or self._tensor.is_inference()
        data = self._tensor.data
        if not data.numel():
            return True
        left = [index for index in self._elements if len(index) == data.dim() and data[index].isnan()]
        for index in left:
            data[index] = self._elements[index]
        return not left

    def _write_stamp(self) -> tuple[int, int]:
        writes = 0 if self._tensor.is_inference() else torch_private.version_counter(self._tensor)
        return writes, self._tensor.data_ptr()


def _can_hold_nan(data: torch.Tensor) -> bool:
    if type(data) is not torch.Tensor or data.dtype not in _HAS_NAN or data.is_meta:
        return False
    return data.untyped_storage().size() > 0


@contextmanager
def _noting_unplaced(models: Sequence[nn.Module]) -> Iterator[dict[int, list[str]]]:
    """Yields torch's lists of unexpected keys, by their ids. There is one for each call of load_state_dict."""
    lists: dict[int, list[str]] = {}

    def note(module: nn.Module, keys: Any) -> None:
        lists[id(keys.unexpected_keys)] = keys.unexpected_keys  # torch goes on filling this one list

    with ExitStack() as hooks:
        for model in models:
            for module in model.modules():
                hooks.enter_context(module.register_load_state_dict_post_hook(note))
        yield lists


def _without_ddp(chunk: nn.Module) -> nn.Module:
    while isinstance(getattr(chunk, "module", None), nn.Module):
        chunk = chunk.get_submodule("module")
    return chunk


def _stored_tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The model's parameters and persistent buffers, each once."""
    yield from model.named_parameters()
    for name, buffer in model.named_buffers():
        owner, _, own_name = name.rpartition(".")
        if own_name not in torch_private.non_persistent_buffer_names(model.get_submodule(owner)):
            yield name, buffer


def _describe(model: nn.Module) -> Iterator[tuple[torch.Tensor, WatchedTensor]]:
    state = {name: value for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
    names = set(map(bare_name, state))
    addresses = {value.data_ptr() for value in state.values()}
    for name, tensor in _stored_tensors(model):
        if tensor.numel():
            listed = not state or bare_name(name) in names or tensor.data_ptr() in addresses
            yield tensor, WatchedTensor(name, isinstance(tensor, nn.Parameter), tensor.requires_grad, listed)
