"""torch.save archives, written as a stream and read without torch.load."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import CorruptCheckpoint, Unsupported, log
from . import limits
from .builders import STORAGES, Symbol
from .locations import Location
from .pickling import Payload, Pickled
from .records import Record
from .sink import Sink
from .stored import Extent
from .unpickle import unpickle
from .zips import Frame, ZipWriter, frame_of, read_directory


def frames_of(payloads: Sequence[Payload], at: int, first: int = 0) -> list[Frame]:
    """For records numbered from `first` on, the first of which starts at `at`."""
    frames: list[Frame] = []
    for number, payload in enumerate(payloads, first):
        frames.append(frame_of(f"archive/data/{number}", payload.nbytes, frames[-1].end if frames else at))
    return frames


def write_pickle(archive: ZipWriter, pickled: bytes) -> tuple[int, int]:
    """Gives its offset and its CRC."""
    archive.add("archive/version", b"3\n")
    archive.add("archive/byteorder", b"little")
    return archive.add("archive/data.pkl", pickled)


class ArchiveWriter:
    """Tensors first and metadata last, so that all metadata is one read from the end."""

    def __init__(self, document: Any) -> None:
        pickled = Pickled(document)
        self._pickled, self._payloads = pickled.fill({})[0], pickled.payloads
        self.size_hint = len(self._pickled) + sum(payload.nbytes for payload in self._payloads)

    def write(self, sink: Sink) -> None:
        archive = ZipWriter(sink)
        archive.add_all(frames_of(self._payloads, 0), (payload.chunks() for payload in self._payloads))
        write_pickle(archive, self._pickled)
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
