"""A simulated NPU under the name of the real package. Importing it gives torch the device type "npu"."""

from __future__ import annotations

import contextlib
import ctypes
from collections import Counter
from collections.abc import Iterator

import torch
from torch_npu import kernels, npu, streams, utils
from torch_npu.library import native

__all__ = ["npu", "utils"]

FRACTAL_Z_3D = 33

torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu)
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
native.npu_start(streams.answer)
kernels.register()
torch.distributed.Backend.backend_capability["gloo"].append("npu")
torch._tensor_str.tensor_totype = lambda tensor: tensor.cpu().double()  # printing would use float64 on the device
kernels.default_generators += [torch.Generator(f"npu:{index}") for index in range(streams.DEVICES)]


def get_npu_format(tensor: torch.Tensor) -> int:
    return kernels.get_format(tensor)


def npu_format_cast(tensor: torch.Tensor, acl_format: int) -> torch.Tensor:
    """A copy in another format. Any but 2 counts as tiled."""
    if get_npu_format(tensor) == acl_format:
        return tensor
    result = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    kernels.set_format(result, acl_format)
    return result


# The real package has none of the following.


def refuse_float64(refuses: bool) -> None:
    """Whether making a tensor of float64 or complex128 on the device is an error. At first it is."""
    native.npu_refuse_float64(refuses)


def opened_devices() -> list[int]:
    """Those on which this process would have a context."""
    return [index for index in range(streams.DEVICES) if native.npu_opened_devices() >> index & 1]


@contextlib.contextmanager
def metered() -> Iterator[Counter[str]]:
    """Gives a counter, which after the block has what all threads did in it, and the rise of the peaks of memory."""
    spent: Counter[str] = Counter()
    counts_before, before, after = streams.counts.copy(), (ctypes.c_long * 6)(), (ctypes.c_long * 6)()
    native.npu_memory(before, True)
    yield spent
    native.npu_memory(after, False)
    spent.update(streams.counts - counts_before)
    for kind, start in ("device", 0), ("pinned", 3):
        spent[f"extra {kind} bytes"] = after[start + 1] - before[start]
        spent[f"{kind} allocations"] = after[start + 2] - before[start + 2]
