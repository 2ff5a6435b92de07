"""The simulated NPU is as strict as tests/rigs/npu says."""

import ctypes
import faulthandler
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.rigs.npu import on_npu


@on_npu()
def test_the_host_cannot_read_device_memory():
    tensor = torch.ones(4, device="npu")
    assert type(tensor) is torch.Tensor
    assert tensor.device.type == "npu"
    if not os.fork():
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(tensor.data_ptr(), 4)
        os._exit(0)
    assert os.WTERMSIG(os.wait()[1]) == signal.SIGSEGV


@on_npu()
def test_a_queued_copy_runs_only_when_it_must():
    source, other, stream = torch.ones(4, device="npu"), torch.ones(4, device="npu"), torch.npu.Stream()
    host = torch.zeros(4, pin_memory=True)
    torch.npu.synchronize()
    with torch.npu.stream(stream):
        host.copy_(source, non_blocking=True)
        event = stream.record_event()
        other.sum()
    torch.npu.current_stream().synchronize()
    assert host.sum() == 0
    event.synchronize()
    assert host.sum() == 4

    source.copy_(host, non_blocking=True)
    host.fill_(2)  # too early
    assert source.sum().item() == 8


@on_npu()
def test_a_stream_sees_anothers_work_only_after_a_wait():
    tensor, stream = torch.zeros(4).npu(), torch.npu.Stream()
    with torch.npu.stream(stream):
        tensor.fill_(1)
    assert tensor.sum().item() == 0
    torch.npu.current_stream().wait_stream(stream)
    assert tensor.sum().item() == 4


@on_npu()
def test_memory_freed_under_another_stream_is_spoiled():
    for is_recorded in (False, True):
        source, host, stream = torch.ones(4).npu(), torch.zeros(4, pin_memory=True), torch.npu.Stream()
        with torch.npu.stream(stream):
            host.copy_(source, non_blocking=True)
        if is_recorded:
            source.record_stream(stream)
        del source
        stream.synchronize()
        assert bool(host.sum() == 4) == is_recorded


@on_npu(2)
def test_the_current_device_and_stream_are_per_thread():
    import torch_npu

    own = torch.distributed.get_rank()
    default, tensor = torch.npu.current_stream(), torch.ones(2, device="npu")
    with torch.npu.stream(torch.npu.Stream()), ThreadPoolExecutor(1) as thread:
        assert torch.npu.current_stream() != default
        assert thread.submit(torch.npu.current_device).result() == 0
        assert thread.submit(torch.npu.current_stream, own).result() == default
        assert thread.submit(tensor.cpu).result().sum() == 2
    assert torch_npu.opened_devices() == [own]


@on_npu()
def test_costs_are_counted():
    import torch_npu

    with torch_npu.metered() as spent:
        torch.ones(16, 16).npu().T.to("cpu", memory_format=torch.contiguous_format)
        torch.npu.synchronize()
    assert (spent["blocking copies to device"], spent["blocking copies to host"], spent["device syncs"]) == (1, 1, 1)
    assert spent["extra device bytes"] == 2 * 1024


@on_npu()
def test_float64_is_refused_and_a_tiled_tensor_loses_writes():
    import torch_npu

    with pytest.raises(RuntimeError, match="An NPU has no"):
        torch.ones(1, device="npu").double()
    tiled = torch_npu.npu_format_cast(torch.zeros(2, 2, 2, 2, 2, device="npu"), torch_npu.FRACTAL_Z_3D)
    tiled.as_strided((32,), (1,)).fill_(1)
    assert tiled.sum().item() == 0
