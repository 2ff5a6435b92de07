"""The stored (uncompressed) zip64 subset that torch.save uses."""

from __future__ import annotations

import functools
import struct
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from ..errors import CorruptCheckpoint, Unsupported
from . import limits
from .locations import Location
from .records import Record, block_size
from .sink import PAGE, Sink

_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_END = struct.Struct("<4s4H2IH")
_END64 = struct.Struct("<4sQ2H2I4Q")
_LOCATOR = struct.Struct("<4sIQI")
_SEE_64 = 0xFFFFFFFF
_VERSION, _FLAGS, _DATE = 45, 0x0808, 0x21  # zip64; UTF-8 names and the CRC after the data; 1980-01-01
_CRC, _DESCRIPTOR = struct.Struct("<I"), b"PK\7\x08"
# _CENTRAL, before and behind its CRC.
_LISTING = struct.pack("<4s6H", b"PK\1\2", _VERSION, _VERSION, _FLAGS, 0, 0, _DATE)
_LISTING_REST = struct.Struct("<2I5H2I")
_PAGE_ALIGNED_FROM = 1 << 20  # smaller records are read with their neighbours, so padding them would only waste space


class Frame(NamedTuple):
    """All that describes a record but its CRC, so a file that is written again can use it again."""

    header: bytes
    offset: int  # of the data
    size: int
    block: int
    descriptor: bytes  # the part behind the CRC
    listing: bytes  # likewise, of its entry in the directory

    @property
    def end(self) -> int:
        return self.offset + self.size + len(_DESCRIPTOR) + 4 + len(self.descriptor)


