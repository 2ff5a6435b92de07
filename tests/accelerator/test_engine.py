"""Checkpointer on a GPU or an NPU, real or simulated. Each test's body is a function that the server's ranks import."""

import argparse
import contextlib
import functools

import pytest
import torch
from torch import nn

from layerzero_ckpt import Checkpointer, KeepLast
from tests.rigs.npu import is_simulated
from tests.rigs.plain import Gate, Net, assert_same, cli, job, train, whole, wrap

pytestmark = [pytest.mark.accelerator, pytest.mark.slow]
both_saves = pytest.mark.parametrize("method", ["save", "save_async"])


def here():
    return torch.device(torch.accelerator.current_accelerator().type, torch.accelerator.current_device_index())


def api():
    return torch.get_device_module(here())


def on_host(tensors):
    return {name: tensor.detach().to("cpu", copy=True).resolve_conj() for name, tensor in tensors.items()}


def stored(folder):
    """As torch.load reads it, in a process that has no device."""
    with torch.serialization.safe_globals([argparse.Namespace]):
        return torch.load(folder / "iter_0000001/model_0.pt", weights_only=True)


@contextlib.contextmanager
def late():
    """What is issued inside runs on another stream, well after the block has ended."""
    if is_simulated():  # where all work is as late as it may be
        with api().stream(api().Stream()):
            yield
        return
    ballast, stream = torch.rand(8192, 8192, device=here()), api().Stream()
    api().synchronize()
    with api().stream(stream):
        for _ in range(50):
            ballast @ ballast
        yield
    assert not stream.query()


def assorted():
    random = functools.partial(torch.randn, device=here())
    model = nn.Module()
    for name, tensor in {
        "channels_last": random(64, 64, 60, 60).to(memory_format=torch.channels_last),
        "transposed": random(3001, 3001).T,
        "large": random(70_000_001, dtype=torch.bfloat16),
        "strided": random(9, 10)[1::2, 3:],
        "conjugate": random(5, dtype=torch.complex64).conj(),
        "flags": random(3) > 0,
        "number": random((), dtype=torch.float32 if here().type == "npu" else torch.float64),
        "empty": random(0, 3),
        "on_host": torch.randn(1000),
    }.items():
        model.register_buffer(name, tensor)
    return model


def save_assorted(method, folder):
    model = assorted()
    expected = on_host(model.state_dict())
    with Checkpointer(folder) as saver:
        getattr(saver, method)(1, model)
        with api().stream(api().Stream()):
            for tensor in model.buffers():
                tensor.zero_()
        draw = torch.rand(4, device=here())
        saver.load(model)
    assert_same((on_host(model.state_dict()), torch.rand(4, device=here())), (expected, draw))
    return expected


@both_saves
def test_any_tensor_is_stored_as_it_was_at_the_call(accelerator, method, tmp_path):
    (expected,), _ = accelerator.call(1, save_assorted, method, tmp_path)
    expected["empty"] = expected["empty"].flatten()  # no rank holds any of it, so only the manifest has its shape
    assert_same(dict(stored(tmp_path)["model"]), expected)


def save_behind_a_busy_stream(method, folder, where):
    seven = torch.full((), 7.0, device=here())
    model = nn.Linear(1, 1, bias=False, device=where or here())
    if where:  # as an offloading wrapper keeps it
        model.weight.data = model.weight.data.pin_memory()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.ones(1, device=where or here())).backward()
    optimizer.step()
    state = {"seen": torch.zeros((), device=here())}
    tensors = [model.weight.data, *optimizer.state[model.weight].values(), state["seen"]]

    def set_all(value):
        for tensor in tensors:
            if tensor.device == here() or tensor.is_pinned():
                tensor.copy_(value.expand_as(tensor), non_blocking=True)
            else:
                tensor.fill_(7)

    with Checkpointer(folder) as saver:
        set_all(seven - 1)  # the first use of a kernel or a buffer waits for the device
        getattr(saver, method)(0, model, optimizer, state=state)
        with late():
            set_all(seven)
        getattr(saver, method)(1, model, optimizer, state=state)


@both_saves
@pytest.mark.parametrize("where", [None, "cpu"])
def test_a_save_waits_for_what_other_streams_still_write(accelerator, method, where, tmp_path):
    accelerator.call(1, save_behind_a_busy_stream, method, tmp_path, where)
    found = stored(tmp_path)
    values = {**found["model"], **found["optimizer"]["optimizer"]["state"][0], **found["layerzero_ckpt"]["state"]}
    assert {key: value.item() for key, value in values.items()} == dict.fromkeys(
        ("weight", "step", "exp_avg", "exp_avg_sq", "seen"), 7
    )


