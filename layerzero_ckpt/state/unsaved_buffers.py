"""Non-persistent buffers. A model computes them itself, so a load only makes sure that it has done so."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from layerzero_ckpt.formats.caveats import BufferSample
from layerzero_ckpt.serialization.values import is_dense
from layerzero_ckpt.state.local_tensor import LocalModelState
from layerzero_ckpt.tensors.memory import has_memory
from optim_state import torch_private

_MOST_VALUES = 4096  # of one buffer in a save
_PARTS = 16
_LARGEST_TERM = 1e6  # a mask of the lowest float would make each sum infinite
_RELATIVE_TOLERANCE = 0.01  # the same formula in bf16, or on another device
_ABSOLUTE_TOLERANCE = 1e-6
_FORMAT_2_VALUES = 8

# By module and attribute, the first values that were seen. None once the buffer has had others.
_first_seen: weakref.WeakKeyDictionary[nn.Module, dict[str, BufferRecord | None]] = weakref.WeakKeyDictionary()


class BufferRecord(NamedTuple):
    """What a save keeps of one buffer. The names of the fields are keys in a rank file.

    Attributes:
        step: The distance between two of `values` in the flattened buffer. With 1, those are all.
        sums: If `values` are not all: the sum of the magnitudes in each of some equal parts.
        varies: Whether the run has changed it, as a counter or a cache.
    """

    shape: tuple[int, ...]
    values: torch.Tensor
    step: int = 1
    sums: torch.Tensor | None = None
    varies: bool = False

    @classmethod
    def of(cls, buffer: torch.Tensor, step: int | None = None) -> BufferRecord:
        """Describe a live buffer."""
        flat = buffer.detach().reshape(-1)
        if step is None:
            if len(flat) <= _MOST_VALUES:
                step = 1
            else:
                step = len(flat) // _MOST_VALUES * _PARTS + 1
        sums = None
        if step != 1:
            sums = torch.stack([_magnitude(part) for part in flat.chunk(_PARTS)]).cpu()
        values = flat[::step].to("cpu", copy=True, memory_format=torch.contiguous_format)
        return cls(tuple(buffer.shape), values, step, sums)

    @classmethod
    def of_sample(cls, sample: BufferSample) -> BufferRecord:
        """Describe a buffer by the few values that an older manifest has of it."""
        step = torch.Size(sample.shape).numel() // _FORMAT_2_VALUES + 1
        return cls(sample.shape, torch.tensor(sample.values, dtype=torch.float64, device="cpu"), step)

    def differs_from(self, other: BufferRecord) -> bool:
        """Return whether two records of one shape and step differ by more than rounding."""
        if not _are_close(self.values, other.values):
            return True
        return self.sums is not None and other.sums is not None and not _are_close(self.sums, other.sums)


def is_readable(buffer: torch.Tensor) -> bool:
    """Return whether a buffer has values that can be compared."""
    return is_dense(buffer) and buffer.numel() > 0 and has_memory(buffer)


def observe(chunks: Iterable[nn.Module]) -> dict[int, BufferRecord]:
    """Describe each non-persistent buffer, by its `id`. From call to call, this learns which ones vary."""
    records: dict[int, BufferRecord] = {}
    for chunk in chunks:
        for module in chunk.modules():
            for attribute in torch_private.non_persistent_buffer_names(module):
                buffer = torch_private.own_buffers(module).get(attribute)
                if buffer is not None and is_readable(buffer):
                    record = records.get(id(buffer)) or BufferRecord.of(buffer)
                    records[id(buffer)] = record._replace(varies=_has_varied(module, attribute, record))
    return records


def stored_form(chunks: Iterable[nn.Module], model: LocalModelState) -> dict[str, dict[str, Any]] | None:
    """Return what a rank file is to keep of the model's non-persistent buffers, or None if it has none."""
    if not model.unsaved_buffers:
        return None
    records = observe(chunks)
    named = {name: records.get(id(buffer)) for name, buffer in model.unsaved_buffers.items()}
    return {name: record._asdict() for name, record in named.items() if record}


def from_stored_form(stored: Mapping[str, Mapping[str, Any]]) -> dict[str, BufferRecord]:
    """Undo `stored_form`."""
    return {name: BufferRecord(**fields) for name, fields in stored.items()}


def _has_varied(module: nn.Module, attribute: str, record: BufferRecord) -> bool:
    seen = _first_seen.setdefault(module, {})
    first = seen.setdefault(attribute, record)
    if first is not None and (first.shape != record.shape or first.differs_from(record)):
        seen[attribute] = None
    return seen[attribute] is None


def _magnitude(part: torch.Tensor) -> torch.Tensor:
    magnitudes = part.abs() if part.is_complex() else part.float().abs()
    return magnitudes.nan_to_num(_LARGEST_TERM).clamp(max=_LARGEST_TERM).sum()


def _are_close(one: torch.Tensor, other: torch.Tensor) -> bool:
    if not any(each.is_floating_point() or each.is_complex() for each in (one, other)):
        return torch.equal(one.long(), other.long())
    return torch.allclose(_bounded(one), _bounded(other), rtol=_RELATIVE_TOLERANCE, atol=_ABSOLUTE_TOLERANCE)


def _bounded(values: torch.Tensor) -> torch.Tensor:
    """Return the values as real numbers, in which the masks of all dtypes look alike."""
    real = torch.view_as_real(values) if values.is_complex() else values
    lowest = torch.finfo(torch.float16).min
    return real.double().nan_to_num().clamp(min=lowest)
