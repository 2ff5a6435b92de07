"""The search for NaN and infinity in a save's tensors, while their bytes pass on the way to the file."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from layerzero_ckpt.engine.save.schema import NameAndPart, SchemaEntry
from layerzero_ckpt.errors import CheckpointError
from layerzero_ckpt.formats.caveats import NonFinite
from layerzero_ckpt.formats.native.reader import open_native
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.sharding.index import EMA, MODEL
from layerzero_ckpt.tensors import devices, reader

_SMALL_BYTES = 32 << 10  # smaller tensors are searched many at a time: a call costs more than their bytes
_BATCH_BYTES = 256 << 10  # stays in the processor's cache
_MOST_EXAMPLES = 8


class _Bits(NamedTuple):
    """How a type of float looks as an integer. NumPy has no bfloat16, and is fastest on integers."""

    signed: type[np.signedinteger]
    unsigned: type[np.unsignedinteger]
    lowest_bad: int  # without the sign; all from here up are infinite or NaN
    has_infinity: bool = True  # whether `lowest_bad` itself is infinity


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


def device_saturates() -> bool:
    """Tell whether this process's NPU turns an overflow into the largest finite number, as those before the 910B do."""
    utilities = sys.modules.get("torch_npu.npu.utils")
    return utilities is not None and devices.in_use() == "npu" and not utilities.is_support_inf_nan()


class _Batch:
    """Small tensors of one type, end to end."""

    def __init__(self, bits: _Bits) -> None:
        self.bits = bits
        self.data = bytearray()
        self.numbers: list[int] = []  # of the entries
        self.ends: list[int] = []  # in `data`


class Search:
    """One rank's search, in one save."""

    def __init__(self, entries: Sequence[SchemaEntry]) -> None:
        self._entries = entries
        self._found: dict[int, Found] = {}  # by the entry's number
        self._batches = {dtype: _Batch(bits) for dtype, bits in _BITS.items()}

    def add(self, number: int, chunk: memoryview) -> None:
        """Search some bytes of this entry. They may change after the call."""
        batch = self._batches.get(self._entries[number].dtype)
        if batch is None:
            return
        if len(chunk) >= _SMALL_BYTES:
            self._search(number, chunk, batch.bits)
            return
        batch.data += chunk
        batch.numbers.append(number)
        batch.ends.append(len(batch.data))
        if batch.ends[-1] > _BATCH_BYTES:
            self._search_batch(batch)

    def result(self) -> dict[NameAndPart, Found]:
        """Return the tensors that are not finite. Infinities in weights that no optimizer changes do not count."""
        for batch in self._batches.values():
            self._search_batch(batch)
        found_by_tensor = {}
        for number, found in sorted(self._found.items()):
            owner, part, _, _ = self._entries[number]
            is_fixed = part in (MODEL, EMA) and not owner.is_trainable
            if found is Found.NAN or not is_fixed:
                found_by_tensor[owner.name, part or "optimizer state"] = found
        return found_by_tensor

    def _search(self, number: int, data: bytearray | memoryview, bits: _Bits) -> None:
        known = self._found.get(number, Found.NOTHING)
        found = known if known is Found.NAN else _worst_in(data, bits)
        if found > known:
            self._found[number] = found

    def _search_batch(self, batch: _Batch) -> None:
        if batch.data and _worst_in(batch.data, batch.bits):
            for number, start, end in zip(batch.numbers, [0, *batch.ends], batch.ends):
                self._search(number, batch.data[start:end], batch.bits)
        batch.data.clear()
        batch.numbers.clear()
        batch.ends.clear()


def _worst_in(data: bytearray | memoryview, bits: _Bits) -> Found:
    """Return the worst value in these floats.

    Read as signed integers, the largest is the worst positive float. Read as unsigned, it is the worst negative one.
    """
    if not data:
        return Found.NOTHING
    positive = _largest(np.frombuffer(data, bits.signed))
    unsigned = np.frombuffer(data, bits.unsigned)
    sign_bit = 1 << (8 * unsigned.itemsize - 1)
    negative = _largest(unsigned) - sign_bit
    worst = max(positive, negative)
    if worst < bits.lowest_bad:
        return Found.NOTHING
    if worst > bits.lowest_bad or not bits.has_infinity:
        return Found.NAN
    if positive == worst:
        return Found.PLUS_INFINITY
    return Found.MINUS_INFINITY


def _largest(values: np.ndarray) -> int:
    return int(values[values.argmax()])  # faster than `max`, by enough to show in the time of a save


class DivergenceCheck:
    """Rank 0's check that tells a diverged run from weights that are masked with minus infinity by design."""

    def __init__(self) -> None:
        self._masked: set[str] | None = None

    def conclude(
        self, found_by_rank: Iterable[dict[NameAndPart, Found]], find_parent: Callable[[], Location | None]
    ) -> NonFinite:
        """Return what the manifest says of the ranks' results. `find_parent` gives the save before this one."""
        worst: dict[NameAndPart, Found] = {}
        for found_by_tensor in found_by_rank:
            for tensor, found in found_by_tensor.items():
                worst[tensor] = max(found, worst.get(tensor, Found.NOTHING))
        like_masks = {(name, part) for name, part in worst if part in (MODEL, EMA)}
        like_masks = {tensor for tensor in like_masks if worst[tensor] is Found.MINUS_INFINITY}
        if self._masked is None:
            self._masked = {name for name, _ in like_masks}
            if self._masked and (parent := find_parent()):
                self._masked = _masked_before(parent, self._masked)
        by_design = {(name, part) for name, part in like_masks if name in self._masked}
        labels = [f"{name} ({part})" for name, part in worst if (name, part) not in by_design]
        return NonFinite(len(labels), tuple(labels[:_MOST_EXAMPLES]))


def _masked_before(folder: Location, names: set[str]) -> set[str]:
    """Return those of `names` that were masks in the earlier save in `folder` too, or that it lacks."""
    masked = set()
    try:
        earlier = open_native(folder)
        for name in names:
            stored = earlier.tensors[MODEL].get(name)
            if f"{name} ({MODEL})" in earlier.caveats.non_finite.examples:
                continue
            if stored is None or not all(slab.isfinite().all() for slab in reader.slabs(name, stored)):
                masked.add(name)
    except CheckpointError:  # as when its files are on other nodes' disks
        return names
    return masked
