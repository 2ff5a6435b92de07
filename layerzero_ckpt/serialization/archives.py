"""torch.save archives, written as a stream and read without torch.load.

An archive is a zip with a record `data/<number>` for each storage, and a pickle, `data.pkl`, that refers to them.
What the pickle holds is called the document.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from layerzero_ckpt.errors import CorruptCheckpoint, Unsupported
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.io.sink import Sink
from layerzero_ckpt.messages import log
from layerzero_ckpt.serialization import limits
from layerzero_ckpt.serialization.builders import STORAGES, GlobalRef
from layerzero_ckpt.serialization.pickler import Pickled, TensorStream
from layerzero_ckpt.serialization.unpickler import unpickle
from layerzero_ckpt.serialization.zip_reader import read_directory
from layerzero_ckpt.serialization.zip_writer import Frame, WrittenRecord, ZipWriter, frame_of
from layerzero_ckpt.tensors.lazy import Extent
from layerzero_ckpt.tensors.records import Record

_BYTE_ORDER = b"little"


def frames_of(streams: Sequence[TensorStream], position: int, first_number: int = 0) -> list[Frame]:
    """Return the zip frames of these tensors' records, one after another from `position` in the archive on."""
    frames = []
    for number, stream in enumerate(streams, first_number):
        frame = frame_of(f"archive/data/{number}", stream.nbytes, position, stream.preamble)
        frames.append(frame)
        position = frame.end
    return frames


def write_pickle(archive: ZipWriter, pickled: bytes) -> WrittenRecord:
    """Add the pickle and the other records that torch.load needs. Return the offset and CRC of the pickle."""
    archive.add("archive/version", b"3\n")
    archive.add("archive/byteorder", _BYTE_ORDER)
    return archive.add("archive/data.pkl", pickled)


class ArchiveWriter:
    """Writes a document's tensors first and its metadata last, so that all metadata is one read from the end.

    Attributes:
        size_hint: The size of the archive without the zip's own headers.
    """

    def __init__(self, document: object) -> None:
        pickled = Pickled(document)
        self._pickle = pickled.fill({}).data
        self._streams = pickled.streams
        self.size_hint = len(self._pickle) + sum(stream.nbytes for stream in self._streams)

    def write(self, sink: Sink) -> None:
        """Append the archive to a file, which may hold other data before and after it."""
        archive = ZipWriter(sink)
        archive.add_all(frames_of(self._streams, 0), (stream.chunks() for stream in self._streams))
        write_pickle(archive, self._pickle)
        archive.finish()


def write_archive(file: Location, document: object) -> None:
    """Write a file as torch.save does, durably. `TensorStream`s in the document stand for tensors."""
    writer = ArchiveWriter(document)
    with file.create(writer.size_hint) as sink:
        writer.write(sink)


class Archive:
    """An open torch.save archive of any writer.

    Args:
        file: The file.
        base: Where in the file the archive starts.
        size: The size of the archive; by default that of the file.
        only_records: Whether to leave the pickle unread, for a file that is only to be verified.

    Attributes:
        records: The zip's records, by name without the top folder.
        document: What was saved, with a `LazyTensor` for each tensor and an `OpaqueObject` for each unknown object.

    Raises:
        CorruptCheckpoint: The file is missing, damaged or of another kind.
        Unsupported: The file is in torch's format from before 1.6, or big-endian.
    """

    def __init__(self, file: Location, base: int = 0, size: int | None = None, *, only_records: bool = False) -> None:
        self.file = file
        self.records = read_directory(file, base, size)
        if "data.pkl" not in self.records:
            raise CorruptCheckpoint(f"{file}: a zip file, but not a torch.save archive: it has no data.pkl.")
        if not any(record.crcs and record.crcs[0] for record in self.records.values()):
            log.warning("%s was saved with its checksums switched off, so damage cannot be noticed.", file)
            for record in self.records.values():
                record.crcs = None
        _require_little_endian(file, self.records)
        self.document: Any = None
        if not only_records:
            self.document = load_document(self.records["data.pkl"], lambda key: self.records[f"data/{key}"])


def _require_little_endian(file: Location, records: Mapping[str, Record]) -> None:
    record = records.get("byteorder")
    if record is None:
        return
    if record.size != len(_BYTE_ORDER) or bytes(record.read("the byte order")) != _BYTE_ORDER:
        raise Unsupported(
            f"{file}: written on a big-endian machine.", remedy="Load it with torch.load, and save it again."
        )


def load_document(pickled: Record, record_of: Callable[[str], Record]) -> Any:
    """Read an archive's document, and leave its tensors unread.

    Args:
        pickled: The record `data.pkl`.
        record_of: Returns the record of a storage's key, or raises LookupError.

    Raises:
        CorruptCheckpoint: The pickle is damaged, or over a limit.
    """
    if pickled.size > limits.METADATA_BYTES:
        raise CorruptCheckpoint(f"{pickled.file}: {pickled.size} bytes of metadata are over the limit.")
    return parse_document(bytes(pickled.read("the metadata (data.pkl)")), pickled.file, record_of)


def parse_document(data: bytes, source: object, record_of: Callable[[str], Record]) -> Any:
    """Parse a pickle in memory as `load_document` does. `source` names it in error messages."""

    def locate_storage(persistent_id: Any) -> Extent:
        kind, storage_class, key = persistent_id[:3]
        if kind != "storage" or not isinstance(storage_class, GlobalRef) or not isinstance(key, str):
            raise ValueError("a malformed storage")
        class_name = storage_class.name.rpartition(".")[2]
        try:
            dtype = torch.uint8 if class_name == "UntypedStorage" else STORAGES[class_name]
            return Extent(record_of(key), 0, dtype)
        except LookupError:
            raise ValueError(f"record {key} of type {class_name} is missing or unknown") from None

    return unpickle(data, source, locate_storage)
