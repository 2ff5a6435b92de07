"""Reading the checkpoints that MindSpeed's LayerZero wrote."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch

from layerzero_ckpt.errors import CorruptCheckpoint, treat_as_corrupt
from layerzero_ckpt.formats.checkpoint import Diverged
from layerzero_ckpt.formats.discovery import MINDSPEED
from layerzero_ckpt.formats.mindspeed.copies import same_bits
from layerzero_ckpt.formats.mindspeed.files import MindSpeedFile
from layerzero_ckpt.formats.mindspeed.layout import RecoveredLayout, layout_of
from layerzero_ckpt.formats.mindspeed.summary import RankSummary
from layerzero_ckpt.formats.native import document as documents
from layerzero_ckpt.formats.native.commit import RANK_FILE
from layerzero_ckpt.formats.native.rank_file import file_name
from layerzero_ckpt.formats.native.ranked import RankedCheckpoint, RankFiles
from layerzero_ckpt.formats.training_state import StoredState
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.serialization.values import decode
from layerzero_ckpt.sharding.boxes import Box
from layerzero_ckpt.sharding.coverage import Sharding
from layerzero_ckpt.sharding.index import EMA, MODEL
from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.tensors.lazy import Extent, LazyTensor, ShardedLazyTensor

_MOST_MISSING_FILES = 1 << 16  # a damaged file may claim any world size


def open_mindspeed(folder: Location) -> MindSpeedCheckpoint:
    """Open one iteration's folder in one process. The ranks of a job share these three steps: see `load.choice`."""
    files = open_files(folder, ranks_in(folder))
    for rank, file in files.items():
        if rank:
            file.forget_arguments()  # the bulk of a small file's metadata; rank 0's serve
    layout = recover_layout(folder, {rank: file.summary for rank, file in files.items()})
    return checkpoint_of(folder, layout, files)


def ranks_in(folder: Location) -> list[int]:
    """Return the ranks whose files are in this folder, in order."""
    matches = (RANK_FILE.fullmatch(name) for name in folder.entries())
    return sorted(int(match[1]) for match in matches if match)


def open_files(folder: Location, ranks: Iterable[int]) -> dict[int, MindSpeedFile]:
    """Open these ranks' files. Raises `CorruptCheckpoint` with all that cannot be opened."""
    opened = {}
    problems = []
    for rank in ranks:
        try:
            opened[rank] = MindSpeedFile(folder / file_name(rank))
        except CorruptCheckpoint as error:
            problems.append(str(error))
    if problems:
        raise CorruptCheckpoint(problems=problems)
    return opened


def recover_layout(folder: Location, summaries: Mapping[int, RankSummary]) -> RecoveredLayout:
    """Work out where all shards belong. Nothing marks such a save as finished, so its files must show that.

    Raises:
        CorruptCheckpoint: A file is missing, or the files do not form one save.
    """
    with treat_as_corrupt(folder):
        claimed = [summary.args["world_size"] or max(summaries) + 1 for summary in summaries.values()]
        # The majority's word, and in a tie the size that the number of files bears out.
        world_size = max(set(claimed), key=lambda size: (claimed.count(size), size == len(claimed)))
        problems = []
        for rank in range(min(world_size, _MOST_MISSING_FILES)):
            if rank not in summaries:
                problems.append(f"{folder / file_name(rank)}: the file is missing.")
        for rank, summary in summaries.items():
            if rank >= world_size:
                problems.append(f"{summary.path}: a foreign file: the save had {world_size} ranks.")
        if problems:
            raise CorruptCheckpoint(problems=problems)
        return layout_of([summaries[rank] for rank in range(world_size)])


def checkpoint_of(folder: Location, layout: RecoveredLayout, opened: dict[int, MindSpeedFile]) -> MindSpeedCheckpoint:
    """Return the checkpoint with this layout. Files that are not in `opened` are opened when they are needed."""
    files = MindSpeedFiles(folder, layout, opened)
    return MindSpeedCheckpoint(
        location=folder,
        format=MINDSPEED,
        tensors=files.lazy_tensors(),
        metadata=layout.metadata,
        ties=layout.tensor_index.ties,
        buffers=layout.tensor_index.buffers,
        files=files,
    )


