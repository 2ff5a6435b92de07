"""Reading the checkpoints that MindSpeed's LayerZero wrote."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ...errors import CorruptCheckpoint
from ...layout.boxes import Box
from ...layout.catalogue import EMA, MODEL
from ...layout.shards import Shard
from ...storage.commit import RANK_FILE
from ...storage.locations import Location
from ...storage.manifest import parsing
from ...storage.rank_file import SECTION, file_name
from ...storage.stored import Extent, Stored
from ...storage.values import decode
from ..discovery import MINDSPEED
from ..ranked import RankedCheckpoint
from .files import MindSpeedFile, Summary
from .layout import Survey, survey


def ranks_in(folder: Location) -> list[int]:
    return sorted(int(found[1]) for found in map(RANK_FILE.fullmatch, folder.entries()) if found)


def open_files(folder: Location, ranks: Iterable[int]) -> dict[int, MindSpeedFile]:
    """Lists all that cannot be opened."""
    opened, problems = {}, []
    for rank in ranks:
        try:
            opened[rank] = MindSpeedFile(folder / file_name(rank))
        except CorruptCheckpoint as error:
            problems.append(str(error))
    if problems:
        raise CorruptCheckpoint("\n".join(problems))
    return opened


def survey_files(folder: Location, summaries: dict[int, Summary]) -> Survey:
    """Nothing marks such a save as finished, so the files themselves must show that all are there."""
    with parsing(folder):
        sizes = [summary.args["world_size"] or max(summaries) + 1 for summary in summaries.values()]
        world = max(set(sizes), key=lambda size: (sizes.count(size), size == len(sizes)))
        problems = [
            f"{folder / file_name(rank)}: the file is missing."
            for rank in range(min(world, 1 << 16))
            if rank not in summaries
        ]
        problems += [
            f"{each.path}: a foreign file: the save had {world} ranks." for r, each in summaries.items() if r >= world
        ]
        if problems:
            raise CorruptCheckpoint("\n".join(problems))
        return survey([summaries[rank] for rank in range(world)])


def open_mindspeed(folder: Location) -> MindSpeedCheckpoint:
    files = open_files(folder, ranks_in(folder))
    for rank, file in files.items():
        if rank:
            file.document.pop("args", None)  # the bulk of a small file's metadata; rank 0's serve
    found = survey_files(folder, {rank: file.summary for rank, file in files.items()})
    return MindSpeedCheckpoint(folder, found, files)


class MindSpeedCheckpoint(RankedCheckpoint):
    def __init__(self, folder: Location, found: Survey, files: dict[int, MindSpeedFile]) -> None:
        super().__init__(folder, MINDSPEED, found.catalogue, [0] * len(found.stage_of))
        self._survey, self._raw = found, files
        self.iteration, self.about, self.scope = found.iteration, found.about, found.scope
        self.warnings, self.unavailable = found.warnings, found.unavailable
        for name in found.strided:
            rank = found.catalogue.tensors[MODEL][name].placement.holders[0][0]
            self.tensors[MODEL][name] = self._open(rank).strided(name)

    def source(self, name: str, part: str, shard: Shard) -> Stored:
        if name in self._survey.strided and self._own is not None:
            return self._open(self._own).strided(name)
        return super().source(name, part, shard)

    def uncut(self) -> set[str]:
        found: set[str] = set()
        for stage, names in enumerate(self._survey.local_names):
            tensors = self._open(self._survey.stage_of.index(stage))._raw.summary.tensors
            found.update(name for name, local in names.items() if local in tensors and tensors[local].dim is None)
        return found

    def _open(self, rank: int) -> _Renamed:
        if rank not in self._raw:
            self._raw[rank] = MindSpeedFile(self.location / file_name(rank))
        return _Renamed(self._raw[rank], self._survey.local_names[self._survey.stage_of[rank]], EMA in self.tensors)


class _Renamed:
    """A file under global names, with the section that ours would have."""

    def __init__(self, raw: MindSpeedFile, local_names: dict[str, str], has_ema: bool) -> None:
        self.file, self._raw, self._local = raw.file, raw, local_names
        names: dict[str, list[str]] = {}
        for name, local in local_names.items():
            names.setdefault(local, []).append(name)
        self.optimizer_names = {key: names.get(local, []) for key, local in raw.optimizer_keys.items()}
        section: dict[str, Any] = {
            "optimizer_names": self.optimizer_names,
            "extra_state": {name: value for local, value in raw.extra_state.items() for name in names.get(local, ())},
        }
        if has_ema and "optimizer" in raw.document:  # the warm-up counter was not saved, but it counts the steps
            with parsing(self.file):
                steps = decode(
                    [g.get("step", 0) for g in raw.document["optimizer"]["optimizer"]["param_groups"]], "step"
                )
                section["ema_updates"] = max(map(int, steps))
        self.document = {**raw.document, SECTION: section}

    def holds(self, name: str, part: str, shard: Shard) -> bool:
        """Only asked on the layout of the save, where the boxes are the same."""
        local = self._raw.summary.tensors.get(self._local.get(name, ""))
        if local is None or (self._local[name], part) not in self._raw.extents:
            return False
        same_boxes = sum(box.numel for box in shard.boxes) == Box.whole(local.shape).numel
        return same_boxes and (local.start, local.stop) == (shard.start, shard.stop)

    def extent(self, name: str, part: str, shard: Shard, dtype: torch.dtype) -> Extent:
        return self._raw.extents[self._local[name], part]

    def strided(self, name: str) -> Stored:
        return self._raw.strided[self._local[name]]

    def problems(self) -> Iterator[str]:
        return self._raw.problems()
