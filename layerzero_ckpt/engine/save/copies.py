"""Replicas that several ranks write, and their comparison by the checksums of the written files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32_combine

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.formats.checkpoint import Diverged
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.sharding.assignment import ReplicaPolicy
from layerzero_ckpt.sharding.boxes import Box
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.sharding.shards import Shard


class ShardId(NamedTuple):
    """One shard of one part of a tensor."""

    name: str
    part: str
    shard: Shard


class WrittenCopy(NamedTuple):
    """One rank's copy of a shard that other ranks write too."""

    shard_id: ShardId
    replicas: Hashable
    replica_policy: ReplicaPolicy
    stage: int
    itemsize: int
    is_elementwise: bool  # false for optimizer state that is not cut like its parameter


class _Region(NamedTuple):
    """The boxes of one part of a tensor, of which ranks may hold flat ranges."""

    name: str
    part: str
    boxes: tuple[Box, ...]


class _Range(NamedTuple):
    """One flat range of a region, and where its checksum is."""

    nbytes: int
    rank: int
    position: int


class CopyComparison:
    """Rank 0's table of which checksums, of those that the ranks send after a write, belong to the same shard."""

    def __init__(self, copies_by_rank: Sequence[Sequence[WrittenCopy]]) -> None:
        self._writers: dict[ShardId, list[tuple[int, int]]] = defaultdict(list)  # a rank, and a position in its list
        self._must_agree: set[ShardId] = set()
        declared: dict[ShardId, Hashable] = {}
        for rank, copies in enumerate(copies_by_rank):
            for position, (shard_id, replicas, policy, *_) in enumerate(copies):
                self._writers[shard_id].append((rank, position))
                is_declared = replicas is not None and declared.setdefault(shard_id, replicas) == replicas
                # Weights that differ where no wrapper declares them replicas are most likely two tensors of one name.
                if not is_declared and shard_id.part == MODEL and policy == ReplicaPolicy.MUST_AGREE:
                    self._must_agree.add(shard_id)
        self._cut_differently = _find_differently_cut(copies_by_rank)

    def find_diverged(self, checksums_by_rank: Sequence[Sequence[int]]) -> Diverged:
        """Return the replicas that differ and are allowed to.

        Raises:
            Mismatch: Copies that must agree do not.
        """
        diverged: Diverged = {}
        refused = []
        for shard_id, writers in self._writers.items():
            first_rank_by_checksum: dict[int, int] = {}
            for rank, position in writers:
                first_rank_by_checksum.setdefault(checksums_by_rank[rank][position], rank)
            if len(first_rank_by_checksum) == 1:
                continue
            ranks = format_list(first_rank_by_checksum.values(), 4)
            if shard_id in self._must_agree:
                refused.append(f"  {shard_id.name} ({shard_id.part}) on ranks {ranks}")
            else:
                diverged.setdefault(shard_id.part, {}).setdefault(shard_id.name, f"differs on ranks {ranks}")
        for region, stages in self._cut_differently.items():
            first_rank_by_checksum = {}
            for ranges in stages:
                first_rank_by_checksum.setdefault(_joined_checksum(ranges, checksums_by_rank), ranges[0].rank)
            if len(first_rank_by_checksum) > 1:
                ranks = format_list(first_rank_by_checksum.values(), 4)
                diverged.setdefault(region.part, {}).setdefault(region.name, f"differs on the stages of ranks {ranks}")
        if refused:
            raise Mismatch(
                "Several ranks hold these tensors, with different values, and no wrapper declares how they belong "
                "together:",
                problems=refused,
                remedy="Keep them in sync (DDP does), or give each rank's its own name with names=.",
            )
        return diverged


def _find_differently_cut(copies_by_rank: Sequence[Sequence[WrittenCopy]]) -> dict[_Region, list[list[_Range]]]:
    """Return the regions that pipeline stages cut into different ranges, with each stage's ranges in order."""
    ranges: dict[_Region, dict[int, dict[int, _Range]]] = defaultdict(lambda: defaultdict(dict))  # by stage and start
    for rank, copies in enumerate(copies_by_rank):
        for position, copy in enumerate(copies):
            name, part, shard = copy.shard_id
            if copy.is_elementwise:
                by_start = ranges[_Region(name, part, shard.boxes)][copy.stage]
                by_start.setdefault(shard.start, _Range(shard.numel * copy.itemsize, rank, position))
    differently_cut: dict[_Region, list[list[_Range]]] = {}
    for region, by_stage in ranges.items():
        if len({frozenset(by_start) for by_start in by_stage.values()}) == 1:
            continue
        differently_cut[region] = []
        for by_start in by_stage.values():
            differently_cut[region].append([by_start[start] for start in sorted(by_start)])
    return differently_cut


def _joined_checksum(ranges: Sequence[_Range], checksums_by_rank: Sequence[Sequence[int]]) -> int:
    """Return the CRC-32 that these ranges would have in one piece."""
    checksum = 0
    for nbytes, rank, position in ranges:
        checksum = crc32_combine(checksum, checksums_by_rank[rank][position], nbytes)
    return checksum
