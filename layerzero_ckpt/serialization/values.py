"""Python values in a checkpoint, in a form that torch.load(weights_only=True) and our own reader both take."""

from __future__ import annotations

import argparse
import enum
import math
import os
import re
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from zlib_ng.zlib_ng import crc32

from layerzero_ckpt.errors import CorruptCheckpoint, Unsupported
from layerzero_ckpt.io.locations import redact
from layerzero_ckpt.serialization import limits, tagged_values
from layerzero_ckpt.serialization.builders import OpaqueObject
from layerzero_ckpt.serialization.tagged_values import ATOMS, FIELDS, TAG, is_key
from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.lazy import LazyTensor, StridedLazyTensor
from layerzero_ckpt.tensors.memory import as_bytes, has_memory, memory_order
from layerzero_ckpt.tensors.read_plan import Request
from optim_state import torch_private

_MAX_DEPTH = limits.NESTING // 3  # a tag adds levels in the file, and so does the document around the value
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_MAX_INTEGER_BITS = 2000
_MAX_EXPANDED_BYTES = 16 << 20  # strides of 0 can make a tensor of any size from a record of one element
_SECRET_NAME = re.compile(
    r"(^|_)(secret|password|passwd|credentials?|(api|access|secret)_key(_id)?|(hf|auth|access|session)_token)($|_)"
)


def encode(value: Any, where: str, depth: int = 0) -> Any:
    """Make the deep copy of a value that goes into a file. `decode` is the inverse.

    Args:
        value: Numbers, strings, containers, tensors, NumPy values and the other types of `tagged_values`.
        where: The value's name in error messages.
        depth: How deep in another value this one lies.

    Returns:
        Atoms, lists, tuples, dicts, namespaces and contiguous CPU tensors, which share no memory with `value`.

    Raises:
        Unsupported: Some part of the value would not come back as it is.
    """
    kind = type(value)
    if kind in ATOMS and (kind is not int or value.bit_length() < _MAX_INTEGER_BITS):
        return value
    if kind is torch.torch_version.TorchVersion:
        return str(value)
    if depth > _MAX_DEPTH:
        raise Unsupported(f"{where} is nested more than {_MAX_DEPTH} levels deep, or contains itself.")
    if depth == 0 and count_objects(value, limits.PICKLE_OBJECTS) > limits.PICKLE_OBJECTS:
        raise Unsupported(
            f"{where} has more objects than the limit of {limits.PICKLE_OBJECTS:,}.",
            remedy="Keep long series of numbers in a tensor or an array.",
        )
    if is_dense(value):
        return _encode_dense(value, where)
    if kind is torch.Tensor and value.layout == torch.sparse_coo:
        fields = [*torch_private.sparse_indices_and_values(value), list(value.shape), value.is_coalesced()]
        return {TAG: tagged_values.SPARSE, FIELDS: encode(fields, where, depth)}
    if kind in (list, tuple):
        return kind(encode(item, f"{where}[{index}]", depth + 1) for index, item in enumerate(value))
    if kind in (dict, OrderedDict) and TAG not in value:
        return _encode_dict(value, where, depth)
    if kind is argparse.Namespace:
        return argparse.Namespace(**encode(vars(value), where, depth))
    return _encode_tagged(value, where, depth)


def count_objects(value: object, limit: int) -> int:
    """Count the objects of a value, a shared one at each of its places. The count may stop anywhere above `limit`."""
    counts: dict[int, int] = {}

    def count(item: Any, depth: int) -> int:
        if id(item) in counts:
            return counts[id(item)]
        counts[id(item)] = 1  # for a container that contains itself
        total = 1 + len(item)
        if total > limit or depth > limits.NESTING:
            return total
        for child in item.values() if isinstance(item, dict) else item:
            if isinstance(child, _CONTAINERS):
                total += count(child, depth + 1) - 1
        counts[id(item)] = total
        return total

    return count(value, 0) if isinstance(value, _CONTAINERS) else 1


def _encode_dense(tensor: torch.Tensor, where: str) -> object:
    """Copy a dense tensor to the host, and record a permuted layout, since kernels sum in the order of the strides."""
    if tensor.is_meta or not has_memory(tensor):
        raise Unsupported(f"{where} has no values: it is on the meta device, or its storage has been freed.")
    copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    order = memory_order(tensor)
    if order is None:
        return copy
    return {TAG: tagged_values.PERMUTED, FIELDS: [copy, order]}


def _encode_dict(mapping: dict[object, object], where: str, depth: int) -> dict[object, object]:
    encoded = type(mapping)()
    for key, item in mapping.items():
        if not is_key(key):
            raise Unsupported(
                f"{where} has the key {key!r}.", remedy="Use strings, Python numbers or short tuples of them as keys."
            )
        encoded[key] = encode(item, f"{where}[{key!r}]", depth + 1)
    return encoded


