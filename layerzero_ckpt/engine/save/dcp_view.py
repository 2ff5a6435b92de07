"""Making a save readable by torch.distributed.checkpoint: a `.metadata` that points into the rank files.

DCP hands a range of a file to `torch.load`. So each tensor's bytes get a preamble, inside the zip's padding, with which
they are a file in torch's older format. Values that are no tensors go into a small file of their own.
"""

from __future__ import annotations

import io
import posixpath
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

from layerzero_ckpt.engine.save.schema import DcpKey, SchemaEntry
from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.formats.dcp.flattening import KeyPath, dotted, flatten
from layerzero_ckpt.formats.dcp.metadata import StoredItem, dump_metadata
from layerzero_ckpt.formats.native.commit import DCP_METADATA
from layerzero_ckpt.formats.native.rank_file import file_name
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.serialization.pickler import legacy_preamble
from layerzero_ckpt.sharding.boxes import Box, Shape
from layerzero_ckpt.state import user_state
from layerzero_ckpt.tensors import dtensor
from optim_state import torch_private

_VALUES_FILE = "__values.distcp"
_REMEDY = "Save without the view for torch.distributed.checkpoint."


class DcpValue(NamedTuple):
    """A leaf of the job's state dict that is not among the saved tensors, as `torch.save` writes it."""

    path: KeyPath
    data: bytes
    tensor_form: tuple[torch.dtype, Shape] | None  # None unless it is a tensor


class DcpChunk(NamedTuple):
    """One rank's shard of a tensor, and the range of its file that DCP reads. An empty shard has no dtype."""

    path: KeyPath
    dtype: torch.dtype | None
    shape: Shape
    box: Box
    offset: int
    length: int


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Return a value that is equal for tensors which show the same elements in memory."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def match_leaves(
    state: Mapping[str, object], entries: Sequence[SchemaEntry], numbers: Mapping[Hashable, int], *, has_values: bool
) -> tuple[list[DcpKey], list[DcpValue]]:
    """Find which of a snapshot's tensors each leaf of a state dict is.

    Args:
        state: What the job would pass to `dcp.save`.
        entries: The snapshot's.
        numbers: Their numbers, by `memory_of` their live tensors.
        has_values: Whether this rank stores the other leaves.

    Raises:
        Unsupported: A tensor is not saved as one box of a dtype that DCP could read there.
    """
    keys = []
    values = []
    for path, leaf in flatten({key: user_state.state_of(value) for key, value in user_state.unwrapped(state).items()}):
        number = None
        if isinstance(leaf, torch.Tensor):
            local = torch_private.local_tensor(leaf)
            if not local.numel() and leaf.numel():  # other ranks have all of it
                keys.append(DcpKey(path, None, shape_if_empty=tuple(leaf.shape)))
                continue
            number = numbers.get(memory_of(local)) if local.numel() else None
        if number is not None:
            _require_one_box(entries[number], dotted(path))
        elif dtensor.is_dtensor(leaf) or (isinstance(leaf, torch.Tensor) and leaf.nbytes >> 24):
            raise Unsupported(f"{dotted(path)} is none of the tensors that the save stores.", remedy=_REMEDY)
        elif has_values:
            values.append(_value(path, leaf))
        keys.append(DcpKey(path, number))
    return keys, values


def chunks_of(
    keys: Sequence[DcpKey], entries: Sequence[SchemaEntry], offsets: Mapping[int | None, int]
) -> list[DcpChunk | KeyPath]:
    """List this rank's chunks, and the paths of its other leaves. `offsets` has the entries that the rank writes."""
    found: list[DcpChunk | KeyPath] = []
    for path, number, shape_if_empty in keys:
        if shape_if_empty:  # DCP lists these too, and MindSpeed-MM's broadcast skips a weight that is in one file
            found.append(DcpChunk(path, None, shape_if_empty, Box(shape_if_empty, (0,) * len(shape_if_empty)), 0, 0))
        elif number is None:
            found.append(path)
        elif number in offsets:
            owner, part, dtype, local_shape = entries[number]
            box = Box.whole(tuple(local_shape)) if part is None else owner.shard.boxes[0]
            shape = box.shape if part is None else owner.spec.shape
            preamble = legacy_preamble(dtype, tuple(local_shape)) or b""
            size = len(preamble) + box.numel * dtype.itemsize
            found.append(DcpChunk(path, dtype, shape, box, offsets[number] - len(preamble), size))
    return found