def frame_of(name: str, size: int, at: int) -> Frame:
    raw, large = name.encode(), size >= _SEE_64
    extra = struct.pack("<2H2Q", 1, 16, 0, 0) if large else b""
    padding = -(at + _LOCAL.size + len(raw) + len(extra) + 4) % (PAGE if size >= _PAGE_ALIGNED_FROM else 64)
    extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
    unknown = _SEE_64 if large else 0
    header = _LOCAL.pack(b"PK\3\4", _VERSION, _FLAGS, 0, 0, _DATE, 0, unknown, unknown, len(raw), len(extra))
    header += raw + extra

    wide = [value for value in (size, size, at) if value >= _SEE_64]
    extra = struct.pack(f"<2H{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
    narrow = min(size, _SEE_64)
    listing = _LISTING_REST.pack(narrow, narrow, len(raw), len(extra), 0, 0, 0, 0, min(at, _SEE_64)) + raw + extra
    descriptor = struct.pack("<2Q" if large else "<2I", size, size)
    return Frame(header, at + len(header), size, block_size(size), descriptor, listing)


class ZipWriter:
    """Streams records, never seeking back. It may start in the middle of a file."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self._base = sink, sink.position
        self._directory: list[bytes] = []
        self._frames = 0

    @property
    def position(self) -> int:
        return self._sink.position - self._base

    def take_frames_crc(self) -> int:
        """The CRC of all that was written since the last call, except the data that `add_all` was given."""
        crc, self._frames = self._frames, 0
        return crc

    def _frame(self, data: bytes) -> None:
        self._frames = crc32(data, self._frames)
        self._sink.write(data)

    def add(self, name: str, data: bytes) -> tuple[int, int]:
        """A record of metadata. Gives its offset and its CRC."""
        frame, crc = frame_of(name, len(data), self.position), crc32(data)
        for piece in (frame.header, data, _DESCRIPTOR + _CRC.pack(crc) + frame.descriptor):
            self._frame(piece)
        self._directory.append(_LISTING + _CRC.pack(crc) + frame.listing)
        return frame.offset, crc

    def add_all(self, frames: Sequence[Frame], contents: Iterable[Iterable[memoryview]]) -> array[int]:
        """Records of tensors. Gives the running CRC of each block.

        A background save holds the GIL in this loop, so it does as little as it can for each record.
        """
        if frames and frames[0].offset != self.position + len(frames[0].header):
            raise ValueError("the records were laid out for another place in the file")
        crcs, write, behind = array("I"), self._sink.write, b""
        for (header, offset, size, block, descriptor, listing), chunks in zip(frames, contents, strict=True):
            self._frame(behind + header)
            crc = done = 0
            for chunk in chunks:
                write(chunk)
                at, stop = 0, block - done % block
                while stop <= len(chunk):
                    crcs.append(crc := crc32(chunk[at:stop], crc))
                    at, stop = stop, stop + block
                crc, done = crc32(chunk[at:], crc), done + len(chunk)
            if done != size:
                raise ValueError(f"the record at {offset} has {done} bytes, not the {size} announced")
            if size % block or not size:
                crcs.append(crc)
            packed = _CRC.pack(crc)
            behind = _DESCRIPTOR + packed + descriptor
            self._directory.append(_LISTING + packed + listing)
        self._frame(behind)
        return crcs

    def finish(self) -> None:
        start, count, directory = self.position, len(self._directory), b"".join(self._directory)
        size, few = len(directory), min(count, 0xFFFF)
        self._frame(directory)
        self._frame(
            _END64.pack(b"PK\6\6", _END64.size - 12, _VERSION, _VERSION, 0, 0, count, count, size, start)
            + _LOCATOR.pack(b"PK\6\7", 0, start + size, 1)
            + _END.pack(b"PK\5\6", 0, 0, few, few, min(size, _SEE_64), min(start, _SEE_64), 0)
        )


def read_directory(file: Location, base: int = 0, size: int | None = None) -> dict[str, Record]:
    """The records of the zip in a file or a part of one, by name, without the archive's top folder."""
    size = file.size() if size is None else size
    _check_kind(file, bytes(file.read(base, min(size, 64))))
    try:
        return _parse(file, base, size)
    except (struct.error, ValueError, IndexError) as error:
        raise CorruptCheckpoint(f"{file}: the zip directory is damaged ({error}).") from None


def refuse_placeholder(file: Location, head: bytes) -> None:
    """Name the usual stand-ins for a file that was never really copied."""
    if not head:
        raise CorruptCheckpoint(f"{file}: the file is empty. Copy it again.")
    if head.startswith(b"version https://git-lfs"):
        raise CorruptCheckpoint(f"{file}: this is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def _check_kind(file: Location, head: bytes) -> None:
    refuse_placeholder(file, head)
    if head.startswith(b"\x80\x02\x8a\x0a"):
        raise Unsupported(f"{file}: torch's format from before 1.6. Load it with torch.load, and save it again.")
    if not head.startswith(b"PK\3\4"):
        raise CorruptCheckpoint(
            f"{file}: not a torch.save archive: it is another kind of file, or its start is damaged."
        )


def _parse(file: Location, base: int, size: int) -> dict[str, Record]:
    tail_size = min(size, 1024)
    tail = bytes(file.read(base + size - tail_size, tail_size))
    if (end := tail.rfind(b"PK\5\6", 0, max(0, tail_size - _END.size + 4))) < 0:
        raise CorruptCheckpoint(f"{file}: the file is cut short, or its end is damaged. Copy it again.")
    count, length, start = _END.unpack_from(tail, end)[4:7]
    if (end64 := end - _LOCATOR.size - _END64.size) >= 0 and tail.startswith(b"PK\6\6", end64):
        count, length, start = _END64.unpack_from(tail, end64)[7:]
    if count > limits.RECORDS or length > limits.METADATA_BYTES:
        raise ValueError(f"{count} records in {length} bytes are over the limit")
    if start + length > size:
        raise ValueError("it lies beyond the end of the file")

    directory, at = bytes(file.read(base + start, length)), 0
    records: dict[str, Record] = {}
    for _ in range(count):
        mark, _, _, _, method, _, _, crc, packed, plain, name_size, extra_size, comment_size, *_, header = (
            _CENTRAL.unpack_from(directory, at)
        )
        at += _CENTRAL.size + name_size
        name = directory[at - name_size : at]
        if _SEE_64 in (plain, packed, header):
            plain, packed, header = _widen(directory[at : at + extra_size], plain, packed, header)
        at += extra_size + comment_size
        if mark != b"PK\1\2" or header + packed > start:
            raise ValueError(f"bad entry {len(records)}")
        if method or packed != plain:
            raise ValueError(f"{name!r} is compressed, which torch.save never does")
        key = name.decode(errors="replace").partition("/")[2]
        if key in records:
            raise ValueError(f"{key} is listed twice")
        find = functools.partial(_data_offset, file, base + header, name, base + start - plain)
        records[key] = Record(file, find, plain, [crc])
    return records


def _widen(extra: bytes, *values: int) -> list[int]:
    at = 0
    while (field := struct.unpack_from("<2H", extra, at))[0] != 1:
        at += 4 + field[1]
    wide = list(struct.unpack_from(f"<{values.count(_SEE_64)}Q", extra, at + 4))
    return [wide.pop(0) if value == _SEE_64 else value for value in values]


def _data_offset(file: Location, header: int, name: bytes, latest: int) -> int:
    found = file.read(header, _LOCAL.size + len(name))
    mark, *_, name_size, extra_size = _LOCAL.unpack_from(found)
    offset: int = header + _LOCAL.size + name_size + extra_size
    if mark != b"PK\3\4" or found[_LOCAL.size :] != name or offset > latest:
        raise CorruptCheckpoint(f"{file}: the header of record {name.decode(errors='replace')} is damaged.")
    return offset
