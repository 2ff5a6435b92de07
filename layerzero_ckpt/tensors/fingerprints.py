"""The CRC-32 of every byte of live tensors, computed on the host or on the device that holds them.

A CRC is the remainder of a division of polynomials, so adding a multiple of the divisor to the data leaves it as it
is. With a multiple that has few terms, that takes a few XORs of long slices and clears the start of the data. A device
repeats this until little is left, and the host takes the CRC of that.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from zlib_ng.zlib_ng import crc32, crc32_combine

from layerzero_ckpt.tensors import devices
from layerzero_ckpt.tensors.memory import as_bytes
from optim_state import torch_private
from optim_state.mode import SavedTensor

# The exponents of two multiples of CRC-32's polynomial. The first takes fewer XORs, and the second leaves less.
_MULTIPLES = ((91639, 41678, 0), (300, 155, 117, 89, 0))
_DEVICE_BATCH_BYTES = 64 << 20
_HOST_BATCH_BYTES = 512 << 10  # its copy stays in the processor's cache
_TRANSFER_BYTES = 512 << 10  # sending this much costs less than the kernels that would shorten it
_ALL_ONES = 0xFFFFFFFF  # CRC-32 starts from this, and inverts its result


def full_crcs(tensors: Iterable[SavedTensor]) -> list[int]:
    """Return the CRC-32 of each tensor as a file would hold it. All bytes pass through the host."""
    numbered = dict(enumerate(tensors))
    reader = devices.HostReader(numbered)
    return [crc_of(reader.chunks(number)) for number in numbered]


def crc_of(chunks: Iterable[memoryview]) -> int:
    """Return the CRC-32 of these bytes."""
    crc = 0
    for chunk in chunks:
        crc = crc32(chunk, crc)
    return crc


@torch.no_grad()
def fingerprints(tensors: Iterable[SavedTensor]) -> list[int]:
    """Return the same as `full_crcs`, computed where each tensor lives, on the current stream.

    A device needs one batch of extra memory at most, or the plain copy of a larger tiled tensor.
    """
    tensors = list(tensors)
    alike: dict[tuple[torch.device, torch.dtype, int], list[int]] = defaultdict(list)
    for number, tensor in enumerate(tensors):
        if tensor.numel():
            alike[tensor.device, tensor.dtype, tensor.numel()].append(number)

    crcs = [0] * len(tensors)
    for (device, dtype, elements), numbers in alike.items():
        batch_bytes = _HOST_BATCH_BYTES if device.type == "cpu" else _DEVICE_BATCH_BYTES
        if not all(_is_plain(tensors[number]) for number in numbers):  # each is first copied by itself
            batch_bytes //= 2
        per_batch = batch_bytes // (elements * dtype.itemsize)
        if per_batch > 1:
            for start in range(0, len(numbers), per_batch):
                batch = numbers[start : start + per_batch]
                for number, crc in zip(batch, _row_crcs([_whole(tensors[number]) for number in batch])):
                    crcs[number] = crc
        elif device.type == "cpu":
            for number, crc in zip(numbers, full_crcs(tensors[number] for number in numbers)):
                crcs[number] = crc
        else:
            for number in numbers:
                crcs[number] = _crc_by_slices(tensors[number])
    return crcs


def _is_plain(tensor: SavedTensor) -> bool:
    return isinstance(tensor, torch.Tensor) and devices.is_plain(tensor)


def _whole(tensor: SavedTensor) -> torch.Tensor:
    if isinstance(tensor, torch.Tensor) and devices.is_plain(tensor):
        return tensor
    (values,) = devices.slices_of(tensor, tensor.numel())
    return values.resolve_neg()


def _crc_by_slices(tensor: SavedTensor) -> int:
    is_copied = isinstance(tensor, torch.Tensor) and tensor.is_contiguous() and devices.is_tiled(tensor)
    crc = 0
    for values in devices.slices_of(tensor, _DEVICE_BATCH_BYTES // tensor.dtype.itemsize):
        (of_slice,) = _row_crcs([values], may_overwrite=is_copied)
        crc = crc32_combine(crc, of_slice, values.nbytes)
    return crc


def _row_crcs(tensors: Sequence[torch.Tensor], *, may_overwrite: bool = False) -> list[int]:
    """Return the CRC-32s of tensors of one device, dtype and size, which become the rows of one matrix."""
    size = tensors[0].nbytes
    if may_overwrite:
        joined = tensors[0].view(-1)
    elif len(tensors) == 1:  # flattening would give a view of the live tensor
        joined = tensors[0].clone(memory_format=torch.contiguous_format).view(-1)
    else:
        joined = torch_private.flatten_tensors(tensors)
    word = torch.uint8 if size % torch.int32.itemsize else torch.int32
    rows = joined.view(torch.uint8).view(word).view(len(tensors), -1)
    if rows.device.type != "cpu":
        rows = _shorten(rows).contiguous().cpu()
    data = as_bytes(rows)
    kept = len(data) // len(tensors)
    crc_of_cleared = crc32_combine(_ALL_ONES, _ALL_ONES, size - kept)  # that of so many zeros
    return [crc32(data[start : start + kept], crc_of_cleared) for start in range(0, len(data), kept)]


def _shorten(rows: torch.Tensor) -> torch.Tensor:
    """Overwrite the rows, and return their ends. With zeros in place of its start, each row has the CRC that it had."""
    for degree, *exponents in _MULTIPLES:
        while rows.shape[1] > degree and rows.nbytes > _TRANSFER_BYTES:
            length = rows.shape[1]
            # Squaring a multiple doubles its exponents, so they may count any power of two of words.
            scale = 1 << (((length - 1) // degree).bit_length() - 1)
            cleared = min(length - degree * scale, (degree - exponents[0]) * scale)
            start = rows[:, :cleared]
            for exponent in exponents:
                offset = (degree - exponent) * scale
                rows[:, offset : offset + cleared].bitwise_xor_(start)
            rows = rows[:, cleared:]
    return rows