class DcpIndex:
    """On rank 0: the chunks of all ranks. They stay where they are for as long as a plan holds.

    Raises:
        Unsupported: Another rank has a value that rank 0 has not.
    """

    def __init__(self, by_rank: Sequence[Sequence[DcpChunk | KeyPath]]) -> None:
        self._tensors: dict[str, tuple[torch.dtype, Shape]] = {}
        self._paths: dict[str, KeyPath] = {}
        self._items: dict[tuple[str, Box], StoredItem] = {}
        self._last: tuple[list[StoredItem], bytes] = [], b""  # the last save's values, and its metadata
        value_paths = set()
        for rank, chunks in enumerate(by_rank):
            for chunk in chunks:
                if not isinstance(chunk, DcpChunk):
                    value_paths.add(chunk)
                    continue
                key = dotted(chunk.path)
                if chunk.dtype:
                    self._tensors[key] = chunk.dtype, chunk.shape
                self._paths[key] = chunk.path
                item = StoredItem(key, chunk.box, file_name(rank), chunk.offset, chunk.length)
                self._items.setdefault((key, chunk.box), item)
        # A plain tensor that is an empty shard looks like a value, but other ranks have chunks of it.
        elsewhere = value_paths.difference(by_rank[0], self._paths.values())
        if elsewhere:
            raise Unsupported(f"Only other ranks than 0 have {format_list(map(dotted, elsewhere))}.", remedy=_REMEDY)

    def files(self, values: Sequence[DcpValue], subfolder: str) -> dict[str, bytes]:
        """Return `.metadata` and the file of values, for a save whose files are in this subfolder of its folder."""
        tensors = dict(self._tensors)
        paths = dict(self._paths)
        of_values = []
        offset = 0
        for path, data, tensor_form in values:
            key = dotted(path)
            paths[key] = path
            box = None
            if tensor_form:
                tensors[key] = tensor_form
                box = Box.whole(tensor_form[1])
            of_values.append(StoredItem(key, box, posixpath.join(subfolder, _VALUES_FILE), offset, len(data)))
            offset += len(data)
        last_values, metadata = self._last
        if subfolder or not metadata or of_values != last_values:
            items = [
                item._replace(file_name=posixpath.join(subfolder, item.file_name)) for item in self._items.values()
            ]
            metadata = dump_metadata(tensors, [*items, *of_values], paths)
            self._last = (of_values, b"" if subfolder else metadata)
        return {_VALUES_FILE: b"".join(value.data for value in values), DCP_METADATA: metadata}


def _require_one_box(entry: SchemaEntry, key: str) -> None:
    shard = entry.owner.shard
    is_one_box = len(shard.boxes) == 1 and shard.boxes[0].shape == tuple(entry.shape)
    if entry.part is not None and not is_one_box:
        raise Unsupported(f"This rank's shard of {key} is not one box of the whole tensor.", remedy=_REMEDY)
    if legacy_preamble(entry.dtype, tuple(entry.shape)) is None:
        raise Unsupported(f"{key} is {entry.dtype}, which DCP could not read from a rank file.", remedy=_REMEDY)


def _value(path: KeyPath, leaf: object) -> DcpValue:
    tensor_form = None
    if isinstance(leaf, torch.Tensor):
        leaf = leaf.detach().to("cpu", copy=True)
        tensor_form = leaf.dtype, tuple(leaf.shape)
    data = io.BytesIO()
    torch.save(leaf, data)
    return DcpValue(path, data.getvalue(), tensor_form)
