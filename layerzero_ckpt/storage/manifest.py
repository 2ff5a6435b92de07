"""manifest.json: the commit mark of a checkpoint, and its table of contents."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from ..errors import CheckpointError, CorruptCheckpoint, Unsupported
from ..layout.boxes import Box
from ..layout.catalogue import Catalogue, Listed, Placement
from ..layout.cuts import Cut
from ..layout.shards import Shard
from . import limits
from .builders import DTYPES, checked_shape
from .locations import Location
from .zips import refuse_placeholder

NAME, FORMAT, VERSION = "manifest.json", "layerzero-ckpt", 1
_MOST_BOXES = 1024


class Identity(NamedTuple):
    save_id: str
    iteration: int
    sequence: int  # counts the saves in one root


class FileEntry(NamedTuple):
    path: str
    size: int
    metadata: int  # where the metadata starts; it runs to the end of the file
    crc: int  # of the metadata
    index_at: int
    index_size: int
    disk: int = 0  # the lowest rank that wrote to the same file system


@dataclass
class Manifest:
    identity: Identity
    parent: Identity | None  # the save that this run last wrote or resumed from
    about: dict[str, Any]  # layout, time, samples, device, versions
    files: list[FileEntry]
    contents: dict[str, Any] | bytes  # see encode_catalogue; for writing it may be JSON already

    def dumps(self) -> bytes:
        body = {
            "format": FORMAT,
            "version": VERSION,
            **self.identity._asdict(),
            "parent": self.parent and self.parent._asdict(),
            "about": self.about,
            "files": [entry._asdict() for entry in self.files],
        }
        contents = self.contents if isinstance(self.contents, bytes) else to_json(self.contents)
        text = join_json(to_json(body), b'{"contents":%b}' % contents)
        if len(text) > limits.MANIFEST_BYTES - 100:
            raise Unsupported(f"The manifest would have {len(text)} bytes, over the limit of {limits.MANIFEST_BYTES}.")
        return join_json(text, to_json({"crc": crc32(text)})) + b"\n"

    @classmethod
    def read(cls, folder: Location) -> Manifest:
        file = folder / NAME
        body = read_json(file, limits.MANIFEST_BYTES)
        with parsing(file):
            if body["format"] != FORMAT:
                raise ValueError(f"its format is {body['format']!r}")
            if body["version"] != VERSION:
                raise Unsupported(
                    f"{file}: format version {body['version']!r}, but this release reads version {VERSION}. "
                    "Upgrade layerzero-ckpt."
                )
            files = [FileEntry(**entry) for entry in body["files"]]
            for entry in files:
                folder.inside(entry.path, file)
                _require(all(map(_is_count, entry[1:])) and entry.metadata <= entry.index_at <= entry.size, "a file")
            if body.pop("crc") != crc32(to_json(body)):
                raise ValueError("checksum mismatch")
            _require(0 < len(files) <= limits.RANKS and isinstance(body["about"], dict), "the list of files")
            parent = body["parent"] and _identity(body["parent"])
            return cls(_identity(body), parent or None, body["about"], files, body["contents"])


@contextmanager
def parsing(file: object) -> Iterator[None]:
    """Whatever goes wrong while taking apart stored metadata is damage to that file."""
    try:
        yield
    except CheckpointError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, ArithmeticError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise CorruptCheckpoint(f"{file}: the metadata is damaged or malformed ({cause}).") from None


def read_json(file: Location, limit: int) -> Any:
    """Takes a byte order mark and UTF-16, as editors write them."""
    data = file.read_all(limit)
    refuse_placeholder(file, data[:64])
    with parsing(file):
        return parse_json(data)


def parse_json(data: bytes) -> Any:
    if data.count(b"[") + data.count(b"{") > limits.PICKLE_OBJECTS // 4:
        raise ValueError("the number of objects is over the limit")
    if re.search(rb"(?:[\[{]\s*){%d}" % limits.NESTING, data[: 1 << 16]):
        raise ValueError(f"it is nested over the limit of {limits.NESTING} levels")
    return json.loads(data)


class ShardTable:
    """Shards as [boxes, start, stop], where `boxes` numbers a list that many shards share."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[Box, ...], int] = {}

    def encode(self, shard: Shard) -> tuple[int, int, int]:
        return self._numbers.setdefault(shard.boxes, len(self._numbers)), shard.start, shard.stop

    @property
    def boxes(self) -> list[tuple[Box, ...]]:
        return list(self._numbers)

    @staticmethod
    def decode_boxes(encoded: Any) -> list[tuple[Box, ...]]:
        _require(all(len(boxes) <= _MOST_BOXES for boxes in encoded), "a shard")
        return [tuple(Box(checked_shape(offset), checked_shape(shape)) for offset, shape in boxes) for boxes in encoded]

    @staticmethod
    def decode(table: list[tuple[Box, ...]], encoded: Any) -> Shard:
        number, start, stop = encoded
        _require(all(map(_is_count, encoded)) and start <= stop <= sum(box.numel for box in table[number]), "a shard")
        return Shard(table[number], start, stop)


