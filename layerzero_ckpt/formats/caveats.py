"""What a reader must know of a checkpoint that its bytes do not show. The manifest holds it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from layerzero_ckpt.errors import treat_as_corrupt
from layerzero_ckpt.serialization.builders import DTYPES, checked_shape
from layerzero_ckpt.serialization.json_files import is_count, require
from layerzero_ckpt.serialization.shard_table import ShardTable
from layerzero_ckpt.sharding.boxes import Shape
from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.lazy import LazyTensor
from layerzero_ckpt.tensors.memory import as_bytes

OPTIMIZER = "optimizer"  # in `diverged`, the part for what an optimizer keeps apart from any parameter


class LeftOut(NamedTuple):
    """A tensor of the model that the save left to a base."""

    dtype: str
    shape: Shape
    shards: tuple[Shard, ...]  # as the saving ranks held it
    digest: str  # of those shards' CRCs
    aliases: tuple[str, ...]  # its other names in the model

    def as_loaded(self, stored: LazyTensor) -> LazyTensor | None:
        """Return a base's tensor in the dtype and with the rows that the saving job had.

        Return None if it cannot be this one.
        """
        if len(stored.shape) != len(self.shape) or stored.shape[1:] != self.shape[1:]:
            return None
        padded = stored.with_rows(self.shape[0]) if self.shape else stored
        return padded.cast(DTYPES[self.dtype])


class BufferSample(NamedTuple):
    """A few elements of a buffer that is not saved, by which a load notices that the new model computes another."""

    shape: Shape
    values: list[float]


class NonFinite(NamedTuple):
    """The tensors of a save that hold NaN, or an infinity that is not there by design."""

    tensors: int = 0  # how many
    examples: tuple[str, ...] = ()  # the first few, each as "name (part)"

    def __str__(self) -> str:
        others = self.tensors - len(self.examples)
        return ", ".join(self.examples) + (f" and {others} more" if others > 0 else "")


@dataclass(frozen=True)
class Caveats:
    """What makes a checkpoint less than one whole model. For most checkpoints every field is empty."""

    diverged: dict[str, dict[str, str]] = field(default_factory=dict)  # by part and name: how the replicas differ
    left_out: dict[str, LeftOut] = field(default_factory=dict)  # by name
    unsaved_buffers: dict[str, BufferSample] = field(default_factory=dict)  # rank 0's; newer saves use the rank files
    non_finite: NonFinite = field(default_factory=NonFinite)

    def encode(self) -> dict[str, object]:
        """Encode the caveats as JSON values, without the fields that are empty."""
        body: dict[str, object] = {}
        if self.diverged:
            body["diverged"] = self.diverged
        if self.unsaved_buffers:
            body["unsaved_buffers"] = self.unsaved_buffers
        if self.non_finite.tensors:
            body["non_finite"] = self.non_finite._asdict()
        if self.left_out:
            body["left_out"] = _encode_left_out(self.left_out)
        return body

    @classmethod
    def decode(cls, body: Any, source: object) -> Caveats:
        """Decode what `encode` wrote. Raises CorruptCheckpoint, naming the file `source`, if `body` is malformed."""
        with treat_as_corrupt(source):
            diverged = {part: dict(reasons) for part, reasons in body.get("diverged", {}).items()}
            unsaved_buffers = {}
            for name, (shape, values) in body.get("unsaved_buffers", {}).items():
                unsaved_buffers[name] = BufferSample(checked_shape(shape), list(map(float, values)))
            left_out = _decode_left_out(body["left_out"]) if "left_out" in body else {}
        return cls(diverged, left_out, unsaved_buffers, decode_non_finite(body, source))


def decode_non_finite(body: Any, source: object) -> NonFinite:
    """Decode only the list of non-finite tensors, without the cost of all of `Caveats.decode`."""
    with treat_as_corrupt(source):
        if "non_finite" not in body:
            return NonFinite()
        fields = body["non_finite"]
        require(is_count(fields["tensors"]), "non_finite")
        return NonFinite(fields["tensors"], tuple(map(str, fields["examples"])))


def _encode_left_out(left_out: Mapping[str, LeftOut]) -> dict[str, object]:
    """Encode the tensors that are left to a base.

    Tensors that are sharded alike name the same one of the "cuts", as in the manifest's index.
    """
    cut_numbers: dict[tuple[Shard, ...], int] = {}
    tensors = {}
    for name, (dtype, shape, shards, digest, aliases) in left_out.items():
        cut_number = cut_numbers.setdefault(shards, len(cut_numbers))
        tensors[name] = (dtype, shape, cut_number, digest, aliases)
    table = ShardTable()
    cuts = [list(map(table.encode, shards)) for shards in cut_numbers]
    return {"tensors": tensors, "cuts": cuts, "boxes": table.boxes}


def _decode_left_out(body: Any) -> dict[str, LeftOut]:
    boxes = ShardTable.decode_boxes(body["boxes"])
    cuts = []
    for shards in body["cuts"]:
        cuts.append(tuple(ShardTable.decode(boxes, shard) for shard in shards))
    left_out = {}
    for name, (dtype, shape, cut_number, digest, aliases) in body["tensors"].items():
        require(dtype in DTYPES, f"the dtype of {name}")
        left_out[name] = LeftOut(dtype, checked_shape(shape), cuts[cut_number], digest, tuple(aliases))
    return left_out


def digest_of(crcs: Iterable[int]) -> str:
    """Compute a tensor's digest from its shards' CRC-32s, in order."""
    return hashlib.sha256(",".join(map(str, crcs)).encode()).hexdigest()[:16]


def shard_crc(label: str, stored: LazyTensor, shard: Shard) -> int:
    """Compute the CRC-32 that a rank would compute of this shard, in bounded memory."""
    crc = 0
    for slab in reader.slabs(label, stored, shard=shard):
        crc = crc32(as_bytes(slab), crc)
    return crc
