"""Where a save with the overlap copies everything at the call. tests/accelerator has those that copy later."""

import functools

import pytest
import torch
from torch import nn

import layerzero_ckpt
from layerzero_ckpt import Checkpointer
from tests.rigs.plain import assert_same
from tests.rigs.ranks import run_ranks


def trained_job():
    model = nn.Embedding(9000, 1024)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.tensor([1, 8999])).sum().backward()
    optimizer.step()
    return model, optimizer


def test_host_tensors_may_be_written_to_or_freed_as_soon_as_the_call_returns(tmp_path):
    def run():
        model, optimizer = trained_job()
        moment = optimizer.state[model.weight]["exp_avg"]
        expected = [model.weight.detach().clone(), moment.clone()]
        with Checkpointer(tmp_path) as saver:
            saver.save_async(1, model, optimizer, overlap=True)
            model.weight.data[8999, 7] += 1
            moment.untyped_storage().resize_(0)
        checkpoint = layerzero_ckpt.open(tmp_path)
        assert_same([checkpoint.read("weight"), checkpoint.read("weight", "exp_avg")], expected)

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
