"""model_<rank>.pt: a torch.save archive that also indexes and checksums itself."""

from __future__ import annotations

import functools
import itertools
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from zlib_ng.zlib_ng import crc32

from ..errors import CheckpointError, CorruptCheckpoint
from ..layout.shards import Shard
from . import limits
from .archives import frames_of, load_document, write_pickle
from .locations import Location
from .manifest import VERSION, FileEntry, ShardTable, join_json, parse_json, parsing, to_json
from .pickling import Hole, Payload, Pickled
from .reader import scratch_buffer
from .records import Record, block_count
from .stored import Extent
from .zips import ZipWriter, frame_of, read_directory

SECTION = "layerzero_ckpt"  # our key in the document, and the folder of our records in the zip
_MARK, _MARK_TEXT = f"archive/{SECTION}/version", b"%d" % VERSION
_NAME_AT = 30  # of the first record, in any zip


class Item(NamedTuple):
    """A named shard, and the leaf of the document that holds it."""

    name: str
    part: str
    shard: Shard
    payload: Payload


def file_name(rank: int) -> str:
    return f"model_{rank}.pt"


def has_our_mark(file: Location) -> bool | None:
    """None if the file is not even the start of a zip."""
    head = bytes(file.read(0, min(file.size(), _NAME_AT + len(_MARK))))
    if not head.startswith(b"PK\3\4") or len(head) < _NAME_AT + len(_MARK):
        return None
    return head[_NAME_AT:] == _MARK.encode()


class RankFileWriter:
    """Works out all that does not depend on the tensors' values and the document's holes, for any number of saves."""

    def __init__(self, rank: int, document: dict[str, Any], items: Sequence[Item]) -> None:
        self._rank = rank
        identity = {"version": VERSION, "save_id": Hole("save_id"), "rank": rank}
        self._pickled = Pickled({**document, SECTION: {**document.get(SECTION, {}), **identity}})
        self.payloads = self._pickled.payloads
        self._frames = frames_of(self.payloads, frame_of(_MARK, len(_MARK_TEXT), 0).end)
        self._crc_ends = array("Q", itertools.accumulate(block_count(frame.size) for frame in self._frames))
        numbers = {id(payload): number for number, payload in enumerate(self.payloads)}
        table, shards = ShardTable(), {shard: i for i, shard in enumerate(dict.fromkeys(item.shard for item in items))}
        parts: dict[str, dict[str, list[Any]]] = {}
        for name, part, shard, payload in items:
            columns = parts.setdefault(part, {"names": [], "records": [], "shards": []})
            for column, value in zip(columns.values(), (name, numbers[id(payload)], shards[shard])):
                column.append(value)
        self._contents = to_json({"parts": parts, "shards": list(map(table.encode, shards)), "boxes": table.boxes})

    def write(
        self, folder: Location, save_id: str, values: Mapping[Any, Any], contents: Iterable[Iterable[memoryview]]
    ) -> tuple[FileEntry, list[int]]:
        """`contents` are the bytes of `payloads`. Durable on return. Gives the manifest's line, and their CRCs."""
        pickled, more = self._pickled.fill({**values, "save_id": save_id})
        size_hint = len(pickled) + sum(frame.size for frame in self._frames) + sum(each.nbytes for each in more)
        with (folder / file_name(self._rank)).create(size_hint) as sink:
            archive = ZipWriter(sink)
            archive.add(_MARK, _MARK_TEXT)
            crcs = archive.add_all(self._frames, contents)
            further = frames_of(more, archive.position, len(self._frames))
            crcs += archive.add_all(further, (payload.chunks() for payload in more))
            metadata, frames_crc = archive.position, archive.take_frames_crc()
            pickle_at, pickle_crc = write_pickle(archive, pickled)
            crcs_at, _ = archive.add(f"archive/{SECTION}/checksums", crcs.tobytes())
            index = {
                "version": VERSION,
                "save_id": save_id,
                "rank": self._rank,
                "frames_crc": frames_crc,
                "pickle": (pickle_at, len(pickled), pickle_crc),
                "checksums": (crcs_at, len(crcs) * crcs.itemsize),
                "offsets": [frame.offset for frame in self._frames + further],
                "sizes": [frame.size for frame in self._frames + further],
            }
            text = join_json(to_json(index), self._contents)
            index_at, _ = archive.add(f"archive/{SECTION}/index.json", text)
            archive.finish()
        crc = archive.take_frames_crc()
        entry = FileEntry(file_name(self._rank), archive.position, metadata, crc, index_at, len(text))
        return entry, [crcs[end - 1] for end in self._crc_ends]


def write_rank_file(
    folder: Location, save_id: str, rank: int, document: dict[str, Any], items: Sequence[Item]
) -> FileEntry:
    writer = RankFileWriter(rank, document, items)
    return writer.write(folder, save_id, {}, (payload.chunks() for payload in writer.payloads))[0]


@functools.lru_cache(maxsize=256)
def _positions(names: tuple[str, ...]) -> dict[str, int]:
    """Shared by the files of ranks that hold the same names, which keeps thousands of open files small."""
    return {name: position for position, name in enumerate(names)}


def check_size(file: Location, entry: FileEntry, save_id: str, rank: int) -> None:
    if (size := file.size()) != entry.size:
        raise _diagnosis(file, save_id, rank, f"the file has {size} bytes, not {entry.size}", entry.size)


