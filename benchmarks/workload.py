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

from layerzero_ckpt.engine import devices
from layerzero_ckpt.storage.sink import page_aligned

MOMENTS = ("exp_avg", "exp_avg_sq")


class Job:
    """A transformer with Adam's moments: 1.5 GB at 8 layers. Several ranks shard it with FSDP2."""

    def __init__(self, layers, device="cpu", width=1024):
        if device != "cpu":
            devices.api(device).set_device(dist.get_rank() % devices.api(device).device_count())
        with torch.device("meta"):
            blocks = (nn.TransformerEncoderLayer(width, 16, 4 * width) for _ in range(layers))
            self.model = nn.Sequential(nn.Embedding(3000 * layers * width // 1024, width), *blocks)
        if dist.get_world_size() > 1:
            fully_shard(self.model, mesh=init_device_mesh(device, (dist.get_world_size(),)))
        self.model.to_empty(device=device)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.named = {}  # as DCP takes it
        for name, param in self.model.named_parameters():
            self.optimizer.state[param] = {
                "step": torch.tensor(9.0),
                **{key: torch.empty_like(param) for key in MOMENTS},
            }
            self.named[f"model.{name}"] = param.detach()
            self.named.update((f"{key}.{name}", value) for key, value in self.optimizer.state[param].items())
        self.local = {name: getattr(tensor, "_local_tensor", tensor) for name, tensor in self.named.items()}
        for name, tensor in self.local.items():
            if not name.startswith("step."):
                tensor.uniform_()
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
        self._job, self._steps, self._weight = job, steps, torch.rand(96, 96, device=device, requires_grad=True)
        self._step_seconds()  # the first steps are slower

    def _step(self):
        x = self._weight
        for _ in range(200):
            x = (x @ self._weight).tanh()
        x.sum().backward()
        self._job.synchronize()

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
        before, steps = self._step_seconds(), 0
        dist.barrier()
        started = time.perf_counter()
        pending = start()
        while not pending.done():
            self._step()
            steps += 1
        pending.result()
        seconds = time.perf_counter() - started
        return slowest(seconds - steps * (before + self._step_seconds()) / 2)


def files(path):
    return [file for file in ([path] if Path(path).is_file() else Path(path).rglob("*")) if Path(file).is_file()]


def fsync(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def set_cache(path, *, warm):
    """Puts all files under the path into the page cache, or drops them from it."""
    for name in files(path) if not dist.get_rank() else ():
        with open(name, "rb", buffering=0) as file:
            if not warm:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while warm and file.read(16 << 20):
                pass


def extra_memory(work):
    """Peak resident memory above that at the start, mapped files included."""

    def status(key):
        return next(
            int(line.split()[1]) << 10 for line in Path("/proc/self/status").read_text().splitlines() if key in line
        )

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return status("VmHWM") - before
