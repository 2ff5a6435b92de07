"""A checksummed run of bytes in a file.

Checksums are running CRC-32s: entry i covers the record from its start to the end of block i. So the last is the
CRC that a zip file stores, and any run of blocks is verified in one call, seeded with the entry before it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

from zlib_ng.zlib_ng import crc32

from ..errors import CorruptCheckpoint, some
from .locations import Location

SMALLEST_BLOCK, LARGEST_BLOCK = 64 << 10, 2 << 20


def block_size(size: int) -> int:
    """Part of the file format. About 16 blocks: few calls to write a record, and little waste to read half of one."""
    return min(max(1 << size.bit_length() >> 5, SMALLEST_BLOCK), LARGEST_BLOCK)


def block_count(size: int) -> int:
    return max(1, -(-size // block_size(size)))


class Record:
    """`crcs` has an entry for each block, or one for the whole record, or is None where the format keeps none."""

    __slots__ = ("_lock", "_offset", "block", "crcs", "file", "labels", "size")

    def __init__(self, file: Location, offset: int | Callable[[], int], size: int, crcs: Sequence[int] | None) -> None:
        self.file, self._offset, self.size, self.crcs = file, offset, size, crcs
        self.block = block_size(size)
        self.labels: tuple[str, ...] = ()  # the tensors in it, where there are several
        self._lock = threading.Lock() if crcs is not None and len(crcs) < block_count(size) else None

    @property
    def offset(self) -> int:
        if callable(self._offset):  # another writer's zip: finding the data takes a read
            self._offset = self._offset()
        return self._offset

    def cover(self, start: int, stop: int) -> tuple[int, int]:
        """The range to read in order to verify start..stop."""
        if self.crcs is None:
            return start, stop
        return start - start % self.block, min(self.size, stop + -stop % self.block)

    def prepare(self, start: int, stop: int, label: str, scratch: memoryview | None = None) -> None:
        """Before a partial read of a record with a single CRC, check it all once and note the block CRCs."""
        if self._lock is None or stop - start == self.size:
            return
        with self._lock:
            assert self.crcs is not None
            if len(self.crcs) > 1:
                return
            crcs = [0]
            for at in range(0, self.size, LARGEST_BLOCK):
                data = self.file.read(self.offset + at, min(LARGEST_BLOCK, self.size - at), scratch)
                for inner in range(0, len(data), self.block):
                    crcs.append(crc32(data[inner : inner + self.block], crcs[-1]))
            if crcs[-1] != self.crcs[-1]:
                raise self._damaged(label)
            self.crcs = crcs[1:]

    def check(self, start: int, data: memoryview, label: str) -> None:
        """Verify a range that `cover` gave."""
        if self.crcs is not None:
            stop = start + len(data)
            seed = self.crcs[start // self.block - 1] if start else 0
            if crc32(data, seed) != self.crcs[-1 if stop == self.size else stop // self.block - 1]:
                raise self._damaged(label)

    def read(self, label: str) -> memoryview:
        data = self.file.read(self.offset, self.size)
        self.check(0, data, label)
        return data

    def verify(self, label: str, scratch: memoryview | None = None) -> None:
        """Check every byte, in bounded memory."""
        if self.crcs is None:
            return
        crc = 0
        for at in range(0, self.size, LARGEST_BLOCK):
            crc = crc32(self.file.read(self.offset + at, min(LARGEST_BLOCK, self.size - at), scratch), crc)
        if crc != self.crcs[-1]:
            raise self._damaged(label)

    def _damaged(self, label: str) -> CorruptCheckpoint:
        what = f"the record that holds {some(self.labels, 40)}" if len(self.labels) > 1 else label
        return CorruptCheckpoint(f"{self.file}: checksum mismatch in {what}.")
