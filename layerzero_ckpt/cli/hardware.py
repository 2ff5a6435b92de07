"""What `layerzero-ckpt doctor` measures on each rank apart from a save: the device's copies, and the threads' cores."""

from __future__ import annotations

import os
import time
from typing import NamedTuple

import torch

from layerzero_ckpt.engine.background import BackgroundThread
from layerzero_ckpt.engine.save.finiteness import device_saturates
from layerzero_ckpt.tensors import devices

_MOST_COPY_BYTES = 256 << 20
_COPIES = 3


class RankHardware(NamedTuple):
    """The facts of one rank. The names of the fields are keys in the report."""

    device: str
    device_name: str | None
    saturates: bool
    copy_rates: dict[str, float]  # in bytes a second; empty on a CPU
    cores: dict[str, str]  # by thread, as in "0-3,8"


def examine_rank(device: torch.device, size: int, cores_at_start: str) -> RankHardware:
    """Measure this rank's copies of about `size` bytes, and see where its threads may run."""
    cores = {"main_at_start": cores_at_start}

    def note_background() -> None:
        cores["background"] = cores_of_this_thread()

    BackgroundThread("layerzero-doctor", note_background).wait()
    cores["main"] = cores_of_this_thread()  # last, since a thread that uses an NPU can move the main one
    if device.type == "cpu":
        return RankHardware(str(device), None, False, {}, cores)
    name_of = getattr(devices.api(device.type), "get_device_name", None)
    rates = _copy_rates(device, min(size, _MOST_COPY_BYTES))
    return RankHardware(str(device), name_of(device) if name_of else None, device_saturates(), rates, cores)


def cores_of_this_thread() -> str:
    """Return the cores that the calling thread may run on, as `taskset` spells them."""
    if not hasattr(os, "sched_getaffinity"):
        return "unknown"
    ranges: list[list[int]] = []
    for core in sorted(os.sched_getaffinity(0)):
        if ranges and ranges[-1][1] == core - 1:
            ranges[-1][1] = core
        else:
            ranges.append([core, core])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)


def _copy_rates(device: torch.device, size: int) -> dict[str, float]:
    on_device = torch.zeros(size, dtype=torch.uint8, device=device)
    rates = {}
    for kind in ("pinned", "pageable"):
        on_host = devices.host_buffer(size, pinned=kind == "pinned")[:size]
        rates[f"to_{kind}"] = size / _best_seconds(on_host, on_device, device)
        rates[f"from_{kind}"] = size / _best_seconds(on_device, on_host, device)
    return rates


def _best_seconds(target: torch.Tensor, source: torch.Tensor, device: torch.device) -> float:
    seconds = []
    for _ in range(_COPIES):
        devices.synchronize([device])
        started = time.perf_counter()
        target.copy_(source)
        devices.synchronize([device])
        seconds.append(time.perf_counter() - started)
    return min(seconds)
