"""torch.distributed.checkpoint's files: .metadata, and .distcp files that are runs of torch.save archives."""

from __future__ import annotations

import functools
import math
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ...errors import CheckpointError, CorruptCheckpoint, Unsupported
from ...layout.boxes import Box, Shape, is_dense
from ...layout.cuts import Cut
from ...layout.shards import Shard
from ...storage import limits
from ...storage.archives import Archive, ArchiveWriter
from ...storage.builders import checked_shape
from ...storage.locations import Location
from ...storage.manifest import parsing
from ...storage.pickling import Payload
from ...storage.stored import Stored, Stretch, Strided
from ...storage.unpickle import unpickle
from ...storage.zips import refuse_placeholder
from ..exporting import Progress, Writer
from ..plain import archive_problems

METADATA = ".metadata"
SUPERSEDED = r"__[0-9]+_[0-9]+\.distcp"
_CHUNK_BYTES, _FILE_BYTES = 256 << 20, 4 << 30  # a loading rank reads each chunk that it touches whole


class _Span(NamedTuple):
    file: Location
    offset: int
    length: int


class Chunked(Stored):
    """A tensor whose chunks are opened when they are first read."""

    __slots__ = ("chunks", "cut")

    def __init__(self, dtype: torch.dtype, shape: Shape, chunks: Sequence[tuple[Shard, Callable[[], Strided]]]) -> None:
        super().__init__(dtype, shape)
        self.cut, self.chunks = Cut(shape, [shard for shard, _ in chunks]), chunks

    def stretches(self, box: Box) -> Iterator[Stretch]:
        for hit in self.cut.plan(box):
            shard, load = self.chunks[hit.shard]
            found = load()
            if is_dense(found.shape, found.strides):
                yield Stretch(hit.box, found.extent._replace(at=found.extent.at + hit.at), hit.strides)
            else:
                strides = found.strides[len(found.shape) - len(self.shape) :]
                yield Stretch(shard.boxes[0], found.extent, strides).within(hit.box)


def unstack(stored: Stored) -> list[Stored]:
    """The entries along dimension 0. Each keeps only its own chunks, so that planning stays linear."""
    if not isinstance(stored, Chunked) or any(shard.boxes[0].shape[0] != 1 for shard, _ in stored.chunks):
        return [stored.select(index) for index in range(stored.shape[0])]
    rows = defaultdict(list)
    for shard, load in stored.chunks:
        offset, shape = shard.boxes[0]
        rows[offset[0]].append((shard._replace(boxes=(Box(offset[1:], shape[1:]),)), load))
    return [Chunked(stored.dtype, stored.shape[1:], rows[index]) for index in range(stored.shape[0])]


