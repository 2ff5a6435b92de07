"""What the globals in a pickle may build: plain data, tensors that stay in their file, and stand-ins for the rest."""

from __future__ import annotations

import argparse
import math
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from layerzero_ckpt.serialization import limits
from layerzero_ckpt.sharding.boxes import Shape, span
from layerzero_ckpt.tensors.dtypes import dtype_name
from layerzero_ckpt.tensors.lazy import Extent, StridedLazyTensor

DTYPES = {dtype_name(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
STORAGES = {  # torch's typed storage classes, by name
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
_MODULE_ALIASES = {"__builtin__": "builtins", "numpy._core.multiarray": "numpy.core.multiarray"}
_PLAIN_NUMPY_DTYPE = re.compile(r"[<>|=][biufcUS]\d{1,4}")
_MAX_GLOBAL_NAME = 2000


@dataclass(frozen=True)
class GlobalRef:
    """A global that a pickle names. It is never imported."""

    name: str


@dataclass(eq=False, repr=False)
class OpaqueObject:
    """An object of a class that is not loaded: its name, and the data that it would have been made from."""

    name: str
    args: tuple[Any, ...] = ()  # of its constructor
    state: Any = None  # for its __setstate__, or its attributes
    items: list[Any] = field(default_factory=list)  # if it is a list; pairs if it is a dict

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, self.args))})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpaqueObject) and vars(self) == vars(other)

    def __hash__(self) -> int:
        # DCP's metadata has a dict with one such key for each chunk. Only these kinds of value are final by then.
        fields = self.state.values() if isinstance(self.state, dict) else self.args
        return hash((self.name, frozenset(field for field in fields if isinstance(field, str | int | torch.Size))))


class PendingArray:
    """A NumPy array, whose content arrives after it is made."""

    state: Any = None

    def finish(self) -> object:
        """Return the array, or a stand-in if it holds Python objects."""
        _, shape, dtype, is_fortran, data = self.state
        if not isinstance(data, bytes):
            return OpaqueObject("numpy.ndarray")
        return _numpy_elements(dtype, data).reshape(shape, order="F" if is_fortran else "C").copy()


def _numpy_elements(dtype: OpaqueObject, data: bytes) -> Any:
    byte_order = dtype.state[1]
    spelling = byte_order + dtype.args[0]
    if not _PLAIN_NUMPY_DTYPE.fullmatch(spelling):
        raise ValueError(f"NumPy data of type {spelling!r}")
    return np.frombuffer(data, np.dtype(spelling))


def hashable(key: Any, depth: int = 0) -> Any:
    """Return a stored key or set member, or raise ValueError: hashing a large nest of tuples might never end."""
    if isinstance(key, tuple):
        if depth > limits.KEY_NESTING or len(key) > limits.KEY_ITEMS:
            raise ValueError("a key is nested over the limit")
        for item in key:
            hashable(item, depth + 1)
    return key


def checked_shape(shape: object) -> Shape:
    """Return a stored shape or offset as a tuple. Raise ValueError if it is malformed or over the limits."""
    sizes = _checked_counts(shape)
    if math.prod(size or 1 for size in sizes) > limits.ELEMENTS:
        raise ValueError(f"the shape {sizes} is over the limit")
    return sizes


def _checked_counts(values: object) -> tuple[int, ...]:
    if (
        not isinstance(values, tuple | list)
        or len(values) > limits.DIMENSIONS
        or not all(type(value) is int and 0 <= value <= limits.ELEMENTS for value in values)
    ):
        raise ValueError("a shape, stride or offset is malformed or over the limit")
    return tuple(values)


def _tensor(storage: object, offset: object, shape: object, strides: object, dtype: object = None) -> StridedLazyTensor:
    shape = checked_shape(shape)
    strides = _checked_counts(strides)
    (offset,) = _checked_counts([offset])
    if not isinstance(storage, Extent) or not storage.record or not isinstance(dtype, torch.dtype | None):
        raise ValueError("a tensor has no storage")
    if dtype is None:
        dtype = storage.dtype
    needed_bytes = 0
    if all(shape):
        needed_bytes = (offset + span(shape, strides)) * dtype.itemsize
    if len(shape) != len(strides) or needed_bytes > storage.record.size:
        raise ValueError("a tensor reaches beyond its storage")
    return StridedLazyTensor(Extent(storage.record, offset, dtype), shape, strides)


