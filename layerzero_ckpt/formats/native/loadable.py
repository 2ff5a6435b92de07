"""The proof that a save is within the reader's limits. The reader's own code gives it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from layerzero_ckpt.errors import CorruptCheckpoint, Unsupported, treat_as_corrupt
from layerzero_ckpt.formats.caveats import Caveats
from layerzero_ckpt.formats.metadata import CheckpointMetadata
from layerzero_ckpt.formats.native import manifest as manifests
from layerzero_ckpt.formats.native.manifest import Manifest, decode_index
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.serialization import limits
from layerzero_ckpt.serialization.archives import parse_document
from layerzero_ckpt.serialization.builders import checked_shape
from layerzero_ckpt.serialization.json_files import parse_json, require_within_limits
from layerzero_ckpt.serialization.pickler import TensorStream
from layerzero_ckpt.tensors.garbage import without_garbage_collection
from layerzero_ckpt.tensors.records import Record

MAX_METADATA_BYTES = 2 * limits.METADATA_BYTES  # of a rank file: the pickle, and as much again for the rest
_REMEDY = (
    f"A tensor may have {limits.DIMENSIONS} dimensions and a tuple {limits.RECORDS} items; keep many numbers in a "
    "tensor or a NumPy array. docs/format.md lists all limits."
)


@contextmanager
def _refusing_unreadable() -> Iterator[None]:
    """Turn the error of a trial read into the refusal of the save."""
    try:
        yield
    except CorruptCheckpoint as error:
        raise Unsupported(f"This save could not be loaded again, so it is refused: {error}", remedy=_REMEDY) from None


def require_loadable_shape(shape: Sequence[int], label: str) -> None:
    """Raise Unsupported if a load would refuse a tensor of this shape."""
    with _refusing_unreadable():
        try:
            checked_shape(shape)
        except ValueError:
            raise CorruptCheckpoint(f"{label} has the shape {list(shape)}, which is over the limit.") from None


def require_loadable_pickle(file: Location, data: bytes, streams: Sequence[TensorStream]) -> None:
    """Raise Unsupported if a load would refuse this pickle of a rank file, whose records are `streams`."""
    with _refusing_unreadable():
        parse_document(data, file.name, lambda key: Record(file, 0, streams[int(key)].nbytes, None))


def require_loadable_index(file: Location, index_json: bytes, metadata_size: int) -> None:
    """Raise Unsupported if a load would refuse a rank file for its index, or for the size of all its metadata."""
    with _refusing_unreadable(), treat_as_corrupt(file.name):
        require_within_limits(index_json)
        if metadata_size > MAX_METADATA_BYTES:
            raise ValueError(f"it is over the limit of {MAX_METADATA_BYTES} bytes")


@without_garbage_collection()
def require_loadable(manifest: Manifest, folder: Location, *, with_contents: bool = True) -> None:
    """Read a manifest as a load would, before it is written.

    Args:
        manifest: The manifest.
        folder: Where it is to go, for messages.
        with_contents: False if the list of tensors has passed before. It is most of the cost.

    Raises:
        Unsupported: A load would refuse it.
    """
    file = folder / manifests.NAME
    data = manifest.dumps()
    with _refusing_unreadable(), treat_as_corrupt(file):
        require_within_limits(data)
        if not with_contents:
            data = dataclasses.replace(manifest, contents={}).dumps()
        stored = Manifest.from_json(parse_json(data), folder)
        CheckpointMetadata.from_about(stored.about, stored.identity)
        Caveats.decode(stored.caveats, file)
        if with_contents:
            decode_index(stored.contents, len(stored.files), file)
