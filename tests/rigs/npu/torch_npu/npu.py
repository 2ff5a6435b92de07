"""`torch.npu`. Streams, events and the current device are torch's generic ones, which ask the device guard."""

from __future__ import annotations

import contextlib
import ctypes

import torch
from torch_npu.kernels import default_generators
from torch_npu.library import native
from torch_npu.streams import DEVICES


def _index(device=None) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, torch.device("npu", _index(device)))


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, "npu", enable_timing=enable_timing)


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return bool(native.npu_opened_devices())


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return DEVICES


def current_device() -> int:
    return torch.accelerator.current_device_index()


def set_device(device) -> None:
    torch.accelerator.set_device_index(_index(device))


def device(device):
    return torch.accelerator.device_index(_index(device))


def synchronize(device=None) -> None:
    torch.accelerator.synchronize(_index(device))


def current_stream(device=None) -> torch.Stream:
    return torch.accelerator.current_stream(_index(device))


@contextlib.contextmanager
def stream(stream):
    before = [current_stream(stream.device), current_stream()]
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        for each in before:  # which also opens the thread's current device
            torch.accelerator.set_stream(each)


def get_rng_state(device=None) -> torch.Tensor:
    return default_generators[_index(device)].get_state()


def set_rng_state(state: torch.Tensor, device=None) -> None:
    default_generators[_index(device)].set_state(state)


def manual_seed(seed: int) -> None:
    default_generators[current_device()].manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    for generator in default_generators:
        generator.manual_seed(seed)


def _memory() -> list[int]:
    """Return the present bytes, the peak and the number of allocations: of the devices, and then of pinned memory."""
    figures = (ctypes.c_long * 6)()
    native.npu_memory(figures, False)
    return list(figures)


def memory_reserved() -> int:
    return _memory()[0]


def host_memory_stats() -> dict[str, int]:
    return {"allocated_bytes.current": _memory()[3]}


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]