class DcpFiles:
    """`tensors` and `objects` are by key. `paths` tells where a key was in the nested state dict, if it is known."""

    def __init__(self, folder: Location) -> None:
        self._file = folder / METADATA
        data = self._file.read_all(limits.METADATA_BYTES)
        refuse_placeholder(self._file, data[:64])
        self._spans: dict[tuple[str, Shape | None], _Span] = {}
        self.tensors: dict[str, Stored] = {}
        self.objects: dict[str, _Span] = {}
        with parsing(self._file):
            metadata = unpickle(data, self._file).state
            self._list_spans(folder, metadata["storage_data"])
            planned = metadata.get("planner_data")
            self.paths: dict[str, tuple[Any, ...]] = planned if isinstance(planned, dict) else {}
            for key, entry in metadata["state_dict_metadata"].items():
                if entry.name.endswith("BytesStorageMetadata"):
                    self.objects[key] = self._spans[key, None]
                else:
                    whole = (metadata.get("mcore_data") or {}).get(key, {}).get("nd_reformulated_orig_global_shape")
                    self.tensors[key] = self._tensor(key, entry.state, whole)

    def _list_spans(self, folder: Location, storage: dict[Any, Any]) -> None:
        files: dict[str, Location] = {}
        ends: dict[str, int] = defaultdict(int)
        for index, info in storage.items():
            path, offset, length = (info.state[field] for field in ("relative_path", "offset", "length"))
            if info.state.get("transform_descriptors") or not path.endswith(".distcp"):
                raise Unsupported(f"{folder}: its files are compressed or re-encoded. Save with DCP's default writer.")
            if path not in files:
                files[path] = folder.inside(path, self._file)
            at = index.state.get("offset")
            span = _Span(files[path], *checked_shape([offset]), *checked_shape([length]))
            self._spans[index.state["fqn"], None if at is None else tuple(at)] = span
            ends[path] = max(ends[path], offset + length)
        problems = []
        for path, end in ends.items():
            if (entry := files[path].stat()) is None:
                problems.append(f"{files[path]}: the file is missing.")
            elif entry.size < end:
                problems.append(f"{files[path]}: the file is cut short: it has {entry.size} bytes, not {end}.")
        if problems:
            raise CorruptCheckpoint("\n".join(problems))

    def _tensor(self, key: str, entry: dict[str, Any], whole: Any) -> Stored:
        """Megatron before 0.16 stores a ZeRO range under [the box's number along each dimension..., elements]."""
        stored_shape, properties = checked_shape(entry["size"]), entry["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        shape, chunks = stored_shape if whole is None else checked_shape(whole), []
        for chunk in entry["chunks"]:
            box = Box(checked_shape(chunk.state["offsets"]), checked_shape(chunk.state["sizes"]))
            if not isinstance(dtype, torch.dtype) or not len(box.offset) == len(box.shape) == len(stored_shape):
                raise ValueError(f"a chunk of {key} is malformed")
            shard = Shard.of(box)
            if whole is not None:
                local = tuple(size // count for size, count in zip(shape, stored_shape[:-1], strict=True))
                region = Box(tuple(number * size for number, size in zip(box.offset, local)), local)
                shard = Shard.of(region).narrow(box.offset[-1], box.offset[-1] + box.numel)
            if box.numel:
                load = functools.partial(_chunk, key, self._spans[key, box.offset], dtype, box.shape, whole is not None)
                chunks.append((shard, functools.cache(load)))
        tensor = Chunked(dtype, shape, chunks)
        if flaw := tensor.cut.flaw([(number,) for number in range(len(chunks))]):
            raise CorruptCheckpoint(f"{self._file}: {key}: {flaw.replace('rank', 'chunk')}.")
        return tensor

    def object(self, key: str) -> Any:
        """Tensors in it are still unread."""
        return Archive(*self.objects[key]).document

    def problems(self) -> Iterator[str]:
        for (key, _), span in self._spans.items():
            try:
                yield from archive_problems(Archive(*span), key)
            except CheckpointError as error:
                yield f"{error} It holds {key}."


def _chunk(key: str, span: _Span, dtype: torch.dtype, shape: Shape, flat: bool) -> Strided:
    found = Archive(*span).document
    fits = isinstance(found, Strided) and found.dtype == dtype and found.numel == math.prod(shape)
    if not fits or not (is_dense(found.shape, found.strides) or (found.shape == shape and not flat)):
        raise CorruptCheckpoint(f"{span.file}: a foreign file: it lacks the chunk of {key} that {METADATA} lists.")
    assert isinstance(found, Strided)
    return found


class _Entry(NamedTuple):
    key: str
    box: Box | None  # None for an object
    value: Any


class DcpWriter:
    def __init__(self) -> None:
        self.nbytes = 0
        self._tensors: dict[str, tuple[torch.dtype, Shape]] = {}
        self._files: list[list[_Entry]] = [[]]
        self._filled = 0
        self._written: list[tuple[_Entry, str, int, int]] = []

    def add_object(self, key: str, value: Any) -> None:
        self._files[-1].append(_Entry(key, None, value))

    def add_tensor(self, key: str, stored: Stored | Payload, index: Shape = (), stack: Shape = ()) -> None:
        """With an index, as that entry of a stack of tensors."""
        self._tensors[key] = stored.dtype, (*stack, *stored.shape)
        whole = Box.whole(stored.shape)
        boxes = [whole]
        if isinstance(stored, Stored) and stored.nbytes > _CHUNK_BYTES:
            rows = max(1, _CHUNK_BYTES * stored.shape[0] // stored.nbytes)
            boxes = [whole.along(0, at, min(rows, stored.shape[0] - at)) for at in range(0, stored.shape[0], rows)]
        for box in boxes:
            part = stored if isinstance(stored, Payload) or box == whole else stored.part(box)
            if self._filled and self._filled + part.nbytes > _FILE_BYTES:
                self._files.append([])
                self._filled = 0
            self._files[-1].append(_Entry(key, Box((*index, *box.offset), (*(1,) * len(index), *box.shape)), part))
            self._filled += part.nbytes
            self.nbytes += part.nbytes

    def files(self, paths: Mapping[str, tuple[Any, ...]] | None = None) -> dict[str, Writer]:
        """The metadata comes last."""
        data = {f"__{i}_0.distcp": functools.partial(self._write, each) for i, each in enumerate(self._files)}
        return {**data, METADATA: functools.partial(self._write_metadata, paths)}

    def _write(self, entries: list[_Entry], file: Location, progress: Progress) -> None:
        with file.create(sum(entry.value.nbytes for entry in entries if entry.box)) as sink:
            for entry in entries:
                value, start = entry.value, sink.position
                if entry.box:
                    payload = value if isinstance(value, Payload) else Payload.of_stored(entry.key, value, progress)
                    value = Payload(payload.dtype, entry.box.shape, payload.chunks)
                ArchiveWriter(value).write(sink)
                self._written.append((entry, file.name, start, sink.position - start))

    def _write_metadata(self, paths: Mapping[str, tuple[Any, ...]] | None, file: Location, _: Progress) -> None:
        from torch.distributed.checkpoint import metadata as dcp
        from torch.distributed.checkpoint.filesystem import _StorageInfo

        listed: dict[str, Any] = {
            key: dcp.TensorStorageMetadata(dcp.TensorProperties(dtype), torch.Size(shape), [])
            for key, (dtype, shape) in self._tensors.items()
        }
        storage = {}
        for (key, box, _value), name, offset, length in self._written:
            if box:
                index = dcp.MetadataIndex(key, box.offset, len(listed[key].chunks))
                listed[key].chunks.append(dcp.ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.shape)))
            else:
                index, listed[key] = dcp.MetadataIndex(key), dcp.BytesStorageMetadata()
            storage[index] = _StorageInfo(name, offset, length)
        data = pickle.dumps(dcp.Metadata(listed, paths and dict(paths), storage), protocol=4)
        with file.create(len(data)) as sink:
            sink.write(data)
