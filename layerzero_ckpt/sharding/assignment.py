"""From what every rank holds to the tensor index: checks the coverage, and shares out the writing of replicas."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.sharding.boxes import Shape
from layerzero_ckpt.sharding.coverage import Sharding
from layerzero_ckpt.sharding.index import ShardLocations, TensorIndex, TensorMetadata
from layerzero_ckpt.sharding.shards import Shard


class ReplicaPolicy(enum.IntEnum):
    """What it means if the same shard is written by several ranks."""

    MUST_AGREE = 0
    SHOULD_AGREE = 1  # the wrapper is known to let them drift; each rank gets its own back
    INDEPENDENT = 2  # buffers


class WriteItem(NamedTuple):
    """One rank's shard of a tensor, without the tensor's name."""

    part: str
    dtype: str
    itemsize: int
    shape: Shape  # of the whole tensor
    shard: Shard
    replicas: Hashable = None  # ranks with the same shard and the same value here are declared replicas
    replica_policy: ReplicaPolicy = ReplicaPolicy.MUST_AGREE
    stage: int = 0  # where pipeline stages each have the whole tensor, the index lists the first one's

    @property
    def nbytes(self) -> int:
        """Return the size of the shard."""
        return self.shard.numel * self.itemsize


@dataclass
class LocalPlan:
    """All that one rank holds. Tensors with equal items are grouped, so that planning costs little for each."""

    write_items: Mapping[WriteItem, tuple[str, ...]]  # an item -> the names of its tensors
    aliases: Mapping[str, str] = field(default_factory=dict)  # this and `ties` as in TensorIndex
    ties: Mapping[str, str] = field(default_factory=dict)
    extra_state: tuple[str, ...] = ()  # the names of the modules' extra state

    @classmethod
    def of(
        cls,
        named: Iterable[tuple[str, WriteItem]],
        *,
        aliases: Mapping[str, str] | None = None,
        ties: Mapping[str, str] | None = None,
        extra_state: Iterable[str] = (),
    ) -> LocalPlan:
        """Return the plan of a rank that holds these items, each given with its tensor's name."""
        groups: dict[WriteItem, list[str]] = defaultdict(list)
        for name, write_item in named:
            groups[write_item].append(name)
        write_items = {write_item: tuple(names) for write_item, names in groups.items()}
        return cls(write_items, dict(aliases or {}), dict(ties or {}), tuple(extra_state))


@dataclass(frozen=True)
class WriteAssignment:
    """What one rank writes. An item is named by its position in the rank's `LocalPlan.write_items`."""

    only: dict[int, list[str]]  # of these items, write just these names; of any other, all
    compare: set[int]  # other ranks write these items too: send their checksums
    # By the number of a group of ranks: the name and part of each tensor of which they should hold equal shards,
    # and which not all of them write.
    replicas: dict[int, list[tuple[str, str]]]


class _Claim(NamedTuple):
    """One item of one rank's plan."""

    rank: int
    position: int
    item: WriteItem


class _ReplicaSet(NamedTuple):
    """Several declared replicas of a shard on one file system, of which one is to be written."""

    claims: list[_Claim]
    shard_number: int | None  # None for a later stage's shard, which the index does not list


class _Pattern(NamedTuple):
    """What follows for all tensors that the same ranks hold in the same way."""

    problem: str | None
    item: WriteItem  # the one with the largest shard
    locations: ShardLocations  # without those that are yet to be chosen from `replica_sets`
    replica_sets: list[_ReplicaSet]
    sole_writers: list[_Claim]  # these are in no replica set
    compared: list[_Claim]
    replica_ranks: list[tuple[int, ...]]  # for each shard that has a replica set, all the ranks that hold it


class _Tensor(NamedTuple):
    part: str
    name: str
    pattern_number: int


def assign(plans: Sequence[LocalPlan], disks: Sequence[int]) -> tuple[TensorIndex, list[WriteAssignment]]:
    """Check that the ranks' shards form whole tensors, and choose who writes each declared replica.

    Args:
        plans: What each rank holds.
        disks: For each rank, the number of its file system. Each file system gets its own copy of a replica.

    Returns:
        The index of the checkpoint that the ranks will write, and each rank's assignment.

    Raises:
        Mismatch: Some tensors have gaps or overlaps, or differ in dtype or shape. `problems` has a line for each.
    """
    tensors, patterns = _find_patterns(plans, disks)
    _refuse_problems(tensors, patterns)
    replicated = [tensor for tensor in tensors if patterns[tensor.pattern_number].replica_sets]
    replicated.sort(key=lambda tensor: -patterns[tensor.pattern_number].item.nbytes)  # small ones even out the rest

    balancer = _Balancer(plans, tensors, patterns)
    listing: dict[str, dict[str, TensorMetadata]] = defaultdict(dict)
    metadata = [TensorMetadata(pattern.item.dtype, pattern.locations) for pattern in patterns]
    for part, name, number in tensors:
        listing[part][name] = metadata[number]
    for part, name, number in replicated:
        listing[part][name] = balancer.choose_writers(name, patterns[number])

    independent = [pattern.item.replica_policy == ReplicaPolicy.INDEPENDENT for pattern in patterns]
    buffers = {name for _, name, number in tensors if independent[number]}
    compared = _compared_positions(patterns, len(plans))
    replicas = _replica_groups(replicated, patterns, len(plans))
    return _index(plans, dict(listing), buffers), list(map(WriteAssignment, balancer.only, compared, replicas))


