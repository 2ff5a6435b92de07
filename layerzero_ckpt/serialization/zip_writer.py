"""Writing a zip as a stream, with aligned records and a running CRC for each block of them."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from layerzero_ckpt.io.sink import Sink
from layerzero_ckpt.serialization import zip_layout as layout
from layerzero_ckpt.serialization.zip_layout import CRC, DESCRIPTOR_SIGNATURE, SEE_ZIP64
from layerzero_ckpt.tensors.records import block_size

_VERSION = 45  # zip64
_FLAGS = 0x0808  # the names are UTF-8, and the CRC comes after the data
_DATE = 0x21  # 1980-01-01
_ENTRY_HEAD = layout.ENTRY_HEAD.pack(layout.ENTRY_SIGNATURE, _VERSION, _VERSION, _FLAGS, 0, 0, _DATE)
_PADDING_EXTRA_ID = int.from_bytes(b"FB", "little")  # as in torch's own files
_ALIGNMENT = 64
_PAGE = 4096  # of the format, whatever the machine's is
_PAGE_ALIGNED_FROM = 1 << 20  # smaller records are read with their neighbours, so padding them would only waste space


class Frame(NamedTuple):
    """All that the zip says about a record except its CRC. A file that is written again can use it again."""

    header: bytes
    offset: int  # of the data
    size: int  # of the data
    block: int  # the size of the data's checksummed blocks
    descriptor_tail: bytes  # the descriptor after its CRC
    entry_tail: bytes  # the directory entry after its CRC

    @property
    def end(self) -> int:
        """Return where the next record's header starts."""
        return self.offset + self.size + len(DESCRIPTOR_SIGNATURE) + CRC.size + len(self.descriptor_tail)


class WrittenRecord(NamedTuple):
    """Where in the zip a record's data went, and its CRC."""

    offset: int
    crc: int


def frame_of(name: str, size: int, position: int, preamble: bytes = b"") -> Frame:
    """Make the frame of a record with `size` bytes of data, whose header starts at `position` in the zip.

    The header ends with `preamble`, as a part of its padding, so that those bytes come right before the data.
    """
    encoded_name = name.encode()
    header = _local_header(encoded_name, size, position, preamble)
    descriptor_tail = struct.pack("<2Q" if size >= SEE_ZIP64 else "<2I", size, size)
    entry_tail = _entry_tail(encoded_name, size, position)
    return Frame(header, position + len(header), size, block_size(size), descriptor_tail, entry_tail)


def _local_header(name: bytes, size: int, position: int, preamble: bytes) -> bytes:
    """Make a header that is padded, so that the data after it is aligned. The real sizes are in the descriptor."""
    extra = b""
    size_field = 0
    if size >= SEE_ZIP64:
        extra = _zip64_extra([0, 0])
        size_field = SEE_ZIP64
    alignment = _PAGE if size >= _PAGE_ALIGNED_FROM else _ALIGNMENT
    unpadded_end = position + layout.LOCAL_HEADER.size + len(name) + len(extra) + layout.EXTRA_HEADER.size
    padding = bytes(-(unpadded_end + len(preamble)) % alignment) + preamble
    extra += layout.EXTRA_HEADER.pack(_PADDING_EXTRA_ID, len(padding)) + padding
    fields = layout.LOCAL_HEADER.pack(
        layout.LOCAL_SIGNATURE, _VERSION, _FLAGS, 0, 0, _DATE, 0, size_field, size_field, len(name), len(extra)
    )
    return fields + name + extra


def _entry_tail(name: bytes, size: int, position: int) -> bytes:
    large_values = [value for value in (size, size, position) if value >= SEE_ZIP64]
    extra = _zip64_extra(large_values) if large_values else b""
    size_field = min(size, SEE_ZIP64)
    position_field = min(position, SEE_ZIP64)
    fields = layout.ENTRY_TAIL.pack(size_field, size_field, len(name), len(extra), 0, 0, 0, 0, position_field)
    return fields + name + extra


