"""The frozen weights that a save leaves to a base: their digests, and those that must be saved after all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import NamedTuple

import torch

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.formats.caveats import LeftOut, digest_of
from layerzero_ckpt.messages import format_list, log
from layerzero_ckpt.sharding.boxes import Shape
from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.state.local_tensor import LocalTensor
from layerzero_ckpt.tensors import devices, fingerprints
from layerzero_ckpt.tensors.dtypes import dtype_name

_NOT_ONE_VALUE = "the ranks' copies differed"  # in place of a digest: no base can match it

# All ranks must call this. Of these frozen tensors, it gives those whose values a resume can get from elsewhere.
FindSupplied = Callable[[Mapping[str, LeftOut]], Set[str]]


class _ShardChecksum(NamedTuple):
    """What one rank tells rank 0 of one tensor."""

    name: str
    aliases: tuple[str, ...]
    dtype: str
    shape: Shape
    shard: Shard
    crc: int
    has_changed: bool


class FrozenWeights:
    """A run's frozen weights. Their digests are made once, and again when a fingerprint shows a change.

    Attributes:
        left_out: What the manifest records of each tensor that the last save left out, by name.
        saved: The names of those that no resume could get from elsewhere. They are saved from then on.
    """

    def __init__(self) -> None:
        self.left_out: dict[str, LeftOut] = {}
        self.saved: frozenset[str] = frozenset()
        self._signatures: dict[str, Hashable] = {}  # of this rank's tensors, as they were last known to be supplied
        self._digested: frozenset[str] = frozenset()  # this rank's names in `left_out`

    def note_values(self, tensors: Sequence[LocalTensor]) -> None:
        """Remember the values that these tensors have right after a load, to tell at the first save if they changed."""
        self._signatures = _signatures(tensors)

    def are_stale(self, tensors: Sequence[LocalTensor]) -> bool:
        """Return whether this rank's frozen tensors, or their values, have changed since `refresh`."""
        signatures = _signatures(tensors)
        if signatures.keys() != self._digested:
            return True
        return any(self._signatures[name] != signature for name, signature in signatures.items())

    def refresh(
        self,
        coordinator: Coordinator,
        tensors: Sequence[LocalTensor],
        dtypes: Mapping[str, torch.dtype],
        find_supplied: FindSupplied | None,
    ) -> bool:
        """Read every byte of the tensors that a snapshot leaves out, and record their digests.

        All ranks must call this.

        Args:
            coordinator: The ranks that save together.
            tensors: This rank's.
            dtypes: For some of them, the dtype to take the digest in.
            find_supplied: None takes the first values that are seen to be the ones that a resume has again.

        Returns:
            Whether `saved` has grown, so that the snapshot must be taken again.
        """
        signatures = coordinator.run_on_all(lambda: _signatures(tensors))

        def read() -> list[_ShardChecksum]:
            casts = [(tensor, dtypes.get(tensor.name, tensor.data.dtype)) for tensor in tensors]
            crcs = fingerprints.full_crcs(tensor.data.detach().to(dtype) for tensor, dtype in casts)
            checksums = []
            for (tensor, dtype), crc in zip(casts, crcs):
                signature = signatures[tensor.name]
                has_changed = self._signatures.get(tensor.name, signature) != signature
                checksums.append(_checksum(tensor, dtype, crc, has_changed))
            return checksums

        records, changed = coordinator.all_reduce(read, _merge)
        lacking = set(changed)
        if find_supplied:
            unproven = {name: record for name, record in records.items() if self.left_out.get(name) != record}
            lacking = unproven.keys() - find_supplied(unproven)
        lacking.update(name for name, record in records.items() if record.digest == _NOT_ONE_VALUE)
        if lacking and coordinator.is_rank_0:
            names = format_list(sorted(lacking))
            log.info("These frozen tensors are saved too, since no base has their values: %s.", names)

        self.saved |= lacking
        self.left_out = {name: record for name, record in records.items() if name not in lacking}
        self._digested = frozenset(signatures.keys() - lacking)
        self._signatures.update(signatures)
        return bool(lacking)


def _merge(by_rank: list[list[_ShardChecksum]]) -> tuple[dict[str, LeftOut], set[str]]:
    """Return the record of each tensor, and the names of those that have changed on some rank."""
    by_name = defaultdict(list)
    changed = set()
    for checksums in by_rank:
        for checksum in checksums:
            by_name[checksum.name].append(checksum)
            if checksum.has_changed:
                changed.add(checksum.name)
    return {name: _record(checksums) for name, checksums in by_name.items()}, changed


def _checksum(tensor: LocalTensor, dtype: torch.dtype, crc: int, has_changed: bool) -> _ShardChecksum:
    aliases = tuple(tensor.aliases)
    return _ShardChecksum(tensor.name, aliases, dtype_name(dtype), tensor.spec.shape, tensor.shard, crc, has_changed)


def _record(checksums: Sequence[_ShardChecksum]) -> LeftOut:
    """Return the manifest's record of one tensor, from all ranks' shards of it."""
    first = checksums[0]
    crc_by_shard: dict[Shard, int] = {}
    is_one_value = True
    for checksum in checksums:
        has_same_form = (checksum.dtype, checksum.shape) == (first.dtype, first.shape)
        if has_same_form and checksum.shard.numel:
            crc_by_shard.setdefault(checksum.shard, checksum.crc)
        if not has_same_form or crc_by_shard.get(checksum.shard, checksum.crc) != checksum.crc:
            is_one_value = False
    if is_one_value:
        digest = digest_of(crc_by_shard.values())
    else:
        digest = _NOT_ONE_VALUE
    return LeftOut(first.dtype, first.shape, tuple(crc_by_shard), digest, first.aliases)


def _signatures(tensors: Sequence[LocalTensor]) -> dict[str, Hashable]:
    if not tensors:
        return {}
    devices.synchronize(devices.working_on(tensor.data for tensor in tensors))
    found = fingerprints.fingerprints(tensor.data for tensor in tensors)
    return {tensor.name: (tensor.shard, tensor.data.dtype, each) for tensor, each in zip(tensors, found)}
