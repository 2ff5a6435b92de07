"""A save whose copy overlaps the next step has the values of the moment of the call, or fails."""

import contextlib
import copy
import threading

import pytest
import torch
from torch import nn

import layerzero_ckpt
from layerzero_ckpt import Checkpointer, PerRank
from layerzero_ckpt.engine.background import BackgroundThread
from layerzero_ckpt.errors import UsageError
from tests.rigs.npu import on_npu
from tests.rigs.plain import Net, assert_same, train, whole, wrap
from tests.rigs.slow_copy import hold_back


def on_host(module):
    return {name: tensor.cpu() for name, tensor in module.state_dict().items()}


def stepped(model, optimizer, *shape):
    model(torch.randn(shape, device="npu")).square().sum().backward()
    optimizer.step()


def linear_job():
    model = nn.Linear(512, 512, device="npu")
    optimizer = torch.optim.Adam(model.parameters())
    stepped(model, optimizer, 512)
    return model, optimizer


@contextlib.contextmanager
def before_the_copy(saver, *arguments):
    """Start a save. What is done inside reaches the device's memory before its copy does."""
    done = threading.Event()
    hold_back(lambda: done.wait(60))
    pending = saver.save_async(*arguments, overlap=True)
    try:
        yield pending
        torch.npu.current_stream().synchronize()
    finally:
        done.set()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp2"])
@on_npu(2)
def test_training_goes_on_during_a_slow_copy(wrapper, tmp_path):
    ended = hold_back()
    torch.manual_seed(0)
    model = wrap(Net().to("npu"), wrapper)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    expected = {}
    with Checkpointer(tmp_path) as saver:
        for saves, step in enumerate((1, 2)):  # the second reuses the first one's memory
            train(model, optimizer, 1, step - 1)
            expected[step] = whole(model, optimizer)
            saver.save_async(step, model, optimizer, overlap=True)
            assert len(ended) == saves
        train(model, optimizer, 1, 2)
        assert len(ended) == 2
        for step in expected:
            saver.load(model, optimizer, iteration=step)
            assert_same(whole(model, optimizer), expected[step])


@on_npu()
def test_what_the_forward_pass_or_the_loop_changes_is_copied_at_the_call(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4).requires_grad_(False)).to("npu")
    optimizer = torch.optim.Adam(model[:2].parameters())
    ema = copy.deepcopy(model)
    stepped(model, optimizer, 8, 4)
    expected = on_host(model), on_host(ema)
    with Checkpointer(tmp_path) as saver:
        ended = hold_back()
        saver.save_async(1, model, optimizer, ema=ema, overlap=True)
        for changed in (ema[0].weight, model[2].weight):
            changed.data.add_(1)
        stepped(model, optimizer, 8, 4)
        saver.load(model, optimizer, ema=ema)
    assert ended
    assert_same((on_host(model), on_host(ema)), expected)


@pytest.mark.parametrize("change", ["all", "one element", "one bit of a moment", "freed"])
@on_npu()
def test_a_change_outside_the_step_fails_the_save(change, tmp_path):
    model, optimizer = linear_job()
    moment = optimizer.state[model.weight]["exp_avg"]
    changes = {
        "all": lambda: model.weight.data.neg_(),
        "one element": lambda: model.weight.data[7, 7].add_(1),
        "one bit of a moment": lambda: moment.data.view(torch.int32)[300, 11].add_(1),
        "freed": lambda: moment.untyped_storage().resize_(0),
    }
    with Checkpointer(tmp_path) as saver:
        saver.save(1, model, optimizer)
        with before_the_copy(saver, 2, model, optimizer) as pending:
            changes[change]()
        with pytest.raises(UsageError, match="outside the optimizer's step"):
            pending.result()
    assert layerzero_ckpt.open(tmp_path).iteration == 1


@on_npu()
def test_a_swap_for_the_average_and_back_fails_the_save(tmp_path):
    """As Diffusers' EMAModel does around a validation. Only the copy shows it."""
    model, optimizer = linear_job()
    trained = model.weight.detach().clone()
    with Checkpointer(tmp_path) as saver:
        with before_the_copy(saver, 1, model, optimizer) as pending:
            model.weight.data.zero_()
            torch.npu.current_stream().synchronize()
            torch.npu.synchronize()
            model.weight.data.copy_(trained)
        with pytest.raises(UsageError, match="outside the optimizer's step"):
            pending.result()


@pytest.mark.parametrize("compiles_first", [True, False])
@on_npu()
def test_a_compiled_step_waits_for_the_copy(compiles_first, tmp_path):
    model, optimizer = linear_job()
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    if compiles_first:
        step()
    ended = hold_back()
    wait = BackgroundThread.wait
    is_traced = []

    def noting(*arguments):
        is_traced.append(torch.compiler.is_dynamo_compiling())
        return wait(*arguments)

    BackgroundThread.wait = noting
    with Checkpointer(tmp_path) as saver:
        for iteration in range(1, 4):
            expected = model.weight.detach().cpu()
            pending = saver.save_async(iteration, model, optimizer, overlap=True)
            with torch.compiler.set_stance("fail_on_recompile" if iteration > 1 else "default"):
                step()
            assert len(ended) == iteration
            assert not torch.equal(model.weight.detach().cpu(), expected)
            assert_same(layerzero_ckpt.open(pending.result()).read("weight"), expected)
    assert set(is_traced) == {False}  # the compiler crashes if a thread ends while it traces the wait


@pytest.mark.parametrize(
    "change", ["format", "rebound", "frozen", "no gradient", "in state", "a load", "a second save"]
)
@on_npu()
def test_what_else_a_loop_does_leaves_the_values_of_the_call(change, tmp_path):
    model = nn.Sequential(nn.Conv2d(32, 32, 3), nn.Conv2d(32, 32, 3)).to("npu")
    model.codebook = nn.Parameter(torch.rand(100, 100, device="npu"))
    optimizer = torch.optim.Adam(model.parameters())
    second = torch.optim.SGD(model.parameters())
    with Checkpointer(tmp_path / "run") as saver, Checkpointer(tmp_path / "best") as other:
        other.save(1, model)
        stepped(model, optimizer, 1, 32, 5, 5)
        model[0].requires_grad_(False)
        expected = on_host(model)
        saver.save_async(1, model, optimizer, state={"second": PerRank(second)}, overlap=True)
        {
            "format": lambda: model.to(memory_format=torch.channels_last),
            "rebound": lambda: setattr(model[1].weight, "data", model[1].weight.data * 2),
            "frozen": lambda: model[0].weight.data[0, 0, 0, 1].add_(1),
            "no gradient": lambda: model.codebook.data[0, 1].add_(1),
            "in state": second.step,
            "a load": lambda: other.load(model),
            "a second save": lambda: (other.save_async(2, model, optimizer, overlap=True), optimizer.step()),
        }[change]()
        torch.npu.current_stream().synchronize()
    checkpoint = layerzero_ckpt.open(tmp_path / "run")
    assert_same({name: checkpoint.read(name) for name in expected}, expected)
