"""The digests of the tensors that a save leaves to a base. `load.base_check` compares them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

from layerzero_ckpt.adapters.local_tensor import LocalTensor
from layerzero_ckpt.formats.caveats import LeftOut, digest_of
from layerzero_ckpt.messages import format_list, log
from layerzero_ckpt.runtime import devices, fingerprints
from layerzero_ckpt.runtime.coordinator import Coordinator
from layerzero_ckpt.sharding.boxes import Shape
from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.tensors.dtypes import dtype_name

_NOT_ONE_VALUE = "the ranks' copies differed"  # in place of a digest: no base can match it


class _ShardChecksum(NamedTuple):
    """What one rank tells rank 0 of one tensor."""

    name: str
    aliases: tuple[str, ...]
    dtype: str
    shape: Shape
    shard: Shard
    crc: int


class Digests:
    """A run's digests. They are made once, and again when a fingerprint shows that a frozen tensor has changed.

    Attributes:
        left_out: On rank 0: what the manifest records of each tensor, by name.
    """

    def __init__(self) -> None:
        self.left_out: dict[str, LeftOut] = {}
        self._signature = _signature([])

    def are_stale(self, tensors: Sequence[LocalTensor]) -> bool:
        """Whether this rank's frozen tensors are other ones than at `refresh`, or have been written to."""
        return _signature(tensors) != self._signature

    def refresh(
        self, coordinator: Coordinator, tensors: Sequence[LocalTensor], dtypes: Mapping[str, torch.dtype]
    ) -> None:
        """A step of all ranks, which reads every byte of these tensors. One that is in `dtypes` is cast first."""
        signature = self._signature

        def read() -> list[_ShardChecksum]:
            nonlocal signature
            devices.synchronize(devices.working_on(tensor.data for tensor in tensors))
            signature = _signature(tensors)
            casts = [(tensor, dtypes.get(tensor.name, tensor.data.dtype)) for tensor in tensors]
            crcs = fingerprints.full_crcs(tensor.data.detach().to(dtype) for tensor, dtype in casts)
            return [_checksum(tensor, dtype, crc) for (tensor, dtype), crc in zip(casts, crcs)]

        coordinator.all_reduce(read, self._merge)
        self._signature = signature

    def _merge(self, by_rank: list[list[_ShardChecksum]]) -> None:
        by_name = defaultdict(list)
        for checksums in by_rank:
            for checksum in checksums:
                by_name[checksum.name].append(checksum)
        earlier = self.left_out
        self.left_out = {name: _record(checksums) for name, checksums in by_name.items()}
        changed = [name for name in earlier if name in by_name and earlier[name].digest != self.left_out[name].digest]
        if changed:
            log.warning(
                "Frozen tensors, which are not saved, have changed since the last save: %s.", format_list(changed)
            )


def _checksum(tensor: LocalTensor, dtype: torch.dtype, crc: int) -> _ShardChecksum:
    return _ShardChecksum(tensor.name, tuple(tensor.aliases), dtype_name(dtype), tensor.spec.shape, tensor.shard, crc)


def _record(checksums: Sequence[_ShardChecksum]) -> LeftOut:
    """The manifest's record of one tensor, from all ranks' shards of it."""
    first = checksums[0]
    crc_by_shard: dict[Shard, int] = {}
    is_one_value = True
    for checksum in checksums:
        has_same_form = (checksum.dtype, checksum.shape) == (first.dtype, first.shape)
        if has_same_form and checksum.shard.numel:
            crc_by_shard.setdefault(checksum.shard, checksum.crc)
        if not has_same_form or crc_by_shard.get(checksum.shard, checksum.crc) != checksum.crc:
            is_one_value = False
    digest = digest_of(crc_by_shard.values()) if is_one_value else _NOT_ONE_VALUE
    return LeftOut(first.dtype, first.shape, tuple(crc_by_shard), digest, first.aliases)


def _signature(tensors: Sequence[LocalTensor]) -> Hashable:
    forms = tuple((tensor.name, tensor.shard, tensor.data.dtype) for tensor in tensors)
    return forms, tuple(fingerprints.fingerprints(tensor.data for tensor in tensors))
