"""The proof that a tensor which one rank writes for several is the same on all of them."""

from __future__ import annotations

import zlib
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.engine.save.schema import NameAndPart
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.serialization.values import content_checksum
from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.tensors import devices, fingerprints
from optim_state.mode import SavedTensor


class SharedKey(NamedTuple):
    """What a small value of the optimizer belongs to. Ranks that have the same key should have the same value."""

    part: str
    name: str
    shard: Shard | None


class SharedValue(NamedTuple):
    """A small value of the optimizer, encoded."""

    key: SharedKey
    value: object


SharedChecksums = Mapping[SharedKey, frozenset[int]]  # several, since a rank may have several optimizers of one class


class ReplicaCheck:
    """The comparison of the replicas in a save's plan.

    A group is the ranks that hold the same shards of some tensors. Its members list those in the same order.

    Attributes:
        own_groups: For each of this rank's groups, the numbers of its tensors in the snapshot.
        all_groups: On rank 0: the tensors of every group.
    """

    def __init__(self) -> None:
        self.own_groups: dict[Hashable, list[int]] = {}
        self.all_groups: dict[Hashable, list[NameAndPart]] = {}

    def summarize(self, tensors: Sequence[SavedTensor]) -> dict[Hashable, int]:
        """Return one fingerprint of every byte for each of this rank's groups, which keeps the message short."""
        return {group: zlib.crc32(array("I", checksums)) for group, checksums in self._checksums(tensors).items()}

    def compare_all(self, coordinator: Coordinator, tensors: Sequence[SavedTensor]) -> frozenset[NameAndPart]:
        """Return the replicas that differ. This is a collective."""
        return coordinator.all_reduce(lambda: self._checksums(tensors), self._differing)

    def _checksums(self, tensors: Sequence[SavedTensor]) -> dict[Hashable, list[int]]:
        numbers = sorted(set().union(*self.own_groups.values()))
        if numbers:
            devices.synchronize(devices.working_on(tensors))
        checksum_of = dict(zip(numbers, fingerprints.fingerprints(tensors[number] for number in numbers)))
        checksums = {}
        for group, members in self.own_groups.items():
            checksums[group] = [checksum_of[number] for number in members]
        return checksums

    def _differing(self, by_rank: list[dict[Hashable, list[int]]]) -> frozenset[NameAndPart]:
        first_by_group: dict[Hashable, list[int]] = {}
        differing = set()
        for by_group in by_rank:
            for group, checksums in by_group.items():
                first = first_by_group.setdefault(group, checksums)
                if checksums == first:
                    continue
                for tensor, checksum, expected in zip(self.all_groups[group], checksums, first):
                    if checksum != expected:
                        differing.add(tensor)
        return frozenset(differing)


def summaries_agree(by_rank: Iterable[Mapping[Hashable, int]]) -> bool:
    """Return whether the members of each group got the same from `ReplicaCheck.summarize`."""
    first_by_group: dict[Hashable, int] = {}
    for summaries in by_rank:
        for group, summary in summaries.items():
            if first_by_group.setdefault(group, summary) != summary:
                return False
    return True


def shared_checksums(values: Iterable[SharedValue]) -> SharedChecksums:
    """Return the checksums of a snapshot's `shared_values`."""
    checksums: dict[SharedKey, set[int]] = defaultdict(set)
    for key, value in values:
        checksums[key].add(content_checksum(value))
    return {key: frozenset(of_key) for key, of_key in checksums.items()}


def unequal_shared(by_rank: Sequence[SharedChecksums]) -> Iterator[tuple[SharedKey, str]]:
    """Yield the key of each small value that differs between ranks, with a text that names the ranks."""
    first_ranks: dict[SharedKey, dict[frozenset[int], int]] = defaultdict(dict)  # of each version of a value
    for rank, checksums in enumerate(by_rank):
        for key, version in checksums.items():
            first_ranks[key].setdefault(version, rank)
    for key, by_version in first_ranks.items():
        if len(by_version) > 1:
            yield key, f"differs on ranks {format_list(by_version.values(), 4)}"
