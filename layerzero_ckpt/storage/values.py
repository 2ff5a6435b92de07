"""Python values in a checkpoint, in a form that torch.load(weights_only=True) and our own reader both take."""

from __future__ import annotations

import argparse
import enum
import io
import math
import os
import pathlib
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ..errors import CorruptCheckpoint, Unsupported
from ..layout.shards import Shard
from . import limits, reader
from .builders import Inert, hashable
from .locations import redact
from .stored import Stored

_TAG = "__layerzero_ckpt__"
_ATOMS = (str, int, float, bool, type(None), torch.dtype, torch.Size)
_FACTORIES = {None: None, "int": int, "float": float, "list": list, "dict": dict, "set": set}
_SECRET = re.compile(
    r"(^|_)(secret|password|passwd|credentials?|(api|access|secret)_key(_id)?|(hf|auth|access|session)_token)($|_)"
)


def _bytes(data: bytes | bytearray) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def _array(dtype: str, shape: list[int], data: torch.Tensor) -> Any:
    return np.frombuffer(data.numpy().tobytes(), np.dtype(dtype)).reshape(shape).copy()


def _default_dict(value: Any) -> list[Any]:
    return [{factory: name for name, factory in _FACTORIES.items()}[value.default_factory], dict(value)]


# tag: (type, its fields, the value from those fields)
_TAGGED: dict[str, tuple[Any, Callable[[Any], list[Any]], Callable[..., Any]]] = {
    "ndarray": (np.ndarray, lambda v: [v.dtype.str, list(v.shape), _bytes(v.tobytes())], _array),
    "numpy": (np.generic, lambda v: [v.dtype.str, [], _bytes(v.tobytes())], lambda *fields: _array(*fields)[()]),
    "bytes": (bytes, lambda v: [_bytes(v)], lambda data: data.numpy().tobytes()),
    "bytearray": (bytearray, lambda v: [_bytes(v)], lambda data: bytearray(data.numpy().tobytes())),
    "BytesIO": (io.BytesIO, lambda v: [v.getvalue()], io.BytesIO),
    "set": (set, lambda v: [list(v)], lambda items: set(map(hashable, items))),
    "frozenset": (frozenset, lambda v: [list(v)], lambda items: frozenset(map(hashable, items))),
    "deque": (deque, lambda v: [list(v), v.maxlen], lambda items, most: deque(items[:], most)),
    "range": (range, lambda v: [v.start, v.stop, v.step], range),
    "complex": (complex, lambda v: [v.real, v.imag], complex),
    "Counter": (Counter, lambda v: [dict(v)], lambda counts: Counter(dict(counts))),
    "defaultdict": (defaultdict, _default_dict, lambda factory, items: defaultdict(_FACTORIES[factory], items)),
    "Path": (pathlib.PurePath, lambda v: [str(v)], pathlib.Path),
    "device": (torch.device, lambda v: [str(v)], torch.device),
}


def encode(value: Any, where: str, depth: int = 0) -> Any:
    """A deep copy for the file. Whatever would not come back as it is, is refused now."""
    kind = type(value)
    if kind in _ATOMS and (kind is not int or value.bit_length() < 2000):
        return value
    if kind is torch.torch_version.TorchVersion:
        return str(value)
    if depth > limits.NESTING // 3:
        raise Unsupported(f"{where} is nested more than {limits.NESTING // 3} levels deep, or contains itself.")
    if is_dense(value):
        return value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    if kind in (list, tuple):
        return kind(encode(item, f"{where}[{i}]", depth + 1) for i, item in enumerate(value))
    if kind in (dict, OrderedDict) and _TAG not in value:
        return kind((_key(key, where), encode(item, f"{where}[{key!r}]", depth + 1)) for key, item in value.items())
    if kind is argparse.Namespace:
        return argparse.Namespace(**encode(vars(value), where, depth))
    if _is_taggable(value):
        for tag, (base, fields, _) in _TAGGED.items():
            if kind is base or (base in (np.generic, pathlib.PurePath) and isinstance(value, base)):
                return {_TAG: tag, "fields": [encode(item, where, depth + 1) for item in fields(value)]}
    raise Unsupported(
        f"{where} is a {kind.__module__}.{kind.__qualname__}, which could not be read back without running code. "
        "Pass plain data (numbers, strings, containers, tensors, NumPy values), or an object with state_dict and "
        "load_state_dict."
    )