def _find_patterns(plans: Sequence[LocalPlan], disks: Sequence[int]) -> tuple[list[_Tensor], list[_Pattern]]:
    """Return all tensors, and the patterns in which the ranks hold them.

    Ranks mostly group the same names, so the names are gone through once for each group, not for each rank.
    """
    groups: dict[tuple[str, tuple[str, ...]], list[_Claim]] = defaultdict(list)
    for rank, plan in enumerate(plans):
        for position, (item, names) in enumerate(plan.write_items.items()):
            groups[item.part, names].append(_Claim(rank, position, item))
    groups_of_tensor: dict[tuple[str, str], list[int]] = defaultdict(list)
    for group, (part, names) in enumerate(groups):
        for name in names:
            groups_of_tensor[part, name].append(group)

    numbers: dict[tuple[int, ...], int] = {}
    tensors = []
    for (part, name), own_groups in groups_of_tensor.items():
        pattern_number = numbers.setdefault(tuple(own_groups), len(numbers))
        tensors.append(_Tensor(part, name, pattern_number))
    claims_of_group = list(groups.values())
    shardings: dict[tuple[Shape, tuple[Shard, ...]], Sharding] = {}
    patterns = []
    for combination in numbers:
        claims = []
        for group in combination:
            claims += claims_of_group[group]
        patterns.append(_pattern(sorted(claims, key=lambda claim: claim.rank), disks, shardings))
    return tensors, patterns


def _pattern(
    claims: list[_Claim], disks: Sequence[int], shardings: dict[tuple[Shape, tuple[Shard, ...]], Sharding]
) -> _Pattern:
    """Return the pattern of one tensor's claims. `shardings` collects those that patterns may share."""
    item = max(claims, key=lambda claim: claim.item.shard.numel).item
    first_stage = min(claim.item.stage for claim in claims)
    by_stage_and_shard, ranks_of_shard = _group_by_shard(claims)
    is_in_other_stages = any(stage != first_stage for stage, _ in by_stage_and_shard)  # which may cut it otherwise
    listed: dict[Shard, list[int]] = {}  # the first stage's shards, with all their ranks
    holders = []
    sole_writers = []
    compared = []
    replica_sets = []
    for (stage, shard), same_shard in by_stage_and_shard.items():
        writers = _group_by_writer(same_shard, disks)
        alone = [group[0] for group in writers if len(group) == 1]
        sole_writers += alone
        shard_number = len(listed) if stage == first_stage else None
        replica_sets += [_ReplicaSet(group, shard_number) for group in writers if len(group) > 1]
        if (len(writers) > 1 or is_in_other_stages) and item.replica_policy != ReplicaPolicy.INDEPENDENT:
            compared += same_shard
        if stage == first_stage:
            listed[shard] = [claim.rank for claim in same_shard]
            holders.append(tuple(claim.rank for claim in alone))

    replicated_shards = dict.fromkeys(replica_set.claims[0].item.shard for replica_set in replica_sets)
    replica_ranks = [tuple(ranks_of_shard[shard]) for shard in replicated_shards]
    shards = tuple(listed)
    sharding = shardings.setdefault((item.shape, shards), Sharding(item.shape, shards))
    problem = _disagreement(claims) or sharding.flaw(list(listed.values()))
    locations = ShardLocations(sharding, tuple(holders))
    return _Pattern(problem, item, locations, replica_sets, sole_writers, compared, replica_ranks)


def _group_by_shard(claims: list[_Claim]) -> tuple[dict[tuple[int, Shard], list[_Claim]], dict[Shard, list[int]]]:
    """Return the claims that are not empty by stage and shard, and each shard's ranks in all stages."""
    by_stage_and_shard: dict[tuple[int, Shard], list[_Claim]] = defaultdict(list)
    ranks_of_shard: dict[Shard, list[int]] = defaultdict(list)
    for claim in claims:
        if claim.item.shard.numel:
            by_stage_and_shard[claim.item.stage, claim.item.shard].append(claim)
            ranks_of_shard[claim.item.shard].append(claim.rank)
    return by_stage_and_shard, ranks_of_shard


def _group_by_writer(claims: list[_Claim], disks: Sequence[int]) -> list[list[_Claim]]:
    """Group one shard's claims by writer: declared replicas on one file system need only one."""
    groups: dict[Hashable, list[_Claim]] = defaultdict(list)
    for claim in claims:
        declared = claim.item.replicas
        key = claim.rank if declared is None else (declared, disks[claim.rank])
        groups[key].append(claim)
    return list(groups.values())


