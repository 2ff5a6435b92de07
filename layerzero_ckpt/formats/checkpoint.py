"""A checkpoint in any format: named whole tensors that are read on demand."""

from __future__ import annotations

import argparse
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch

from optim_state.groups import SavedParam

from ..errors import CorruptCheckpoint, Mismatch, log, some
from ..layout.catalogue import EMA, MODEL
from ..layout.shards import Shard
from ..storage import reader
from ..storage.locations import Location
from ..storage.manifest import Identity
from ..storage.stored import Stored

_Self = TypeVar("_Self", bound="Checkpoint")


class TensorInfo(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


def natural(name: str) -> list[Any]:
    """A sort key that puts layer 2 before layer 10."""
    return [(len(piece), piece) if i % 2 else piece for i, piece in enumerate(re.split(r"([0-9]+)", name))]


class Checkpoint:
    """Public: `iteration`, `args`, `state`, `parts`, `names`, `info` and `read`. The rest serves the engine."""

    def __init__(self, location: Location, format: str, tensors: dict[str, dict[str, Stored]]) -> None:
        self.location, self.format = location, format
        self.tensors = {MODEL: {}, **tensors}  # by part, then name
        self.iteration: int | None = None
        self.identity: Identity | None = None
        self.about: dict[str, Any] = {}  # "layout" (world_size, and tp, pp, dp, cp, ep, vp), "samples", "created", ...
        self.ties: dict[str, str] = {}  # a stage's own copy -> the tensor that it should equal
        self.buffers: set[str] = set()
        self.scope = ""  # the writer is known to have left out buffers whose names do not start with this
        self.warnings: list[str] = []  # harm that the writer did
        self.unavailable: str | None = None  # why optimizer state that the files hold cannot be read by name
        self.native: Checkpoint | None = None  # the same tensors under the files' own names, where those differ

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Files are opened for each read, so nothing is held."""

    @property
    def parts(self) -> list[str]:
        return sorted(self.tensors, key=lambda part: (part != MODEL, part != EMA, part))

    @cached_property
    def args(self) -> argparse.Namespace | None:
        """The training arguments. Objects of unknown classes are inert values."""
        found = self.values("args").get("args")
        return found if isinstance(found, argparse.Namespace) else None

    @cached_property
    def state(self) -> dict[str, Any]:
        """The `state=` of the save, or Megatron's scheduler and counters, as rank 0 had them."""
        found = self.values("state", "opt_param_scheduler", "num_floating_point_operations_so_far")
        return {**found.pop("state", {}), **found}

    def names(self, part: str = MODEL) -> list[str]:
        """Under the names of the unwrapped model. A tied copy is listed only if it differs."""
        return sorted((name for name in self._part(part) if name not in self.ties or name in self.drifted), key=natural)

    def info(self, name: str, part: str = MODEL) -> TensorInfo:
        stored = self.stored(name, part)
        return TensorInfo(torch.Size(stored.shape), stored.dtype)

    def read(self, name: str, part: str = MODEL) -> torch.Tensor:
        """The whole tensor, verified, on the CPU."""
        return reader.read(f"{name} ({part})", self.stored(name, part))

    def stored(self, name: str, part: str = MODEL) -> Stored:
        if (found := self._part(part).get(name)) is None:
            raise Mismatch(
                f"{self.location} has no tensor {name!r} in part {part!r}. `layerzero-ckpt inspect` lists them."
            )
        return found

    def state_dict(self, part: str = MODEL) -> dict[str, Stored]:
        """What an export holds. EMA is completed with the model's frozen parameters and buffers."""
        own = {name: self.tensors[part][name] for name in self.names(part)}
        return {**self.state_dict(), **own} if part == EMA else own

    def _part(self, part: str) -> dict[str, Stored]:
        if part not in self.tensors:
            why = f" {self.unavailable}" if self.unavailable else ""
            raise Mismatch(f"{self.location} has no part {part!r}, only {some(self.parts)}.{why}")
        return self.tensors[part]

    @cached_property
    def drifted(self) -> set[str]:
        """The tied copies whose weights differ from the tensor that they are tied to."""
        weights, found = self.tensors[MODEL], set()
        for copy, original in self.ties.items():
            if copy in weights and not (original in weights and reader.equal(copy, weights[copy], weights[original])):
                found.add(copy)
                log.warning(
                    "%s: the tied weights %s and %s differ, so both are kept. A model that ties them holds only %s; "
                    "untie them to keep what the run trained.",
                    self.location,
                    original,
                    copy,
                    original,
                )
        return found

    # What follows is for formats that hold more than tensors.

    def values(self, *keys: str, rank: int = 0) -> dict[str, Any]:
        """Those of these values that one rank saved, under the keys of a rank file (docs/format.md)."""
        return {}

    def uncut(self) -> set[str]:
        """Tensors that the source shows to be whole on every tensor-parallel rank."""
        return set(self.buffers)

    def read_as(self, rank: int) -> None:
        """The job has the layout of the save: where ranks stored different copies, take this rank's."""

    def source(self, name: str, part: str, shard: Shard) -> Stored:
        """Where to read this shard from."""
        return self.tensors[part][name]

    def extra_state(self, names: Collection[str] | None = None) -> dict[str, Any]:
        """The modules' non-empty `_extra_state` values, all or of these names."""
        return {}

    @property
    def extra_state_names(self) -> Collection[str]:
        return ()

    @property
    def has_optimizer(self) -> bool:
        return False

    def saved_params(self, wanted: Mapping[str, Shard]) -> dict[str, SavedParam]:
        """The optimizer's entries for those of these parameters that it trained."""
        return {}

    def problems(self) -> Iterator[str]:
        """Reads everything, and lists all damage."""
        for part, tensors in self.tensors.items():
            for name, stored in tensors.items():
                try:
                    for _ in reader.slabs(f"{name} ({part})", stored):
                        pass
                except CorruptCheckpoint as error:
                    yield str(error)