def is_dense(value: Any) -> bool:
    """Whether it is a tensor that is no more than its elements."""
    plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return plain and value.layout == torch.strided and not value.is_quantized


def _is_taggable(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufcUSmM" and value.dtype.itemsize > 0
    if isinstance(value, set | frozenset):
        return all(_is_key(item) for item in value)
    return not isinstance(value, defaultdict) or value.default_factory in _FACTORIES.values()


def _is_key(key: Any, depth: int = 0) -> bool:
    if type(key) is tuple:
        return depth <= 2 and len(key) <= 64 and all(_is_key(item, depth + 1) for item in key)
    return type(key) in _ATOMS


def _key(key: Any, where: str) -> Any:
    if not _is_key(key):
        raise Unsupported(f"{where} has the key {key!r}. Use strings, Python numbers or short tuples of them as keys.")
    return key


def transform(value: Any, leaf: Callable[[Any], Any]) -> Any:
    """A copy of a document with `leaf` applied to everything that is not a container."""
    if isinstance(value, dict):
        result = value.copy()
        for key, item in value.items():
            result[key] = transform(item, leaf)
        return result
    if type(value) in (list, tuple):
        return type(value)(transform(item, leaf) for item in value)
    if isinstance(value, argparse.Namespace):
        return argparse.Namespace(**transform(vars(value), leaf))
    return leaf(value)


def decode(value: Any, label: str) -> Any:
    """A part of a document as live values: its tensors read and verified, and tagged values restored."""
    requests = []

    def allocate(leaf: Any) -> Any:
        if not isinstance(leaf, Stored):
            return leaf
        record = getattr(leaf, "extent", (None,))[0]
        if record and leaf.nbytes > max(record.size, 1 << 24):
            raise CorruptCheckpoint(f"{record.file}: a tensor in {label} is far larger than its record.")
        tensor = torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu")
        requests.append(reader.Request(label, leaf, Shard.whole(leaf.shape), tensor))
        return tensor

    value = transform(value, allocate)
    reader.fill(requests)
    try:
        return _untag(value)
    except Exception as error:
        raise CorruptCheckpoint(f"{label}: a stored value is malformed ({error}).") from None


def _untag(value: Any) -> Any:
    if isinstance(value, dict):
        for key, item in value.items():
            value[key] = _untag(item)
        return _TAGGED[value[_TAG]][2](*value["fields"]) if _TAG in value else value
    if type(value) in (list, tuple):
        return type(value)(map(_untag, value))
    if isinstance(value, argparse.Namespace):
        _untag(vars(value))
    return value


def plain_args(args: Mapping[str, Any]) -> tuple[argparse.Namespace, list[str]]:
    """Training arguments as plain values without credentials, and the names of those that had to be dropped."""
    kept, dropped = {}, []
    for name, value in args.items():
        try:
            if isinstance(value, str) and _SECRET.search(name.lower()):
                raise TypeError
            kept[name] = _plain(value)
        except (TypeError, RecursionError):
            dropped.append(name)
    return argparse.Namespace(**kept), dropped


def _plain(value: Any, depth: int = 0) -> Any:
    if isinstance(value, enum.Enum):
        return _plain(value.value, depth)
    if isinstance(value, Inert) and ".enums." in value.name and len(value.args) == 1:
        return _plain(value.args[0], depth)
    if isinstance(value, str | os.PathLike):
        text = str(os.fspath(value))
        return redact(text) if "://" in text else text
    if isinstance(value, np.generic) or (isinstance(value, torch.Tensor) and math.prod(value.shape) == 1):
        return _plain(value.item(), depth)
    if type(value) in _ATOMS:
        return value
    if depth < limits.NESTING // 3:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(_plain(item, depth + 1) for item in value)
        if isinstance(value, dict) and all(map(_is_key, value)):
            public = (item for item in value.items() if not _SECRET.search(str(item[0]).lower()))
            return {key: _plain(item, depth + 1) for key, item in public}
    raise TypeError
