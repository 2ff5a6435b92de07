"""The one read path: from lazy tensors into real ones, with every byte verified before it is copied."""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import torch

from layerzero_ckpt.io.sink import PAGE, page_aligned
from layerzero_ckpt.sharding.boxes import is_dense
from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.tensors.lazy import LazyTensor
from layerzero_ckpt.tensors.memory import has_memory
from layerzero_ckpt.tensors.read_plan import MAX_JOB_BYTES, Copy, ReadJob, Request, job_bytes, plan_jobs, target_view

_THREADS = 6
_SLAB_BYTES = 16 << 20
_STRIP = 32  # columns of a transposing copy whose sources stay in the cache; five times as fast as all at once
_idle_buffers: deque[memoryview] = deque(maxlen=_THREADS)


def fill(requests: Iterable[Request], on_progress: Callable[[int], None] | None = None) -> int:
    """Fill each request's target, on several threads. No byte reaches a target before its checksum has passed.

    Args:
        requests: The shards to read. They are planned together, so that neighbours in a file are one read.
        on_progress: Called, on any of the threads, with the number of bytes of each finished read.

    Returns:
        The number of bytes that were read and verified.

    Raises:
        CorruptCheckpoint: A file is missing, cut short or damaged. Some targets may have been written by then.
        StorageError: A file cannot be read.
        ValueError: A target does not fit its shard, or has no memory.
    """
    requests = list(requests)
    with torch.inference_mode():
        jobs = plan_jobs(requests)
    accelerator = next((request.target.device for request in requests if request.target.device.type != "cpu"), None)
    size = sum(map(job_bytes, jobs))
    further_threads = min(len(jobs), _THREADS) - 1  # the caller's thread works too
    pending = iter(jobs)

    def work(device: torch.device | None = None) -> None:
        try:
            if device is not None:  # a new thread starts on device 0, where a copy could open a context
                torch.get_device_module(device).set_device(device)
            # The mode is each thread's own, and only in it can a tensor that was made in it be written.
            with torch.inference_mode(), scratch_buffer() as scratch:
                for job in pending:
                    _run(job, scratch)
                    if on_progress:
                        on_progress(job_bytes(job))
        finally:
            jobs.clear()  # after an error or Ctrl-C, the other threads find no next job

    with ThreadPoolExecutor(_THREADS, thread_name_prefix="layerzero-read") as pool:
        workers = []
        with suppress(RuntimeError):  # a pool takes no work while the process exits, so this thread does it all
            for _ in range(further_threads):
                workers.append(pool.submit(work, accelerator))
        work()
    for worker in workers:
        worker.result()
    return size


def read(label: str, stored: LazyTensor) -> torch.Tensor:
    """Read a whole tensor into new CPU memory. `label` names it in errors, which are those of `fill`."""
    tensor = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
    stored = stored.in_stored_shape()
    fill([Request(label, stored, Shard.whole(stored.shape), tensor)])
    return tensor


def slabs(
    label: str, stored: LazyTensor, elements: int | None = None, *, shard: Shard | None = None
) -> Iterator[torch.Tensor]:
    """Read a tensor in bounded memory. The errors are those of `fill`.

    Args:
        label: The tensor's name in error messages.
        stored: The tensor.
        elements: The most in one slab; by default 16 MiB of them.
        shard: The part of the tensor to read; by default all of it.

    Yields:
        The elements in row-major order, as flat CPU tensors. Each is overwritten by the next.
    """
    elements = elements or _SLAB_BYTES // stored.dtype.itemsize
    if shard is None:
        stored = stored.in_stored_shape()
        shard = Shard.whole(stored.shape)
    buffer = torch.empty(min(elements, shard.numel), dtype=stored.dtype, device="cpu")
    for start in range(0, shard.numel, elements):
        part = shard.narrow(start, min(start + elements, shard.numel))
        slab = buffer[: part.numel]
        fill([Request(label, stored, part, slab)])
        yield slab


