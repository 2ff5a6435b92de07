"""Each way to save and load, behind the same methods."""

import functools
import os
import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint import _async_process_executor
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from layerzero_ckpt import Checkpointer
from layerzero_ckpt.engine.save.finiteness import Search
from layerzero_ckpt.engine.save.replicas import ReplicaCheck
from layerzero_ckpt.io.sink import DISK_CHUNK, DISK_WORKERS, page_aligned

from .workload import fsync


def finished():
    """Return a future that is already done."""
    future = Future()
    future.set_result(None)
    return future


def in_a_thread(work):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future


def idle():
    """As long as a save, and no work: what it seems to cost is the error of the measurement."""
    return in_a_thread(lambda: time.sleep(2))


class Method:
    """A subclass has some of `save`, `load` and `start`, which begins a background save and returns its future."""

    def __init__(self, job, folder):
        self.job = job
        self.folder = folder
        self.file = folder / f"rank{dist.get_rank()}"

    def close(self):
        pass

    def start_and_finish(self):
        """A plain save, in the form of `start`."""
        self.save()
        return finished()

    def step(self):
        """The optimizer's step. It has no gradients, so its time is that of any wait for a copy."""
        self.job.optimizer.step()

    def fill(self, loaded):
        for name, tensor in self.job.local.items():
            tensor.copy_(loaded[name])


class Ours(Method):
    name = "layerzero-ckpt"

    def __init__(self, job, folder):
        super().__init__(job, folder)
        self.saver = Checkpointer(folder)

    def close(self):
        self.saver.close()

    def save(self):
        self.saver.save(1, self.job.model, self.job.optimizer)

    def start(self):
        return self.saver.save_async(1, self.job.model, self.job.optimizer)

    def load(self):
        self.saver.load(self.job.model, self.job.optimizer)


class Overlapped(Ours):
    name = "layerzero-ckpt, overlap"

    def start(self):
        return self.saver.save_async(1, self.job.model, self.job.optimizer, overlap=True)


class Unsearched(Ours):
    """Ours with the search for NaN taken out, to show what the search costs."""

    name = "without the search"

    def save(self):
        with mock.patch.object(Search, "add", lambda self, number, chunk: None):
            super().save()


class Unchecked(Ours):
    """Ours without the comparison of replicas, to show what that costs."""

    name = "without the check"

    def save(self):
        with _no_replica_check():
            super().save()

    def start(self):
        with _no_replica_check():
            return super().start()


def _no_replica_check():
    return mock.patch.multiple(ReplicaCheck, summarize=lambda *_: {}, compare_all=lambda *_: frozenset())


class TorchSave(Method):
    name = "torch.save"

    def save(self):
        torch.save(self.job.local, self.file)
        fsync(self.file)

    def load(self):
        self.fill(torch.load(self.file, map_location="cpu"))


class Safetensors(Method):
    name = "safetensors"

    def save(self):
        save_file(self.job.local, self.file)
        fsync(self.file)

    def load(self):
        self.fill(load_file(self.file))


class Dcp(Method):
    name = "DCP"

    def __init__(self, job, folder):
        super().__init__(job, folder)
        self.group = dist.new_group(backend="gloo")

    def save(self):
        dcp.save(self.job.named, checkpoint_id=self.folder)  # which syncs its files

    def start(self):
        return dcp.async_save(self.job.named, checkpoint_id=self.folder, process_group=self.group)

    def load(self):
        dcp.load(self.job.named, checkpoint_id=self.folder)


class TunedDcp(Dcp):
    """With one shared-memory stager that is reused."""

    name = "DCP, reused stager"

    def __init__(self, job, folder):
        from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

        super().__init__(job, folder)
        on_device = next(job.model.parameters()).device.type != "cpu"
        options = {"use_pinned_memory": on_device, "use_non_blocking_copy": on_device, "use_async_staging": False}
        self.stager = DefaultStager(StagingOptions(use_shared_memory=True, **options))
        # torch 2.11 closes this after each use, and fails at the second. Here it stays open, as in 2.13.
        buffers = self.stager._state_dict_stager
        self._free = buffers.close
        buffers.close = lambda: None

    def close(self):
        self._free()

    def start(self, **more):
        return dcp.async_save(
            self.job.named, checkpoint_id=self.folder, process_group=self.group, async_stager=self.stager, **more
        )


