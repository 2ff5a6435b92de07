"""A simulated NPU: plain tensors whose `device.type` is "npu", on a CPU. Tests take the `npu` fixture, or `on_npu`.

It is torch's PrivateUse1 backend, in a package named `torch_npu` that only its servers import. The first use compiles
backend.cpp into .cache/npu. It is strict where a mistake would give a wrong value on a real device:

- A device address is not mapped on the host: reading it is a segmentation fault. New memory is full of NaN.
- Operators in place, copies on the device, and `non_blocking` copies with pinned memory are only queued. They run at a
  synchronisation, a blocking copy on their stream, or an operator that needs their memory and is ordered after them.
- A block that is freed while another stream has yet to use it turns to NaN, unless `record_stream` was called.
- There are two devices. The current device and stream are per thread, and a new thread starts on device 0.
  `opened_devices()` tells where the process would have a context. A background thread's wait for a stream takes 0.2 s.
- Only contiguous bytes travel. A strided or tiled tensor needs a temporary on the device, which is counted.
- A tiled tensor (`npu_format_cast`) cannot be written in part from the host, `as_strided` to another number of
  dimensions gives a view of a copy, and `empty_like` keeps the format.
- float64 and complex128 are refused, until `refuse_float64(False)`.

`with torch_npu.metered() as spent:` counts syncs, copies, kernels, and the peaks of device and pinned memory.

It tells nothing of time, HCCL or Ascend's kernels: each operator is the CPU's, and collectives go through gloo and
block. An operator that returns a new tensor runs at once, so a missing wait for such a result goes unnoticed. A tiled
format is a mark with the rules above, and its bytes are not reordered. There is no caching allocator.
"""

import functools
import importlib
import inspect
import os
import platform
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.rigs import ranks
from tests.rigs.megatron import TinyGpt, wheel_server


class SimulatedNpu(TinyGpt):
    """A server whose ranks each have one of the two devices."""

    device = "npu"

    def __init__(self, version="0.0", boot=("tests.rigs.plain",), path=()):
        if not shutil.which(os.environ.get("CXX", "c++")):
            pytest.skip("the simulated NPU needs a C++ compiler")
        if (sys.platform, platform.machine()) != ("linux", "x86_64") or torch.__version__ < "2.7":
            pytest.skip("the simulated NPU needs Linux on x86-64, and torch 2.7")
        super().__init__(version, (f"{__name__}:boot", *boot), [Path(__file__).parent, *path])


def megatron_server():
    return wheel_server(boot=("tests.rigs.npu.megatron_stand_in:install", "tiny_gpt"), make=SimulatedNpu)


def boot():
    importlib.import_module("torch_npu")
    ranks.BACKENDS["npu"] = "gloo"


def is_simulated():
    """Tell whether this rank's device is the simulated one."""
    return hasattr(sys.modules.get("torch_npu"), "metered")


def on_npu(world=1):
    """Make a test run on this many ranks with the simulated NPU. Its arguments must be picklable."""

    def decorate(body):
        @functools.wraps(body)
        def test(npu, **arguments):
            npu.call(world, _run_body, body.__module__, body.__name__, arguments)

        names = ["npu", *inspect.signature(body).parameters]
        test.__signature__ = inspect.Signature(inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in names)
        return pytest.mark.slow(test)

    return decorate


def _run_body(module, name, arguments):
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)
