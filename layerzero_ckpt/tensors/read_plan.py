"""Planning a read: from requests for shards to few, large reads of files.

A `Request` becomes `Copy`s, each from one stored region. Copies that share checksummed blocks form a
`VerifiedRange`, and ranges that are close together in a file form a `ReadJob`, which is one read.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from layerzero_ckpt.errors import CorruptCheckpoint
from layerzero_ckpt.io.sink import PAGE
from layerzero_ckpt.sharding.boxes import Box, Shape, dense_strides, flat_range, is_dense, span
from layerzero_ckpt.sharding.shards import Piece, Shard
from layerzero_ckpt.tensors.garbage import without_garbage_collection
from layerzero_ckpt.tensors.lazy import LazyTensor, StoredRegion
from layerzero_ckpt.tensors.memory import has_memory
from layerzero_ckpt.tensors.records import LARGEST_BLOCK, Record

_JOB_BYTES = 4 << 20  # a multiple of every block size
MAX_JOB_BYTES = _JOB_BYTES + 2 * LARGEST_BLOCK  # once both ends are widened to whole blocks
_MAX_GAP = 2 * PAGE  # neighbours this close are fetched in one read


class Request(NamedTuple):
    """Fill `target` with a shard of a stored tensor."""

    label: str  # the tensor's name in error messages
    stored: LazyTensor
    shard: Shard
    target: torch.Tensor  # with the shard's number of elements, of any dtype, on any device: see `can_fill`


class Copy(NamedTuple):
    """One stored region, and where in a request's target it goes."""

    record: Record
    start: int  # this and `stop` in bytes, from the start of the record
    stop: int
    region: StoredRegion
    request: Request
    target_start: int  # in elements
    target_strides: Shape


class VerifiedRange(NamedTuple):
    """Whole blocks of one record, whose checksum is checked in one call, and the copies from them."""

    record: Record
    start: int  # this and `stop` in bytes, from the start of the record
    stop: int
    copies: list[Copy]


ReadJob = list[VerifiedRange]  # neighbours in one file, in its order


@without_garbage_collection()
@torch.inference_mode()
def plan_jobs(requests: Iterable[Request]) -> list[ReadJob]:
    """Plan the reads that serve these requests. A tensor's padding needs no read, and is zeroed here.

    Raises:
        ValueError: A target does not fit its shard, or has no memory.
        CorruptCheckpoint: The stored regions do not fill a shard, or reach beyond their records.
    """
    copies: list[Copy] = []
    for request in requests:
        copies += _copies(request)
    copies.sort(key=lambda copy: (copy.record.file.path, copy.record.offset, copy.start))
    return list(_group_into_jobs(copies))


def job_bytes(job: ReadJob) -> int:
    """Return the number of bytes that a job verifies."""
    return sum(verified.stop - verified.start for verified in job)


def job_range(job: ReadJob) -> tuple[int, int]:
    """Return where in its file a job's bytes start and stop."""
    return job[0].record.offset + job[0].start, job[-1].record.offset + job[-1].stop


def can_fill(target: torch.Tensor, shard: Shard) -> bool:
    """Return whether a read can fill a target of the shard's size. A strided one must be the shard's only box."""
    if target.is_conj() or target.is_neg():
        return False
    return target.is_contiguous() or (len(shard.boxes) == 1 and shard.boxes[0].shape == target.shape)


def target_view(target: torch.Tensor, start: int, box: Box, strides: Shape) -> torch.Tensor:
    """Return a view of a request's target with the shape of `box`, from element `start` on."""
    return target.detach().as_strided(box.shape, strides, int(target.storage_offset()) + start)


