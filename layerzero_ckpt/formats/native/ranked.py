"""What our format and MindSpeed's share: one file for each rank, and an index of what is in which."""

from __future__ import annotations

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch

from layerzero_ckpt.errors import CheckpointError, treat_as_corrupt
from layerzero_ckpt.formats.checkpoint import WEIGHT_PARTS, Checkpoint, Diverged, part_of
from layerzero_ckpt.formats.native.document import Document, ema_extra_state_in, extra_state_in, saved_params_in
from layerzero_ckpt.formats.training_state import StoredState
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.serialization.builders import DTYPES
from layerzero_ckpt.serialization.values import decode, holds_arrays
from layerzero_ckpt.sharding.coverage import Sharding
from layerzero_ckpt.sharding.index import MODEL, ShardLocations, TensorIndex
from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.tensors.garbage import without_garbage_collection
from layerzero_ckpt.tensors.lazy import Extent, LazyTensor, ShardedLazyTensor
from optim_state.groups import SavedParam
from optim_state.state_spec import is_portable

_Self = TypeVar("_Self", bound="RankedCheckpoint")


class OpenRankFile(Protocol):
    """One rank's file, ours or MindSpeed's, under the names of the whole model."""

    file: Location

    @property
    def document(self) -> Document:
        """Return the file's dict, with tensors still unread."""

    @property
    def state_document(self) -> Document:
        """Return the file's dict, which may lack the weights and the elementwise state. That is faster to read."""

    def holds(self, name: str, part: str, shard: Shard) -> bool:
        """Return whether the file holds this very shard."""

    def extent(self, name: str, part: str, shard: Shard, dtype: torch.dtype) -> Extent:
        """Return where in the file a shard's bytes are."""

    def problems(self) -> Iterator[str]:
        """Read everything, and list all damage."""


