"""How a value that torch.load(weights_only=True) would refuse is stored: as a tag and a list of plain fields."""

from __future__ import annotations

import io
import pathlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from layerzero_ckpt.serialization import limits
from layerzero_ckpt.serialization.builders import hashable

TAG = "__layerzero_ckpt__"  # a tagged value is the dict {TAG: its tag, FIELDS: its fields}
FIELDS = "fields"
ATOMS = (str, int, float, bool, type(None), torch.dtype, torch.Size)  # the types that are stored as they are
PERMUTED = "permuted"  # the tag of a tensor whose dimensions lie in memory in another order
SPARSE = "sparse"

_FACTORIES = {None: None, "int": int, "float": float, "list": list, "dict": dict, "set": set}  # of a defaultdict
_FACTORY_NAMES = {factory: name for name, factory in _FACTORIES.items()}
_STORABLE_NUMPY_KINDS = "biufcUSmM"


def is_key(key: object, depth: int = 0) -> bool:
    """Return whether a value can be stored as a dict's key or a set's member."""
    if type(key) is not tuple:
        return type(key) in ATOMS
    if depth > limits.KEY_NESTING or len(key) > limits.KEY_ITEMS:
        return False
    return all(is_key(item, depth + 1) for item in key)


def take_apart(value: object) -> tuple[str, list[object]] | None:
    """Return the tag and the fields of a value that is no tensor, or None if they could not restore it."""
    if not _has_storable_content(value):
        return None
    for tag, codec in _CODECS.items():
        if type(value) is codec.kind or (codec.takes_subclasses and isinstance(value, codec.kind)):
            return tag, codec.fields_of(value)
    return None


def rebuild(tag: str, fields: list[Any]) -> object:
    """Rebuild a value from its tag and fields. Malformed fields may raise any exception."""
    if tag == PERMUTED:
        return _permuted_tensor(*fields)
    if tag == SPARSE:
        return _sparse_tensor(*fields)
    return _CODECS[tag].rebuild(*fields)


def _has_storable_content(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in _STORABLE_NUMPY_KINDS and value.dtype.itemsize > 0
    if isinstance(value, set | frozenset):
        return all(is_key(item) for item in value)
    if isinstance(value, defaultdict):
        return value.default_factory in _FACTORIES.values()
    return True


def _to_tensor(data: bytes | bytearray) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def _to_bytes(data: torch.Tensor) -> bytes:
    return data.numpy().tobytes()


def _array_fields(value: Any) -> list[object]:
    return [value.dtype.str, list(value.shape), _to_tensor(value.tobytes())]


def _array(dtype: str, shape: list[int], data: torch.Tensor) -> Any:
    return np.frombuffer(_to_bytes(data), np.dtype(dtype)).reshape(shape).copy()


def _permuted_tensor(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device="cpu").copy_(tensor)


def _sparse_tensor(indices: torch.Tensor, values: torch.Tensor, shape: list[int], coalesced: bool) -> torch.Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, device="cpu", is_coalesced=coalesced, check_invariants=True)


class _Codec(NamedTuple):
    kind: type
    fields_of: Callable[[Any], list[object]]
    rebuild: Callable[..., object]  # takes the fields as its arguments
    takes_subclasses: bool = False


_CODECS = {
    "ndarray": _Codec(np.ndarray, _array_fields, _array),
    "numpy": _Codec(np.generic, _array_fields, lambda *fields: _array(*fields)[()], takes_subclasses=True),
    "bytes": _Codec(bytes, lambda value: [_to_tensor(value)], _to_bytes),
    "bytearray": _Codec(bytearray, lambda value: [_to_tensor(value)], lambda data: bytearray(_to_bytes(data))),
    "BytesIO": _Codec(io.BytesIO, lambda value: [value.getvalue()], io.BytesIO),
    "set": _Codec(set, lambda value: [list(value)], lambda items: set(map(hashable, items))),
    "frozenset": _Codec(frozenset, lambda value: [list(value)], lambda items: frozenset(map(hashable, items))),
    "deque": _Codec(deque, lambda value: [list(value), value.maxlen], lambda items, maxlen: deque(items[:], maxlen)),
    "range": _Codec(range, lambda value: [value.start, value.stop, value.step], range),
    "complex": _Codec(complex, lambda value: [value.real, value.imag], complex),
    "Counter": _Codec(Counter, lambda value: [dict(value)], lambda counts: Counter(dict(counts))),
    "defaultdict": _Codec(
        defaultdict,
        lambda value: [_FACTORY_NAMES[value.default_factory], dict(value)],
        lambda factory, items: defaultdict(_FACTORIES[factory], items),
    ),
    "Path": _Codec(pathlib.PurePath, lambda value: [str(value)], pathlib.Path, takes_subclasses=True),
    "device": _Codec(torch.device, lambda value: [str(value)], torch.device),
}