def _copies(request: Request) -> Iterator[Copy]:
    label, stored, shard, target = request
    if target.numel() != shard.numel or not can_fill(target, shard):
        raise ValueError(f"{label}: the target must be contiguous, with {shard.numel} elements")
    if not has_memory(target):
        raise ValueError(f"{label}: the target's storage has been freed")
    is_contiguous = target.is_contiguous()
    for piece, dense, numel in _pieces(shard):
        target_strides = dense if is_contiguous else target.stride()
        filled = 0
        for region in stored.regions(piece.box):
            filled += region.box.numel
            record = region.extent.record
            if record is None:
                target_start = piece.start + piece.box.distance(region.box, target_strides)
                target_view(target, target_start, region.box, target_strides).zero_()
                continue
            start, stop = _byte_range(region)
            if start < 0 or stop > record.size:
                raise CorruptCheckpoint(f"{record.file}: {label} reaches beyond the record that holds it.")
            parts: Iterable[StoredRegion] = (region,)
            if stop - start > _JOB_BYTES:
                parts = _split_to_fit_jobs(region)
            for part in parts:
                if part is not region:
                    start, stop = _byte_range(part)
                target_start = piece.start
                if part.box != piece.box:
                    target_start += piece.box.distance(part.box, target_strides)
                yield Copy(record, start, stop, part, request, target_start, target_strides)
        if filled != numel:
            raise CorruptCheckpoint(f"{label}: the stored pieces do not fill the tensor exactly once.")


@functools.lru_cache(maxsize=4096)  # a model has many tensors, and few kinds of shard
def _pieces(shard: Shard) -> list[tuple[Piece, Shape, int]]:
    """Return each piece of a shard, with its dense strides and its number of elements."""
    return [(piece, dense_strides(piece.box.shape), piece.box.numel) for piece in shard.pieces()]


def _byte_range(region: StoredRegion) -> tuple[int, int]:
    """Return where in its record a region's first element starts, and where its last one ends."""
    itemsize = region.extent.dtype.itemsize
    start = region.extent.at * itemsize
    return start, start + span(region.box.shape, region.strides) * itemsize


def _split_to_fit_jobs(region: StoredRegion) -> Iterator[StoredRegion]:
    box, extent, strides = region
    job_elements = _JOB_BYTES // extent.dtype.itemsize
    if span(box.shape, strides) <= job_elements:
        yield region
    elif is_dense(box.shape, strides):
        # Cut at block boundaries, so that no block is read for two jobs.
        boundary_before_region = -(extent.at % job_elements)
        for start in range(boundary_before_region, box.numel, job_elements):
            stop = min(start + job_elements, box.numel)
            yield from map(region.within, flat_range(box, max(start, 0), stop))
    else:
        divisible_dims = [dim for dim, size in enumerate(box.shape) if size > 1]
        outermost = max(divisible_dims, key=lambda dim: strides[dim])
        size = box.shape[outermost]
        entries_that_fit = max(1, job_elements // strides[outermost])
        step = min(entries_that_fit, math.ceil(size / 2))  # at least two parts, so that the recursion ends
        for start in range(0, size, step):
            part = box.along(outermost, box.offset[outermost] + start, min(step, size - start))
            yield from _split_to_fit_jobs(region.within(part))


def _group_into_jobs(copies: list[Copy]) -> Iterator[ReadJob]:
    """Group copies, which must be in file order, into jobs."""
    job: ReadJob = []
    job_start = 0  # this and `job_stop` in bytes, from the start of the file
    job_stop = 0
    for copy in copies:
        record = copy.record
        offset = record.offset
        start, stop = record.cover(copy.start, copy.stop)
        if job:
            last = job[-1]
            in_same_file = last.record.file is record.file
            shares_a_block = in_same_file and last.record.offset == offset and start < last.stop
            size_with_copy = offset + stop - job_start
            if shares_a_block and size_with_copy <= MAX_JOB_BYTES:
                last.copies.append(copy)
                job[-1] = last._replace(stop=max(stop, last.stop))
                job_stop = max(job_stop, offset + stop)
                continue
            gap = offset + start - job_stop
            is_near = in_same_file and 0 <= gap <= _MAX_GAP
            if not is_near or size_with_copy > _JOB_BYTES:
                yield job
                job = []
        if not job:
            job_start = offset + start
        job.append(VerifiedRange(record, start, stop, [copy]))
        job_stop = offset + stop
    if job:
        yield job
