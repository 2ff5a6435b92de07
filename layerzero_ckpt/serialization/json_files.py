"""JSON files, read within limits."""

import json
import re
from typing import Any

from layerzero_ckpt.errors import treat_as_corrupt
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.serialization import limits
from layerzero_ckpt.serialization.stubs import HEAD_BYTES, refuse_stub
from layerzero_ckpt.tensors.garbage import without_garbage_collection

_MAX_CONTAINERS = limits.PICKLE_OBJECTS // 4
_TOO_DEEP = re.compile(rb"(?:[\[{]\s*){%d}" % limits.NESTING)
_NESTING_CHECKED_BYTES = 1 << 16  # further on, the parser's RecursionError is the limit


def read_json(file: Location, limit: int) -> Any:
    """Read a JSON file of at most `limit` bytes. It may have a byte order mark or be UTF-16, as editors write it.

    Raises:
        CorruptCheckpoint: The file is missing, malformed or over a limit.
    """
    data = file.read_all(limit)
    refuse_stub(file, data[:HEAD_BYTES])
    with treat_as_corrupt(file):
        return parse_json(data)


@without_garbage_collection()
def parse_json(data: bytes) -> Any:
    """Parse untrusted JSON. Errors are ValueErrors, so call this inside `treat_as_corrupt`."""
    require_within_limits(data)
    return json.loads(data)


def require_within_limits(data: bytes) -> None:
    """Raise ValueError if JSON text has too many objects, or is nested too deeply."""
    if data.count(b"[") + data.count(b"{") > _MAX_CONTAINERS:
        raise ValueError("the number of objects is over the limit")
    if _TOO_DEEP.search(data[:_NESTING_CHECKED_BYTES]):
        raise ValueError(f"it is nested over the limit of {limits.NESTING} levels")


def to_json(body: object) -> bytes:
    """Encode a value as JSON without spaces. The manifest's CRC is that of this spelling."""
    return json.dumps(body, separators=(",", ":")).encode()


def join_json(first: bytes, second: bytes) -> bytes:
    """Return the text of one JSON object with the keys of two, neither of which is empty."""
    return b"%b,%b" % (first[:-1], second[1:])


def is_count(value: object) -> bool:
    """Return whether a parsed value is a whole number that is not negative. True and False are not."""
    return type(value) is int and value >= 0


def require(condition: object, what: str) -> None:
    """Raise ValueError unless a parsed value is valid. Call this inside `treat_as_corrupt`, which names the file."""
    if not condition:
        raise ValueError(f"{what} is invalid")
