"""Our threads. Each takes its caller's accelerator, and keeps off the core of the training thread.

A new thread starts on device 0, where any call opens a context. Under CPU_AFFINITY_CONF, torch_npu then moves the
whole process to that device's cores. A thread also inherits its caller's cores, which in mode 2 are a single one.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

Result = TypeVar("Result")


def device_in_use() -> str:
    """Return the kind of accelerator that this process has started, or "cpu". Asking starts none."""
    torch = sys.modules.get("torch")
    kinds = ("npu", "cuda") if "torch_npu" in sys.modules else ("cuda",)
    for kind in kinds:
        with suppress(NotImplementedError):
            if hasattr(torch, kind) and getattr(torch, kind).is_initialized():
                return kind
    return "cpu"


def start(name: str, work: Callable[[], object], *, daemon: bool = False) -> threading.Thread:
    """Run `work` in a new thread."""
    thread = threading.Thread(target=for_new_thread(work), name=name, daemon=daemon)
    thread.start()
    return thread


def for_new_thread(work: Callable[[], Result]) -> Callable[[], Result]:
    """Return `work` with the set-up that a thread needs first. Call this in the thread that starts the other."""
    kind = device_in_use()
    if kind == "cpu":
        return work
    api = getattr(sys.modules["torch"], kind)
    index = api.current_device()

    def set_up_and_work() -> Result:
        with suppress(RuntimeError):  # a device that has failed is for the work to report
            api.set_device(index)
            if kind == "npu":
                _take_spare_cores()
        return work()

    return set_up_and_work


def _take_spare_cores() -> None:
    """Move this thread to those of its device's cores that torch_npu keeps for no thread of its own."""
    set_affinity = getattr(getattr(sys.modules["torch_npu"], "utils", None), "set_thread_affinity", None)
    if set_affinity:  # from torch_npu 7.1
        set_affinity()
