"""What our format and MindSpeed's share: one file for each rank, and a catalogue of what is in which."""

from __future__ import annotations

import functools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Protocol

import torch

from optim_state.groups import SavedParam
from optim_state.habits import EMA_KEY, is_portable

from ..errors import CheckpointError
from ..layout.catalogue import EMA, MODEL, Catalogue, Placement
from ..layout.cuts import Cut
from ..layout.shards import Shard
from ..storage.builders import DTYPES
from ..storage.locations import Location
from ..storage.manifest import parsing
from ..storage.rank_file import SECTION
from ..storage.stored import Extent, Sharded, Stored
from ..storage.values import decode
from .checkpoint import Checkpoint


class OpenFile(Protocol):
    file: Location

    @property
    def document(self) -> dict[str, Any]: ...

    @property
    def optimizer_names(self) -> dict[int, list[str]]: ...

    def holds(self, name: str, part: str, shard: Shard) -> bool: ...

    def extent(self, name: str, part: str, shard: Shard, dtype: torch.dtype) -> Extent: ...

    def problems(self) -> Iterator[str]: ...


class RankedCheckpoint(Checkpoint, ABC):
    def __init__(self, location: Location, format: str, catalogue: Catalogue, disks: list[int]) -> None:
        tensors: dict[str, dict[str, Stored]] = {}
        for part, listing in catalogue.tensors.items():
            found = tensors[part] = {}
            for name, (dtype, placement) in listing.items():
                find = functools.partial(self._extent, name, part, DTYPES[dtype], placement)
                found[name] = Sharded(DTYPES[dtype], placement.cut, find)
            found.update((alias, found[name]) for alias, name in catalogue.aliases.items() if name in found)
        super().__init__(location, format, tensors)
        self.catalogue, self.disks, self.ties, self.buffers = catalogue, disks, catalogue.ties, catalogue.buffers
        self._own: int | None = None
        self._files: dict[int, OpenFile] = {}
        self._optimizers: dict[int, dict[str, SavedParam]] = {}

    @abstractmethod
    def _open(self, rank: int) -> OpenFile: ...

    def file(self, rank: int) -> OpenFile:
        if rank not in self._files:
            self._files[rank] = self._open(rank)
        return self._files[rank]

    def uncut(self) -> set[str]:
        if self.about.get("layout", {}).get("tp", 1) == 1:
            return super().uncut()
        cuts = {name: listed.placement.cut for name, listed in self.catalogue.tensors[MODEL].items()}
        return {name for name, cut in cuts.items() if all(s.boxes == Shard.whole(cut.shape).boxes for s in cut.shards)}

    def names(self, part: str = MODEL) -> list[str]:
        """A shared parameter has all its names in a state dict, but only its first in an optimizer."""
        return [name for name in super().names(part) if part in (MODEL, EMA) or name not in self.catalogue.aliases]

    def read_as(self, rank: int) -> None:
        self._own = rank

    def _nearest(self, holders: tuple[int, ...]) -> int:
        if self._own is None or len(holders) == 1:
            return holders[0]
        own = self._own
        return min(holders, key=lambda rank: (rank != own, self.disks[rank] != self.disks[own]))

    def _extent(self, name: str, part: str, dtype: torch.dtype, placement: Placement, number: int) -> Extent:
        return self.file(self._nearest(placement.holders[number])).extent(
            name, part, placement.cut.shards[number], dtype
        )

    def source(self, name: str, part: str, shard: Shard) -> Stored:
        stored, name = self.tensors[part][name], self.catalogue.aliases.get(name, name)
        if self._own is None or not (own := self.file(self._own)).holds(name, part, shard):
            return stored
        return Sharded(stored.dtype, _lone(stored.shape, shard), lambda _: own.extent(name, part, shard, stored.dtype))

    def values(self, *keys: str, rank: int = 0) -> dict[str, Any]:
        opened = self.file(rank)
        with parsing(opened.file):
            everything = {**opened.document, **opened.document.get(SECTION, {})}
            if "grad_scaler" in (everything.get("optimizer") or ()):
                everything["grad_scaler"] = everything["optimizer"]["grad_scaler"]
        return {key: decode(everything[key], key) for key in keys if key in everything}

    @property
    def extra_state_names(self) -> Collection[str]:
        return self.catalogue.extra_state

    def extra_state(self, names: Collection[str] | None = None) -> dict[str, Any]:
        found = {}
        for name, lowest in self.catalogue.extra_state.items():
            if names is None or name in names:
                for rank in (lowest,) if self._own is None else (self._own, lowest):
                    if name in (saved := self.file(rank).document[SECTION].get("extra_state", {})):
                        found[name] = decode(saved[name], name)
                        break
        return found

    @property
    def has_optimizer(self) -> bool:
        return bool(self.about.get("optimizer"))

    def saved_params(self, wanted: Mapping[str, Shard]) -> dict[str, SavedParam]:
        found = {}
        for name, shard in wanted.items():
            stored_name = self.catalogue.aliases.get(name, name)
            for rank in self._donors(stored_name, shard):
                if saved := self._optimizer_of(rank).get(stored_name):
                    portable = all(is_portable(*item) for item in saved.values.items())
                    found[name] = saved._replace(same_shard=portable or self._had_shard(rank, stored_name, shard))
                    break
        # Groups are small and shared; the values of all parameters are read in one go.
        values = decode([saved.values for saved in found.values()], "the optimizer's state")
        return {name: saved._replace(values=each) for (name, saved), each in zip(found.items(), values)}

    def _had_shard(self, rank: int, name: str, shard: Shard) -> bool:
        """Whether that rank trained this very shard. It may not have written it, if it was a replica."""
        shards = self.catalogue.tensors[MODEL][name].placement.cut.shards
        if shards == (shard,) or (rank == self._own and (shard in shards or not shard.numel)):
            return True
        return self.file(rank).holds(name, MODEL, shard)

    def _donors(self, name: str, shard: Shard) -> Iterator[int]:
        """Ranks whose entry for this parameter will do, the cheapest to open first."""
        if (
            self._own is not None
            and (own := self._optimizer_of(self._own).get(name))
            and (own.values or own.step is not None)
        ):
            yield self._own
        for rank, entries in list(self._optimizers.items()):
            saved = entries.get(name)
            if saved and saved.step is not None and all(is_portable(*item) for item in saved.values.items()):
                yield rank
        for part in sorted(self.catalogue.tensors, key=lambda part: part in (MODEL, EMA)):
            if listed := self.catalogue.tensors[part].get(name):
                cut, holders = listed.placement
                needed = [hit.shard for piece in shard.pieces() for hit in cut.plan(piece.box)]
                yield from (self._nearest(holders[number]) for number in (needed or range(len(holders)))[:1])
        yield self._own or 0

    def _optimizer_of(self, rank: int) -> dict[str, SavedParam]:
        if rank not in self._optimizers:
            opened = self.file(rank)
            with parsing(opened.file):
                self._optimizers[rank] = dict(self._entries(opened))
        return self._optimizers[rank]

    def _entries(self, opened: OpenFile) -> Iterator[tuple[str, SavedParam]]:
        if "optimizer" not in opened.document:
            return
        saved, names = opened.document["optimizer"]["optimizer"], opened.optimizer_names
        described = opened.document.get(SECTION, {}).get("optimizer_groups")
        groups = decode(saved["param_groups"], "the optimizer's groups")
        for number, (group, about) in enumerate(zip(groups, decode(described, "the optimizer") or [{}] * len(groups))):
            # Ranks that hold different parameters may use one number for different groups.
            options = sorted((k, repr(v)) for k, v in group.items() if k not in ("params", "param_names", "step"))
            identity = (number, f"{zlib.crc32(repr(options).encode()):08x}")
            for key in group["params"]:
                for name in names.get(key, ()):
                    state = saved["state"].get(key, {})
                    values = {k: v for k, v in state.items() if name not in self.tensors.get(part_of(k), ())}
                    yield name, SavedParam(values, group, identity, about.get("kind"), about.get("attributes", {}))

    def problems(self) -> Iterator[str]:
        for rank in range(len(self.disks)):
            yield from self.file_problems(rank)

    def file_problems(self, rank: int) -> Iterator[str]:
        try:
            yield from self._open(rank).problems()
        except CheckpointError as error:
            yield str(error)


def part_of(state_key: str) -> str:
    """The part that an elementwise optimizer state is stored as."""
    if state_key == EMA_KEY:
        return EMA
    return f"optimizer.{state_key}" if state_key in (MODEL, EMA) else str(state_key)


def state_key_of(part: str) -> str:
    return EMA_KEY if part == EMA else part.removeprefix("optimizer.")


@functools.lru_cache(maxsize=1024)
def _lone(shape: tuple[int, ...], shard: Shard) -> Cut:
    return Cut(shape, [shard])
