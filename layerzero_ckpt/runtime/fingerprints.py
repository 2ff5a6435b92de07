"""Checksums of live tensors: of every byte, or of a sample that is cheap enough for each save."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import torch
from zlib_ng.zlib_ng import crc32

from layerzero_ckpt.runtime import devices
from layerzero_ckpt.tensors.reader import as_bytes
from optim_state import torch_private
from optim_state.adapter import DerivedTensor, SavedTensor

SAMPLE_ELEMENTS = 256  # of each large tensor
_SMALL = 4096  # elements. Copying all of such a tensor takes less time than the call that would sample it.
_BATCH = 128  # tensors, whose copy stays in the processor's cache


def full_crcs(tensors: Iterable[SavedTensor]) -> list[int]:
    """The CRC-32 of each tensor's elements in row-major order, as a file would hold them."""
    reader = devices.HostReader()
    crcs = []
    for tensor in tensors:
        crc = 0
        for chunk in reader.chunks(tensor):
            crc = crc32(chunk, crc)
        crcs.append(crc)
    return crcs


@torch.no_grad()
def sample_crc(tensors: Iterable[SavedTensor], shift: int = 0) -> int:
    """One CRC-32 of the small tensors, and of evenly spaced elements of the others, which move with `shift`."""
    samples: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = defaultdict(list)
    for tensor in tensors:
        alike = samples[tensor.dtype, tensor.device]
        if isinstance(tensor, DerivedTensor) or tensor.numel() > _SMALL:
            alike.append(_sample(tensor, shift))
        else:
            alike.append(tensor)
    crc = 0
    for parts in samples.values():
        for start in range(0, len(parts), _BATCH):
            joined = torch_private.flatten_tensors(parts[start : start + _BATCH])
            crc = crc32(as_bytes(joined.cpu().resolve_conj().resolve_neg()), crc)
    return crc


def _sample(tensor: SavedTensor, shift: int) -> torch.Tensor:
    step = tensor.numel() // SAMPLE_ELEMENTS
    if step % 2 == 0:
        step += 1  # an odd step does not stay in one column
    start = shift % step
    if isinstance(tensor, DerivedTensor):
        return tensor.flat_slice(slice(start, None, step))
    if devices.is_plain(tensor):  # one call, where a view and a slice would take two for each of many tensors
        count = len(range(start, tensor.numel(), step))
        return tensor.as_strided((count,), (step,), int(tensor.storage_offset()) + start)
    return tensor.reshape(-1)[start::step].clone()  # frees the copy that reshape made
