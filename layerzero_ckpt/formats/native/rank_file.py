"""model_<rank>.pt: a torch.save archive that also indexes and checksums itself.

Its records, in order: our mark; the tensors; then the metadata, which is the pickle, its abridged form, the
checksums of the tensors' blocks, index.json and the zip's directory. docs/format.md describes each.
"""

from __future__ import annotations

import functools
import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from zlib_ng.zlib_ng import crc32

from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint, treat_as_corrupt
from layerzero_ckpt.formats.native import loadable
from layerzero_ckpt.formats.native.document import Document
from layerzero_ckpt.formats.native.manifest import VERSION, FileEntry
from layerzero_ckpt.formats.training_state import SECTION
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.serialization.archives import frames_of, load_document, write_pickle
from layerzero_ckpt.serialization.json_files import join_json, parse_json, to_json
from layerzero_ckpt.serialization.pickler import Pickled, Placeholder, TensorStream
from layerzero_ckpt.serialization.shard_table import ShardTable
from layerzero_ckpt.serialization.zip_layout import LOCAL_HEADER, LOCAL_SIGNATURE
from layerzero_ckpt.serialization.zip_reader import read_directory
from layerzero_ckpt.serialization.zip_writer import ZipWriter, frame_of
from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.tensors.lazy import Extent
from layerzero_ckpt.tensors.reader import scratch_buffer
from layerzero_ckpt.tensors.records import Record, block_count

_MARK = f"archive/{SECTION}/version"  # the name of the first record
_MARK_TEXT = b"%d" % VERSION
_SAVE_ID = "save_id"  # the key of the placeholder that every rank file has


class Item(NamedTuple):
    """A named shard, and the leaf of the document that holds it."""

    name: str
    part: str
    shard: Shard
    stream: TensorStream


def file_name(rank: int) -> str:
    """Return the name of a rank's file."""
    return f"model_{rank}.pt"


def has_our_mark(file: Location) -> bool | None:
    """Return whether we wrote this file, by the name of its first record.

    Return None if it is not even the start of a zip.
    """
    mark_end = LOCAL_HEADER.size + len(_MARK)
    head = bytes(file.read(0, min(file.size(), mark_end)))
    if not head.startswith(LOCAL_SIGNATURE) or len(head) < mark_end:
        return None
    return head[LOCAL_HEADER.size :] == _MARK.encode()


