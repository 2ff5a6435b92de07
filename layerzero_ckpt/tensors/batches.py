"""Reading neighbouring small tensors together: in parallel, and each stored block once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch

from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.lazy import LazyTensor
from layerzero_ckpt.tensors.read_plan import Request

_BATCH_BYTES = 32 << 20
_LARGEST_MEMBER = _BATCH_BYTES // 2
_MOST_MEMBERS = 1024  # the plan of a read takes a few KiB for each


class BatchReader:
    """A reader of these tensors that holds at most one batch. Any order works, and their own order is fastest."""

    def __init__(self, tensors: Mapping[str, LazyTensor]) -> None:
        self._tensors = tensors
        self._batch_of: dict[str, list[str]] = {}
        for batch in _batches(tensors):
            self._batch_of.update(dict.fromkeys(batch, batch))
        self._values: dict[str, torch.Tensor] = {}
        self._unread = set(self._batch_of)
        # Reused, since buffers of many sizes would leave holes in the heap that count as memory in use.
        self._buffer: torch.Tensor | None = None

    def slabs(self, name: str) -> Iterator[torch.Tensor]:
        """Yield a tensor's values as `reader.slabs` does. The next slab of any tensor may overwrite a slab."""
        if name not in self._batch_of:
            yield from reader.slabs(name, self._tensors[name])
            return
        if name not in self._values:
            self._read(self._batch_of[name])
        yield self._values.pop(name)

    def _read(self, names: list[str]) -> None:
        self._values = {}
        stored = [self._tensors[name].in_stored_shape() for name in names]
        sizes = [tensor.numel for tensor in stored]
        if self._buffer is None:
            self._buffer = torch.empty(_BATCH_BYTES, dtype=torch.uint8, device="cpu")
        targets = self._buffer.view(stored[0].dtype)[: sum(sizes)].split(sizes)
        self._unread.difference_update(names)
        if not self._unread:
            self._buffer = None
        reader.fill(
            Request(name, tensor, Shard.whole(tensor.shape), target)
            for name, tensor, target in zip(names, stored, targets)
        )
        self._values = dict(zip(names, targets))


def _batches(tensors: Mapping[str, LazyTensor]) -> Iterator[list[str]]:
    """Yield the names of neighbouring small tensors of one dtype, which a safetensors file keeps together."""
    batch: list[str] = []
    size = 0
    for name, tensor in tensors.items():
        is_member = 0 < tensor.nbytes <= _LARGEST_MEMBER
        fits = is_member and size + tensor.nbytes <= _BATCH_BYTES and len(batch) < _MOST_MEMBERS
        if batch and not (fits and tensor.dtype == tensors[batch[0]].dtype):
            yield batch
            batch = []
            size = 0
        if is_member:
            batch.append(name)
            size += tensor.nbytes
    yield batch
