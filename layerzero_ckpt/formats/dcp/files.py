"""Reading torch.distributed.checkpoint's files: .metadata, and .distcp files that are runs of torch.save archives."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint, Unsupported, treat_as_corrupt
from layerzero_ckpt.formats.dcp import trainers
from layerzero_ckpt.formats.dcp.chunks import Chunk, ChunkedTensor
from layerzero_ckpt.formats.dcp.flattening import KeyPath
from layerzero_ckpt.formats.foreign import archive_problems
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.serialization import limits
from layerzero_ckpt.serialization.archives import Archive
from layerzero_ckpt.serialization.builders import checked_shape
from layerzero_ckpt.serialization.stubs import HEAD_BYTES, refuse_stub
from layerzero_ckpt.serialization.unpickler import unpickle
from layerzero_ckpt.sharding.boxes import Box, Shape, is_dense
from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.tensors.garbage import without_garbage_collection
from layerzero_ckpt.tensors.lazy import LazyTensor, StridedLazyTensor

METADATA = ".metadata"
UNFLATTENED_SHAPE = "nd_reformulated_orig_global_shape"  # in what Megatron adds to the metadata for a key


class _Span(NamedTuple):
    """The bytes of one archive in a .distcp file."""

    file: Location
    offset: int
    length: int


class DcpFiles:
    """The entries of a DCP folder, as its metadata lists them.

    Attributes:
        tensors: The tensors by key.
        objects: The keys of all other values. `object` reads one.
        paths: Where a key was in the nested state dict, if that is known.
        names: The names of all its files.
        writers: The number of ranks that have written data files.
        is_of_mindspeed_llm: Whether its FSDP2 trainer wrote the folder.

    Raises:
        CorruptCheckpoint: Files are missing or cut short, or the metadata is damaged.
        Unsupported: The files are compressed or re-encoded.
    """

    def __init__(self, folder: Location) -> None:
        self._file = folder / METADATA
        data = self._file.read_all(limits.METADATA_BYTES)
        refuse_stub(self._file, data[:HEAD_BYTES])
        self.tensors: dict[str, LazyTensor] = {}
        self.objects: dict[str, _Span] = {}
        with treat_as_corrupt(self._file), without_garbage_collection():
            metadata = unpickle(data, self._file).state
            self._spans = self._list_spans(folder, metadata["storage_data"])
            self.names = {METADATA, *(span.file.name for span in self._spans.values())}
            ranks = {trainers.writer_of(span.file.name) or 0 for span in self._spans.values()}
            self.writers = max(ranks, default=0) + 1
            self.is_of_mindspeed_llm = trainers.is_of_mindspeed_llm(folder, metadata["state_dict_metadata"].keys())
            planner_data = metadata.get("planner_data")
            self.paths: dict[str, KeyPath] = planner_data if isinstance(planner_data, dict) else {}
            megatron_data = metadata.get("mcore_data") or {}
            for key, entry in metadata["state_dict_metadata"].items():
                if entry.name.endswith("BytesStorageMetadata"):
                    self.objects[key] = self._spans[key, None]
                else:
                    unflattened_shape = megatron_data.get(key, {}).get(UNFLATTENED_SHAPE)
                    self.tensors[key] = self._tensor(key, entry.state, unflattened_shape)

    def object(self, key: str) -> Any:
        """Return the value under one of the keys in `objects`. Tensors in it are still unread."""
        return Archive(*self.objects[key]).document

    def problems(self) -> Iterator[str]:
        """Verify every archive, and list the damage."""
        for (key, _), span in self._spans.items():
            try:
                yield from archive_problems(Archive(*span), key)
            except CheckpointError as error:
                yield f"{error} It holds {key}."

    def _list_spans(self, folder: Location, storage_data: Mapping[Any, Any]) -> dict[tuple[str, Shape | None], _Span]:
        """List where each archive lies, by its key and its chunk's offset. An object has no offset."""
        spans = {}
        files: dict[str, Location] = {}
        least_sizes: dict[str, int] = defaultdict(int)
        for index, info in storage_data.items():
            path = info.state["relative_path"]
            if info.state.get("transform_descriptors") or not path.endswith(".distcp"):
                raise Unsupported(
                    f"{folder}: its files are compressed or re-encoded.", remedy="Save with DCP's default writer."
                )
            if path not in files:
                files[path] = folder.inside(path, self._file)
            (offset,) = checked_shape([info.state["offset"]])
            (length,) = checked_shape([info.state["length"]])
            chunk_offset = index.state.get("offset")
            if chunk_offset is not None:
                chunk_offset = tuple(chunk_offset)
            spans[index.state["fqn"], chunk_offset] = _Span(files[path], offset, length)
            least_sizes[path] = max(least_sizes[path], offset + length)
        _require_sizes(files, least_sizes)
        return spans

    def _tensor(self, key: str, entry: Mapping[str, Any], unflattened_shape: Any) -> LazyTensor:
        """Build the lazy tensor of one key from its chunks.

        `unflattened_shape` is None unless the chunks are ZeRO ranges: see `_zero_range`.
        """
        stored_shape = checked_shape(entry["size"])
        is_flattened = unflattened_shape is not None
        shape = checked_shape(unflattened_shape) if is_flattened else stored_shape
        properties = entry["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        chunks = []
        for listed in entry["chunks"]:
            box = Box(checked_shape(listed.state["offsets"]), checked_shape(listed.state["sizes"]))
            has_all_dims = len(box.offset) == len(box.shape) == len(stored_shape)
            if not isinstance(dtype, torch.dtype) or not has_all_dims:
                raise ValueError(f"a chunk of {key} is malformed")
            shard = _zero_range(box, stored_shape, shape) if is_flattened else Shard.of(box)
            if box.numel:
                span = self._spans[key, box.offset]
                writer = trainers.writer_of(span.file.name) if self.is_of_mindspeed_llm else None
                if writer is not None:
                    shard = Shard.of(trainers.true_expert_box(box, shape, writer))
                chunks.append(Chunk(shard, _ChunkOpener(key, span, dtype, box.shape, is_flattened)))
        tensor = ChunkedTensor(dtype, shape, chunks)
        flaw = tensor.sharding.flaw([(number,) for number in range(len(chunks))], holder="chunk")
        if flaw:
            raise CorruptCheckpoint(f"{self._file}: {key}: {flaw}.")
        return tensor


def _require_sizes(files: Mapping[str, Location], least_sizes: Mapping[str, int]) -> None:
    problems = []
    for path, least_size in least_sizes.items():
        entry = files[path].stat()
        if entry is None:
            problems.append(f"{files[path]}: the file is missing.")
        elif entry.size < least_size:
            problems.append(f"{files[path]}: the file is cut short: it has {entry.size} bytes, not {least_size}.")
    if problems:
        raise CorruptCheckpoint(problems=problems)


def _zero_range(chunk: Box, stored_shape: Shape, shape: Shape) -> Shard:
    """Return the shard that a flattened chunk stands for.

    Megatron before 0.16 cuts the tensor into a grid of equal boxes. It stores a ZeRO range under the box's number along
    each dimension, and the elements of the box as one more dimension.
    """
    *grid, _ = stored_shape
    *box_numbers, start = chunk.offset
    box_shape = tuple(size // count for size, count in zip(shape, grid, strict=True))
    box_offset = tuple(number * size for number, size in zip(box_numbers, box_shape))
    return Shard.of(Box(box_offset, box_shape)).narrow(start, start + chunk.numel)


@dataclass(slots=True)
class _ChunkOpener:
    """Opens a chunk's archive at the first call. It takes a fifth of the memory of a cached function."""

    key: str
    span: _Span
    dtype: torch.dtype
    shape: Shape
    is_flattened: bool
    opened: StridedLazyTensor | None = None

    def __call__(self) -> StridedLazyTensor:
        if self.opened is None:
            self.opened = self._open()
        return self.opened

    def _open(self) -> StridedLazyTensor:
        stored = Archive(*self.span).document
        if isinstance(stored, StridedLazyTensor) and (stored.dtype, stored.numel) == (
            self.dtype,
            math.prod(self.shape),
        ):
            can_follow_strides = stored.shape == self.shape and not self.is_flattened
            if can_follow_strides or is_dense(stored.shape, stored.strides):
                return stored
        raise CorruptCheckpoint(
            f"{self.span.file}: a foreign file: it lacks the chunk of {self.key} that {METADATA} lists."
        )
