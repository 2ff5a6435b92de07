"""What a save and a load cost on the simulated NPU. These are counts, not times."""

import os
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

from layerzero_ckpt import Checkpointer
from tests.rigs.npu import on_npu
from tests.rigs.plain import assert_same

MIB = 1 << 20


def model_of(tensors):
    """The model, and its weights on the host."""
    tensors = list(tensors)
    return nn.ParameterList([tensor.to("npu") for tensor in tensors]), tensors


def on_host(model):
    return [param.detach().cpu() for param in model]


def costs(work):
    import torch_npu

    torch.npu.synchronize()
    with torch_npu.metered() as spent:
        work()
    spent["waits"] = sum(count for kind, count in spent.items() if "blocking" in kind or "syncs" in kind)
    return spent


def save_and_load(folder, model, expected):
    """Return the costs of each kind of save, and of a load of it."""
    optimizer = torch.optim.SGD(model.parameters())
    saves = {
        "save": lambda: saver.save(1, model),
        "save_async": lambda: saver.save_async(2, model).result(),
        "overlap": lambda: saver.save_async(3, model, optimizer, overlap=True).result(),
    }
    spent = {}
    with Checkpointer(folder) as saver:
        for name, save in saves.items():
            spent[name] = costs(save)
        for param in model:
            param.detach().zero_()
        spent["load"] = costs(lambda: saver.load(model, optimizer))
    assert_same(on_host(model), expected)
    return spent


@on_npu()
def test_small_tensors_travel_in_batches(tmp_path):
    spent = save_and_load(tmp_path, *model_of(torch.randn(10_000, 1024).unbind()))
    for name, each in spent.items():
        assert each["waits"] <= 100, (name, each)
        assert each["queued copies to host"] + each["queued copies to device"] <= 100, (name, each)
        assert each["extra device bytes"] <= 64 * MIB, (name, each)
    assert spent["load"]["pageable bytes to device"] == 0


@pytest.mark.parametrize("form", ["plain", "transposed", "tiled"])
@on_npu()
def test_large_tensors_need_little_memory_and_load_from_pinned_memory(form, tmp_path):
    import torch_npu

    size = 72 * MIB
    model, expected = model_of(torch.randn(4608, 4096) for _ in range(2))
    for param in model:
        if form == "transposed":
            param.data = param.data.t().contiguous().t()
        elif form == "tiled":
            param.data = torch_npu.npu_format_cast(param.data, torch_npu.FRACTAL_Z_3D)
    spent = save_and_load(tmp_path, model, expected)
    for name, each in spent.items():
        assert each["extra device bytes"] <= (size + MIB if form == "tiled" else 64 * MIB), (name, each)
    assert spent["load"]["pageable bytes to device"] == spent["load"]["blocking copies to device"] == 0


@on_npu()
def test_a_later_load_reuses_the_pinned_memory_and_fails_without_the_wait_for_it(tmp_path):
    from layerzero_ckpt.tensors import reader

    reader._THREADS = 1
    model, expected = model_of([torch.randn(4, MIB)])
    with Checkpointer(tmp_path) as saver:
        saver.save(1, model)
        saver.load(model)
        assert costs(lambda: saver.load(model))["pinned allocations"] == 0
        assert_same(on_host(model), expected)
        torch.npu.Event.synchronize = lambda event: None
        saver.load(model)
    assert not torch.equal(on_host(model)[0], expected[0])


@on_npu(2)
def test_each_thread_takes_its_callers_device_and_leaves_its_core(tmp_path):
    import torch_npu

    training_core, *others = torch_npu.utils.CORES
    os.sched_setaffinity(0, [training_core])
    seen = {}
    run = threading.Thread.run

    def noting(thread):
        run(thread)
        seen[thread.name.split("_")[0]] = torch.npu.current_device(), os.sched_getaffinity(0)

    threading.Thread.run = noting
    model, _ = model_of([torch.ones(6, MIB)])
    with Checkpointer(tmp_path) as saver:
        saver.save(1, model)
        saver.save_async(2, model, torch.optim.SGD(model.parameters()), overlap=True)
        saver.load(model)
    assert {"layerzero-read", "layerzero-save", "layerzero-transport"} <= seen.keys()
    assert seen == dict.fromkeys(seen, (dist.get_rank(), set(others or [training_core])))
    assert torch_npu.utils.asked_for == {dist.get_rank()} and torch_npu.opened_devices() == [dist.get_rank()]
