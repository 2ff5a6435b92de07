"""The safetensors format, read lazily and written as a stream.

The `safetensors` package does neither at any Location.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from layerzero_ckpt.errors import CorruptCheckpoint, Unsupported, treat_as_corrupt
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.serialization.builders import DTYPES, checked_shape
from layerzero_ckpt.serialization.json_files import parse_json, to_json
from layerzero_ckpt.serialization.pickler import TensorStream
from layerzero_ckpt.serialization.stubs import HEAD_BYTES, refuse_stub
from layerzero_ckpt.sharding.boxes import Shape
from layerzero_ckpt.tensors.lazy import Extent, LazyTensor, StridedLazyTensor
from layerzero_ckpt.tensors.records import Record

_NAMES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "C64": "complex64",
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}
_DTYPES = {code: DTYPES[name] for code, name in _NAMES.items() if name in DTYPES}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
# A file is the length of its header, the header in JSON, and the tensors' bytes without gaps.
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_ALIGNMENT = 8
_METADATA = "__metadata__"
_SHARDING = "DCP_SHARDING_INFO"  # in the metadata of a file that torch.distributed.checkpoint wrote


def read_safetensors(file: Location) -> dict[str, LazyTensor]:
    """Read a safetensors file's header, and return its tensors by name, unread. The format has no checksums.

    Raises:
        CorruptCheckpoint: The file is missing or of another kind, or its header does not describe its bytes.
        Unsupported: A tensor has a dtype that this torch lacks.
    """
    return read_placed_safetensors(file)[0]


def read_placed_safetensors(file: Location) -> tuple[dict[str, LazyTensor], dict[str, Shape]]:
    """Return a safetensors file's lazy tensors, and the offset of each in a larger tensor where the file records it."""
    size = file.size()
    head = bytes(file.read(0, min(size, HEAD_BYTES)))
    refuse_stub(file, head)
    header_size = int.from_bytes(head[:_LENGTH_BYTES], "little")
    data_start = _LENGTH_BYTES + header_size
    if not head.startswith(b"{", _LENGTH_BYTES) or data_start > _MAX_HEADER_BYTES:
        raise CorruptCheckpoint(f"{file}: not a safetensors file: it is another kind of file, or its start is damaged.")
    with treat_as_corrupt(file):
        header = parse_json(bytes(file.read(_LENGTH_BYTES, header_size)))
        metadata = header.pop(_METADATA, None) or {}
        tensors = _locate_tensors(file, header, data_start)
        offsets = {}
        for name, place in parse_json(metadata.get(_SHARDING, "{}").encode()).items():
            offsets[name] = checked_shape(place["saved_offsets"])
    expected_size = data_start + sum(tensor.nbytes for tensor in tensors.values())
    if size != expected_size:
        state = "cut short" if size < expected_size else "too long"
        raise CorruptCheckpoint(
            f"{file}: the file is {state}: {size} bytes, not {expected_size}.", remedy="Copy it again."
        )
    return tensors, offsets


def _locate_tensors(file: Location, header: Mapping[str, Any], data_start: int) -> dict[str, LazyTensor]:
    tensors: dict[str, LazyTensor] = {}
    start = 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        dtype = _DTYPES.get(entry["dtype"])
        if dtype is None:
            raise Unsupported(f"{file}: {name} has the dtype {entry['dtype']!r}, which cannot be read.")
        shape = checked_shape(entry["shape"])
        size = math.prod(shape) * dtype.itemsize
        if entry["data_offsets"] != [start, start + size]:
            raise ValueError(f"the offsets of {name} do not fit its shape or its neighbours")
        record = Record(file, data_start + start, size, crcs=None)
        tensors[name] = StridedLazyTensor(Extent(record, 0, dtype), shape)
        start += size
    return tensors


def check_storable(tensors: Mapping[str, LazyTensor]) -> None:
    """Raise Unsupported if safetensors has no code for some tensor's dtype, or reserves its name."""
    refused = [
        f"{name} ({tensor.dtype})"
        for name, tensor in tensors.items()
        if tensor.dtype not in _CODES or name == _METADATA
    ]
    if refused:
        raise Unsupported(f"safetensors cannot hold {format_list(refused)}.", remedy="Convert to a .pt file.")


def is_storable(value: object) -> bool:
    """Return whether a value is a tensor of a dtype that safetensors has."""
    return isinstance(value, torch.Tensor) and value.dtype in _CODES


def write_safetensors(file: Location, streams: Mapping[str, TensorStream]) -> None:
    """Write these tensors as a safetensors file, durably. They must have passed `check_storable`."""
    widest_first = sorted(streams.items(), key=lambda item: -item[1].dtype.itemsize)  # keeps every tensor aligned
    header: dict[str, object] = {_METADATA: {"format": "pt"}}
    data_size = 0
    for name, stream in widest_first:
        offsets = (data_size, data_size + stream.nbytes)
        header[name] = {"dtype": _CODES[stream.dtype], "shape": stream.shape, "data_offsets": offsets}
        data_size += stream.nbytes
    text = to_json(header)
    padding = -len(text) % _ALIGNMENT
    text += b" " * padding
    with file.create(_LENGTH_BYTES + len(text) + data_size) as sink:
        sink.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for _, stream in widest_first:
            for chunk in stream.chunks():
                sink.write(chunk)
