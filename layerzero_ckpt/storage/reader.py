"""The one read path: stored stretches, verified, into tensors."""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ..errors import CorruptCheckpoint
from ..layout.boxes import Box, Shape, dense_strides, flat_range, is_dense, span
from ..layout.shards import Shard
from .records import LARGEST_BLOCK, Record
from .sink import PAGE, page_aligned
from .stored import Stored, Stretch

_JOB = 4 << 20  # a multiple of every block size
_SCRATCH = _JOB + 2 * LARGEST_BLOCK
_GAP = 2 * PAGE  # neighbours this close are fetched in one request
_WORKERS = 6
_SLAB = 16 << 20
_spare: deque[memoryview] = deque(maxlen=_WORKERS)


class Request(NamedTuple):
    """Fill `target`, contiguous and of any dtype or device, with a shard of a stored tensor."""

    label: str
    stored: Stored
    shard: Shard
    target: torch.Tensor


class _Copy(NamedTuple):
    record: Record
    start: int  # bytes in the record
    stop: int
    stretch: Stretch
    request: Request
    at: int  # elements in the target
    strides: Shape


class _Range(NamedTuple):
    """Bytes of one record that are verified together."""

    start: int
    stop: int
    copies: list[_Copy]


def fill(requests: Iterable[Request], on_progress: Callable[[int], None] | None = None) -> int:
    """No byte reaches a target before its checksum has passed. Returns the bytes read."""
    jobs = list(_jobs([copy for request in requests for copy in _copies(request)]))
    pending = iter(jobs)
    errors: list[BaseException] = []

    def work() -> None:
        try:
            with scratch_buffer() as scratch:
                for job in pending:
                    if errors:
                        break
                    _run(job, scratch)
                    if on_progress:
                        on_progress(sum(part.stop - part.start for part in job))
        except BaseException as error:
            errors.append(error)

    helpers = [threading.Thread(target=work, name="layerzero-read") for _ in jobs[1:_WORKERS]]
    for thread in helpers:
        thread.start()
    work()
    for thread in helpers:
        thread.join()
    if errors:
        raise errors[0]
    return sum(part.stop - part.start for job in jobs for part in job)


@contextmanager
def scratch_buffer() -> Iterator[memoryview]:
    """A buffer for `Location.read`. They are reused, since fresh pages cost as much as the copy into them."""
    try:
        buffer = _spare.pop()
    except IndexError:
        buffer = page_aligned(_SCRATCH + 2 * PAGE)
    try:
        yield buffer
    finally:
        _spare.append(buffer)


def read(label: str, stored: Stored) -> torch.Tensor:
    tensor = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
    fill([Request(label, stored, Shard.whole(stored.shape), tensor)])
    return tensor


def slabs(label: str, stored: Stored, elements: int | None = None) -> Iterator[torch.Tensor]:
    """The tensor in row-major order as flat slabs of bounded size. Each is valid until the next is taken."""
    elements = elements or _SLAB // stored.dtype.itemsize
    buffer = torch.empty(min(elements, stored.numel), dtype=stored.dtype, device="cpu")
    whole = Shard.whole(stored.shape)
    for start in range(0, stored.numel, elements):
        shard = whole.narrow(start, min(start + elements, stored.numel))
        fill([Request(label, stored, shard, buffer[: shard.numel])])
        yield buffer[: shard.numel]


def as_bytes(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    flat = tensor.detach().as_strided((tensor.numel(),), (1,))
    return memoryview(flat.view(torch.uint8).numpy())  # type: ignore[arg-type]


def equal(label: str, first: Stored, second: Stored) -> bool:
    """Whether two stored tensors have the same bits."""
    if first is second or (first.dtype, first.shape) != (second.dtype, second.shape):
        return first is second
    pairs = zip(slabs(label, first), slabs(label, second))
    return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs)