def _disagreement(claims: list[_Claim]) -> str | None:
    """Describe how the ranks differ on a tensor's dtype or shape, or return None if they agree."""
    forms: dict[tuple[str, Shape], list[int]] = defaultdict(list)
    for rank, _, item in claims:
        forms[item.dtype, item.shape].append(rank)
    if len(forms) == 1:
        return None
    return "; ".join(f"{dtype} {list(shape)} on ranks {format_list(ranks)}" for (dtype, shape), ranks in forms.items())


def _refuse_problems(tensors: list[_Tensor], patterns: list[_Pattern]) -> None:
    problems = [pattern.problem for pattern in patterns]
    if any(problems):
        raise Mismatch(
            "The ranks' shards do not form whole tensors. Every rank must pass the same model; a tensor that one "
            "rank owns whole needs a name of its own (names=).",
            problems=[f"  {name} ({part}): {problems[number]}" for part, name, number in tensors if problems[number]],
        )


class _Balancer:
    """The choice of writers: each replica goes to the one of its ranks that has the least to write so far."""

    def __init__(self, plans: Sequence[LocalPlan], tensors: list[_Tensor], patterns: list[_Pattern]) -> None:
        self.only: list[dict[int, list[str]]] = [{} for _ in plans]  # each rank's `WriteAssignment.only`
        for pattern in patterns:
            for replica_set in pattern.replica_sets:
                for claim in replica_set.claims:
                    self.only[claim.rank].setdefault(claim.position, [])
        self._loads = list(map(_unshared_bytes, plans, self.only))
        self._give_to_sole_writers(tensors, patterns)

    def choose_writers(self, name: str, pattern: _Pattern) -> TensorMetadata:
        """Choose a writer from each of a tensor's replica sets, and return the tensor's entry in the index."""
        holders = list(pattern.locations.holders)
        loads = self._loads
        for claims, shard_number in pattern.replica_sets:
            writer = min(claims, key=lambda claim: loads[claim.rank])
            self._give(writer, name)
            if shard_number is not None:
                holders[shard_number] = tuple(sorted((*holders[shard_number], writer.rank)))
        return TensorMetadata(pattern.item.dtype, ShardLocations(pattern.locations.sharding, tuple(holders)))

    def _give_to_sole_writers(self, tensors: list[_Tensor], patterns: list[_Pattern]) -> None:
        """Add to `only` the tensors without replicas that share an item with tensors that have some."""
        in_only = [list(filter(self._is_in_only, pattern.sole_writers)) for pattern in patterns]
        for _, name, number in tensors:
            for claim in in_only[number]:
                self._give(claim, name)

    def _is_in_only(self, claim: _Claim) -> bool:
        return claim.position in self.only[claim.rank]

    def _give(self, claim: _Claim, name: str) -> None:
        self.only[claim.rank][claim.position].append(name)
        self._loads[claim.rank] += claim.item.nbytes


def _unshared_bytes(plan: LocalPlan, only: Mapping[int, list[str]]) -> int:
    """Return the size of the items of which a rank writes every tensor."""
    items = enumerate(plan.write_items.items())
    return sum(item.nbytes * len(names) for position, (item, names) in items if position not in only)


def _compared_positions(patterns: list[_Pattern], world_size: int) -> list[set[int]]:
    """Return each rank's `WriteAssignment.compare`."""
    positions: list[set[int]] = [set() for _ in range(world_size)]
    for pattern in patterns:
        for claim in pattern.compared:
            positions[claim.rank].add(claim.position)
    return positions


def _replica_groups(
    replicated: list[_Tensor], patterns: list[_Pattern], world_size: int
) -> list[dict[int, list[tuple[str, str]]]]:
    """Return each rank's `WriteAssignment.replicas`."""
    groups: dict[tuple[int, ...], list[tuple[str, str]]] = defaultdict(list)
    for part, name, number in replicated:
        for ranks in patterns[number].replica_ranks:
            groups[ranks].append((name, part))
    by_rank: list[dict[int, list[tuple[str, str]]]] = [{} for _ in range(world_size)]
    for group, (ranks, tensors) in enumerate(groups.items()):
        for rank in ranks:
            by_rank[rank][group] = tensors
    return by_rank


def _index(plans: Sequence[LocalPlan], tensors: dict[str, dict[str, TensorMetadata]], buffers: set[str]) -> TensorIndex:
    aliases: dict[str, str] = {}
    ties: dict[str, str] = {}
    extra_state: dict[str, int] = {}
    for rank in reversed(range(len(plans))):  # so that the lowest rank has the last word
        aliases.update(plans[rank].aliases)
        ties.update(plans[rank].ties)
        extra_state.update(dict.fromkeys(plans[rank].extra_state, rank))
    return TensorIndex(tensors, aliases, ties, buffers, extra_state)
