"""The search for NaN and infinity in a save's tensors, while their bytes pass on the way to the file."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from layerzero_ckpt.formats.caveats import NonFinite
from layerzero_ckpt.save.schema import NameAndPart, SchemaEntry
from layerzero_ckpt.sharding.index import EMA, MODEL

_SLICE_BYTES = 512 << 10  # stays in the processor's cache for the checksum and the copy that follow
_SMALL_BYTES = 32 << 10  # smaller tensors are searched many at a time: a call costs more than their bytes
_MOST_EXAMPLES = 8


class _Bits(NamedTuple):
    """How a type of float looks as an integer. NumPy has no bfloat16, and is fastest on integers."""

    signed: type[np.signedinteger]
    unsigned: type[np.unsignedinteger]
    lowest_bad: int  # without the sign; all from here up are infinite or NaN
    has_infinity: bool = True  # whether `lowest_bad` itself is infinity

    @property
    def sign(self) -> int:
        return int(np.iinfo(self.signed).max) + 1


_FLOAT32 = _Bits(np.int32, np.uint32, 0x7F80_0000)
_FLOAT64 = _Bits(np.int64, np.uint64, 0x7FF0 << 48)
_BITS = {
    torch.float64: _FLOAT64,
    torch.complex128: _FLOAT64,
    torch.float32: _FLOAT32,
    torch.complex64: _FLOAT32,
    torch.float16: _Bits(np.int16, np.uint16, 0x7C00),
    torch.bfloat16: _Bits(np.int16, np.uint16, 0x7F80),
    torch.float8_e5m2: _Bits(np.int8, np.uint8, 0x7C),
    torch.float8_e4m3fn: _Bits(np.int8, np.uint8, 0x7F, has_infinity=False),
}


class Found(enum.IntEnum):
    """The worst value in a tensor."""

    NOTHING = 0
    MINUS_INFINITY = 1
    PLUS_INFINITY = 2
    NAN = 3


class Search:
    """One rank's search, in one save."""

    def __init__(self, entries: Sequence[SchemaEntry]) -> None:
        self._entries = entries
        self._found: dict[int, Found] = {}  # by the entry's number
        self._batches: dict[_Bits, list[tuple[int, bytes]]] = {bits: [] for bits in _BITS.values()}
        self._batched_bytes = 0

    def passing(self, number: int, chunks: Iterable[memoryview]) -> Iterator[memoryview]:
        """Yield the bytes of this entry as they are, and search them."""
        bits = _BITS.get(self._entries[number].dtype)
        for chunk in chunks:
            if bits is None:
                yield chunk
            elif len(chunk) < _SMALL_BYTES:
                self._batches[bits].append((number, bytes(chunk)))
                self._batched_bytes += len(chunk)
                if self._batched_bytes > _SLICE_BYTES:
                    self._search_batches()
                yield chunk
            else:
                for start in range(0, len(chunk), _SLICE_BYTES):
                    piece = chunk[start : start + _SLICE_BYTES]
                    self._search(number, piece, bits)
                    yield piece

    def result(self) -> dict[NameAndPart, Found]:
        """The tensors that are not finite, but for infinities in those that no optimizer changes."""
        self._search_batches()
        found_by_tensor = {}
        for number, found in sorted(self._found.items()):
            owner, part, _, _ = self._entries[number]
            is_fixed = part in (MODEL, EMA) and not owner.is_trainable
            if found is Found.NAN or not is_fixed:
                found_by_tensor[owner.name, part or "optimizer state"] = found
        return found_by_tensor

    def _search(self, number: int, data: bytes | memoryview, bits: _Bits) -> None:
        known = self._found.get(number, Found.NOTHING)
        found = known if known is Found.NAN else _worst_in(data, bits)
        if found > known:
            self._found[number] = found

    def _search_batches(self) -> None:
        for bits, batch in self._batches.items():
            if batch and _worst_in(b"".join([data for _, data in batch]), bits):
                for number, data in batch:
                    self._search(number, data, bits)
            batch.clear()
        self._batched_bytes = 0


def _worst_in(data: bytes | memoryview, bits: _Bits) -> Found:
    """As signed integers, the largest is the worst positive float. As unsigned ones, it is the worst negative."""
    positive = int(np.maximum.reduce(np.frombuffer(data, bits.signed), initial=0))
    negative = int(np.maximum.reduce(np.frombuffer(data, bits.unsigned), initial=0)) - bits.sign
    worst = max(positive, negative)
    if worst < bits.lowest_bad:
        return Found.NOTHING
    if worst > bits.lowest_bad or not bits.has_infinity:
        return Found.NAN
    return Found.PLUS_INFINITY if positive == worst else Found.MINUS_INFINITY


class Verdict:
    """On rank 0: tells a diverged run from trained tensors that are masked with minus infinity from the start."""

    def __init__(self) -> None:
        self._masked: set[str] | None = None

    def judge(self, found_by_rank: Iterable[dict[NameAndPart, Found]]) -> NonFinite:
        """What the manifest is to say of the ranks' results."""
        worst: dict[NameAndPart, Found] = {}
        for found_by_tensor in found_by_rank:
            for tensor, found in found_by_tensor.items():
                worst[tensor] = max(found, worst.get(tensor, Found.NOTHING))
        like_masks = {(name, part) for name, part in worst if part in (MODEL, EMA)}
        like_masks = {tensor for tensor in like_masks if worst[tensor] is Found.MINUS_INFINITY}
        if self._masked is None:
            self._masked = {name for name, _ in like_masks}
        by_design = {(name, part) for name, part in like_masks if name in self._masked}
        labels = [f"{name} ({part})" for name, part in worst if (name, part) not in by_design]
        return NonFinite(len(labels), tuple(labels[:_MOST_EXAMPLES]))
