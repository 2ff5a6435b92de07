"""Writing torch.distributed.checkpoint's files, in one process and without a process group."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from layerzero_ckpt.formats.dcp.files import METADATA, UNFLATTENED_SHAPE
from layerzero_ckpt.formats.dcp.flattening import KeyPath
from layerzero_ckpt.formats.dcp.metadata import StoredItem, dump_metadata
from layerzero_ckpt.formats.export_plan import Progress, Writer
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.serialization.archives import ArchiveWriter
from layerzero_ckpt.serialization.pickler import TensorStream
from layerzero_ckpt.sharding.boxes import Box, Shape
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.lazy import LazyTensor

DATA_FILES = r"__[0-9]+_[0-9]+\.distcp"

_CHUNK_BYTES = 256 << 20  # a loading rank reads each chunk that it touches whole
_FILE_BYTES = 4 << 30


class _ObjectItem(NamedTuple):
    keys: list[str]
    value: object


class _ChunkItem(NamedTuple):
    key: str
    box: Box
    values: LazyTensor | TensorStream

    def stream(self, progress: Progress) -> TensorStream:
        """Return a stream of the values in the box's shape, which also has the dimensions of a stack."""
        values = self.values
        if isinstance(values, LazyTensor):
            values = progress.stream(self.key, values, functools.partial(reader.slabs, self.key, values))
        return TensorStream(values.dtype, self.box.shape, values.chunks)


_Item = _ObjectItem | _ChunkItem


class DcpWriter:
    """Collects tensors and objects, and deals them out to files.

    Attributes:
        nbytes: The size of the tensors so far.
    """

    def __init__(self) -> None:
        self.nbytes = 0
        self._dtypes_and_shapes: dict[str, tuple[torch.dtype, Shape]] = {}
        self._megatron_data: dict[str, dict[str, Shape]] = {}
        self._items_by_file: list[list[_Item]] = [[]]
        self._bytes_in_last_file = 0
        self._options: dict[str, _ObjectItem] = {}
        self._written: list[StoredItem] = []

    def add_object(self, key: str, value: object) -> None:
        """Add a value that is stored whole, as a pickle. Equal options, which each parameter has, are stored once."""
        members = value if isinstance(value, tuple) else (value,)
        is_option = all(isinstance(member, int | float | str | None) for member in members)
        item = self._options.get(repr(value)) if is_option else None
        if item is None:
            item = _ObjectItem([], value)
            self._items_by_file[-1].append(item)
        if is_option:
            self._options[repr(value)] = item
        item.keys.append(key)

    def add_tensor(
        self, key: str, tensor: LazyTensor | TensorStream, index: Shape = (), stack_shape: Shape = ()
    ) -> None:
        """Add a tensor, or one entry of a stack of tensors.

        Args:
            key: The key of the tensor, or of the stack.
            tensor: Its values.
            index: Which entry of the stack it is.
            stack_shape: The stack's leading dimensions.
        """
        self._dtypes_and_shapes[key] = (tensor.dtype, (*stack_shape, *tensor.shape))
        one_entry = (1,) * len(index)
        for box, values in _split_into_chunks(tensor):
            self._add_chunk(key, Box((*index, *box.offset), (*one_entry, *box.shape)), values)

    def add_flattened(self, key: str, tensor: LazyTensor, index: Shape, stack_shape: Shape, grid: Shape) -> None:
        """Add a tensor as `add_tensor` does, but as Megatron's ZeRO ranges: see `files._zero_range`.

        `grid` says into how many equal boxes each dimension is cut.
        """
        box_shape = tuple(size // count for size, count in zip(tensor.shape, grid))
        self._dtypes_and_shapes[key] = (tensor.dtype, (*stack_shape, *grid, math.prod(box_shape)))
        self._megatron_data[key] = {UNFLATTENED_SHAPE: (*stack_shape, *tensor.shape)}
        one_box = (1,) * (len(index) + len(grid))
        for numbers in itertools.product(*map(range, grid)):
            offset = tuple(number * size for number, size in zip(numbers, box_shape))
            start = 0
            for rows, values in _split_into_chunks(tensor.part(Box(offset, box_shape))):
                self._add_chunk(key, Box((*index, *numbers, start), (*one_box, rows.numel)), values)
                start += rows.numel

    def files(self, paths: Mapping[str, KeyPath] | None = None) -> dict[str, Writer]:
        """Return the writer of each file, by its name.

        They must run in this order: the metadata lists what was written.

        Args:
            paths: Where each key is in the nested state dict.
        """
        writers: dict[str, Writer] = {}
        for number, items in enumerate(self._items_by_file):
            writers[f"__{number}_0.distcp"] = functools.partial(self._write_data, items)
        writers[METADATA] = functools.partial(self._write_metadata, paths)
        return writers

    def _add_chunk(self, key: str, box: Box, values: LazyTensor | TensorStream) -> None:
        if self._bytes_in_last_file and self._bytes_in_last_file + values.nbytes > _FILE_BYTES:
            self._items_by_file.append([])
            self._bytes_in_last_file = 0
        self._items_by_file[-1].append(_ChunkItem(key, box, values))
        self._bytes_in_last_file += values.nbytes
        self.nbytes += values.nbytes

    def _write_data(self, items: Sequence[_Item], file: Location, progress: Progress) -> None:
        size_hint = sum(item.values.nbytes for item in items if isinstance(item, _ChunkItem))
        with file.create(size_hint) as sink:
            for item in items:
                start = sink.position
                value = item.stream(progress) if isinstance(item, _ChunkItem) else item.value
                ArchiveWriter(value).write(sink)
                place = (file.name, start, sink.position - start)
                if isinstance(item, _ChunkItem):
                    self._written.append(StoredItem(item.key, item.box, *place))
                else:
                    self._written += [StoredItem(key, None, *place) for key in item.keys]

    def _write_metadata(self, paths: Mapping[str, KeyPath] | None, file: Location, _: Progress) -> None:
        data = dump_metadata(self._dtypes_and_shapes, self._written, paths, self._megatron_data)
        with file.create(len(data)) as sink:
            sink.write(data)


def _split_into_chunks(tensor: LazyTensor | TensorStream) -> list[tuple[Box, LazyTensor | TensorStream]]:
    """Split a tensor into DCP chunks. A large one is cut into runs of rows."""
    whole = Box.whole(tensor.shape)
    if isinstance(tensor, TensorStream) or tensor.nbytes <= _CHUNK_BYTES:
        return [(whole, tensor)]
    rows = tensor.shape[0]
    row_bytes = tensor.nbytes // rows
    rows_per_chunk = max(1, _CHUNK_BYTES // row_bytes)
    boxes = [whole.along(0, start, min(rows_per_chunk, rows - start)) for start in range(0, rows, rows_per_chunk)]
    return [(box, tensor.part(box)) for box in boxes]
