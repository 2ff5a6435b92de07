"""A checkpoint of another writer, whose few other values are known once it is open."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from optim_state.groups import SavedParam

from ..errors import CorruptCheckpoint
from ..layout.shards import Shard
from ..storage.archives import Archive
from ..storage.locations import Location
from ..storage.reader import scratch_buffer
from ..storage.stored import Stored
from ..storage.values import decode
from .checkpoint import Checkpoint

EXTRA_STATE = "_extra_state"


class PlainCheckpoint(Checkpoint):
    """Tensors inside `saved`, `extras` and `trained` are read when they are asked for."""

    def __init__(self, location: Location, format: str, tensors: dict[str, dict[str, Stored]]) -> None:
        super().__init__(location, format, tensors)
        self.saved: dict[str, Any] = {}  # under the keys of a rank file
        self.extras: dict[str, Any] = {}
        self.trained: dict[str, SavedParam] = {}
        self.archives: list[Archive] = []

    def values(self, *keys: str, rank: int = 0) -> dict[str, Any]:
        return {key: decode(self.saved[key], key) for key in keys if key in self.saved}

    @property
    def extra_state_names(self) -> Collection[str]:
        return self.extras

    def extra_state(self, names: Collection[str] | None = None) -> dict[str, Any]:
        return {name: decode(value, name) for name, value in self.extras.items() if names is None or name in names}

    @property
    def has_optimizer(self) -> bool:
        return bool(self.trained)

    def saved_params(self, wanted: Mapping[str, Shard]) -> dict[str, SavedParam]:
        found = {}
        for name, shard in wanted.items():
            if saved := self.trained.get(name):
                values, group = decode([saved.values, saved.group], f"the optimizer's state of {name}")
                whole = shard.numel == self.stored(name).numel
                found[name] = saved._replace(values=values, group=group, same_shard=whole)
        return found

    def problems(self) -> Iterator[str]:
        if not self.archives:
            yield from super().problems()
        for archive in self.archives:
            yield from archive_problems(archive)


def archive_problems(archive: Archive, label: str | None = None) -> Iterator[str]:
    with scratch_buffer() as scratch:
        for key, record in archive.records.items():
            try:
                record.verify(label or (record.labels[0] if record.labels else f"record {key}"), scratch)
            except CorruptCheckpoint as error:
                yield str(error)


def label_records(tensors: Mapping[str, Any]) -> None:
    """So that damage is reported by tensor."""
    for name, value in tensors.items():
        if record := getattr(value, "extent", (None,))[0]:
            record.labels += (name,)


def is_empty(value: object) -> bool:
    """Whether an `_extra_state` says nothing."""
    return value is None or (isinstance(value, Stored) and not value.numel)