def load_behind_a_busy_stream(folder, where):
    model = nn.Linear(512, 512, bias=False, device=where or here())
    if where:
        model.weight.data = model.weight.data.pin_memory()
    expected, litter = on_host(model.state_dict()), torch.zeros(512, 512, device=here())
    with Checkpointer(folder) as saver:
        saver.save(1, model)
        saver.load(model)
        with late():
            model.weight.data.copy_(litter, non_blocking=True)
        with api().stream(api().Stream()):
            saver.load(model)
    api().synchronize()
    assert_same(on_host(model.state_dict()), expected)


@pytest.mark.parametrize("where", [None, "cpu"])
def test_earlier_work_of_another_stream_cannot_overwrite_a_load(accelerator, where, tmp_path):
    accelerator.call(1, load_behind_a_busy_stream, tmp_path, where)


def memory_over_many_saves(folder):
    model = nn.ParameterList([torch.ones(3001, 3001, device=here()).T, torch.ones(20 << 20, device=here())])
    seen = []
    with Checkpointer(folder, keep=[KeepLast(1)]) as saver:
        for iteration in range(6):
            saver.save_async(iteration, model).result()
            seen.append((api().memory_reserved(), api().host_memory_stats()["allocated_bytes.current"]))
    return seen


def test_later_background_saves_take_no_more_device_or_pinned_memory(accelerator, tmp_path):
    (seen,), _ = accelerator.call(1, memory_over_many_saves, tmp_path)
    assert seen == seen[:1] * 6
    assert 114 << 20 < seen[0][1] < 130 << 20  # one copy, pinned


def capture_a_graph_during_a_save(folder):
    model, graph, count = nn.Linear(2048, 2048, device=here()), torch.cuda.CUDAGraph(), torch.zeros(1, device=here())
    with Checkpointer(folder) as saver:
        gate = Gate()
        pending = saver.save_async(1, model)
        with torch.cuda.graph(graph):  # most calls to the driver, from any thread, would break this
            gate.open.set()
            pending.result()
            count += 1
    graph.replay()
    return count.item(), on_host(model.state_dict())


def test_the_background_writer_leaves_the_device_alone(accelerator, tmp_path):
    if accelerator.device != "cuda":
        pytest.skip("needs CUDA graphs")
    ((count, expected),), _ = accelerator.call(1, capture_a_graph_during_a_save, tmp_path)
    assert count == 1
    assert_same(dict(stored(tmp_path)["model"]), expected)


def device_job(kind, seed, dropout=0.0, **options):
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(seed)
    model = wrap(Net(dropout).to(here()), kind)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-2, **options)


def resume(folder, kind, options):
    model, optimizer = device_job(kind, 0, 0.2, **options)
    train(model, optimizer, 3)
    with Checkpointer(folder) as saver:
        gate = Gate()
        saver.save_async(3, model, optimizer)
        expected = train(model, optimizer, 3, 3), whole(model, optimizer)
        gate.open.set()
        model, optimizer = device_job(kind, 1, 0.2, **options)
        assert saver.load(model, optimizer).iteration == 3
    assert_same((train(model, optimizer, 3, 3), whole(model, optimizer)), expected)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("ddp", {"capturable": True}), ("fsdp1", {"foreach": True}), ("fsdp1_flat", {}), ("fsdp2", {"fused": True})],
)
def test_training_goes_on_during_a_save_and_resumes_from_it_bit_for_bit(accelerator, kind, options, tmp_path):
    accelerator.call(2, resume, tmp_path, kind, options)


def load_train_and_save(model, optimizer, folder):
    with Checkpointer(folder) as saver:
        step = saver.load(model, optimizer).iteration
        loaded = whole(model, optimizer)
        train(model, optimizer, 2, step)
        saver.save(step + 2, model, optimizer)
    return loaded, whole(model, optimizer), {float(state["step"]) for state in optimizer.state.values()}


def go_on(folder):
    return load_train_and_save(*device_job("fsdp2", 1, fused=True), folder)


def test_a_run_moves_from_a_cpu_to_two_devices_and_back(accelerator, tmp_path):
    model, optimizer = job()
    train(model, optimizer, 2)
    with Checkpointer(tmp_path) as saver:
        saver.save(2, model, optimizer)
    ((loaded, trained, steps), _), _ = accelerator.call(2, go_on, tmp_path)
    assert_same(loaded, whole(model, optimizer))
    back, _, later_steps = load_train_and_save(*job(seed=2), tmp_path)
    assert_same(back, trained)
    assert (steps, later_steps) == ({4}, {6})


def test_doctor_tries_the_device(accelerator, tmp_path):
    ((status, report, _),), _ = accelerator.call(1, cli, "doctor", tmp_path, "--size", 48, "--json")
    assert (status, report["device"]) == (0, accelerator.device)
    (hardware,) = report["hardware"]
    assert set(hardware["copy_rates"]) == {"to_pinned", "from_pinned", "to_pageable", "from_pageable"}
    assert min(hardware["copy_rates"].values()) > 0 and "overlap_pause" in report["seconds"]
