"""The safetensors format, read lazily and written as a stream. The library does neither at any Location."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping

import torch

from ..errors import CorruptCheckpoint, Unsupported, some
from ..storage.builders import DTYPES, checked_shape
from ..storage.locations import Location
from ..storage.manifest import parse_json, parsing
from ..storage.pickling import Payload
from ..storage.records import Record
from ..storage.stored import Extent, Stored, Strided
from ..storage.zips import refuse_placeholder

_NAMES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "C64": "complex64",
    "BOOL": "bool",
    **{f"{sign[0].upper()}{bits}": f"{sign}{bits}" for sign in ("int", "uint") for bits in (8, 16, 32, 64)},
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}
_DTYPES = {code: DTYPES[name] for code, name in _NAMES.items() if name in DTYPES}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_HEADER_BYTES = 100_000_000  # the format's own limit
_METADATA = "__metadata__"


def read_safetensors(file: Location) -> dict[str, Stored]:
    size = file.size()
    head = bytes(file.read(0, min(size, 64)))
    refuse_placeholder(file, head)
    start = 8 + int.from_bytes(head[:8], "little")
    if head[8:9] != b"{" or start > _HEADER_BYTES:
        raise CorruptCheckpoint(f"{file}: not a safetensors file: it is another kind of file, or its start is damaged.")
    tensors: dict[str, Stored] = {}
    with parsing(file):
        header, end = parse_json(bytes(file.read(8, start - 8))), 0
        header.pop(_METADATA, None)
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if (dtype := _DTYPES.get(entry["dtype"])) is None:
                raise Unsupported(f"{file}: {name} has the dtype {entry['dtype']!r}, which cannot be read.")
            shape = checked_shape(entry["shape"])
            length = math.prod(shape) * dtype.itemsize
            if entry["data_offsets"] != [end, end + length]:
                raise ValueError(f"the offsets of {name} do not fit its shape or its neighbours")
            tensors[name] = Strided(Extent(Record(file, start + end, length, None), 0, dtype), shape)
            end += length
    if start + end != size:
        state = "cut short" if size < start + end else "too long"
        raise CorruptCheckpoint(f"{file}: the file is {state}: {size} bytes, not {start + end}. Copy it again.")
    return tensors


def check_storable(tensors: Mapping[str, Stored]) -> None:
    if odd := [f"{name} ({t.dtype})" for name, t in tensors.items() if t.dtype not in _CODES or name == _METADATA]:
        raise Unsupported(f"safetensors cannot hold {some(odd)}. Convert to a .pt file.")


def is_storable(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _CODES


def write_safetensors(file: Location, payloads: Mapping[str, Payload]) -> None:
    ordered = sorted(payloads.items(), key=lambda item: -item[1].dtype.itemsize)  # keeps every tensor aligned
    header: dict[str, object] = {_METADATA: {"format": "pt"}}
    end = 0
    for name, each in ordered:
        header[name] = {"dtype": _CODES[each.dtype], "shape": each.shape, "data_offsets": (end, end + each.nbytes)}
        end += each.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with file.create(8 + len(text) + end) as sink:
        sink.write(len(text).to_bytes(8, "little") + text)
        for _, each in ordered:
            for chunk in each.chunks():
                sink.write(chunk)
