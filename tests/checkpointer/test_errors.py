"""An error carries its parts to every rank, and a bug of ours is not dressed up as one."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from layerzero_ckpt import Checkpointer, CheckpointError
from layerzero_ckpt.engine.save import snapshot
from layerzero_ckpt.errors import InternalError, Mismatch
from tests.rigs.ranks import run_ranks


class Loader:
    def state_dict(self):
        if dist.get_rank() == 1:
            raise KeyError("the user's own fault")
        return {}

    def load_state_dict(self, state):
        pass


def model():
    torch.manual_seed(0)
    return nn.Linear(2, 2)


def test_every_rank_gets_the_traceback_of_the_one_that_failed(tmp_path):
    def run():
        with pytest.raises(CheckpointError, match=r"^rank 1: KeyError") as caught:
            Checkpointer(tmp_path).save(1, model(), state={"loader": Loader()})
        return caught.value.rank_tracebacks

    for tracebacks in run_ranks(2, run):
        assert list(tracebacks) == [1]
        assert "in state_dict" in tracebacks[1]


def test_a_bug_of_ours_on_one_rank_is_an_internal_error_on_all(tmp_path):
    def run():
        if dist.get_rank() == 1:
            snapshot.has_memory = None  # so that our own code raises a TypeError
        with pytest.raises(InternalError, match="a bug in layerzero-ckpt") as caught:
            Checkpointer(tmp_path).save(1, model())
        assert not isinstance(caught.value, CheckpointError)
        return list(caught.value.rank_tracebacks)

    assert run_ranks(2, run) == [[1], [1]]


def test_a_mismatch_lists_each_kind_of_problem_on_every_rank(tmp_path):
    Checkpointer(tmp_path).save(1, nn.Linear(2, 2, bias=False))

    def run():
        with pytest.raises(Mismatch) as caught:
            Checkpointer(tmp_path).load(nn.Linear(3, 2))
        return caught.value.summary, caught.value.problems

    for summary, problems in run_ranks(2, run):
        assert str(tmp_path) in summary
        items = [problem.splitlines()[1].strip() for problem in problems]
        assert items[:2] == ["weight: [2, 2] stored, [2, 3] in the model", "bias"]


def test_a_users_own_error_class_reaches_the_other_rank(tmp_path):
    class OutOfData(Mismatch):  # local, and with other arguments: it cannot be pickled or copied
        def __init__(self, epoch, shard):
            super().__init__(f"no data in epoch {epoch}, shard {shard}")

    class Exhausted(Loader):
        def state_dict(self):
            if dist.get_rank() == 1:
                raise OutOfData(3, 7)
            return {}

    def run():
        with pytest.raises(Mismatch) as caught:
            Checkpointer(tmp_path).save(1, model(), state={"loader": Exhausted()})
        return str(caught.value)

    assert run_ranks(2, run) == ["rank 1: no data in epoch 3, shard 7"] * 2


def test_ranks_that_fail_differently_keep_their_remedies(tmp_path):
    class Failing(Loader):
        def state_dict(self):
            raise Mismatch(f"Fault {dist.get_rank()}.", remedy=f"Remedy {dist.get_rank()}.")

    def run():
        with pytest.raises(Mismatch) as caught:
            Checkpointer(tmp_path).save(1, model(), state={"loader": Failing()})
        return len(caught.value.problems), caught.value.remedy

    assert run_ranks(2, run) == [(2, "Remedy 0. Remedy 1.")] * 2


@pytest.mark.parametrize("make", [random.Random, np.random.RandomState, np.random.default_rng])
def test_a_generator_that_does_not_fit_is_refused_before_any_weight_changes(tmp_path, make):
    Checkpointer(tmp_path).save(1, model(), state={"stream": 5})
    target = nn.Linear(2, 2)
    before = target.weight.clone()
    with pytest.raises(Mismatch, match=r"state\['stream'\] does not fit"):
        Checkpointer(tmp_path).load(target, state={"stream": make()})
    assert torch.equal(target.weight, before)