def equal(label: str, first: LazyTensor, second: LazyTensor) -> bool:
    """Return whether two stored tensors have the same dtype, shape and bits. The errors are those of `fill`."""
    if first is second:
        return True
    if first.dtype != second.dtype or first.shape != second.shape:
        return False
    pairs = zip(slabs(label, first), slabs(label, second))
    return all(torch.equal(one.view(torch.uint8), other.view(torch.uint8)) for one, other in pairs)


@contextmanager
def scratch_buffer() -> Iterator[memoryview]:
    """Lend a buffer for `Location.read`. Buffers are reused, since fresh pages cost as much as the copy into them."""
    try:
        buffer = _idle_buffers.pop()
    except IndexError:
        buffer = page_aligned(MAX_JOB_BYTES + 2 * PAGE)
    try:
        yield buffer
    finally:
        _idle_buffers.append(buffer)


def as_bytes(tensor: torch.Tensor) -> memoryview:
    """Return the memory of a contiguous CPU tensor, without a copy. Any other tensor is a ValueError."""
    if not tensor.is_contiguous() or tensor.device.type != "cpu" or not has_memory(tensor):
        raise ValueError("the tensor is not one stretch of the host's memory")
    if not tensor.numel():
        return memoryview(b"")
    return np.asarray(_TensorMemory(tensor)).data


class _TensorMemory:
    """Keeps a tensor alive for NumPy's view of it. Tensor.numpy() would fix the size of its storage for good."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        read_only = False
        data = (tensor.data_ptr(), read_only)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (tensor.nbytes,), "data": data}


def _run(job: ReadJob, scratch: memoryview) -> None:
    """Read a job's bytes. For each of its ranges, verify the checksum and then make the copies."""
    for record, start, stop, copies in job:
        record.learn_block_crcs(start, stop, copies[0].request.label, scratch)
    job_start = job[0].record.offset + job[0].start
    job_stop = job[-1].record.offset + job[-1].stop
    data = job[0].record.file.read(job_start, job_stop - job_start, scratch)
    address = ctypes.addressof(ctypes.c_char.from_buffer(data))
    for record, start, stop, copies in job:
        record_start = record.offset - job_start  # in `data`; negative if the read began inside the record
        record.check(start, data[record_start + start : record_start + stop], copies[0].request.label)
        for copy in copies:
            source_address = address + record_start + copy.start
            if _is_plain(copy):
                itemsize = copy.region.extent.dtype.itemsize
                target_address = copy.request.target.data_ptr() + copy.target_start * itemsize
                ctypes.memmove(target_address, source_address, copy.stop - copy.start)
            else:
                _copy_with_torch(copy, data[record_start + copy.start : record_start + copy.stop], source_address)


def _is_plain(copy: Copy) -> bool:
    """Return whether a copy can be a plain memmove: into CPU memory, with the same dtype and layout."""
    box, extent, strides = copy.region
    target = copy.request.target
    if target.device.type != "cpu" or not target.dtype == extent.dtype == copy.request.stored.dtype:
        return False
    return is_dense(box.shape, strides) and is_dense(box.shape, copy.target_strides)


def _copy_with_torch(copy: Copy, data: memoryview, address: int) -> None:
    """Make a copy that changes the dtype, the strides or the device. `data` is the source, at `address`."""
    box, extent, strides = copy.region
    target = copy.request.target
    is_aligned = address % extent.dtype.itemsize == 0
    if not is_aligned:
        data = memoryview(bytearray(data))
    source = torch.frombuffer(data, dtype=extent.dtype).as_strided(box.shape, strides)
    cast_dtype = copy.request.stored.dtype
    if cast_dtype not in (extent.dtype, target.dtype):  # the rounding of a `LazyTensor.cast` on the way
        source = source.to(cast_dtype)
    view = target_view(target, copy.target_start, box, copy.target_strides)
    is_transposing = bool(box.shape) and source.stride(-1) > 1 and box.numel > _STRIP * box.shape[-1]
    if is_transposing and target.device.type == "cpu":
        for view_strip, source_strip in zip(view.split(_STRIP, -1), source.split(_STRIP, -1)):
            view_strip.copy_(source_strip)
    else:
        view.copy_(source)
