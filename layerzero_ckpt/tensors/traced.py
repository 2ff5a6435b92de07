"""Lazy tensors that pass for torch's, so that another package's code can cut and join them without reading any."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.tensors.lazy import LazyTensor, concatenate, stack
from optim_state import torch_private


class TracedTensor(torch.Tensor):
    """A tensor without data. Each operation that only moves elements gives another, and any other is refused."""

    lazy: LazyTensor

    def __new__(cls, lazy: LazyTensor) -> TracedTensor:
        traced: TracedTensor = torch_private.tensor_without_data(cls, lazy.shape, lazy.dtype)
        traced.lazy = lazy
        return traced

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TracedTensor({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name = func.overloadpacket.__name__
        if name not in _OPERATIONS:
            raise Unsupported(f"It computes new values ({name}), where a conversion can only move them.")
        result = _OPERATIONS[name](*map(_untraced, args))
        if isinstance(result, list):
            return [TracedTensor(piece) for piece in result]
        return TracedTensor(result)


def _untraced(argument: object) -> object:
    if isinstance(argument, list | tuple):
        return [_untraced(item) for item in argument]
    if isinstance(argument, TracedTensor):
        return argument.lazy
    return argument


def _dim(tensor: LazyTensor, dim: int, added: int = 0) -> int:
    return dim % (len(tensor.shape) + added)


def _slice(
    tensor: LazyTensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> LazyTensor:
    dim = _dim(tensor, dim)
    taken = range(tensor.shape[dim])[start:end:step]
    if step == 1:
        return tensor.narrow(dim, taken.start, len(taken))
    return concatenate([tensor.narrow(dim, index, 1) for index in taken], dim)


def _split_with_sizes(tensor: LazyTensor, sizes: Sequence[int], dim: int = 0) -> list[LazyTensor]:
    dim = _dim(tensor, dim)
    pieces = []
    start = 0
    for size in sizes:
        pieces.append(tensor.narrow(dim, start, size))
        start += size
    return pieces


def _split(tensor: LazyTensor, size: int, dim: int = 0) -> list[LazyTensor]:
    length = tensor.shape[dim]
    return _split_with_sizes(tensor, [min(size, length - start) for start in range(0, length, size)], dim)


def _select(tensor: LazyTensor, dim: int, index: int) -> LazyTensor:
    return tensor.select(index % tensor.shape[dim], _dim(tensor, dim))


def _unbind(tensor: LazyTensor, dim: int = 0) -> list[LazyTensor]:
    return [_select(tensor, dim, index) for index in range(tensor.shape[dim])]


def _permute(tensor: LazyTensor, order: Sequence[int]) -> LazyTensor:
    return tensor.permuted(tuple(_dim(tensor, dim) for dim in order))


def _squeeze(tensor: LazyTensor, dim: int | None = None) -> LazyTensor:
    if dim is None:
        return tensor.reshaped(tuple(size for size in tensor.shape if size != 1))
    if tensor.shape[dim] == 1:
        return _select(tensor, dim, 0)
    return tensor


def _transpose(tensor: LazyTensor, first: int, second: int) -> LazyTensor:
    order = list(range(len(tensor.shape)))
    order[first], order[second] = order[second], order[first]
    return tensor.permuted(tuple(order))


def _view(tensor: LazyTensor, shape: Sequence[int]) -> LazyTensor:
    known = math.prod(size for size in shape if size != -1)
    sizes = list(shape)
    if -1 in sizes:
        sizes[sizes.index(-1)] = tensor.numel // known
    return tensor.reshaped(tuple(sizes))


# By the operator's name in ATen.
_OPERATIONS: dict[str, Callable[..., LazyTensor | list[LazyTensor]]] = {
    **dict.fromkeys(("alias", "clone", "detach"), lambda tensor: tensor),
    **dict.fromkeys(("view", "_unsafe_view"), _view),
    "cat": lambda tensors, dim=0: concatenate(tensors, _dim(tensors[0], dim)),
    "stack": lambda tensors, dim=0: stack(tensors, _dim(tensors[0], dim, added=1)),
    "slice": _slice,
    "split": _split,
    "split_with_sizes": _split_with_sizes,
    "select": _select,
    "unbind": _unbind,
    "squeeze": _squeeze,
    "unsqueeze": lambda tensor, dim: tensor.unsqueezed(_dim(tensor, dim, added=1)),
    "t": LazyTensor.transposed,
    "transpose": _transpose,
    "permute": _permute,
}
