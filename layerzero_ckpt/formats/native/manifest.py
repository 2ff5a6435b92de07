"""manifest.json: the commit mark of a checkpoint, and its table of contents."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from layerzero_ckpt.errors import CorruptCheckpoint, Unsupported, treat_as_corrupt
from layerzero_ckpt.formats.metadata import SaveIdentity
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.serialization import limits
from layerzero_ckpt.serialization.builders import DTYPES, checked_shape
from layerzero_ckpt.serialization.json_files import is_count, join_json, read_json, require, to_json
from layerzero_ckpt.serialization.shard_table import ShardTable
from layerzero_ckpt.sharding.boxes import Box
from layerzero_ckpt.sharding.coverage import Sharding
from layerzero_ckpt.sharding.index import ShardLocations, TensorIndex, TensorMetadata

NAME = "manifest.json"
FORMAT = "layerzero-ckpt"
VERSION = 2
_READABLE_VERSIONS = (1, 2)
_ROOM_FOR_CRC = 100  # bytes
_HEAD_BYTES = 256
_SAVE_ID_IN_HEAD = re.compile(rb'{"format":"%b","version":[0-9]+,"save_id":"([0-9a-f]{32})"' % FORMAT.encode())


class FileEntry(NamedTuple):
    """What the manifest says of one rank file. The names of the fields are keys in the manifest."""

    path: str  # relative to the manifest's folder
    size: int
    metadata: int  # where the metadata starts; it runs to the end of the file
    crc: int  # of the metadata
    index_at: int  # where index.json, a part of the metadata, starts
    index_size: int
    disk: int = 0  # the lowest rank that wrote to the same file system


class OtherFile(NamedTuple):
    """What the manifest says of a file of the save that only other tools read."""

    size: int
    crc: int


class SaveSummary(NamedTuple):
    """What retention must know of a save."""

    identity: SaveIdentity
    parent: SaveIdentity | None
    non_finite: int  # the number of tensors with NaN or infinity


@dataclass(frozen=True)
class Manifest:
    """The content of manifest.json. Its large parts stay JSON values, since listing checkpoints needs none of them."""

    identity: SaveIdentity
    parent: SaveIdentity | None  # the save that this run last wrote or resumed from
    about: dict[str, Any]  # an encoded `CheckpointMetadata`
    files: list[FileEntry]  # by rank
    contents: dict[str, Any] | bytes  # see `encode_index`; for writing it may be JSON text already
    version: int = VERSION
    caveats: dict[str, Any] = field(default_factory=dict)  # an encoded `Caveats`
    # On S3: the root's other saves, by the ETags of their manifests. It spares a new job a request for each.
    earlier: Mapping[str, SaveSummary] = field(default_factory=dict)
    other_files: Mapping[str, OtherFile] = field(default_factory=dict)  # by their paths from the manifest's folder

    def paths(self) -> list[str]:
        """List the paths of all the save's files, from the manifest's folder."""
        return [*(entry.path for entry in self.files), *self.other_files]

    def dumps(self) -> bytes:
        """Return the manifest as the bytes of its file. Raises Unsupported if they would be over the reader's limit."""
        body = {
            "format": FORMAT,
            "version": self.version,
            **self.identity._asdict(),
            "parent": self.parent._asdict() if self.parent else None,
            "about": self.about,
            "files": [entry._asdict() for entry in self.files],
            "caveats": self.caveats,
        }
        if self.earlier:
            body["earlier"] = self.earlier
        if self.other_files:
            body["other_files"] = self.other_files
        contents = self.contents if isinstance(self.contents, bytes) else to_json(self.contents)
        text = join_json(to_json(body), b'{"contents":%b}' % contents)
        if len(text) + _ROOM_FOR_CRC > limits.MANIFEST_BYTES:
            raise Unsupported(f"The manifest would have {len(text)} bytes, over the limit of {limits.MANIFEST_BYTES}.")
        return join_json(text, to_json({"crc": crc32(text)})) + b"\n"

    @classmethod
    def read(cls, folder: Location) -> Manifest:
        """Read and verify the manifest in a checkpoint's folder.

        Raises:
            CorruptCheckpoint: The manifest is missing or damaged.
            Unsupported: It is of a later format version.
        """
        return cls.from_json(read_json(folder / NAME, limits.MANIFEST_BYTES), folder)

    @classmethod
    def from_json(cls, body: Any, folder: Location) -> Manifest:
        """Verify a manifest that is already parsed, as `read` does, and return it."""
        file = folder / NAME
        with treat_as_corrupt(file):
            if body["format"] != FORMAT:
                raise ValueError(f"its format is {body['format']!r}")
            if body["version"] not in _READABLE_VERSIONS:
                raise Unsupported(
                    f"{file}: format version {body['version']!r}, but this release reads versions up to {VERSION}.",
                    remedy="Upgrade layerzero-ckpt.",
                )
            files = [_decode_file_entry(fields, folder) for fields in body["files"]]
            stored_crc = body.pop("crc")
            if stored_crc != crc32(to_json(body)):
                raise ValueError("checksum mismatch")
            require(0 < len(files) <= limits.RANKS and isinstance(body["about"], dict), "the list of files")
            return cls(
                identity=_decode_identity(body),
                parent=_decode_identity(body["parent"]) if body["parent"] else None,
                about=body["about"],
                files=files,
                contents=body["contents"],
                version=body["version"],
                caveats=body.get("caveats", {}),
                earlier={etag: _decode_summary(*fields) for etag, fields in body.get("earlier", {}).items()},
                other_files=_decode_other_files(body.get("other_files", {}), folder),
            )