class RankFileWriter:
    """Writes one rank's file for any number of saves. What does not change between them is worked out once.

    Args:
        rank: The rank.
        document: What torch.load will return, with `TensorStream`s for tensors, and `Placeholder`s for the values
            that differ between saves.
        items: The tensors of the document that the index lists.
        abridge: Leaves out of a document what a load does not need.

    Attributes:
        streams: All tensors of the document, by record number.
    """

    def __init__(
        self,
        rank: int,
        document: Mapping[str, Any],
        items: Sequence[Item],
        abridge: Callable[[Document], Document] | None = None,
    ) -> None:
        self._rank = rank
        section = {**document.get(SECTION, {}), "version": VERSION, "save_id": Placeholder(_SAVE_ID), "rank": rank}
        whole = {**document, SECTION: section}
        self._pickled = Pickled(whole, abridge(whole) if abridge else None)
        self.streams = self._pickled.streams
        labels = {stream.shape: "A tensor" for stream in self.streams} | {
            item.stream.shape: item.name for item in items
        }
        for shape, label in labels.items():
            loadable.require_loadable_shape(shape, label)
        mark_end = frame_of(_MARK, len(_MARK_TEXT), 0).end
        self._frames = frames_of(self.streams, mark_end)
        self._crc_ends = array("Q", itertools.accumulate(block_count(frame.size) for frame in self._frames))
        self._items_json = _encode_items(items, self.streams)

    def offsets(self) -> dict[TensorStream, int]:
        """Return where in the file each tensor's bytes start."""
        return {stream: frame.offset for stream, frame in zip(self.streams, self._frames)}

    def write(
        self, folder: Location, save_id: str, values: Mapping[Any, object], contents: Iterable[Iterable[memoryview]]
    ) -> tuple[FileEntry, list[int]]:
        """Write the file of one save. It is durable when this returns.

        Args:
            folder: Where the file goes.
            save_id: The id that all files of the save carry.
            values: The value for each placeholder's key.
            contents: For each of `streams`, its bytes in chunks.

        Returns:
            The manifest's entry for the file, and the CRC of each of `streams`.

        Raises:
            StorageError: The file cannot be written. What there was of it is deleted.
            Unsupported: The file would be over the reader's limits.
        """
        file = folder / file_name(self._rank)
        trial = functools.partial(loadable.require_loadable_pickle, file)
        pickled, value_streams, abridged = self._pickled.fill({**values, _SAVE_ID: save_id}, trial)
        tensor_bytes = sum(frame.size for frame in self._frames) + sum(stream.nbytes for stream in value_streams)
        with file.create(len(pickled) + tensor_bytes, is_new=True) as sink:
            archive = ZipWriter(sink)
            archive.add(_MARK, _MARK_TEXT)
            crcs = archive.add_all(self._frames, contents)
            value_frames = frames_of(value_streams, archive.position, len(self._frames))
            crcs += archive.add_all(value_frames, (stream.chunks() for stream in value_streams))
            frames = self._frames + value_frames
            frames_crc = archive.take_metadata_crc()

            metadata_start = archive.position
            pickle_record = write_pickle(archive, pickled)
            crcs_record = archive.add(f"archive/{SECTION}/checksums", crcs.tobytes())
            index = {
                "version": VERSION,
                "save_id": save_id,
                "rank": self._rank,
                "frames_crc": frames_crc,
                "pickle": (pickle_record.offset, len(pickled), pickle_record.crc),
                "checksums": (crcs_record.offset, len(crcs) * crcs.itemsize),
                "offsets": [frame.offset for frame in frames],
                "sizes": [frame.size for frame in frames],
            }
            if abridged and 2 * len(abridged) < len(pickled):  # else it would spare a load little
                record = archive.add(f"archive/{SECTION}/abridged.pkl", abridged)
                index["abridged"] = (record.offset, len(abridged), record.crc)
            index_json = join_json(to_json(index), self._items_json)
            index_record = archive.add(f"archive/{SECTION}/index.json", index_json)
            archive.finish()
            loadable.require_loadable_index(file, index_json, archive.position - metadata_start)
        entry = FileEntry(
            path=file_name(self._rank),
            size=archive.position,
            metadata=metadata_start,
            crc=archive.take_metadata_crc(),
            index_at=index_record.offset,
            index_size=len(index_json),
        )
        return entry, [crcs[end - 1] for end in self._crc_ends]


def _encode_items(items: Sequence[Item], streams: Sequence[TensorStream]) -> bytes:
    """Return the part of index.json that says which record holds which shard of which tensor."""
    record_numbers = {id(stream): number for number, stream in enumerate(streams)}
    shard_numbers: dict[Shard, int] = {}
    parts: dict[str, dict[str, list[object]]] = {}
    for name, part, shard, stream in items:
        columns = parts.setdefault(part, {"names": [], "records": [], "shards": []})
        columns["names"].append(name)
        columns["records"].append(record_numbers[id(stream)])
        columns["shards"].append(shard_numbers.setdefault(shard, len(shard_numbers)))
    table = ShardTable()
    shards = [table.encode(shard) for shard in shard_numbers]
    return to_json({"parts": parts, "shards": shards, "boxes": table.boxes})


def write_rank_file(
    folder: Location, save_id: str, rank: int, document: Mapping[str, Any], items: Sequence[Item]
) -> FileEntry:
    """Write a document without placeholders once, as `RankFileWriter` does, and return the manifest's entry."""
    writer = RankFileWriter(rank, document, items)
    entry, _ = writer.write(folder, save_id, {}, (stream.chunks() for stream in writer.streams))
    return entry


class _Columns(NamedTuple):
    """What a file holds of one part."""

    positions: Mapping[str, int]  # for each name, its place in the two lists below
    records: Sequence[int]
    shards: Sequence[int]


@functools.lru_cache(maxsize=256)
def _positions(names: tuple[str, ...]) -> dict[str, int]:
    """Map each name to its position.

    The files of ranks that hold the same names share the result, which keeps thousands of open files small.
    """
    return {name: position for position, name in enumerate(names)}