def _copies(request: Request) -> Iterator[_Copy]:
    if request.target.numel() != request.shard.numel or not request.target.is_contiguous():
        raise ValueError(f"{request.label}: the target must be contiguous, with {request.shard.numel} elements")
    for piece in request.shard.pieces():
        strides, filled = dense_strides(piece.box.shape), 0
        for stretch in request.stored.stretches(piece.box):
            filled += stretch.box.numel
            record, at, dtype = stretch.extent
            if record is None:
                _view(request.target, piece.at + piece.box.distance(stretch.box, strides), stretch.box, strides).zero_()
                continue
            if at < 0 or (at + span(stretch.box.shape, stretch.strides)) * dtype.itemsize > record.size:
                raise CorruptCheckpoint(f"{record.file}: {request.label} reaches beyond the record that holds it.")
            for part in _bounded(stretch):
                start = part.extent.at * dtype.itemsize
                stop = start + span(part.box.shape, part.strides) * dtype.itemsize
                yield _Copy(
                    record, start, stop, part, request, piece.at + piece.box.distance(part.box, strides), strides
                )
        if filled != piece.box.numel:
            raise CorruptCheckpoint(f"{request.label}: the stored pieces do not fill the tensor exactly once.")


def _bounded(stretch: Stretch) -> Iterator[Stretch]:
    """Parts that span at most one job each."""
    box, (_, at, dtype), strides = stretch
    most = _JOB // dtype.itemsize
    if span(box.shape, strides) <= most:
        yield stretch
    elif is_dense(box.shape, strides):
        # Cut at block boundaries, so that no block is read for two jobs.
        for start in range(-(at % most), box.numel, most):
            yield from map(stretch.within, flat_range(box, max(start, 0), min(start + most, box.numel)))
    else:
        dim = max(range(len(strides)), key=lambda d: strides[d] if box.shape[d] > 1 else -1)
        step = min(max(1, most // strides[dim]), -(-box.shape[dim] // 2))
        for start in range(0, box.shape[dim], step):
            part = box.along(dim, box.offset[dim] + start, min(step, box.shape[dim] - start))
            yield from _bounded(stretch.within(part))


def _jobs(copies: list[_Copy]) -> Iterator[list[_Range]]:
    """Copies in file order, grouped into single requests."""
    copies.sort(key=lambda copy: (copy.record.file.path, copy.record.offset, copy.start))
    job: list[_Range] = []
    first = end = 0
    for copy in copies:
        record = copy.record
        start, stop = record.cover(copy.start, copy.stop)
        if job:
            last = job[-1].copies[0].record
            same = last.file is record.file and last.offset == record.offset
            if same and start < job[-1].stop and record.offset + stop - first <= _SCRATCH:
                job[-1].copies.append(copy)
                job[-1] = job[-1]._replace(stop=max(stop, job[-1].stop))
                end = max(end, record.offset + stop)
                continue
            near = last.file is record.file and 0 <= record.offset + start - end <= _GAP
            if not near or record.offset + stop - first > _JOB:
                yield job
                job = []
        if not job:
            first = record.offset + start
        job.append(_Range(start, stop, [copy]))
        end = record.offset + stop
    if job:
        yield job


def _run(job: list[_Range], scratch: memoryview) -> None:
    for start, stop, copies in job:
        copies[0].record.prepare(start, stop, copies[0].request.label, scratch)
    first = job[0].copies[0].record.offset + job[0].start
    last = job[-1].copies[0].record
    data = last.file.read(first, last.offset + job[-1].stop - first, scratch)
    address = ctypes.addressof(ctypes.c_char.from_buffer(data))
    for start, stop, copies in job:
        record = copies[0].record
        base = record.offset - first
        record.check(start, data[base + start : base + stop], copies[0].request.label)
        for copy in copies:
            (box, extent, strides), target = copy.stretch, copy.request.target
            plain = target.device.type == "cpu" and target.dtype == extent.dtype == copy.request.stored.dtype
            if plain and is_dense(box.shape, strides) and is_dense(box.shape, copy.strides):
                size = copy.stop - copy.start
                ctypes.memmove(target.data_ptr() + copy.at * extent.dtype.itemsize, address + base + copy.start, size)
                continue
            raw = data[base + copy.start : base + copy.stop]
            if (address + base + copy.start) % extent.dtype.itemsize:
                raw = memoryview(bytearray(raw))
            source = torch.frombuffer(raw, dtype=extent.dtype).as_strided(box.shape, strides)
            if extent.dtype != copy.request.stored.dtype != target.dtype:
                source = source.to(copy.request.stored.dtype)
            _view(target, copy.at, box, copy.strides).copy_(source)


def _view(target: torch.Tensor, at: int, box: Box, strides: Shape) -> torch.Tensor:
    return target.detach().as_strided(box.shape, strides, int(target.storage_offset()) + at)
