"""Which tensors Megatron's loader really filled, whatever the model's load_state_dict says or overlooks.

Before the load, each tensor is copied to the host and filled with a NaN that no computation gives. An element that
still has it was not filled, and gets its value back. Comparing values would not do: a stored tensor may equal the
initial one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from layerzero_ckpt.megatron import parallelism
from layerzero_ckpt.megatron.chunks import make_resolvers
from layerzero_ckpt.megatron.job import current_job
from layerzero_ckpt.models.extra_state import EXTRA_STATE
from layerzero_ckpt.models.wrapper_names import bare_name
from optim_state import torch_private

# For each dtype with NaNs: the integers of its size, and the bits of a quiet NaN with a payload of our own.
_MARKS = {
    torch.float64: (torch.int64, 0x7FFA_5A5A_5A5A_5A5A),
    torch.float32: (torch.int32, 0x7FDA_5A5A),
    torch.float16: (torch.int16, 0x7E5A),
    torch.bfloat16: (torch.int16, 0x7FDA),
}
_Result = TypeVar("_Result")


class WatchedTensor(NamedTuple):
    """A parameter or a persistent buffer of the model."""

    name: str  # with the whole model's numbers of layers and experts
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
        """Merge the outcomes of several ranks."""
        filled: list[WatchedTensor] = []
        unfilled: list[WatchedTensor] = []
        unplaced: list[str] = []
        for outcome in outcomes:
            filled += outcome.filled
            unfilled += outcome.unfilled
            unplaced += outcome.unplaced
        has_own_loader = any(outcome.has_own_loader for outcome in outcomes)
        return cls(filled=filled, unfilled=unfilled, unplaced=unplaced, has_own_loader=has_own_loader)


def watch(chunks: Sequence[nn.Module], load: Callable[[], _Result]) -> tuple[_Result, Outcome]:
    """Call `load`, and return its result and what it did to these chunks. All ranks must call this."""
    models = [_without_ddp(chunk) for chunk in chunks]
    described = [list(_describe(model)) for model in models]
    with ExitStack() as stack:
        unexpected_keys = [stack.enter_context(_noting_unplaced(model)) for model in models]
        marks = []
        for of_model in described:
            marks += [(id(tensor), _Mark(tensor)) for tensor, _ in of_model]
        try:
            result = load()
        finally:  # in reverse, since two tensors may share memory
            was_filled = {identity: mark.remove() for identity, mark in reversed(marks)}

    present: set[int] = set()
    for model in models:
        present.update(id(tensor) for _, tensor in _stored_tensors(model))
    left = {identity for identity, is_filled in was_filled.items() if not is_filled and identity in present}
    stray = [_tensor_names(lists.values()) for lists in unexpected_keys]
    renamers = _renamers(chunks, are_needed=bool(left) or any(stray))
    filled = []
    unfilled = []
    unplaced = []
    for of_model, stray_names, rename in zip(described, stray, renamers):
        unplaced += [rename(name) for name in stray_names]
        for tensor, watched in of_model:
            if id(tensor) in left:
                unfilled.append(watched._replace(name=rename(watched.name)))
            else:
                filled.append(watched._replace(name=rename(watched.name)))
    has_own_loader = any(map(_overrides_loading, models))
    return result, Outcome(filled=filled, unfilled=unfilled, unplaced=unplaced, has_own_loader=has_own_loader)


def loads_in_its_own_way(chunk: nn.Module) -> bool:
    """Return whether a model overrides load_state_dict, or has quantised weights, which make themselves at a load."""
    model = _without_ddp(chunk)
    return _overrides_loading(model) or not all(param.is_floating_point() for param in model.parameters())


def _overrides_loading(model: nn.Module) -> bool:
    return type(model).load_state_dict is not nn.Module.load_state_dict


def _tensor_names(key_lists: Iterable[list[str]]) -> list[str]:
    """Return the keys in these lists that name tensors, and not a module's extra state."""
    names = []
    for keys in key_lists:
        names += [key for key in keys if not key.endswith(EXTRA_STATE)]
    return names


def _renamers(chunks: Sequence[nn.Module], *, are_needed: bool) -> list[Callable[[str], str]]:
    """Return for each chunk a function that puts the whole model's layer and expert numbers into a name."""
    coordinator = current_job().coordinator
    if coordinator.all_true(not are_needed):
        return [str for _ in chunks]
    return [resolver.global_name for resolver in make_resolvers(chunks, parallelism.position(), coordinator)]


class _Mark:
    """A NaN pattern that fills a tensor until `remove` is called."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._stamp = self._write_stamp()
        self._initial: torch.Tensor | None = None
        data = tensor.data
        if not _can_hold_nan(data):
            return
        self._initial = data.to("cpu", copy=True)
        integers, bits = _MARKS[data.dtype]
        data.copy_(torch.full(data.shape, bits, dtype=integers, device="cpu").view(data.dtype))
        self._sample = data[(0,) * data.dim()].clone()  # a device may drop the payload, or saturate

    def remove(self) -> bool:
        """Restore the elements that the load left marked, and return whether the load filled the whole tensor."""
        initial = self._initial
        self._initial = None
        if initial is None:  # integers and quantised weights have no NaN, but torch counts the writes to them
            return self._write_stamp() != self._stamp or self._tensor.is_inference()
        data = self._tensor.data
        if data.shape != initial.shape:
            return True
        # On the host, since NPUs before the 910B do not know NaN.
        loaded = data.cpu()
        mark = self._sample.to(data.dtype).cpu()
        if data.dtype == initial.dtype:
            integers, _ = _MARKS[data.dtype]
            is_left = loaded.view(integers) == mark.view(integers)
        elif data.is_floating_point():  # the load has changed the dtype, and with it the mark
            is_left = loaded.isnan() | (loaded == mark)
        else:
            return True
        if not is_left.any():
            return True
        data.copy_(torch.where(is_left, initial.to(data.dtype), loaded))
        return False

    def _write_stamp(self) -> tuple[int, int]:
        return torch_private.version_counter(self._tensor), self._tensor.data_ptr()


def _can_hold_nan(data: torch.Tensor) -> bool:
    if type(data) is not torch.Tensor or data.dtype not in _MARKS or data.is_meta:
        return False
    return data.untyped_storage().size() > 0


@contextmanager
def _noting_unplaced(model: nn.Module) -> Iterator[dict[int, list[str]]]:
    """Collect torch's lists of unexpected keys, by their id(). Each call of load_state_dict makes one."""
    lists: dict[int, list[str]] = {}

    def note(module: nn.Module, keys: Any) -> None:
        lists[id(keys.unexpected_keys)] = keys.unexpected_keys  # torch goes on filling this one list

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_load_state_dict_post_hook(note))
        yield lists


def _without_ddp(chunk: nn.Module) -> nn.Module:
    while isinstance(getattr(chunk, "module", None), nn.Module):
        chunk = chunk.get_submodule("module")
    return chunk


def _stored_tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the model's parameters and persistent buffers, each once."""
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
