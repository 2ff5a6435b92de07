"""From what every rank holds to the catalogue: checks the coverage, and shares out the writing of replicas."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import Mismatch, some
from .boxes import Shape
from .catalogue import Catalogue, Listed, Placement
from .cuts import Cut
from .shards import Shard


class Copies(enum.IntEnum):
    """What it means if the same shard is written by several ranks."""

    MUST_AGREE = 0
    SHOULD_AGREE = 1  # the wrapper is known to let them drift; each rank gets its own back
    INDEPENDENT = 2  # buffers


class Holding(NamedTuple):
    """One rank's hold on one part of a tensor, without the tensor's name."""

    part: str
    dtype: str
    itemsize: int
    shape: Shape
    shard: Shard
    replicas: Hashable = None  # ranks with the same shard and the same value here are declared replicas
    copies: Copies = Copies.MUST_AGREE
    stage: int = 0  # where pipeline stages each have the whole tensor, the first one's is listed


@dataclass
class Report:
    """One rank's holdings. Alike tensors are grouped, so that planning costs little for each of them."""

    holdings: dict[Holding, tuple[str, ...]]
    aliases: dict[str, str] = field(default_factory=dict)
    ties: dict[str, str] = field(default_factory=dict)
    extra_state: tuple[str, ...] = ()

    @classmethod
    def of(cls, named: Iterable[tuple[str, Holding]]) -> Report:
        groups: dict[Holding, list[str]] = defaultdict(list)
        for name, holding in named:
            groups[holding].append(name)
        return cls({holding: tuple(names) for holding, names in groups.items()})


@dataclass
class Duty:
    """One rank's share, by the position of a holding in its report."""

    only: dict[int, list[str]] = field(default_factory=dict)  # of these replicas, write just these names
    compare: set[int] = field(default_factory=set)  # others write these too: send their checksums


class _Claim(NamedTuple):
    rank: int
    position: int
    holding: Holding


class _Pattern(NamedTuple):
    """The outcome for all tensors that the same ranks hold in the same way."""

    problem: str | None
    holding: Holding
    placement: Placement
    contests: list[tuple[int | None, list[_Claim]]]  # shard number, if listed; replicas of which one must write
    unrivalled: list[_Claim]


def assign(reports: Sequence[Report], disks: Sequence[int]) -> tuple[Catalogue, list[Duty]]:
    """`disks[rank]` names the rank's file system: each gets its own copy of a replica."""
    claims: dict[tuple[str, tuple[str, ...]], list[_Claim]] = defaultdict(list)
    catalogue, duties = Catalogue(), [Duty() for _ in reports]
    for rank, report in reversed(list(enumerate(reports))):
        catalogue.aliases.update(report.aliases)
        catalogue.ties.update(report.ties)
        catalogue.extra_state.update(dict.fromkeys(report.extra_state, rank))
    for rank, report in enumerate(reports):
        for position, (holding, names) in enumerate(report.holdings.items()):
            claims[holding.part, names].append(_Claim(rank, position, holding))
    groups = list(claims.values())
    members: dict[tuple[str, str], list[int]] = defaultdict(list)
    for number, (part, names) in enumerate(claims):
        for name in names:
            members[part, name].append(number)

    patterns: dict[tuple[int, ...], _Pattern] = {}
    cuts: dict[tuple[Shape, tuple[Shard, ...]], Cut] = {}
    loads, problems, contested = [0] * len(reports), [], []
    for (part, name), numbers in members.items():
        if (pattern := patterns.get(key := tuple(numbers))) is None:
            pattern = patterns[key] = _pattern([c for number in key for c in groups[number]], disks, duties, cuts)
        if pattern.problem:
            problems.append(f"{name} ({part}): {pattern.problem}")
        if pattern.holding.copies == Copies.INDEPENDENT:
            catalogue.buffers.add(name)
        if pattern.contests:
            contested.append((part, name, pattern))
        catalogue.tensors.setdefault(part, {})[name] = Listed(pattern.holding.dtype, pattern.placement)
    if problems:
        raise Mismatch(
            "The ranks' shards do not form whole tensors. Every rank must pass the same model; a tensor that one "
            "rank owns whole needs a name of its own (names=).\n  " + "\n  ".join(problems)
        )

    # Tensors that look alike on one rank can differ in whether they have replicas elsewhere.
    mixed = {key: [c for c in each.unrivalled if c.position in duties[c.rank].only] for key, each in patterns.items()}
    for (_, name), numbers in members.items():
        for rank, position, holding in mixed[tuple(numbers)]:
            duties[rank].only[position].append(name)
            loads[rank] += holding.shard.numel * holding.itemsize
    for rank, report in enumerate(reports):
        held = enumerate(report.holdings.items())
        loads[rank] += sum(
            h.shard.numel * h.itemsize * len(names) for i, (h, names) in held if i not in duties[rank].only
        )
    contested.sort(key=lambda item: -item[2].holding.shard.numel * item[2].holding.itemsize)
    for part, name, pattern in contested:
        holders = list(pattern.placement.holders)
        for listed, rivals in pattern.contests:
            rank, position, holding = min(rivals, key=lambda claim: loads[claim.rank])
            loads[rank] += holding.shard.numel * holding.itemsize
            duties[rank].only[position].append(name)
            if listed is not None:
                holders[listed] = tuple(sorted((*holders[listed], rank)))
        catalogue.tensors[part][name] = Listed(pattern.holding.dtype, Placement(pattern.placement.cut, tuple(holders)))
    return catalogue, duties