def _zip64_extra(values: Sequence[int]) -> bytes:
    data = struct.pack(f"<{len(values)}Q", *values)
    return layout.EXTRA_HEADER.pack(layout.ZIP64_EXTRA_ID, len(data)) + data


class ZipWriter:
    """Streams records, never seeking back. The zip may start in the middle of a file."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._base = sink.position
        self._directory: list[bytes] = []
        self._metadata_crc = 0

    @property
    def position(self) -> int:
        """Return the size of the zip so far."""
        return self._sink.position - self._base

    def take_metadata_crc(self) -> int:
        """Return the CRC of all that was written since the last call, except the tensors' data in `add_all`."""
        crc = self._metadata_crc
        self._metadata_crc = 0
        return crc

    def add(self, name: str, data: bytes) -> WrittenRecord:
        """Add a record of metadata."""
        frame = frame_of(name, len(data), self.position)
        crc = crc32(data)
        self._write_metadata(frame.header)
        self._write_metadata(data)
        self._write_metadata(DESCRIPTOR_SIGNATURE + CRC.pack(crc) + frame.descriptor_tail)
        self._directory.append(_ENTRY_HEAD + CRC.pack(crc) + frame.entry_tail)
        return WrittenRecord(frame.offset, crc)

    def add_all(self, frames: Sequence[Frame], contents: Iterable[Iterable[memoryview]]) -> array[int]:
        """Add records of tensors. A background save holds the GIL in this loop, so it does little for each record.

        Args:
            frames: The records' frames, laid out from the current position on.
            contents: For each frame, its data in chunks of any size.

        Returns:
            For each record in turn, the running CRC at the end of each of its blocks.

        Raises:
            ValueError: The frames are for another position, or some data has not the size of its frame.
        """
        if frames and frames[0].offset != self.position + len(frames[0].header):
            raise ValueError("the records were laid out for another place in the file")
        crcs = array("I")
        write = self._sink.write
        descriptor = b""  # of the record before; it is written with the next header
        for (header, offset, size, block, descriptor_tail, entry_tail), chunks in zip(frames, contents, strict=True):
            self._write_metadata(descriptor + header)
            crc = 0
            written = 0
            for chunk in chunks:
                write(chunk)
                start = 0
                block_end = block - written % block  # this and `start` in the chunk
                while block_end <= len(chunk):
                    crc = crc32(chunk[start:block_end], crc)
                    crcs.append(crc)
                    start = block_end
                    block_end += block
                crc = crc32(chunk[start:], crc)
                written += len(chunk)
            if written != size:
                raise ValueError(f"the record at {offset} has {written} bytes, not the {size} announced")
            if size % block or not size:  # the last block is short
                crcs.append(crc)
            packed_crc = CRC.pack(crc)
            descriptor = DESCRIPTOR_SIGNATURE + packed_crc + descriptor_tail
            self._directory.append(_ENTRY_HEAD + packed_crc + entry_tail)
        self._write_metadata(descriptor)
        return crcs

    def finish(self) -> None:
        """Write the directory and the end records."""
        directory = b"".join(self._directory)
        end_records = _end_records(len(self._directory), self.position, len(directory))
        self._write_metadata(directory)
        self._write_metadata(end_records)

    def _write_metadata(self, data: bytes) -> None:
        self._metadata_crc = crc32(data, self._metadata_crc)
        self._sink.write(data)


def _end_records(count: int, start: int, size: int) -> bytes:
    """Return what follows a directory of `count` entries and `size` bytes that begins at `start`."""
    own_size = layout.END64.size - 12  # it does not count the signature and this field
    end64 = layout.END64.pack(layout.END64_SIGNATURE, own_size, _VERSION, _VERSION, 0, 0, count, count, size, start)
    locator = layout.LOCATOR.pack(layout.LOCATOR_SIGNATURE, 0, start + size, 1)
    count_field = min(count, 0xFFFF)
    size_field = min(size, SEE_ZIP64)
    start_field = min(start, SEE_ZIP64)
    end = layout.END.pack(layout.END_SIGNATURE, 0, 0, count_field, count_field, size_field, start_field, 0)
    return end64 + locator + end