class RankFile:
    """Opening reads and verifies all metadata in one request."""

    def __init__(self, file: Location, entry: FileEntry, save_id: str, rank: int) -> None:
        self.file, self._metadata = file, entry.metadata
        check_size(file, entry, save_id, rank)
        if entry.size - entry.metadata > 2 * limits.METADATA_BYTES:
            raise CorruptCheckpoint(f"{file}: its metadata is over the limit of {2 * limits.METADATA_BYTES} bytes.")
        tail = file.read(entry.metadata, entry.size - entry.metadata)
        if crc32(tail) != entry.crc:
            raise _diagnosis(file, save_id, rank, "checksum mismatch in the metadata", entry.size)
        with parsing(file):
            index = parse_json(bytes(tail[entry.index_at - entry.metadata :][: entry.index_size]))
            if (index["save_id"], index["rank"]) != (save_id, rank):
                raise _diagnosis(file, save_id, rank, "it is not the file that the manifest means", entry.size)
            offset, size, crc = array("Q", index["pickle"])
            self._pickle, self._frames_crc = Record(file, offset, size, [crc]), index["frames_crc"]
            self._offsets, self._sizes = array("Q", index["offsets"]), array("Q", index["sizes"])
            self._first_crc = array("Q", itertools.accumulate(map(block_count, self._sizes), initial=0))
            self._crcs = memoryview(
                bytes(tail[index["checksums"][0] - entry.metadata :][: index["checksums"][1]])
            ).cast("I")
            inside = all(at + size <= entry.metadata for at, size in zip(self._offsets, self._sizes, strict=True))
            if len(self._crcs) != self._first_crc[-1] or not inside:
                raise ValueError("the records do not fit the file")
            boxes = ShardTable.decode_boxes(index["boxes"])
            self._shards = [ShardTable.decode(boxes, shard) for shard in index["shards"]]
            self._parts = {
                part: (_positions(tuple(each["names"])), array("I", each["records"]), array("I", each["shards"]))
                for part, each in index["parts"].items()
            }

    def _record(self, number: int) -> Record:
        crcs = self._crcs[self._first_crc[number] : self._first_crc[number + 1]]
        return Record(self.file, self._offsets[number], self._sizes[number], crcs)

    @functools.cached_property
    def document(self) -> dict[str, Any]:
        document = load_document(self._pickle, lambda key: self._record(int(key)))
        if not isinstance(document, dict) or not isinstance(document.get(SECTION), dict):
            raise CorruptCheckpoint(f"{self.file}: not the content of a rank file.")
        return document

    @property
    def optimizer_names(self) -> dict[int, list[str]]:
        return dict(self.document[SECTION].get("optimizer_names", {}))

    def names(self) -> Iterator[tuple[str, str]]:
        return ((name, part) for part, (positions, _, _) in self._parts.items() for name in positions)

    def holds(self, name: str, part: str, shard: Shard) -> bool:
        if part not in self._parts or name not in self._parts[part][0]:
            return False
        positions, _, shards = self._parts[part]
        with parsing(self.file):
            return bool(self._shards[shards[positions[name]]] == shard)

    def extent(self, name: str, part: str, shard: Shard, dtype: torch.dtype) -> Extent:
        if self.holds(name, part, shard):
            positions, records, _ = self._parts[part]
            with parsing(self.file):
                record = self._record(records[positions[name]])
            if record.size == shard.numel * dtype.itemsize:
                return Extent(record, 0, dtype)
        raise CorruptCheckpoint(f"{self.file}: it lacks the shard of {name} ({part}) that the manifest lists.")

    def problems(self) -> Iterator[str]:
        """Checks every byte of the file."""
        labels = {
            records[position]: f"{name} ({part})"
            for part, (positions, records, _) in self._parts.items()
            for name, position in positions.items()
        }
        frames = end = 0
        with scratch_buffer() as scratch, parsing(self.file):
            for number, (offset, size) in enumerate([*zip(self._offsets, self._sizes), (self._metadata, 0)]):
                frames, end = crc32(self.file.read(end, offset - end), frames), offset + size
                try:
                    if size:
                        self._record(number).verify(labels.get(number, f"training state (record {number})"), scratch)
                except CorruptCheckpoint as error:
                    yield str(error)
        if frames != self._frames_crc:
            yield f"{self.file}: checksum mismatch in the zip headers between the tensors."


def _diagnosis(file: Location, save_id: str, rank: int, symptom: str, expected_size: int) -> CheckpointError:
    """Why a file is not the one that the manifest lists, from what it says about itself."""
    try:
        index = read_directory(file).get(f"{SECTION}/index.json")
        if index is None and not has_our_mark(file):
            return CorruptCheckpoint(f"{file}: a foreign file: it was not written by this save, or by layerzero-ckpt.")
        with parsing(file):
            found: Any = parse_json(bytes(index.read("the index"))) if index else {"save_id": save_id, "rank": rank}
            if found["save_id"] != save_id:
                return CorruptCheckpoint(
                    f"{file}: a foreign file, from another save ({found['save_id']}, not {save_id})."
                )
            if found["rank"] != rank:
                return CorruptCheckpoint(f"{file}: a duplicate of {file_name(found['rank'])}, not rank {rank}'s file.")
    except CheckpointError as error:
        if file.size() != expected_size:
            return CorruptCheckpoint(f"{error} It has {file.size()} bytes, not {expected_size}.")
    return CorruptCheckpoint(f"{file}: {symptom}.")
