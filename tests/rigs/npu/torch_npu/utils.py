"""`torch_npu.utils`, as under CPU_AFFINITY_CONF=2: a device's first core is the training thread's."""

import os

from torch_npu import npu

CORES = sorted(os.sched_getaffinity(0))
asked_for = set()  # the devices whose cores a thread has moved to


def set_thread_affinity(core_range=None) -> None:
    """Move this thread to the other cores of its current device."""
    asked_for.add(npu.current_device())
    os.sched_setaffinity(0, CORES[1:] or CORES)
