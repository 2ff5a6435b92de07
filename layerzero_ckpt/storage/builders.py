"""What the globals in a pickle may build: plain data, tensors that stay in their file, and inert stand-ins."""

from __future__ import annotations

import argparse
import math
import re
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..layout.boxes import span
from . import limits
from .stored import Extent, Strided

DTYPES = {str(value).removeprefix("torch."): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}


@dataclass(frozen=True)
class Symbol:
    """A global that a pickle names. It is never imported."""

    name: str


@dataclass(eq=False, repr=False)
class Inert:
    """An object of a class that is not loaded: its name, and the data that it would have been made from."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, self.args))})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Inert) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.name)


class PendingArray:
    """A NumPy array, whose content arrives after it is made."""

    state: Any = None

    def finish(self) -> Any:
        _, shape, dtype, fortran, data = self.state
        if not isinstance(data, bytes):
            return Inert("numpy.ndarray")
        return _numbers(dtype, data).reshape(shape, order="F" if fortran else "C").copy()


def _numbers(dtype: Inert, data: bytes) -> Any:
    spelling = dtype.state[1] + dtype.args[0]
    if not re.fullmatch(r"[<>|=][biufcUS]\d{1,4}", spelling):
        raise ValueError(f"NumPy data of type {spelling!r}")
    return np.frombuffer(data, np.dtype(spelling))


def hashable(key: Any, depth: int = 0) -> Any:
    """A key or set member. Hashing a deep or wide nest of tuples could crash or never end."""
    if isinstance(key, tuple):
        if depth > 2 or len(key) > 64:
            raise ValueError("a key is nested over the limit")
        for item in key:
            hashable(item, depth + 1)
    return key


def checked_shape(shape: Any) -> tuple[int, ...]:
    sizes = _counts(shape)
    if math.prod(size or 1 for size in sizes) > limits.ELEMENTS:
        raise ValueError(f"the shape {sizes} is over the limit")
    return sizes


def _counts(values: Any) -> tuple[int, ...]:
    valid = isinstance(values, tuple | list) and len(values) <= limits.DIMENSIONS
    if not valid or not all(type(value) is int and 0 <= value <= limits.ELEMENTS for value in values):
        raise ValueError("a shape, stride or offset is malformed or over the limit")
    return tuple(values)


def _tensor(storage: Extent, offset: int, shape: Any, strides: Any, dtype: Any = None, flags: Any = None) -> Strided:
    shape, strides, (offset,) = checked_shape(shape), _counts(strides), _counts([offset])
    dtype = storage.dtype if dtype is None else dtype
    if not isinstance(storage, Extent) or not storage.record or not isinstance(dtype, torch.dtype):
        raise ValueError("a tensor has no storage")
    if isinstance(flags, dict) and any(flags.values()):
        raise ValueError("a tensor is a lazily conjugated or negated view")
    if len(shape) != len(strides) or (
        all(shape) and (offset + span(shape, strides)) * dtype.itemsize > storage.record.size
    ):
        raise ValueError("a tensor reaches beyond its storage")
    return Strided(Extent(storage.record, offset, dtype), shape, strides)


def _items(items: Any = ()) -> Any:
    if not isinstance(items, list | tuple) or len(items) > limits.RECORDS:
        raise ValueError("a container is made of something other than a list")
    return items


def _encode(text: str, encoding: str) -> bytes:
    if encoding != "latin1":
        raise ValueError("bytes in an encoding other than latin1")
    return text.encode("latin1")


BUILDERS: dict[str, Callable[..., Any]] = {
    "argparse.Namespace": argparse.Namespace,
    "collections.OrderedDict": lambda items=(): OrderedDict((hashable(k), v) for k, v in _items(items)),
    "collections.Counter": lambda counts: Counter(dict(counts.items())),
    "collections.defaultdict": lambda factory=None: {},
    "builtins.set": lambda items=(): set(map(hashable, _items(items))),
    "builtins.frozenset": lambda items=(): frozenset(map(hashable, _items(items))),
    "builtins.bytes": lambda: b"",
    "builtins.complex": lambda real, imaginary: complex(float(real), float(imaginary)),
    "_codecs.encode": _encode,
    "torch.Size": lambda sizes: torch.Size(checked_shape(sizes)),
    "torch._utils._rebuild_tensor": lambda *a: _tensor(*a[:4]),
    "torch._utils._rebuild_tensor_v2": lambda *a: _tensor(a[0], a[1], a[2], a[3], None, *a[6:]),
    "torch._utils._rebuild_tensor_v3": lambda *a: _tensor(*a[:4], *a[6:]),
    "torch_npu.utils.storage._rebuild_npu_tensor": lambda *a: _tensor(*a[:4]),  # the rest is the NPU's memory format
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, kind, arguments, state: call(rebuild, arguments),
    "numpy.core.multiarray._reconstruct": lambda *_: PendingArray(),
    "numpy.core.multiarray.scalar": lambda dtype, data: _numbers(dtype, data)[0],
}


def resolve(module: str, name: str) -> Any:
    if not isinstance(module, str) or not isinstance(name, str) or len(module) + len(name) > 2000:
        raise ValueError("a global has no proper name")
    if module == "torch" and name in DTYPES:
        return DTYPES[name]
    module = {"__builtin__": "builtins", "numpy._core.multiarray": "numpy.core.multiarray"}.get(module, module)
    return Symbol(f"{module}.{name}")


def call(function: Any, arguments: Any) -> Any:
    if not isinstance(function, Symbol | Inert) or not isinstance(arguments, tuple):
        raise ValueError("a call of something that is not a class or a function")
    if isinstance(function, Symbol) and function.name in BUILDERS:
        return BUILDERS[function.name](*arguments)
    return Inert(function.name, arguments)
