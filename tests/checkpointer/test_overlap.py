"""A save whose copy overlaps the next step has the values of the moment of the call."""

import copy
import functools
import threading

import pytest
import torch
from torch import nn

import layerzero_ckpt
from layerzero_ckpt import Checkpointer, PerRank
from layerzero_ckpt.errors import UsageError
from layerzero_ckpt.save import staging
from tests.rigs.plain import assert_same, job, train, whole
from tests.rigs.ranks import run_ranks
from tests.rigs.slow_copy import slow_down


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp2"])
def test_training_goes_on_during_a_slow_copy(wrapper, tmp_path):
    def run():
        ended = slow_down()
        model, optimizer = job(wrapper)
        expected = {}
        with Checkpointer(tmp_path) as saver:
            for saves, step in enumerate((2, 4)):  # the second reuses the first one's memory
                train(model, optimizer, 2, step - 2)
                expected[step] = whole(model, optimizer)
                saver.save_async(step, model, optimizer, overlap=True)
                assert len(ended) == saves
            train(model, optimizer, 2, 4)
            assert len(ended) == 2
            for step in expected:
                saver.load(model, optimizer, iteration=step)
                assert_same(whole(model, optimizer), expected[step])

    run_ranks(2, run)


def stepped(model, optimizer, inputs):
    model(inputs).square().sum().backward()
    optimizer.step()


def test_what_the_forward_pass_or_the_loop_changes_is_copied_at_the_call(tmp_path):
    def run():
        slow_down()
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4).requires_grad_(False))
        optimizer, ema = torch.optim.Adam(model[:2].parameters()), copy.deepcopy(model)
        stepped(model, optimizer, torch.randn(8, 4))
        expected = copy.deepcopy((model.state_dict(), ema.state_dict()))
        with Checkpointer(tmp_path) as saver:
            saver.save_async(1, model, optimizer, ema=ema, overlap=True)
            for changed in (ema[0].weight, model[2].weight):
                changed.data.add_(1)
            stepped(model, optimizer, torch.randn(8, 4))
            saver.load(model, optimizer, ema=ema)
        assert_same((model.state_dict(), ema.state_dict()), expected)

    run_ranks(1, run)


@pytest.mark.parametrize("change", [lambda weight: weight.data.mul_(2), lambda weight: weight.detach()[7, 7].add_(1)])
def test_a_change_outside_the_step_fails_the_save(change, tmp_path):
    def run():
        slow_down()
        model = nn.Linear(256, 256)
        optimizer = torch.optim.Adam(model.parameters())
        with Checkpointer(tmp_path) as saver:
            saver.save(1, model, optimizer)
            pending = saver.save_async(2, model, optimizer, overlap=True)
            change(model.weight)
            with pytest.raises(UsageError, match="outside the optimizer's step"):
                pending.result()

    run_ranks(1, run)
    assert layerzero_ckpt.open(tmp_path).iteration == 1


def test_a_swap_for_the_average_and_back_fails_the_save(tmp_path, monkeypatch):
    """As Diffusers' EMAModel does around a validation: through `.data`, which torch does not count."""
    model = nn.Linear(256, 256)
    start, trained, swapped = staging.StagingCopy.start, model.weight.detach().clone(), threading.Event()

    def copy_during_the_swap(*arguments):
        is_late = threading.current_thread().name == "layerzero-copy" and swapped.wait(10)
        start(*arguments)
        if is_late:
            model.weight.data.copy_(trained)

    monkeypatch.setattr(staging.StagingCopy, "start", copy_during_the_swap)
    with Checkpointer(tmp_path) as saver:
        pending = saver.save_async(1, model, torch.optim.Adam(model.parameters()), overlap=True)
        model.weight.data.normal_()
        swapped.set()
        with pytest.raises(UsageError, match="outside the optimizer's step"):
            pending.result()


@pytest.mark.parametrize(
    "change", ["format", "rebound", "frozen", "no gradient", "in state", "a load", "a second save"]
)
def test_what_else_a_loop_does_leaves_the_values_of_the_call(change, tmp_path):
    def run():
        model = nn.Sequential(nn.Conv2d(32, 32, 3), nn.Conv2d(32, 32, 3))
        model.codebook = nn.Parameter(torch.rand(100, 100))
        inputs = torch.randn(1, 32, 5, 5)
        optimizer, second = torch.optim.Adam(model.parameters()), torch.optim.SGD(model.parameters())
        with Checkpointer(tmp_path / "run") as saver, Checkpointer(tmp_path / "best") as other:
            other.save(1, model)
            stepped(model, optimizer, inputs)
            model[0].requires_grad_(False)
            expected = copy.deepcopy(model.state_dict())
            delays = [0.3]
            slow_down(lambda: delays.pop() if delays else 0)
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
        with layerzero_ckpt.open(tmp_path / "run") as checkpoint:
            assert_same({name: checkpoint.read(name) for name in expected}, expected)

    run_ranks(1, run)


def with_another_step(params):
    optimizer = torch.optim.SGD(params)
    optimizer.step = lambda: None
    return optimizer


class ScheduleFree(torch.optim.SGD):
    def train(self):
        pass


class Wrapper:
    def __init__(self, params):
        self.optimizer = torch.optim.SGD(params)


@pytest.mark.parametrize(
    ("max_norm", "make_optimizer", "reason"),
    [
        (1.0, torch.optim.SGD, "max_norm"),
        (None, lambda params: None, "no optimizer"),
        (None, ScheduleFree, "train()"),
        (None, Wrapper, "not known what Wrapper does"),
        (None, with_another_step, "replaced"),
        (None, functools.partial(torch.optim.Adam, capturable=True), "capturable"),
    ],
)
def test_where_it_is_unsafe_the_save_takes_the_full_pause_and_says_so(
    max_norm, make_optimizer, reason, tmp_path, caplog
):
    model = nn.Embedding(4, 4, max_norm=max_norm)
    expected = model.weight.detach().clone()
    with Checkpointer(tmp_path) as saver:
        saver.save_async(1, model, make_optimizer(model.parameters()), overlap=True)
        model.weight.data.zero_()
    assert torch.equal(layerzero_ckpt.open(tmp_path).read("weight"), expected)
    assert reason in caplog.text
