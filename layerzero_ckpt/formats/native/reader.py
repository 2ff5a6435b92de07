"""Reading our own format. Opening reads only the manifest."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from zlib_ng.zlib_ng import crc32

from layerzero_ckpt.errors import CorruptCheckpoint, treat_as_corrupt
from layerzero_ckpt.formats.caveats import Caveats
from layerzero_ckpt.formats.checkpoint import Diverged
from layerzero_ckpt.formats.metadata import CheckpointMetadata
from layerzero_ckpt.formats.native import FORMAT_NAME
from layerzero_ckpt.formats.native import manifest as manifests
from layerzero_ckpt.formats.native.manifest import NAME as MANIFEST_NAME
from layerzero_ckpt.formats.native.manifest import Manifest, decode_index
from layerzero_ckpt.formats.native.pruned import unless_pruned
from layerzero_ckpt.formats.native.rank_file import RankFile, check_size
from layerzero_ckpt.formats.native.ranked import RankedCheckpoint, RankFiles
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.serialization.builders import DTYPES
from layerzero_ckpt.sharding.index import MODEL, TensorIndex
from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.tensors.garbage import without_garbage_collection

if TYPE_CHECKING:
    from layerzero_ckpt.formats.native.old_layers import Repair
    from layerzero_ckpt.formats.native.old_sinks import JoinedSinks

_SEVERAL_DISKS = (
    "It was saved on a separate disk for each node, and this process cannot see those files. "
    "Resume on the same layout and nodes, or copy all rank files into one folder."
)


@without_garbage_collection()
def open_native(folder: Location) -> NativeCheckpoint:
    """Open one iteration's folder of ours.

    Raises:
        CorruptCheckpoint: The manifest is missing or damaged.
        Unsupported: It is of a later format version.
    """
    manifest = Manifest.read(folder)
    manifest_file = folder / manifests.NAME
    metadata = metadata_of(manifest, folder)
    index = decode_index(manifest.contents, len(manifest.files), manifest_file)
    repair = None
    if manifest.version == 1:
        from layerzero_ckpt.formats.native.old_layers import repair_layers

        repair = repair_layers(folder, manifest, metadata.layout, index)
    if repair:
        index = repair.tensor_index
    if repair and repair.warning:
        metadata = dataclasses.replace(metadata, warnings=(repair.warning,))
    caveats = Caveats.decode(manifest.caveats, manifest_file)
    sinks = None
    if metadata.layout and metadata.layout.tp > 1:
        from layerzero_ckpt.formats.native.old_sinks import join_sinks

        sinks = join_sinks(index, metadata.layout.tp)
    if sinks:
        index = sinks.tensor_index
        caveats = sinks.corrected(caveats)
    files = NativeFiles(folder, manifest, index, repair, sinks)
    return NativeCheckpoint(
        location=folder,
        format=FORMAT_NAME,
        tensors=files.lazy_tensors(),
        metadata=metadata,
        ties=index.ties,
        buffers=index.buffers,
        caveats=caveats,
        files=files,
    )


def metadata_of(manifest: Manifest, folder: Location) -> CheckpointMetadata:
    """Return what the manifest in this folder says of its save."""
    with treat_as_corrupt(folder / manifests.NAME):
        metadata = CheckpointMetadata.from_about(manifest.about, manifest.identity)
    if metadata.base_in_root:
        beside = folder.parent.inside(metadata.base_in_root, folder / manifests.NAME)
        if beside.stat():
            return dataclasses.replace(metadata, base=str(beside))
    return metadata


class NativeFiles(RankFiles):
    """The rank files that a manifest lists."""

    def __init__(
        self, folder: Location, manifest: Manifest, index: TensorIndex, repair: Repair | None, sinks: JoinedSinks | None
    ) -> None:
        super().__init__(index, [entry.disk for entry in manifest.files])
        self.manifest = manifest
        self._folder = folder
        self._repair = repair
        self._sinks = sinks

    def open(self, rank: int) -> RankFile:
        self.check([rank])
        entry = self.manifest.files[rank]
        file = RankFile(self._folder / entry.path, entry, self.manifest.identity.save_id, rank)
        if self._repair:
            file = self._repair.apply(file, rank)
        if self._sinks:
            self._sinks.place_in(file, rank)
        return file

    def check(self, ranks: Iterable[int]) -> None:
        """Raise `CorruptCheckpoint` with all of these ranks' files that are missing or of another size."""
        problems = []
        for rank in ranks:
            entry = self.manifest.files[rank]
            try:
                check_size(self._folder / entry.path, entry, self.manifest.identity.save_id, rank)
            except CorruptCheckpoint as error:
                problems.append(str(error))
        if problems:
            raise CorruptCheckpoint(problems=problems, remedy=_SEVERAL_DISKS if self.are_on_several_disks else "")

    @property
    def are_on_several_disks(self) -> bool:
        """Return whether each node saved to a disk of its own, so that no process may see all files."""
        return len(set(self.disks)) > 1

    def is_on_another_node(self, rank: int) -> bool:
        """Return whether a rank's file is absent because it was written to another disk than rank 0's."""
        return self.disks[rank] != self.disks[0] and not (self._folder / self.manifest.files[rank].path).stat()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NativeCheckpoint(RankedCheckpoint):
    """A checkpoint in our own format."""

    files: NativeFiles

    @cached_property
    def args(self) -> argparse.Namespace | None:
        with self._unless_pruned():
            return super().args

    @cached_property
    def state(self) -> dict[str, Any]:
        with self._unless_pruned():
            return super().state

    def names(self, part: str = MODEL) -> list[str]:
        with self._unless_pruned():
            return super().names(part)

    def read(self, name: str, part: str = MODEL) -> torch.Tensor:
        with self._unless_pruned():
            return super().read(name, part)

    def _unless_pruned(self) -> AbstractContextManager[None]:
        return unless_pruned(self.location, self.files.manifest.identity.save_id)

    def check_files(self, ranks: Iterable[int] | None = None) -> None:
        self.files.check(range(len(self.files)) if ranks is None else ranks)

    def checked_files(self) -> Collection[str] | None:
        return [MANIFEST_NAME, *self.files.manifest.paths()]

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from self.problems_of_other_files()

    def problems_of_other_files(self) -> Iterator[str]:
        """Check the files that the manifest lists beside the rank files."""
        for path, listed in self.files.manifest.other_files.items():
            file = self.location / path
            try:
                if file.size() != listed.size or crc32(file.read_all(listed.size)) != listed.crc:
                    yield f"{file}: checksum mismatch."
            except CorruptCheckpoint as error:
                yield str(error)

    def find_diverged(self) -> Diverged:
        if self.files.manifest.version > 1:
            return self.caveats.diverged
        # Version 1 did not record it, but the copies' checksums tell.
        diverged: Diverged = {}
        for part, listing in self.index.tensors.items():
            for name, (dtype, (sharding, holders)) in listing.items():
                if name in self.buffers:
                    continue
                for shard, ranks in zip(sharding.shards, holders):
                    versions = self._first_rank_of_each_version(name, part, shard, DTYPES[dtype], ranks)
                    if len(versions) > 1:
                        diverged.setdefault(part, {})[name] = f"differs on ranks {format_list(versions, 4)}"
        return diverged

    def _first_rank_of_each_version(
        self, name: str, part: str, shard: Shard, dtype: torch.dtype, ranks: tuple[int, ...]
    ) -> list[int]:
        if len(ranks) == 1:
            return list(ranks)
        rank_by_checksum: dict[int, int] = {}
        for rank in ranks:
            if self.files.is_on_another_node(rank):
                continue
            record = self.files[rank].extent(name, part, shard, dtype).record
            assert record and record.crcs
            rank_by_checksum.setdefault(record.crcs[-1], rank)
        return list(rank_by_checksum.values())
