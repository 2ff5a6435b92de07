"""Reading a zip's directory, without a look at its records until they are needed."""

from __future__ import annotations

import functools
import struct
from typing import NamedTuple

from layerzero_ckpt.errors import CorruptCheckpoint, Unsupported
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.serialization import limits
from layerzero_ckpt.serialization import zip_layout as layout
from layerzero_ckpt.serialization.stubs import HEAD_BYTES, refuse_stub
from layerzero_ckpt.tensors.records import Record

_OLD_TORCH_MAGIC = b"\x80\x02\x8a\x0a"
_TAIL_BYTES = 1024  # the end records are looked for in this many


class _Directory(NamedTuple):
    entries: int
    size: int
    start: int


class _Entry(NamedTuple):
    """What the directory says of one record."""

    name: bytes
    crc: int
    size: int
    header_offset: int
    end: int  # where the next entry starts, in the directory


def read_directory(file: Location, base: int = 0, size: int | None = None) -> dict[str, Record]:
    """List the records of a torch.save archive.

    Args:
        file: The file.
        base: Where in the file the zip starts.
        size: The size of the zip; by default that of the file.

    Returns:
        The records by name, without the archive's top folder.

    Raises:
        CorruptCheckpoint: The file is missing, cut short, damaged, compressed, or no zip.
        Unsupported: The file is in torch's format from before 1.6.
    """
    if size is None:
        size = file.size()
    _require_zip(file, bytes(file.read(base, min(size, HEAD_BYTES))))
    try:
        return _read_records(file, base, _find_directory(file, base, size))
    except (struct.error, ValueError, IndexError) as error:
        raise CorruptCheckpoint(f"{file}: the zip directory is damaged ({error}).") from None


def _require_zip(file: Location, head: bytes) -> None:
    refuse_stub(file, head)
    if head.startswith(_OLD_TORCH_MAGIC):
        raise Unsupported(
            f"{file}: torch's format from before 1.6.", remedy="Load it with torch.load, and save it again."
        )
    if not head.startswith(layout.LOCAL_SIGNATURE):
        raise CorruptCheckpoint(
            f"{file}: not a torch.save archive: it is another kind of file, or its start is damaged."
        )


def _find_directory(file: Location, base: int, size: int) -> _Directory:
    tail_size = min(size, _TAIL_BYTES)
    tail = bytes(file.read(base + size - tail_size, tail_size))
    last_signature_stop = max(0, tail_size - layout.END.size + len(layout.END_SIGNATURE))
    end = tail.rfind(layout.END_SIGNATURE, 0, last_signature_stop)
    if end < 0:
        raise CorruptCheckpoint(f"{file}: the file is cut short, or its end is damaged.", remedy="Copy it again.")
    end64 = end - layout.LOCATOR.size - layout.END64.size
    if end64 >= 0 and tail.startswith(layout.END64_SIGNATURE, end64):
        *_, entries, directory_size, start = layout.END64.unpack_from(tail, end64)
    else:
        *_, entries, directory_size, start, _comment_size = layout.END.unpack_from(tail, end)
    if entries > limits.RECORDS or directory_size > limits.METADATA_BYTES:
        raise ValueError(f"{entries} records in {directory_size} bytes are over the limit")
    if start + directory_size > size:
        raise ValueError("it lies beyond the end of the file")
    return _Directory(entries, directory_size, start)


def _read_records(file: Location, base: int, directory: _Directory) -> dict[str, Record]:
    data = bytes(file.read(base + directory.start, directory.size))
    records: dict[str, Record] = {}
    position = 0
    for number in range(directory.entries):
        entry = _parse_entry(data, position, number, directory.start)
        position = entry.end
        key = entry.name.decode(errors="replace").partition("/")[2]
        if key in records:
            raise ValueError(f"{key} is listed twice")
        latest_offset = base + directory.start - entry.size
        find_data = functools.partial(_data_offset, file, base + entry.header_offset, entry.name, latest_offset)
        records[key] = Record(file, find_data, entry.size, [entry.crc])
    return records


def _parse_entry(data: bytes, position: int, number: int, directory_start: int) -> _Entry:
    crc_start = position + layout.ENTRY_HEAD.size
    tail_start = crc_start + layout.CRC.size
    name_start = tail_start + layout.ENTRY_TAIL.size
    signature, *_, method, _time, _date = layout.ENTRY_HEAD.unpack_from(data, position)
    (crc,) = layout.CRC.unpack_from(data, crc_start)
    tail = layout.ENTRY_TAIL.unpack_from(data, tail_start)
    stored_size, size, name_size, extra_size, comment_size, *_, header_offset = tail
    extra_start = name_start + name_size
    extra_stop = extra_start + extra_size
    name = data[name_start:extra_start]
    if layout.SEE_ZIP64 in (size, stored_size, header_offset):
        size, stored_size, header_offset = _widen(data[extra_start:extra_stop], size, stored_size, header_offset)
    if signature != layout.ENTRY_SIGNATURE or header_offset + stored_size > directory_start:
        raise ValueError(f"bad entry {number}")
    if method or stored_size != size:
        raise ValueError(f"{name!r} is compressed, which torch.save never does")
    return _Entry(name, crc, size, header_offset, extra_stop + comment_size)


def _widen(extra: bytes, *fields: int) -> list[int]:
    """Return the fields, with each `SEE_ZIP64` among them replaced by its value in the zip64 extra field."""
    position = 0
    while True:
        field_id, field_size = layout.EXTRA_HEADER.unpack_from(extra, position)
        position += layout.EXTRA_HEADER.size
        if field_id == layout.ZIP64_EXTRA_ID:
            break
        position += field_size
    values = iter(struct.unpack_from(f"<{fields.count(layout.SEE_ZIP64)}Q", extra, position))
    widened = list(fields)
    for number, field in enumerate(fields):
        if field == layout.SEE_ZIP64:
            widened[number] = next(values)
    return widened


def _data_offset(file: Location, header_offset: int, name: bytes, latest_offset: int) -> int:
    """Read a record's local header, to find where its data starts."""
    header = file.read(header_offset, layout.LOCAL_HEADER.size + len(name))
    signature, *_, name_size, extra_size = layout.LOCAL_HEADER.unpack_from(header)
    offset: int = header_offset + layout.LOCAL_HEADER.size + name_size + extra_size
    if signature != layout.LOCAL_SIGNATURE or header[layout.LOCAL_HEADER.size :] != name or offset > latest_offset:
        raise CorruptCheckpoint(f"{file}: the header of record {name.decode(errors='replace')} is damaged.")
    return offset
