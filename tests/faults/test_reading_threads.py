"""A load reads on several threads, and each tells the other ranks of its progress."""

import time

import pytest
import torch
from torch import nn

from layerzero_ckpt import Checkpointer
from layerzero_ckpt.cluster import coordinator
from layerzero_ckpt.cluster.mailbox import Mailbox
from layerzero_ckpt.tensors import read_plan, reader
from tests.rigs.ranks import run_ranks
from tests.rigs.stamped import load, rank, save

pytestmark = pytest.mark.slow


def slow_down(owner, name, seconds):
    real = getattr(owner, name)

    def call(*arguments):
        time.sleep(seconds)
        return real(*arguments)

    setattr(owner, name, call)


def test_a_reading_thread_that_stalls_loses_no_message(tmp_path):
    size = 3_000_000  # enough for several threads

    def run():
        save(tmp_path, 1, size=size)
        if rank() == 0:
            coordinator._POLL_SECONDS = 0.001
            slow_down(reader.Worker, "deliver", 1)  # so that the other rank's result is waiting
            slow_down(Mailbox, "_sort", 0.1)
        return load(tmp_path, size)

    assert run_ranks(2, run, timeout=60) == [1, 1]


def test_a_rank_that_fills_strided_tensors_does_not_pass_for_frozen(tmp_path):
    def run():
        model = nn.ParameterDict({f"rank{rank()}_{number}": torch.ones(2, 3).T for number in range(20)})
        with Checkpointer(tmp_path) as saver:
            saver.save(1, model)
        if rank():
            reader._THREADS = 1
            read_plan._MAX_GAP = -1  # each tensor is a read of its own
            slow_down(reader.Worker, "deliver", 0.25)
        with Checkpointer(tmp_path, timeout=3) as saver:
            return saver.load(model).iteration

    assert run_ranks(2, run, timeout=60) == [1, 1]


def test_a_load_works_while_the_process_exits_and_pools_take_no_work(tmp_path, monkeypatch):
    size = 3_000_000
    save(tmp_path, 1, size=size)
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    assert load(tmp_path, size) == 1