class RankFiles(ABC):
    """The files of one save. Each is opened when it is first needed, and then kept.

    Attributes:
        index: Which file has which shard.
        disks: For each rank, the lowest rank that wrote to the same file system.
        optimizer_entries: For each rank that `optimizer_of` has been asked for, the answer.
    """

    def __init__(self, index: TensorIndex, disks: Sequence[int]) -> None:
        self.index = index
        self.disks = disks
        self.optimizer_entries: dict[int, dict[str, SavedParam]] = {}
        self._opened: dict[int, OpenRankFile] = {}

    def __len__(self) -> int:
        return len(self.disks)

    def __getitem__(self, rank: int) -> OpenRankFile:
        if rank not in self._opened:
            self._opened[rank] = self.open(rank)
        return self._opened[rank]

    @abstractmethod
    def open(self, rank: int) -> OpenRankFile:
        """Open a rank's file, without keeping it."""

    @without_garbage_collection()
    def lazy_tensors(
        self, own_rank: int | None = None, diverged: Diverged | None = None
    ) -> dict[str, dict[str, LazyTensor]]:
        """Return all tensors, by part and name.

        Args:
            own_rank: Of a shard that several files hold, take the copy that is nearest to this rank.
            diverged: Of these tensors, always take the first copy.
        """
        tensors: dict[str, dict[str, LazyTensor]] = {MODEL: {}}
        for part, listing in self.index.tensors.items():
            unequal = (diverged or {}).get(part, ())
            of_part = tensors[part] = {}
            for name, (dtype_name, locations) in listing.items():
                dtype = DTYPES[dtype_name]
                reading_rank = None if name in unequal else own_rank
                find_extent = functools.partial(self._extent, name, part, dtype, locations, reading_rank)
                of_part[name] = ShardedLazyTensor(dtype, locations.sharding, find_extent)
            for alias, name in self.index.aliases.items():
                if name in of_part:
                    of_part[alias] = of_part[name]
        return tensors

    def nearest(self, holders: Sequence[int], own_rank: int | None) -> int:
        """Choose among the ranks that hold a shard: `own_rank` itself, or else one on its disk, or else the first."""
        if own_rank is None or len(holders) == 1:
            return holders[0]
        own_disk = self.disks[own_rank]
        return min(holders, key=lambda rank: (rank != own_rank, self.disks[rank] != own_disk))

    def optimizer_of(self, rank: int) -> dict[str, SavedParam]:
        """Return the entries of a rank's optimizer by name, without the state that is stored as a part."""
        if rank not in self.optimizer_entries:
            file = self[rank]
            entries = {}
            with treat_as_corrupt(file.file):
                for name, saved in saved_params_in(file.state_document):
                    values = {key: value for key, value in saved.values.items() if not self._is_part(name, key)}
                    entries[name] = saved._replace(values=values)
            self.optimizer_entries[rank] = entries
        return self.optimizer_entries[rank]

    def _is_part(self, name: str, state_key: str) -> bool:
        return name in self.index.tensors.get(part_of(state_key), ())

    def _extent(
        self, name: str, part: str, dtype: torch.dtype, locations: ShardLocations, own_rank: int | None, number: int
    ) -> Extent:
        rank = self.nearest(locations.holders[number], own_rank)
        return self[rank].extent(name, part, locations.sharding.shards[number], dtype)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RankedCheckpoint(Checkpoint):
    """A checkpoint with a file for each rank.

    Attributes:
        own_rank: The rank of `for_rank`. None for a reader that has no place in the layout of the save.
    """

    files: RankFiles
    own_rank: int | None = None

    @property
    def index(self) -> TensorIndex:
        """Return the index, which tells which file has which shard."""
        return self.files.index

    def for_rank(self: _Self, rank: int) -> _Self:
        """Call this before `with_weights`: the tensors are made anew from the files."""
        return dataclasses.replace(self, own_rank=rank, tensors=self.files.lazy_tensors(rank, self.caveats.diverged))

    def names(self, part: str = MODEL) -> list[str]:
        names = super().names(part)
        if part in WEIGHT_PARTS:
            return names
        # A shared parameter has all its names in a state dict, but only its first in an optimizer.
        return [name for name in names if name not in self.index.aliases]

    def whole_on_every_tp_rank(self) -> set[str]:
        layout = self.metadata.layout
        if layout is None or layout.tp == 1:
            return super().whole_on_every_tp_rank()
        whole = set()
        for name, metadata in self.index.tensors[MODEL].items():
            sharding = metadata.locations.sharding
            whole_boxes = Shard.whole(sharding.shape).boxes
            if all(shard.boxes == whole_boxes for shard in sharding.shards):
                whole.add(name)
        return whole

    def has_own_copy(self, name: str, part: str, shard: Shard) -> bool:
        if self.own_rank is None or name in self.views:
            return False
        name = self.index.aliases.get(name, name)
        if name in self.index.tensors.get(part, ()):
            return self.files[self.own_rank].holds(name, part, shard)
        return self._had_shard(self.own_rank, name, shard)  # each rank writes its own state that is not elementwise

    def source_of(self, name: str, part: str, shard: Shard) -> LazyTensor:
        whole = self.tensors[part][name]
        if self.own_rank is None or name in self.views:
            return whole
        name = self.index.aliases.get(name, name)
        own_file = self.files[self.own_rank]
        if not own_file.holds(name, part, shard):
            return whole
        sharding = _lone_shard(whole.shape, shard)
        return ShardedLazyTensor(whole.dtype, sharding, lambda _: own_file.extent(name, part, shard, whole.dtype))

    def stored_state(self, rank: int) -> StoredState:
        file = self.files[rank]
        with treat_as_corrupt(file.file):
            return StoredState.from_document(file.state_document)

    @property
    def extra_state_names(self) -> Collection[str]:
        return self.index.extra_state.keys()

    def extra_state(self, names: Collection[str] | None = None) -> dict[str, Any]:
        values = {}
        for name, lowest_rank in self.index.extra_state.items():
            if names is not None and name not in names:
                continue
            ranks = [lowest_rank] if self.own_rank is None else [self.own_rank, lowest_rank]
            for rank in ranks:
                stored = extra_state_in(self.files[rank].state_document)
                if name in stored:
                    values[name] = decode(stored[name], name)
                    break
        return values

    def ema_extra_state(self) -> dict[str, Any]:
        stored = ema_extra_state_in(self.files[self.own_rank or 0].state_document)
        return dict(decode(stored, "the EMA module's extra state"))

    def read_saved_params(self, wanted: Mapping[str, Shard]) -> dict[str, SavedParam]:
        unread = {}
        for name, shard in wanted.items():
            saved = self._find_saved_param(self.index.aliases.get(name, name), shard)
            if saved:
                unread[name] = saved
        # In one go, since each parameter has only a few bytes.
        read = decode([(saved.values, saved.forms) for saved in unread.values()], "the optimizer's state")
        params = {}
        for (name, saved), (values, forms) in zip(unread.items(), read):
            params[name] = saved._replace(values=values, forms=forms)
        return params

    def problems(self) -> Iterator[str]:
        for rank in range(len(self.files)):
            try:
                yield from self.files.open(rank).problems()
            except CheckpointError as error:
                yield str(error)

    def _find_saved_param(self, name: str, shard: Shard) -> SavedParam | None:
        for rank in self._ranks_to_ask(name, shard):
            saved = self.files.optimizer_of(rank).get(name)
            if saved:
                return saved._replace(same_shard=_suits_any_shard(saved) or self._had_shard(rank, name, shard))
        return None

    def _had_shard(self, rank: int, name: str, shard: Shard) -> bool:
        """Return whether a rank trained this very shard. It may not have written it, if it was a replica."""
        sharding = self.index.tensors[MODEL][name].locations.sharding
        if sharding.shards == (shard,):
            return True
        if rank == self.own_rank and (shard in sharding.shards or not shard.numel):
            return True
        return self.files[rank].holds(name, MODEL, shard)

    def _ranks_to_ask(self, name: str, shard: Shard) -> Iterator[int]:
        """Yield the ranks whose optimizer entry for this parameter will do, the cheapest to open first."""
        if self.own_rank is not None and _says_anything(self.files.optimizer_of(self.own_rank).get(name)):
            yield self.own_rank
        for rank, entries in list(self.files.optimizer_entries.items()):
            saved = entries.get(name)
            if saved and saved.step is not None and _suits_any_shard(saved):
                yield rank
        moments_first = sorted(self.index.tensors, key=lambda part: part in WEIGHT_PARTS)
        for part in moments_first:
            if name in self.index.tensors[part]:
                _, locations = self.index.tensors[part][name]
                yield from self._first_holder(locations, shard)
        yield self.own_rank or 0

    def _first_holder(self, locations: ShardLocations, shard: Shard) -> Iterable[int]:
        """Return a rank whose file is read for this shard anyway.

        For an empty shard any rank will do. Return None for an empty tensor.
        """
        sharding, holders = locations
        if not holders:
            return []
        overlaps = (overlap.shard for piece in shard.pieces() for overlap in sharding.plan(piece.box))
        return [self.files.nearest(holders[next(overlaps, 0)], self.own_rank)]


def _says_anything(saved: SavedParam | None) -> bool:
    """Return whether an optimizer's entry has content.

    That of a rank that listed the parameter, but held none of it, has none.
    """
    return saved is not None and bool(saved.values or saved.step is not None or saved.has_extras or saved.forms)


def _suits_any_shard(saved: SavedParam) -> bool:
    """Return whether all that is not elementwise would be the same however the parameter were sharded."""
    if not all(is_portable(key, value) for key, value in saved.values.items()):
        return False
    return not holds_arrays((saved.forms, saved.shared_state, saved.wrapper_state))


@functools.lru_cache(maxsize=1024)
def _lone_shard(shape: tuple[int, ...], shard: Shard) -> Sharding:
    return Sharding(shape, [shard])
