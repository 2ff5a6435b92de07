"""A checksummed run of bytes in a file.

Checksums are running CRC-32s: entry i covers the record from its start to the end of block i. So the last is the
CRC that a zip file stores, and any run of blocks is verified in one call, seeded with the entry before it.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from zlib_ng.zlib_ng import crc32

from layerzero_ckpt.errors import CorruptCheckpoint
from layerzero_ckpt.messages import format_list

SMALLEST_BLOCK = 64 << 10
LARGEST_BLOCK = 2 << 20


@functools.lru_cache(maxsize=4096)
def block_size(size: int) -> int:
    """Return the size of the checksummed blocks of a record of `size` bytes. This is part of the file format.

    16 to 32 blocks take few calls to write a record, and waste little when half of one is read.
    """
    next_power_of_two = 1 << size.bit_length()
    return min(max(next_power_of_two // 32, SMALLEST_BLOCK), LARGEST_BLOCK)


@functools.lru_cache(maxsize=4096)
def block_count(size: int) -> int:
    """Return the number of checksums of a record of `size` bytes. An empty record has one."""
    block = block_size(size)
    return max(1, (size + block - 1) // block)


class ByteSource(Protocol):
    """What a record needs of its file. `tensors/computed.py` has one that is no file."""

    @property
    def path(self) -> str:
        """Return a text that tells this source from others."""

    def read(self, offset: int, size: int, scratch: memoryview | None = None, /) -> memoryview:
        """Return `size` bytes from `offset` on. They may lie in `scratch`."""


class Record:
    """A run of bytes in a file, with its checksums. A method's `label` names the content in error messages.

    Args:
        file: The file.
        offset: Where the bytes start. In another writer's zip that takes a read to find, so it may be a function,
            which is called when the offset is first needed.
        size: The number of bytes.
        crcs: A running CRC for each block, or one for the whole record, or None where the format keeps none.
    """

    __slots__ = ("_lock", "_offset", "block", "crcs", "file", "labels", "size")

    def __init__(
        self, file: ByteSource, offset: int | Callable[[], int], size: int, crcs: Sequence[int] | None
    ) -> None:
        self.file = file
        self._offset = offset
        self.size = size
        self.crcs = crcs
        self.block = block_size(size)
        self.labels: tuple[str, ...] = ()  # the tensors in it, where there are several
        lacks_block_crcs = crcs is not None and len(crcs) < block_count(size)
        self._lock = threading.Lock() if lacks_block_crcs else None

    @property
    def offset(self) -> int:
        """Return where in the file the record's bytes start."""
        if callable(self._offset):
            self._offset = self._offset()
        return self._offset

    def cover(self, start: int, stop: int) -> tuple[int, int]:
        """Return the range of whole blocks that must be read to verify bytes start..stop of the record."""
        if self.crcs is None:
            return start, stop
        bytes_before = start % self.block
        bytes_after = -stop % self.block
        return start - bytes_before, min(stop + bytes_after, self.size)

    def learn_block_crcs(self, start: int, stop: int, label: str, file: ByteSource, scratch: memoryview) -> None:
        """Make bytes start..stop checkable. A record with a single CRC is verified once, to learn its blocks' CRCs."""
        if self._lock is None or stop - start == self.size:
            return
        with self._lock:
            assert self.crcs is not None
            if len(self.crcs) > 1:
                return
            block_crcs = []
            crc = 0
            for data in self._chunks(file, scratch):
                for block_start in range(0, len(data), self.block):
                    crc = crc32(data[block_start : block_start + self.block], crc)
                    block_crcs.append(crc)
            if crc != self.crcs[-1]:
                raise self._damaged(label)
            self.crcs = block_crcs

    def check(self, start: int, data: memoryview, label: str) -> None:
        """Raise CorruptCheckpoint unless `data` is what the record has from `start` on, in a range from `cover`."""
        if self.crcs is None:
            return
        stop = start + len(data)
        crc_before = self.crcs[start // self.block - 1] if start else 0
        last_block = -1 if stop == self.size else stop // self.block - 1
        if crc32(data, crc_before) != self.crcs[last_block]:
            raise self._damaged(label)

    def read(self, label: str) -> memoryview:
        """Read and verify the whole record."""
        data = self.file.read(self.offset, self.size)
        self.check(0, data, label)
        return data

    def verify(self, label: str, scratch: memoryview | None = None) -> None:
        """Check every byte of the record in bounded memory, and raise CorruptCheckpoint if one is wrong."""
        if self.crcs is None:
            return
        crc = 0
        for data in self._chunks(self.file, scratch):
            crc = crc32(data, crc)
        if crc != self.crcs[-1]:
            raise self._damaged(label)

    def _chunks(self, file: ByteSource, scratch: memoryview | None) -> Iterator[memoryview]:
        for start in range(0, self.size, LARGEST_BLOCK):
            yield file.read(self.offset + start, min(LARGEST_BLOCK, self.size - start), scratch)

    def _damaged(self, label: str) -> CorruptCheckpoint:
        if len(self.labels) > 1:
            label = f"the record that holds {format_list(self.labels, 40)}"
        return CorruptCheckpoint(f"{self.file}: checksum mismatch in {label}.")
