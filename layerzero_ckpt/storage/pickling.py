"""The pickle of a torch.save archive, made from tensors that need not be in memory."""

from __future__ import annotations

import io
import math
import pickle
import secrets
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..errors import Unsupported
from ..layout.boxes import dense_strides
from . import limits, reader
from .builders import STORAGES
from .stored import Stored

_STORAGE_CLASSES = {dtype: getattr(torch, name) for name, dtype in STORAGES.items()}
_NO_HOOKS: OrderedDict[int, Any] = OrderedDict()
_PROTOCOL = 2  # the one that torch.load(weights_only=True) reads
_BODY = slice(2, -1)  # a pickle without its PROTO and STOP
_HOLE_ID = secrets.randbits(128) | 1 << 128  # no document has these bytes; unlike a string, a number is not memoized
_HOLE_BYTES = pickle.dumps(_HOLE_ID, _PROTOCOL)[_BODY] + pickle.BINPERSID


class Payload:
    """A tensor to write, as a leaf of a document. One that appears twice is stored once."""

    __slots__ = ("chunks", "dtype", "shape")

    def __init__(self, dtype: torch.dtype, shape: Sequence[int], chunks: Callable[[], Iterable[memoryview]]) -> None:
        self.dtype, self.shape, self.chunks = dtype, tuple(shape), chunks

    @classmethod
    def of_stored(cls, label: str, stored: Stored, on_progress: Callable[[int], None] | None = None) -> Payload:
        def chunks() -> Iterator[memoryview]:
            for slab in reader.slabs(label, stored):
                yield reader.as_bytes(slab)
                if on_progress:
                    on_progress(slab.nbytes)

        return cls(stored.dtype, stored.shape, chunks)

    @classmethod
    def of_tensor(cls, tensor: torch.Tensor) -> Payload:
        """For a contiguous CPU tensor that will not change."""
        return cls(tensor.dtype, tensor.shape, lambda: [reader.as_bytes(tensor)])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, slots=True)
class Hole:
    """A place in a document for a value that each write brings."""

    key: Hashable


class Pickled:
    """A document, pickled once for any number of files. `payloads` are its tensors, by record number."""

    def __init__(self, document: Any) -> None:
        pickler = _Pickler()
        self._pieces = pickler.dumps(document).split(_HOLE_BYTES)
        self._holes, self.payloads = pickler.holes, pickler.payloads
        # A new list is pickled as EMPTY_LIST, PUT and the next free number.
        self._objects = int.from_bytes(pickler.dumps([])[_BODY][2:], "little")

    def fill(self, values: Mapping[Any, Any]) -> tuple[bytes, list[Payload]]:
        """The whole pickle, and the tensors in these values. Their records follow those of `payloads`."""
        pickler = _HolePickler(len(self.payloads), self._objects)
        pieces = self._pieces[:1]
        for hole, piece in zip(self._holes, self._pieces[1:], strict=True):
            pieces += pickler.dumps(values[hole.key])[_BODY], piece
        data, records = b"".join(pieces), len(self.payloads) + len(pickler.payloads)
        if len(data) > limits.METADATA_BYTES // 2 or records > limits.RECORDS - 10:
            raise Unsupported(
                f"{records} tensors and {len(data)} bytes of other values are over the limit for one file, and "
                "could not be read back. Keep large values in tensors or NumPy arrays."
            )
        return data, pickler.payloads


class _StorageOf(NamedTuple):
    number: int
    payload: Payload


class _Records:
    """Makes a pickler refer to tensors as torch.save does."""

    dump: Callable[[Any], None]

    def __init__(self, first_record: int = 0) -> None:
        self._file, self._first = io.BytesIO(), first_record
        super().__init__(self._file, _PROTOCOL)  # type: ignore[call-arg]
        self.payloads: list[Payload] = []
        self.holes: list[Hole] = []

    def dumps(self, value: Any) -> bytes:
        self._file.seek(0)
        self.dump(value)
        self._file.truncate()
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            value = Payload.of_tensor(value.detach().cpu().contiguous())
        if not isinstance(value, Payload):
            return NotImplemented
        storage = _StorageOf(self._first + len(self.payloads), value)
        self.payloads.append(value)
        fields = (storage, 0, value.shape, dense_strides(value.shape), False, _NO_HOOKS)
        if value.dtype in _STORAGE_CLASSES:
            return torch._utils._rebuild_tensor_v2, fields
        return torch._utils._rebuild_tensor_v3, (*fields, value.dtype)

    def persistent_id(self, value: Any) -> Any:
        if type(value) is Hole:
            self.holes.append(value)
            return _HOLE_ID
        if type(value) is not _StorageOf:
            return None
        number, payload = value
        if kind := _STORAGE_CLASSES.get(payload.dtype):
            return "storage", kind, str(number), "cpu", math.prod(payload.shape)
        return "storage", torch.UntypedStorage, str(number), "cpu", payload.nbytes


class _Pickler(_Records, pickle.Pickler):
    pass


class _HolePickler(_Records, pickle._Pickler):
    """A pickle refers back to its objects by number, and only Python's own pickler can go on from another's."""

    def __init__(self, first_record: int, first_object: int) -> None:
        super().__init__(first_record)
        self._first_object = first_object

    def memoize(self: Any, value: Any) -> None:
        number = self._first_object + len(self.memo)
        self.write(self.put(number))
        self.memo[id(value)] = number, value