def head_in(folder: Location) -> bytes:
    """Return the first bytes of the manifest in a folder. Empty if there is none."""
    file = folder / NAME
    with suppress(CorruptCheckpoint):
        return bytes(file.read(0, min(file.size(), _HEAD_BYTES)))
    return b""


def save_id_in(folder: Location) -> str | None:
    """Return the id of the save in a folder, or None if no manifest shows one.

    The id is not verified, and costs one small read.
    """
    match = _SAVE_ID_IN_HEAD.match(head_in(folder))
    return match[1].decode() if match else None


def identity_in(folder: Location) -> SaveIdentity | None:
    """Return which save a folder holds, or None if it has no good manifest."""
    with suppress(CorruptCheckpoint):
        return Manifest.read(folder).identity
    return None


def _decode_summary(identity: list[object], parent: list[object] | None, non_finite: int) -> SaveSummary:
    def decode(values: list[object]) -> SaveIdentity:
        return _decode_identity(dict(zip(SaveIdentity._fields, values, strict=True)))

    require(is_count(non_finite), "an earlier save")
    return SaveSummary(decode(identity), decode(parent) if parent else None, non_finite)


def _decode_other_files(encoded: Mapping[str, list[int]], folder: Location) -> dict[str, OtherFile]:
    for path, numbers in encoded.items():
        folder.inside(path, folder / NAME)
        require(all(map(is_count, numbers)), "a file")
    return {path: OtherFile(*numbers) for path, numbers in encoded.items()}


def _decode_file_entry(fields: Mapping[str, Any], folder: Location) -> FileEntry:
    entry = FileEntry(**fields)
    path, *numbers = entry
    folder.inside(path, folder / NAME)
    require(all(map(is_count, numbers)) and entry.metadata <= entry.index_at <= entry.size, "a file")
    return entry


def _decode_identity(fields: Mapping[str, Any]) -> SaveIdentity:
    identity = SaveIdentity(fields["save_id"], fields["iteration"], fields["sequence"])
    is_valid = type(identity.save_id) is str and is_count(identity.iteration) and is_count(identity.sequence)
    require(is_valid, "the identity")
    return identity


