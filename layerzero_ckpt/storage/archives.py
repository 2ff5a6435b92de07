"""torch.save archives, written as a stream and read without torch.load."""

from __future__ import annotations

import io
import math
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..errors import CorruptCheckpoint, Unsupported, log
from ..layout.boxes import dense_strides
from . import limits, reader
from .builders import STORAGES, Symbol
from .locations import Location
from .records import Record
from .sink import Sink
from .stored import Extent, Stored
from .unpickle import unpickle
from .zips import Written, ZipWriter, read_directory

_STORAGE_CLASSES = {dtype: getattr(torch, name) for name, dtype in STORAGES.items()}
_NO_HOOKS: OrderedDict[int, Any] = OrderedDict()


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


class _StorageOf(NamedTuple):
    number: int
    payload: Payload


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)  # the one that torch.load(weights_only=True) reads
        self.payloads: list[Payload] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            value = Payload.of_tensor(value.detach().cpu().contiguous())
        if not isinstance(value, Payload):
            return NotImplemented
        self.payloads.append(value)
        storage = _StorageOf(len(self.payloads) - 1, value)
        fields = (storage, 0, value.shape, dense_strides(value.shape), False, _NO_HOOKS)
        if value.dtype in _STORAGE_CLASSES:
            return torch._utils._rebuild_tensor_v2, fields
        return torch._utils._rebuild_tensor_v3, (*fields, value.dtype)

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not _StorageOf:
            return None
        number, payload = value
        if kind := _STORAGE_CLASSES.get(payload.dtype):
            return "storage", kind, str(number), "cpu", math.prod(payload.shape)
        return "storage", torch.UntypedStorage, str(number), "cpu", payload.nbytes


class ArchiveWriter:
    """Tensors first and metadata last, so that all metadata is one read from the end."""

    def __init__(self, document: Any) -> None:
        buffer = io.BytesIO()
        pickler = _Pickler(buffer)
        pickler.dump(document)
        self._pickled, self.payloads = buffer.getvalue(), pickler.payloads
        if len(self._pickled) > limits.METADATA_BYTES // 2 or len(self.payloads) > limits.RECORDS - 10:
            raise Unsupported(
                f"{len(self.payloads)} tensors and {len(self._pickled)} bytes of other values are over the limit "
                "for one file, and could not be read back. Keep large values in tensors or NumPy arrays."
            )

    @property
    def size_hint(self) -> int:
        return len(self._pickled) + sum(payload.nbytes for payload in self.payloads)

    def write_tensors(self, archive: ZipWriter) -> list[Written]:
        return [archive.add(f"archive/data/{i}", each.nbytes, each.chunks()) for i, each in enumerate(self.payloads)]

    def write_pickle(self, archive: ZipWriter) -> Written:
        for name, content in (("version", b"3\n"), ("byteorder", b"little")):
            archive.add(f"archive/{name}", len(content), [content], framed=True)
        return archive.add("archive/data.pkl", len(self._pickled), [self._pickled], framed=True)

    def write(self, sink: Sink) -> None:
        archive = ZipWriter(sink)
        self.write_tensors(archive)
        self.write_pickle(archive)
        archive.finish()


def write_archive(file: Location, document: Any) -> None:
    """Like torch.save, with Payloads standing for tensors."""
    writer = ArchiveWriter(document)
    with file.create(writer.size_hint) as sink:
        writer.write(sink)


class Archive:
    """Any torch.save file, or a part of a file that is one. Tensors in `document` are `Strided`: still unread."""

    def __init__(self, file: Location, base: int = 0, size: int | None = None) -> None:
        self.file, self.records = file, read_directory(file, base, size)
        if (pickled := self.records.get("data.pkl")) is None:
            raise CorruptCheckpoint(f"{file}: a zip file, but not a torch.save archive: it has no data.pkl.")
        if not any(record.crcs and record.crcs[0] for record in self.records.values()):
            log.warning("%s was saved with its checksums switched off, so damage cannot be noticed.", file)
            for record in self.records.values():
                record.crcs = None
        order = self.records.get("byteorder")
        if order and (order.size != 6 or bytes(order.read("the byte order")) != b"little"):
            raise Unsupported(f"{file}: written on a big-endian machine. Load it with torch.load, and save it again.")
        self.document = load_document(pickled, lambda key: self.records[f"data/{key}"])


def load_document(pickled: Record, record_of: Callable[[str], Record]) -> Any:
    def storage(identity: Any) -> Extent:
        kind, key = identity[1:3]
        if identity[0] != "storage" or not isinstance(kind, Symbol) or not isinstance(key, str):
            raise ValueError("a malformed storage")
        name = kind.name.rpartition(".")[2]
        try:
            return Extent(record_of(key), 0, torch.uint8 if name == "UntypedStorage" else STORAGES[name])
        except LookupError:
            raise ValueError(f"record {key} of type {name} is missing or unknown") from None

    if pickled.size > limits.METADATA_BYTES:
        raise CorruptCheckpoint(f"{pickled.file}: {pickled.size} bytes of metadata are over the limit.")
    return unpickle(bytes(pickled.read("the metadata (data.pkl)")), pickled.file, storage)
