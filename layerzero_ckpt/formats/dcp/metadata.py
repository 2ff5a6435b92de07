"""Writing the `.metadata` of torch.distributed.checkpoint, which says where each chunk and each value is stored."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from layerzero_ckpt.formats.dcp.flattening import KeyPath
from layerzero_ckpt.sharding.boxes import Box, Shape
from optim_state import torch_private


class StoredItem(NamedTuple):
    """The range of a file that `torch.load` reads one chunk of a tensor from, or one other value."""

    key: str
    box: Box | None  # None for a value
    file_name: str
    offset: int
    length: int


def dump_metadata(
    tensors: Mapping[str, tuple[torch.dtype, Shape]],
    items: Iterable[StoredItem],
    paths: Mapping[str, KeyPath] | None,
    megatron_data: Mapping[str, object] | None = None,
) -> bytes:
    """Return the content of `.metadata`.

    Args:
        tensors: The dtype and the whole shape of each tensor, by key.
        items: All chunks and values.
        paths: Where each key is in the nested state dict.
        megatron_data: What Megatron's reader expects beside.
    """
    from torch.distributed.checkpoint import metadata as dcp  # slow to import

    entries: dict[str, Any] = {}
    for key, (dtype, shape) in tensors.items():
        entries[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(dtype), torch.Size(shape), [])
    storage_data = {}
    of_value = dcp.BytesStorageMetadata()
    storage_info = functools.cache(torch_private.dcp_storage_info)  # several keys may share a value
    for key, box, file_name, offset, length in items:
        if box is None:
            index = dcp.MetadataIndex(key)
            entries[key] = of_value
        else:
            chunks = entries[key].chunks
            index = dcp.MetadataIndex(key, box.offset, len(chunks))
            chunks.append(dcp.ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.shape)))
        storage_data[index] = storage_info(file_name, offset, length)
    metadata = dcp.Metadata(entries, None if paths is None else dict(paths), storage_data)
    if megatron_data:
        vars(metadata)["mcore_data"] = megatron_data
    return pickle.dumps(metadata, protocol=4)