def encode_index(index: TensorIndex) -> dict[str, Any]:
    """Encode the index as the manifest's `contents`.

    What many tensors share is stored once and named by its number: a tensor names one of the "placements"
    (`ShardLocations`), which names one of the "cuts" (`Sharding`), whose shards name their "boxes".
    """
    sharding_numbers: dict[Sharding, int] = {}
    location_numbers: dict[ShardLocations, int] = {}
    numbers_by_id: dict[int, int] = {}  # hashing a `ShardLocations` takes a pass over all ranks
    tensors: dict[str, dict[str, tuple[str, int]]] = {}
    for part, listing in index.tensors.items():
        for name, (dtype, locations) in listing.items():
            if id(locations) not in numbers_by_id:
                sharding_numbers.setdefault(locations.sharding, len(sharding_numbers))
                numbers_by_id[id(locations)] = location_numbers.setdefault(locations, len(location_numbers))
            tensors.setdefault(name, {})[part] = (dtype, numbers_by_id[id(locations)])
    placements = []
    for sharding, holders in location_numbers:
        encoded_holders = [ranks[0] if len(ranks) == 1 else ranks for ranks in holders]
        placements.append((sharding_numbers[sharding], encoded_holders))
    table = ShardTable()
    cuts = [(sharding.shape, list(map(table.encode, sharding.shards))) for sharding in sharding_numbers]
    return {
        "tensors": tensors,
        "placements": placements,
        "cuts": cuts,
        "boxes": table.boxes,
        "aliases": index.aliases,
        "ties": index.ties,
        "buffers": sorted(index.buffers),
        "extra_state": index.extra_state,
    }


def decode_index(contents: Any, ranks: int, source: object) -> TensorIndex:
    """Decode the manifest's `contents`, which `encode_index` wrote.

    Args:
        contents: The manifest's `contents`.
        ranks: The number of rank files.
        source: The manifest's path, for error messages.

    Raises:
        CorruptCheckpoint: The contents are malformed, or some tensor's shards do not cover it exactly once.
    """
    with treat_as_corrupt(source):
        table = ShardTable.decode_boxes(contents["boxes"])
        shardings = [_decode_sharding(shape, shards, table) for shape, shards in contents["cuts"]]
        placements = [_decode_locations(shardings[cut], holders, ranks) for cut, holders in contents["placements"]]
        aliases = dict(contents["aliases"])
        ties = dict(contents["ties"])
        extra_state = dict(contents["extra_state"])
        require(all(_is_rank(rank, ranks) for rank in extra_state.values()), "extra_state")
        require(all(type(name) is str for name in (*aliases.values(), *ties.values())), "a name")
        tensors: dict[str, dict[str, TensorMetadata]] = {}
        for name, parts in contents["tensors"].items():
            for part, (dtype, number) in parts.items():
                require(dtype in DTYPES, f"the dtype of {name}")
                locations = placements[number]
                flaw = locations.sharding.flaw(locations.holders)
                if flaw:
                    raise CorruptCheckpoint(f"{source}: {name} ({part}): {flaw}.")
                tensors.setdefault(part, {})[name] = TensorMetadata(dtype, locations)
        return TensorIndex(tensors, aliases, ties, set(contents["buffers"]), extra_state)


def _decode_sharding(shape: object, shards: Any, table: list[tuple[Box, ...]]) -> Sharding:
    sharding = Sharding(checked_shape(shape), [ShardTable.decode(table, shard) for shard in shards])
    for shard in sharding.shards:
        for box in shard.boxes:
            require(len(box.offset) == len(box.shape) == len(sharding.shape), "a box")
    return sharding


def _decode_locations(sharding: Sharding, encoded_holders: Any, ranks: int) -> ShardLocations:
    holders = tuple((each,) if type(each) is int else tuple(each) for each in encoded_holders)
    require(len(holders) == len(sharding.shards) and all(holders), "a placement")
    require(all(_is_rank(rank, ranks) for rank in itertools.chain.from_iterable(holders)), "a placement")
    return ShardLocations(sharding, holders)


def _is_rank(value: object, ranks: int) -> bool:
    return type(value) is int and 0 <= value < ranks