def check_size(file: Location, entry: FileEntry, save_id: str, rank: int) -> None:
    """Raise CorruptCheckpoint, with the likely cause, if a rank's file is missing or not of the manifest's size."""
    size = file.size()
    if size != entry.size:
        raise _diagnosis(file, save_id, rank, f"the file has {size} bytes, not {entry.size}", entry.size)


class RankFile:
    """An open rank file. Opening reads and verifies all of its metadata in one request.

    Args:
        file: The file.
        entry: What the manifest says of it.
        save_id: The manifest's id, which the file must carry.
        rank: The rank whose file it must be.

    Raises:
        CorruptCheckpoint: The file is missing, is another than the manifest lists, or has damaged metadata.
    """

    def __init__(self, file: Location, entry: FileEntry, save_id: str, rank: int) -> None:
        self.file = file
        self._metadata_start = entry.metadata
        check_size(file, entry, save_id, rank)
        metadata_size = entry.size - entry.metadata
        if metadata_size > loadable.MAX_METADATA_BYTES:
            raise CorruptCheckpoint(f"{file}: its metadata is over the limit of {loadable.MAX_METADATA_BYTES} bytes.")
        metadata = file.read(entry.metadata, metadata_size)
        if crc32(metadata) != entry.crc:
            raise _diagnosis(file, save_id, rank, "checksum mismatch in the metadata", entry.size)

        def metadata_at(offset: int, size: int) -> bytes:
            return bytes(metadata[offset - entry.metadata :][:size])

        with treat_as_corrupt(file):
            index = parse_json(metadata_at(entry.index_at, entry.index_size))
            if index["save_id"] != save_id or index["rank"] != rank:
                raise _diagnosis(file, save_id, rank, "it is not the file that the manifest means", entry.size)
            self._decode_records(index, checksums=metadata_at(*index["checksums"]))
            self._decode_items(index)

    def _decode_records(self, index: Mapping[str, Any], checksums: bytes) -> None:
        """Decode the index's table of records.

        Arrays are compact, and refuse all but whole numbers that are not negative.
        """
        self._pickle = self._pickle_record(index["pickle"])
        self._abridged = self._pickle_record(index["abridged"]) if "abridged" in index else None
        self._frames_crc = index["frames_crc"]
        self._offsets = array("Q", index["offsets"])
        self._sizes = array("Q", index["sizes"])
        self._crcs = memoryview(checksums).cast("I")
        self._crc_starts = array("Q", itertools.accumulate(map(block_count, self._sizes), initial=0))
        ends = (offset + size for offset, size in zip(self._offsets, self._sizes, strict=True))
        if max(ends, default=0) > self._metadata_start or len(self._crcs) != self._crc_starts[-1]:
            raise ValueError("the records do not fit the file")

    def _pickle_record(self, place: Sequence[int]) -> Record:
        offset, size, crc = array("Q", place)
        return Record(self.file, offset, size, [crc])

    def _decode_items(self, index: Mapping[str, Any]) -> None:
        boxes = ShardTable.decode_boxes(index["boxes"])
        self._shards = [ShardTable.decode(boxes, shard) for shard in index["shards"]]
        self._parts: dict[str, _Columns] = {}
        for part, columns in index["parts"].items():
            positions = _positions(tuple(columns["names"]))
            records = array("I", columns["records"])
            shards = array("I", columns["shards"])
            is_whole = len(columns["names"]) == len(records) == len(shards)
            in_range = max(records, default=-1) < len(self._offsets) and max(shards, default=-1) < len(self._shards)
            if not is_whole or not in_range:
                raise ValueError(f"the index of {part} does not fit the records")
            self._parts[part] = _Columns(positions, records, shards)

    def _record(self, number: int) -> Record:
        crcs = self._crcs[self._crc_starts[number] : self._crc_starts[number + 1]]
        return Record(self.file, self._offsets[number], self._sizes[number], crcs)

    @functools.cached_property
    def document(self) -> dict[str, Any]:
        """Return what torch.load would return, with its tensors unread.

        Unpickling is slow, so it waits until it is needed.
        """
        return self._unpickle(self._pickle)

    @functools.cached_property
    def state_document(self) -> dict[str, Any]:
        """Return `document`, or its abridged form: all but the tensors that the index lists."""
        return self._unpickle(self._abridged) if self._abridged else self.document

    def _unpickle(self, pickled: Record) -> dict[str, Any]:
        document = load_document(pickled, lambda key: self._record(int(key)))
        if not isinstance(document, dict) or not isinstance(document.get(SECTION), dict):
            raise CorruptCheckpoint(f"{self.file}: not the content of a rank file.")
        return document

    def names(self) -> Iterator[tuple[str, str]]:
        """Yield the name and the part of each tensor of which the file holds a shard."""
        for part, columns in self._parts.items():
            for name in columns.positions:
                yield name, part

    def holds(self, name: str, part: str, shard: Shard) -> bool:
        """Return whether the file holds this very shard of a tensor."""
        columns = self._parts.get(part)
        if columns is None or name not in columns.positions:
            return False
        return self._shards[columns.shards[columns.positions[name]]] == shard

    def move_shard(self, name: str, part: str, move: Callable[[Shard], Shard]) -> None:
        """Correct the place of the shard that the file holds of a tensor, if it holds one. No byte is written."""
        columns = self._parts.get(part)
        if columns is None or name not in columns.positions:
            return
        position = columns.positions[name]
        numbers = array("I", columns.shards)
        self._shards = [*self._shards, move(self._shards[numbers[position]])]
        numbers[position] = len(self._shards) - 1
        self._parts[part] = columns._replace(shards=numbers)

    def extent(self, name: str, part: str, shard: Shard, dtype: torch.dtype) -> Extent:
        """Return where a shard that the manifest lists for this file is.

        Raises CorruptCheckpoint if the file lacks it.
        """
        if self.holds(name, part, shard):
            columns = self._parts[part]
            record = self._record(columns.records[columns.positions[name]])
            if record.size == shard.numel * dtype.itemsize:
                return Extent(record, 0, dtype)
        raise CorruptCheckpoint(f"{self.file}: it lacks the shard of {name} ({part}) that the manifest lists.")

    def problems(self) -> Iterator[str]:
        """Check every byte of the file, and yield a message for each damaged part."""
        labels = {}
        for part, columns in self._parts.items():
            for name, position in columns.positions.items():
                labels[columns.records[position]] = f"{name} ({part})"
        frames_crc = 0  # of all that lies between the tensors
        previous_end = 0
        with scratch_buffer() as scratch, treat_as_corrupt(self.file):
            for number, (offset, size) in enumerate(zip(self._offsets, self._sizes)):
                frames_crc = crc32(self.file.read(previous_end, offset - previous_end), frames_crc)
                previous_end = offset + size
                try:
                    if size:
                        self._record(number).verify(labels.get(number, f"training state (record {number})"), scratch)
                except CorruptCheckpoint as error:
                    yield str(error)
            frames_crc = crc32(self.file.read(previous_end, self._metadata_start - previous_end), frames_crc)
        if frames_crc != self._frames_crc:
            yield f"{self.file}: checksum mismatch in the zip headers between the tensors."


def _diagnosis(file: Location, save_id: str, rank: int, symptom: str, expected_size: int) -> CorruptCheckpoint:
    """Return the error for a file that is not as the manifest lists it.

    It names the cause if the file shows one, or else the symptom.
    """
    try:
        cause = _why_another_file(file, save_id, rank)
    except CheckpointError as error:
        if file.size() != expected_size:
            return CorruptCheckpoint(f"{error} It has {file.size()} bytes, not {expected_size}.")
        cause = None
    return CorruptCheckpoint(f"{file}: {cause or symptom}.")


def _why_another_file(file: Location, save_id: str, rank: int) -> str | None:
    """Return what the file itself says against being this rank's file of this save."""
    index_record = read_directory(file).get(f"{SECTION}/index.json")
    if index_record is None:
        return None if has_our_mark(file) else "a foreign file: it was not written by this save, or by layerzero-ckpt"
    with treat_as_corrupt(file):
        index = parse_json(bytes(index_record.read("the index")))
        if index["save_id"] != save_id:
            return f"a foreign file, from another save ({index['save_id']}, not {save_id})"
        if index["rank"] != rank:
            return f"a duplicate of {file_name(index['rank'])}, not rank {rank}'s file"
    return None