class MindSpeedFiles(RankFiles):
    """MindSpeed's rank files, seen under the names of the whole model."""

    def __init__(self, folder: Location, layout: RecoveredLayout, opened: dict[int, MindSpeedFile]) -> None:
        super().__init__(layout.tensor_index, [0] * len(layout.stage_of))
        self.layout = layout
        self._folder = folder
        self._raw_files = opened

    def open(self, rank: int) -> _RenamedFile:
        if rank not in self._raw_files:
            self._raw_files[rank] = MindSpeedFile(self._folder / file_name(rank))
        local_names = self.layout.local_names[self.layout.stage_of[rank]]
        return _RenamedFile(self._raw_files[rank], local_names, has_ema=EMA in self.index.tensors)

    def lazy_tensors(
        self, own_rank: int | None = None, diverged: Diverged | None = None
    ) -> dict[str, dict[str, LazyTensor]]:
        tensors = super().lazy_tensors(own_rank, diverged)
        for name in self.layout.strided:
            _, (_, holders) = self.index.tensors[MODEL][name]
            tensors[MODEL][name] = self.open(holders[0][0]).strided(name)
        return tensors


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MindSpeedCheckpoint(RankedCheckpoint):
    """A checkpoint that MindSpeed's LayerZero wrote."""

    files: MindSpeedFiles

    def find_diverged(self) -> Diverged:
        """Read the tensors of which several ranks saved a copy, and compare them."""
        diverged: Diverged = {}
        for name, part, shard, rank, between in self.files.layout.second_copies:
            if not shard.numel or part not in self.tensors or name in diverged.get(part, ()):
                continue
            listed = self.tensors[part].get(name)
            if listed and not same_bits(f"{name} ({part})", shard, listed, self._held_by(rank, name, part, shard)):
                diverged.setdefault(part, {})[name] = f"differs between {between}"
        return diverged

    def source_of(self, name: str, part: str, shard: Shard) -> LazyTensor:
        if name in self.files.layout.strided and self.own_rank is not None and name not in self.views:
            return self.files.open(self.own_rank).strided(name)
        return super().source_of(name, part, shard)

    def whole_on_every_tp_rank(self) -> set[str]:
        layout = self.files.layout
        whole = set()
        for stage, local_names in enumerate(layout.local_names):
            infos = self.files.open(layout.stage_of.index(stage)).raw.summary.tensors
            for name, local_name in local_names.items():
                if local_name in infos and infos[local_name].dim is None:
                    whole.add(name)
        return whole

    def _held_by(self, rank: int, name: str, part: str, shard: Shard) -> LazyTensor:
        listed = self.tensors[part][name]
        extent = self.files[rank].extent(name, part, shard, listed.dtype)
        return ShardedLazyTensor(listed.dtype, Sharding(listed.shape, [shard]), lambda _: extent)


class _RenamedFile:
    """One of MindSpeed's files as an `OpenRankFile`: under global names, and with the section that ours would have."""

    def __init__(self, raw: MindSpeedFile, local_names: Mapping[str, str], *, has_ema: bool) -> None:
        self.file = raw.file
        self.raw = raw
        self._local_names = local_names
        global_names: dict[str, list[str]] = {}
        for name, local_name in local_names.items():
            global_names.setdefault(local_name, []).append(name)
        param_names = {key: global_names.get(local_name, []) for key, local_name in raw.optimizer_keys.items()}
        extra_state = {}
        for local_name, value in raw.extra_state.items():
            extra_state.update(dict.fromkeys(global_names.get(local_name, ()), value))
        self.document = documents.with_section(raw.document, param_names=param_names, extra_state=extra_state)
        self.state_document = self.document
        if has_ema and documents.OPTIMIZER in raw.document:
            # The EMA's warm-up counter was not saved, but it counts the steps.
            StoredState({"ema_updates": self._steps_taken()}).put_into(self.document)

    def _steps_taken(self) -> int:
        with treat_as_corrupt(self.file):
            groups = documents.torch_optimizer_in(self.raw.document)["param_groups"]
            steps = decode([group.get("step", 0) for group in groups], "step")
            return max(map(int, steps))

    def holds(self, name: str, part: str, shard: Shard) -> bool:
        # Only asked on the layout of the save, where the boxes are the same.
        local_name = self._local_names.get(name, "")
        info = self.raw.summary.tensors.get(local_name)
        if info is None or (local_name, part) not in self.raw.extents:
            return False
        same_boxes = sum(box.numel for box in shard.boxes) == Box.whole(info.shape).numel
        return same_boxes and (info.start, info.stop) == (shard.start, shard.stop)

    def extent(self, name: str, part: str, shard: Shard, dtype: torch.dtype) -> Extent:
        return self.raw.extents[self._local_names[name], part]

    def strided(self, name: str) -> LazyTensor:
        return self.raw.strided[self._local_names[name]]

    def problems(self) -> Iterator[str]:
        return self.raw.problems()
