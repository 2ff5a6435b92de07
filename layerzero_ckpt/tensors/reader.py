"""The one read path: from lazy tensors into real ones, with every byte verified before it is copied."""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import torch

from layerzero_ckpt import threads
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.io.sink import PAGE, page_aligned
from layerzero_ckpt.sharding.boxes import is_dense
from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.tensors.lazy import LazyTensor
from layerzero_ckpt.tensors.read_plan import (
    MAX_JOB_BYTES,
    Copy,
    ReadJob,
    Request,
    job_bytes,
    job_range,
    plan_jobs,
    target_view,
)
from layerzero_ckpt.tensors.records import ByteSource
from layerzero_ckpt.tensors.uploads import Uploader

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
    return run_jobs(plan_jobs(requests), on_progress)


def run_jobs(
    jobs: Sequence[ReadJob], on_progress: Callable[[int], None] | None = None, shared: Container[int] = ()
) -> int:
    """Do the reads that `plan_jobs` has planned. The result and the errors are those of `fill`.

    Args:
        jobs: The reads.
        on_progress: As for `fill`.
        shared: The numbers of the jobs whose bytes other processes read too. They go through the page cache.
    """
    numbered = list(enumerate(jobs))
    pending = iter(numbered)

    def work() -> None:
        try:
            with Worker() as worker:
                for number, job in pending:
                    worker.deliver(job, worker.fetch(job, is_shared=number in shared))
                    if on_progress:
                        on_progress(job_bytes(job))
        finally:
            numbered.clear()  # after an error or Ctrl-C, the other threads find no next job

    with ThreadPoolExecutor(_THREADS, thread_name_prefix="layerzero-read") as pool:
        others = []
        with suppress(RuntimeError):  # a pool takes no work while the process exits, so this thread does it all
            for _ in range(min(len(jobs), _THREADS) - 1):
                others.append(pool.submit(threads.for_new_thread(work)))
        work()
    for other in others:
        other.result()
    return sum(map(job_bytes, jobs))


class Worker:
    """One thread's part in a read. Use it as a context manager: at its end, all that it has delivered is in place."""

    def __enter__(self) -> Worker:
        self._resources = ExitStack()
        # The mode is each thread's own, and only in it can a tensor that was made in it be written.
        self._resources.enter_context(torch.inference_mode())
        self._scratch = self._resources.enter_context(scratch_buffer())
        self._open_file = self._resources.enter_context(ExitStack())
        self._opened: tuple[ByteSource, bool] | None = None
        self._file: ByteSource
        self._uploaders: dict[torch.device, Uploader] = {}
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def fetch(self, job: ReadJob, *, is_shared: bool = False) -> memoryview:
        """Return a job's bytes, still unverified. They are valid until the next call."""
        file = self._kept_open(job[0].record.file, is_shared)
        learn_block_crcs(job, file, self._scratch)
        start, stop = job_range(job)
        return file.read(start, stop - start, self._scratch)

    def deliver(self, job: ReadJob, data: memoryview) -> None:
        """For each range in a job's bytes, verify the checksum and then make the copies."""
        job_start, _ = job_range(job)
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
                    source = data[record_start + copy.start : record_start + copy.stop]
                    self._copy_with_torch(copy, source, source_address)

    def _kept_open(self, file: ByteSource, is_shared: bool) -> ByteSource:
        """Keep one file open at a time. The jobs come in the order of their files."""
        if self._opened is None or self._opened[0] is not file or self._opened[1] != is_shared:
            self._open_file.close()
            self._opened = (file, is_shared)
            self._file = file
            if isinstance(file, Location):
                self._file = self._open_file.enter_context(file.kept_open(through_cache=is_shared))
        return self._file

    def _copy_with_torch(self, copy: Copy, data: memoryview, address: int) -> None:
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
        if target.device.type != "cpu":
            self._uploader(target.device).copy(view, source)
        elif box.shape and source.stride(-1) > 1 and box.numel > _STRIP * box.shape[-1]:
            for view_strip, source_strip in zip(view.split(_STRIP, -1), source.split(_STRIP, -1)):
                view_strip.copy_(source_strip)
        else:
            view.copy_(source)

    def _uploader(self, device: torch.device) -> Uploader:
        if device not in self._uploaders:
            self._uploaders[device] = Uploader(device)
            self._resources.callback(self._uploaders[device].finish)
        return self._uploaders[device]


def learn_block_crcs(job: ReadJob, file: ByteSource, scratch: memoryview) -> None:
    """Make a job's ranges checkable. That reads each record once that has only one checksum, and is needed in part."""
    for record, start, stop, copies in job:
        record.learn_block_crcs(start, stop, copies[0].request.label, file, scratch)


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


def _is_plain(copy: Copy) -> bool:
    """Return whether a copy can be a plain memmove: into CPU memory, with the same dtype and layout."""
    box, extent, strides = copy.region
    target = copy.request.target
    if not target.is_cpu or not target.dtype == extent.dtype == copy.request.stored.dtype:
        return False
    return is_dense(box.shape, strides) and is_dense(box.shape, copy.target_strides)