def _encode_tagged(value: object, where: str, depth: int) -> dict[str, object]:
    tag_and_fields = tagged_values.take_apart(value)
    if tag_and_fields is None:
        kind = type(value)
        raise Unsupported(
            f"{where} is a {kind.__module__}.{kind.__qualname__}, which could not be read back without running code.",
            remedy="Pass plain data (numbers, strings, containers, tensors, NumPy values), or an object with "
            "state_dict and load_state_dict.",
        )
    tag, fields = tag_and_fields
    return {TAG: tag, FIELDS: [encode(item, where, depth + 1) for item in fields]}


def decode(value: object, label: str) -> Any:
    """Turn a part of a document into the value that was saved.

    Args:
        value: The part of the document, which is not changed.
        label: Its name in error messages.

    Returns:
        A copy, with its tensors read and verified into CPU memory, and its tagged values restored.

    Raises:
        CorruptCheckpoint: A tensor is damaged, or a tagged value is malformed.
    """
    requests = []

    def allocate(leaf: object) -> object:
        if not isinstance(leaf, LazyTensor):
            return leaf
        record = None
        if isinstance(leaf, StridedLazyTensor):
            record = leaf.extent.record
        if record and leaf.nbytes > max(record.size, _MAX_EXPANDED_BYTES):
            raise CorruptCheckpoint(f"{record.file}: a tensor in {label} is far larger than its record.")
        tensor = torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu")
        requests.append(Request(label, leaf, Shard.whole(leaf.shape), tensor))
        return tensor

    copy = transform(value, allocate)
    reader.fill(requests)
    try:
        return _untag(copy)
    except Exception as error:
        raise CorruptCheckpoint(f"{label}: a stored value is malformed ({error}).") from None


def _untag(value: Any) -> object:
    """Restore the tagged values within a value, whose dicts and namespaces are changed in place."""
    if isinstance(value, dict):
        for key, item in value.items():
            value[key] = _untag(item)
        if TAG in value:
            return tagged_values.rebuild(value[TAG], value[FIELDS])
    elif type(value) in (list, tuple):
        return type(value)(map(_untag, value))
    elif isinstance(value, argparse.Namespace):
        _untag(vars(value))
    return value


def is_dense(value: Any) -> bool:
    """Return whether a value is a tensor that is no more than its elements: not sparse, quantized or of a subclass."""
    is_plain_tensor = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_plain_tensor and value.layout == torch.strided and not value.is_quantized


def transform(value: Any, leaf: Callable[[Any], object]) -> Any:
    """Return a copy of a document with `leaf` applied to everything that is not a dict, list, tuple or namespace."""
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


def content_checksum(encoded: object) -> int:
    """Return a checksum of what `encode` returned. It is equal for equal values, in any process."""

    def summary(leaf: object) -> object:
        if isinstance(leaf, torch.Tensor):
            return leaf.dtype, leaf.shape, crc32(as_bytes(leaf))
        return leaf

    return crc32(repr(transform(encoded, summary)).encode())


def holds_arrays(value: Any) -> bool:
    """Return whether a tensor of more than one element, lazy or in memory, is anywhere in this value."""
    if isinstance(value, torch.Tensor | LazyTensor):
        return math.prod(value.shape) > 1
    if isinstance(value, dict):
        return any(map(holds_arrays, value.values()))
    return type(value) in (list, tuple) and any(map(holds_arrays, value))


class _NotPlain(Exception):
    """A training argument has no form in plain values."""


def plain_args(args: Mapping[str, object]) -> tuple[argparse.Namespace, list[str]]:
    """Return the training arguments as plain values without credentials, and the names of those that were dropped."""
    kept = {}
    dropped = []
    for name, value in args.items():
        if isinstance(value, str) and _is_secret(name):
            dropped.append(name)
            continue
        try:
            kept[name] = _plain(value)
        except (_NotPlain, RecursionError):
            dropped.append(name)
    return argparse.Namespace(**kept), dropped


def _is_secret(name: object) -> bool:
    return bool(_SECRET_NAME.search(str(name).lower()))


def _plain(value: object, depth: int = 0) -> Any:
    if isinstance(value, enum.Enum):
        return _plain(value.value, depth)
    if isinstance(value, OpaqueObject) and ".enums." in value.name and len(value.args) == 1:  # a stored enum
        return _plain(value.args[0], depth)
    if isinstance(value, str | os.PathLike):
        text = str(os.fspath(value))
        return redact(text) if "://" in text else text
    if isinstance(value, np.generic) or (isinstance(value, torch.Tensor) and math.prod(value.shape) == 1):
        return _plain(value.item(), depth)
    if type(value) in ATOMS:
        return value
    if depth >= _MAX_DEPTH:
        raise _NotPlain
    return _plain_container(value, depth + 1)


def _plain_container(value: object, depth: int) -> object:
    if isinstance(value, list):
        return [_plain(item, depth) for item in value]
    if isinstance(value, tuple):
        return tuple(_plain(item, depth) for item in value)
    if isinstance(value, set | frozenset):  # such as MindSpeed's no-op layers
        items = [_plain(item, depth) for item in value]
        try:
            return sorted(items)
        except TypeError:
            raise _NotPlain from None
    if isinstance(value, dict) and all(map(is_key, value)):
        return {key: _plain(item, depth) for key, item in value.items() if not _is_secret(key)}
    raise _NotPlain
