"""The proof that a tensor which one rank writes for several is the same on all of them."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from layerzero_ckpt.messages import format_list
from layerzero_ckpt.runtime import devices, fingerprints
from layerzero_ckpt.runtime.coordinator import Coordinator
from layerzero_ckpt.save.schema import NameAndPart
from layerzero_ckpt.serialization.values import content_checksum
from layerzero_ckpt.sharding.shards import Shard
from optim_state.adapter import SavedTensor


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
    """Compares the replicas of a plan.

    A group is the ranks that hold the same shards of some tensors. Its members list those in the same order.
    """

    def __init__(self, own_groups: Mapping[int, list[int]], all_groups: Mapping[int, list[NameAndPart]]) -> None:
        """`own_groups` has the tensors' numbers in this rank's snapshot. Only rank 0 has `all_groups`."""
        self._own_groups = own_groups
        self._all_groups = all_groups

    def covers_any(self, tensors: set[NameAndPart]) -> bool:
        """On rank 0: whether any of these is still written once for several ranks."""
        return bool(tensors) and any(not tensors.isdisjoint(group) for group in self._all_groups.values())

    def sample(self, tensors: Sequence[SavedTensor], iteration: int) -> dict[int, int]:
        """A fingerprint for each of this rank's groups. Each iteration looks at other elements."""
        shift = zlib.crc32(str(iteration).encode())
        samples = {}
        for group, numbers in self._own_groups.items():
            samples[group] = fingerprints.sample_crc((tensors[number] for number in numbers), shift)
        return samples

    def compare_all(self, coordinator: Coordinator, tensors: Sequence[SavedTensor]) -> frozenset[NameAndPart]:
        """A step of all ranks that reads every byte of the replicas. Returns those that differ."""
        return coordinator.all_reduce(lambda: self._checksums(tensors), self._differing)

    def _checksums(self, tensors: Sequence[SavedTensor]) -> dict[int, list[int]]:
        if self._own_groups:
            devices.synchronize(devices.working_on(tensors))
        checksums = {}
        for group, numbers in self._own_groups.items():
            checksums[group] = fingerprints.full_crcs(tensors[number] for number in numbers)
        return checksums

    def _differing(self, by_rank: list[dict[int, list[int]]]) -> frozenset[NameAndPart]:
        first_by_group: dict[int, list[int]] = {}
        differing = set()
        for by_group in by_rank:
            for group, checksums in by_group.items():
                first = first_by_group.setdefault(group, checksums)
                if checksums == first:
                    continue
                for tensor, checksum, expected in zip(self._all_groups[group], checksums, first):
                    if checksum != expected:
                        differing.add(tensor)
        return frozenset(differing)


def samples_agree(by_rank: Iterable[Mapping[int, int]]) -> bool:
    """Whether the members of each group got the same from `ReplicaCheck.sample`."""
    first_by_group: dict[int, int] = {}
    for samples in by_rank:
        for group, sample in samples.items():
            if first_by_group.setdefault(group, sample) != sample:
                return False
    return True


def shared_checksums(values: Iterable[SharedValue]) -> SharedChecksums:
    """The checksums of a snapshot's `shared_values`."""
    checksums: dict[SharedKey, set[int]] = defaultdict(set)
    for key, value in values:
        checksums[key].add(content_checksum(value))
    return {key: frozenset(of_key) for key, of_key in checksums.items()}


def unequal_shared(by_rank: Sequence[SharedChecksums]) -> Iterator[tuple[SharedKey, str]]:
    """The small values that differ between ranks, each with the words for how."""
    first_ranks: dict[SharedKey, dict[frozenset[int], int]] = defaultdict(dict)  # of each version of a value
    for rank, checksums in enumerate(by_rank):
        for key, version in checksums.items():
            first_ranks[key].setdefault(version, rank)
    for key, by_version in first_ranks.items():
        if len(by_version) > 1:
            yield key, f"differs on ranks {format_list(by_version.values(), 4)}"