def _tensor_v1(storage: object, offset: object, shape: object, strides: object, *_: object) -> StridedLazyTensor:
    """Build a lazy tensor. This also serves torch_npu's tensors, whose last argument is the NPU's memory format."""
    return _tensor(storage, offset, shape, strides)


def _tensor_v2(
    storage: object,
    offset: object,
    shape: object,
    strides: object,
    requires_grad: object = False,
    hooks: object = None,
    view_flags: object = None,
) -> StridedLazyTensor:
    _refuse_lazy_view(view_flags)
    return _tensor(storage, offset, shape, strides)


def _tensor_v3(
    storage: object,
    offset: object,
    shape: object,
    strides: object,
    requires_grad: object,
    hooks: object,
    dtype: object,
    view_flags: object = None,
) -> StridedLazyTensor:
    _refuse_lazy_view(view_flags)
    return _tensor(storage, offset, shape, strides, dtype)


def _tensor_of_subclass(rebuild: object, subclass: object, arguments: object, state: object) -> object:
    """Build a tensor with attributes. A wrapper such as DTensor stays opaque, and has its values in those."""
    tensor = call(rebuild, arguments)
    if isinstance(tensor, OpaqueObject):
        tensor.state = state
    return tensor


def _refuse_lazy_view(view_flags: object) -> None:
    if isinstance(view_flags, dict) and any(view_flags.values()):
        raise ValueError("a tensor is a lazily conjugated or negated view")


def _checked_items(items: object) -> Sequence[Any]:
    if not isinstance(items, list | tuple) or len(items) > limits.RECORDS:
        raise ValueError("a container is made of something other than a list")
    return items


def _ordered_dict(items: object = ()) -> OrderedDict[object, object]:
    return OrderedDict((hashable(key), value) for key, value in _checked_items(items))


def _bytes_from_text(text: str, encoding: str) -> bytes:
    """Return the bytes that protocol 2, which has no instruction for them, has pickled as text."""
    if encoding != "latin1":
        raise ValueError("bytes in an encoding other than latin1")
    return text.encode("latin1")


# For each global that is understood: what stands in for calling it.
BUILDERS: dict[str, Callable[..., object]] = {
    "argparse.Namespace": argparse.Namespace,
    "collections.OrderedDict": _ordered_dict,
    "collections.Counter": lambda counts: Counter(dict(counts.items())),
    "collections.defaultdict": lambda factory=None: {},
    "builtins.set": lambda items=(): set(map(hashable, _checked_items(items))),
    "builtins.frozenset": lambda items=(): frozenset(map(hashable, _checked_items(items))),
    "builtins.bytes": lambda: b"",
    "builtins.complex": lambda real, imaginary: complex(float(real), float(imaginary)),
    "_codecs.encode": _bytes_from_text,
    "torch.Size": lambda sizes: torch.Size(checked_shape(sizes)),
    "torch._utils._rebuild_tensor": _tensor_v1,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch_npu.utils.storage._rebuild_npu_tensor": _tensor_v1,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": _tensor_of_subclass,
    "numpy.core.multiarray._reconstruct": lambda *_: PendingArray(),
    "numpy.core.multiarray.scalar": lambda dtype, data: _numpy_elements(dtype, data)[0],
}


def resolve(module: object, name: object) -> torch.dtype | GlobalRef:
    """Return what stands for a global that a pickle names: one of torch's dtypes, or else just the name."""
    if not isinstance(module, str) or not isinstance(name, str) or len(module) + len(name) > _MAX_GLOBAL_NAME:
        raise ValueError("a global has no proper name")
    if module == "torch" and name in DTYPES:
        return DTYPES[name]
    return GlobalRef(f"{_MODULE_ALIASES.get(module, module)}.{name}")


def call(function: object, arguments: object) -> object:
    """Return the result of a pickle's call: what the global's builder makes, or else an `OpaqueObject`."""
    if not isinstance(function, GlobalRef | OpaqueObject) or not isinstance(arguments, tuple):
        raise ValueError("a call of something that is not a class or a function")
    if isinstance(function, GlobalRef) and function.name in BUILDERS:
        return BUILDERS[function.name](*arguments)
    return OpaqueObject(function.name, arguments)