class ProcessDcp(TunedDcp):
    """Also with a writer in a process of its own, which has its own GIL, and with cached plans."""

    name = "DCP, writer process"

    def __init__(self, job, folder):
        super().__init__(job, folder)
        # Left to itself, DCP would open a store for its processes on every interface.
        listener = socket.create_server(("127.0.0.1", 0))
        ports = [listener.getsockname()[1]]
        self._store = dist.TCPStore("127.0.0.1", ports[0], is_master=True, master_listen_fd=listener.detach())
        dist.broadcast_object_list(ports)
        os.environ.update(DCP_USE_PREFIX_STORE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(ports[0]))

    def start(self):
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        return super().start(planner=planner, async_checkpointer_type=AsyncCheckpointerType.PROCESS)

    def close(self):
        _async_process_executor._CHECKPOINT_PROCESS = None  # which ends it: forked ranks run no exit handlers
        super().close()


class RawWrite(Method):
    """The disk's limit: as many bytes from one aligned buffer, with direct I/O and a queue as deep as ours."""

    name = "raw direct write"

    def __init__(self, job, folder):
        super().__init__(job, folder)
        self.offsets = range(0, job.nbytes, DISK_CHUNK)
        self.buffers = self.make_buffers()

    def make_buffers(self):
        return [_random_chunk()] * len(self.offsets)

    def save(self):
        fd = os.open(self.file, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        os.posix_fallocate(fd, 0, self.job.nbytes)
        with ThreadPoolExecutor(DISK_WORKERS) as pool:
            list(pool.map(functools.partial(os.pwrite, fd), self.buffers, self.offsets))
        os.fsync(fd)
        os.close(fd)

    def start(self):
        """What the writing alone takes from training, with no copy and no checksum."""
        return in_a_thread(self.save)


class DistinctRawWrite(RawWrite):
    """Every byte comes from memory, as a checkpoint's must. A single buffer stays in the processor's cache."""

    name = "raw write, no byte twice"

    def make_buffers(self):
        return [_random_chunk() for _ in self.offsets]


class RawRead(Method):
    """The disk's limit for a load: this rank's file of ours, with direct I/O, into buffers that nobody reads."""

    name = "raw direct read"

    def load(self):
        (file,) = self.folder.glob(f"iter_*/model_{dist.get_rank()}.pt")
        read_directly(file, file.stat().st_size)


def read_directly(file, size, then=lambda buffer, offset: None):
    """Read the start of a file in several threads. Each calls `then` with what it has just read."""

    def work(first):
        buffer = page_aligned(DISK_CHUNK)
        for offset in range(first * DISK_CHUNK, size, DISK_WORKERS * DISK_CHUNK):
            os.preadv(fd, [buffer], offset)
            then(buffer, offset)

    fd = os.open(file, os.O_RDONLY | os.O_DIRECT)
    with ThreadPoolExecutor(DISK_WORKERS) as pool:
        list(pool.map(work, range(DISK_WORKERS)))
    os.close(fd)


def copy_directly(source, target, size):
    """The disk's limit for a conversion: read as many bytes, and make them durable in another file."""
    fd = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    os.posix_fallocate(fd, 0, size)
    read_directly(source, size, functools.partial(os.pwrite, fd))
    os.fsync(fd)
    os.close(fd)


def _random_chunk():
    chunk = page_aligned(DISK_CHUNK)
    chunk[:] = np.random.default_rng().bytes(DISK_CHUNK)
    return chunk


class MemoryCopy(Method):
    """The floor for a pause: one copy into host memory that is already there."""

    name = "memory copy"

    def __init__(self, job, folder):
        super().__init__(job, folder)
        self.copies = []
        for tensor in job.local.values():
            self.copies.append(torch.zeros(tensor.shape, pin_memory=tensor.device.type != "cpu"))

    def start(self):
        for copy, tensor in zip(self.copies, self.job.local.values()):
            copy.copy_(tensor, non_blocking=True)
        self.job.synchronize()
        return finished()
