"""The state that is saved, and how one measurement is taken."""

import os
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from layerzero_ckpt.io.sink import page_aligned
from layerzero_ckpt.tensors import devices
from optim_state import torch_private

MOMENTS = ("exp_avg", "exp_avg_sq")


class Job:
    """A transformer with Adam's moments: 1.5 GB at 8 layers. Several ranks shard it with FSDP2, or use DDP.

    Attributes:
        named: All tensors by name, as DCP takes them.
        local: This rank's part of each, as the other peers take them.
        nbytes: The size of those parts.
    """

    def __init__(self, layers, device="cpu", width=1024, replicated=False):
        if device != "cpu":
            devices.api(device).set_device(dist.get_rank() % devices.api(device).device_count())
        with torch.device("meta"):
            blocks = (nn.TransformerEncoderLayer(width, 16, 4 * width) for _ in range(layers))
            vocabulary = 3000 * layers * width // 1024
            self.model = nn.Sequential(nn.Embedding(vocabulary, width), *blocks)
        if dist.get_world_size() > 1 and not replicated:
            fully_shard(self.model, mesh=init_device_mesh(device, (dist.get_world_size(),)))
        self.model.to_empty(device=device)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.named = {}
        for name, param in self.model.named_parameters():
            self.optimizer.state[param] = {
                "step": torch.tensor(9.0),
                **{key: torch.empty_like(param) for key in MOMENTS},
            }
            self.named[f"model.{name}"] = param.detach()
            self.named.update((f"{key}.{name}", value) for key, value in self.optimizer.state[param].items())
        self.local = {name: torch_private.local_tensor(tensor) for name, tensor in self.named.items()}
        for name, tensor in self.local.items():
            if not name.startswith("step."):
                tensor.uniform_()
        if replicated:
            for tensor in self.local.values():
                dist.broadcast(tensor, 0)
            self.model = nn.parallel.DistributedDataParallel(self.model)
        self.nbytes = sum(tensor.nbytes for tensor in self.local.values())
        self.synchronize()

    def synchronize(self):
        devices.synchronize(devices.current())


def reclaim_memory(nbytes):
    """Uses and frees twice as much, for a method that will need fresh pages for that many bytes.

    A virtual machine may give its free memory to the host, and then takes seconds for each GB to get it back.
    That would be charged by chance, and mostly to the peers, which allocate more than we do.
    """
    np.frombuffer(page_aligned(2 * nbytes), np.uint8)[::4096] = 1


def timed(work):
    """Seconds on the slowest rank."""
    dist.barrier()
    started = time.perf_counter()
    work()
    return slowest(time.perf_counter() - started)


def slowest(seconds):
    seconds = torch.tensor(seconds)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


class Training:
    """Steps of many small operations, as in eager training, so that a writer's use of the GIL shows."""

    def __init__(self, job, device, steps):
        self._job = job
        self._steps = steps
        self._weight = torch.rand(96, 96, device=device, requires_grad=True)
        self._step_seconds()  # the first steps are slower

    def _step(self):
        x = self._weight
        for _ in range(200):
            x = (x @ self._weight).tanh()
        x.sum().backward()
        self._job.synchronize()

    def run_for(self, seconds):
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            self._step()

    def _step_seconds(self):
        dist.barrier()
        started = time.perf_counter()
        for _ in range(self._steps):
            self._step()
        return (time.perf_counter() - started) / self._steps

    def lost_to(self, start):
        """The time of a loop that runs while a save does, less that of as many steps just before and after it.

        This machine's speed drifts, so a loop that is timed further away would tell little.
        """
        step_before = self._step_seconds()
        steps = 0
        dist.barrier()
        started = time.perf_counter()
        pending = start()
        while not pending.done():
            self._step()
            steps += 1
        pending.result()
        seconds = time.perf_counter() - started
        undisturbed_step = (step_before + self._step_seconds()) / 2
        return slowest(seconds - steps * undisturbed_step)


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def fsync(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def set_cache(folder, *, warm):
    """Puts all files under the folder into the page cache, or drops them from it."""
    if dist.get_rank() != 0:
        return
    for path in files(folder):
        with open(path, "rb", buffering=0) as file:
            if warm:
                while file.read(16 << 20):
                    pass
            else:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class ExtraMemory:
    """After its `with` block, `peak` is the most resident memory above that at the start, mapped files included."""

    def __enter__(self):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        self._before = _process_memory("VmRSS")
        return self

    def __exit__(self, *exception):
        self.peak = _process_memory("VmHWM") - self._before


def _process_memory(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    _, kibibytes, _ = next(line for line in lines if line.startswith(field)).split()
    return int(kibibytes) * 1024