def encode_catalogue(catalogue: Catalogue) -> dict[str, Any]:
    table = ShardTable()
    cuts: dict[Cut, int] = {}
    placements: dict[Placement, int] = {}
    known: dict[int, int] = {}  # hashing a placement takes a pass over all ranks
    tensors: dict[str, dict[str, Any]] = {}
    for part, listing in catalogue.tensors.items():
        for name, (dtype, placement) in listing.items():
            if id(placement) not in known:
                cuts.setdefault(placement.cut, len(cuts))
                known[id(placement)] = placements.setdefault(placement, len(placements))
            tensors.setdefault(name, {})[part] = (dtype, known[id(placement)])
    return {
        "tensors": tensors,
        "placements": [(cuts[cut], [r[0] if len(r) == 1 else r for r in holders]) for cut, holders in placements],
        "cuts": [(cut.shape, [table.encode(shard) for shard in cut.shards]) for cut in cuts],
        "boxes": table.boxes,
        "aliases": catalogue.aliases,
        "ties": catalogue.ties,
        "buffers": sorted(catalogue.buffers),
        "extra_state": catalogue.extra_state,
    }


def decode_catalogue(contents: Any, ranks: int, source: object) -> Catalogue:
    """Also checks that every tensor is covered exactly once."""
    with parsing(source):
        table = ShardTable.decode_boxes(contents["boxes"])
        cuts = [
            Cut(checked_shape(shape), [ShardTable.decode(table, s) for s in shards])
            for shape, shards in contents["cuts"]
        ]
        for cut in cuts:
            _require(all(len(b.offset) == len(b.shape) == len(cut.shape) for s in cut.shards for b in s.boxes), "a box")
        placements = []
        for number, listed in contents["placements"]:
            holders = tuple((each,) if type(each) is int else tuple(each) for each in listed)
            valid = all(holders) and all(type(rank) is int and 0 <= rank < ranks for each in holders for rank in each)
            _require(valid and len(holders) == len(cuts[number].shards), "a placement")
            placements.append(Placement(cuts[number], holders))
        catalogue = Catalogue({}, dict(contents["aliases"]), dict(contents["ties"]), set(contents["buffers"]))
        catalogue.extra_state = dict(contents["extra_state"])
        _require(all(_is_count(rank) and rank < ranks for rank in catalogue.extra_state.values()), "extra_state")
        _require(all(type(name) is str for name in (*catalogue.aliases.values(), *catalogue.ties.values())), "a name")
        for name, parts in contents["tensors"].items():
            for part, (dtype, number) in parts.items():
                _require(dtype in DTYPES, f"the dtype of {name}")
                if flaw := placements[number].cut.flaw(placements[number].holders):
                    raise CorruptCheckpoint(f"{source}: {name} ({part}): {flaw}.")
                catalogue.tensors.setdefault(part, {})[name] = Listed(dtype, placements[number])
        return catalogue


def to_json(body: Any) -> bytes:
    """The one spelling that the manifest's CRC is of."""
    return json.dumps(body, separators=(",", ":")).encode()


def join_json(first: bytes, second: bytes) -> bytes:
    """One object with the keys of two that are not empty."""
    return b"%b,%b" % (first[:-1], second[1:])


def _identity(fields: Any) -> Identity:
    found = Identity(fields["save_id"], fields["iteration"], fields["sequence"])
    _require(type(found.save_id) is str and _is_count(found.iteration) and _is_count(found.sequence), "the identity")
    return found


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"{what} is invalid")