def _pattern(
    claims: list[_Claim], disks: Sequence[int], duties: list[Duty], cuts: dict[tuple[Shape, tuple[Shard, ...]], Cut]
) -> _Pattern:
    claims.sort(key=lambda claim: claim.rank)
    first = max(claims, key=lambda claim: claim.holding.shard.numel).holding
    stage = min(claim.holding.stage for claim in claims)
    by_shard: dict[tuple[int, Shard], list[_Claim]] = defaultdict(list)
    for claim in claims:
        if claim.holding.shard.numel:
            by_shard[claim.holding.stage, claim.holding.shard].append(claim)

    shards: list[Shard] = []
    everyone, holders, unrivalled = [], [], []
    contests: list[tuple[int | None, list[_Claim]]] = []
    for (shard_stage, shard), same in by_shard.items():
        writers: dict[Hashable, list[_Claim]] = defaultdict(list)
        for claim in same:
            declared = claim.holding.replicas
            writers[claim.rank if declared is None else (declared, disks[claim.rank])].append(claim)
        for rivals in writers.values():
            if len(rivals) == 1:
                unrivalled += rivals
            else:
                contests.append((len(shards) if shard_stage == stage else None, rivals))
                for claim in rivals:
                    duties[claim.rank].only.setdefault(claim.position, [])
        if len(writers) > 1 and first.copies != Copies.INDEPENDENT:
            for claim in same:
                duties[claim.rank].compare.add(claim.position)
        if shard_stage == stage:
            shards.append(shard)
            everyone.append([claim.rank for claim in same])
            holders.append(tuple(rivals[0].rank for rivals in writers.values() if len(rivals) == 1))

    cut = cuts.setdefault((first.shape, tuple(shards)), Cut(first.shape, shards))
    problem = _disagreement(claims) or cut.flaw(everyone)
    return _Pattern(problem, first, Placement(cut, tuple(holders)), contests, unrivalled)


def _disagreement(claims: list[_Claim]) -> str | None:
    forms: dict[tuple[str, Shape], list[int]] = defaultdict(list)
    for rank, _, holding in claims:
        forms[holding.dtype, holding.shape].append(rank)
    if len(forms) == 1:
        return None
    return "; ".join(f"{dtype} {list(shape)} on ranks {some(ranks)}" for (dtype, shape), ranks in forms.items())
