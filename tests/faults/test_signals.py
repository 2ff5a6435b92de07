"""Signals in the middle of a save, and ranks that freeze or lose step."""

import datetime
import faulthandler
import logging
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

from layerzero_ckpt import Checkpointer, CheckpointError
from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.engine.save import file_copies
from layerzero_ckpt.errors import UsageError
from tests.rigs.ranks import RanksFailed, run_ranks
from tests.rigs.stamped import iterations, load, rank, stamped

pytestmark = pytest.mark.slow


def once_before(name, action):
    """Runs `action` at the next call of a function of `os`."""
    real = getattr(os, name)

    def call(*arguments):
        setattr(os, name, real)
        action()
        return real(*arguments)

    setattr(os, name, call)


def send(number):
    return lambda: signal.pthread_kill(threading.main_thread().ident, number)


def save_stamp(saver, iteration):
    return saver.save(iteration, stamped(iteration), state={"stamp": iteration})


def warnings():
    seen = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: seen.append(record.getMessage())
    logging.getLogger("layerzero_ckpt").addHandler(handler)
    return seen


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_a_handler_that_saves_in_the_middle_of_a_save_leaves_both(method, tmp_path):
    def run():
        with Checkpointer(tmp_path) as saver:

            def handler(*_):
                save_stamp(saver, 2)

            signal.signal(signal.SIGTERM, handler)
            once_before("fsync" if rank() else "pwrite", send(signal.SIGTERM))
            outcome = getattr(saver, method)(1, stamped(1), state={"stamp": 1})
            if method == "save_async":
                outcome.result()
            assert signal.getsignal(signal.SIGTERM) is handler
        return load(tmp_path, iteration=1), load(tmp_path)

    assert run_ranks(2, run, timeout=60) == [(1, 2)] * 2


def test_a_handler_in_c_before_pythons_outlasts_a_save(tmp_path):
    def run():
        calls = []
        with open(tmp_path / "stacks", "w") as stacks, Checkpointer(tmp_path / "run") as saver:
            signal.signal(signal.SIGTERM, lambda *_: calls.append("Python's"))
            faulthandler.register(signal.SIGTERM, stacks, all_threads=False, chain=True)
            save_stamp(saver, 1)
            signal.raise_signal(signal.SIGTERM)
        return calls

    assert run_ranks(1, run, timeout=60) == [["Python's"]]
    assert "most recent call first" in (tmp_path / "stacks").read_text()


def test_ctrl_c_waits_for_the_save(tmp_path):
    def run():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with Checkpointer(tmp_path) as saver:
            once_before("pwrite", send(signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                save_stamp(saver, 1)
            save_stamp(saver, 2)

    run_ranks(2, run, timeout=60)
    assert iterations(tmp_path) == [1, 2]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_second_ctrl_c_breaks_off_and_the_ranks_meet_in_the_next_save(victim, tmp_path):
    def run():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with Checkpointer(tmp_path) as saver:
            if rank() == victim:
                once_before("pwrite", lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
            with pytest.raises(KeyboardInterrupt if rank() == victim else CheckpointError) as caught:
                save_stamp(saver, 1)
            assert rank() == victim or f"rank {victim} has broken off" in str(caught.value)
            save_stamp(saver, 2)
        return load(tmp_path)

    assert run_ranks(2, run, timeout=60) == [2, 2]
    assert iterations(tmp_path) == [2]


def test_a_save_from_within_a_save_or_a_load_is_refused_and_harms_neither(tmp_path):
    def run():
        refusals = []
        with Checkpointer(tmp_path) as saver:

            def handler(*_):
                with pytest.raises(UsageError) as caught:
                    save_stamp(saver, 2)
                refusals.append(caught.value.summary.partition(" is under way")[0])

            signal.signal(signal.SIGALRM, handler)
            once_before("pwrite", lambda: signal.raise_signal(signal.SIGALRM))
            save_stamp(saver, 1)
            saver.load(stamped(0))
            once_before("preadv", lambda: signal.raise_signal(signal.SIGALRM))
            saver.load(stamped(0))
        return refusals, load(tmp_path)

    assert run_ranks(2, run, timeout=60) == [(["A save", "A load"], 1)] * 2


def test_a_save_is_not_taken_for_a_load(tmp_path):
    def run():
        with Checkpointer(tmp_path) as saver:
            with pytest.raises(UsageError, match="rank 1 is in a load, and rank 0 in a save"):
                saver.load(stamped(0)) if rank() else save_stamp(saver, 1)
            save_stamp(saver, 1)

    run_ranks(2, run, timeout=60)


def freeze_until(path):
    """Stops this process, all threads included, until the file exists."""
    victim = os.getpid()
    if os.fork() == 0:
        deadline = time.monotonic() + 60
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        os.kill(victim, signal.SIGCONT)
        os._exit(0)
    os.kill(victim, signal.SIGSTOP)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_frozen_rank_is_named_and_then_given_up(victim, tmp_path):
    witness = 0 if victim else 1

    def run():
        with Checkpointer(tmp_path / "run") as saver:  # the first save is slow, on a busy machine
            save_stamp(saver, 1)
        with Checkpointer(tmp_path / "run", timeout=4) as saver:
            seen = warnings()
            if rank() == victim:
                once_before("pwrite", lambda: freeze_until(tmp_path / "thaw"))
            with pytest.raises(CheckpointError) as caught:
                save_stamp(saver, 2)
            if rank() == witness:  # any earlier, and it would hear of another rank's giving up instead
                (tmp_path / "thaw").touch()
            dist.barrier()
            save_stamp(saver, 3)
        return str(caught.value), seen

    results = run_ranks(3, run, timeout=90)
    error, seen = results[witness]
    assert f"rank {victim} has shown no progress for 4 s" in error
    assert f"A save is waiting for rank {victim}, silent" in seen[0]
    assert iterations(tmp_path / "run") == [1, 3]


def test_a_rank_that_freezes_while_it_receives_a_replica_is_named(tmp_path):
    def run():
        local = tmp_path / f"node{rank()}"
        with Checkpointer(tmp_path / "run", local=local) as saver:  # the first save is slow, on a busy machine
            save_stamp(saver, 1)
        with Checkpointer(tmp_path / "run", local=local, timeout=4) as saver, pytest.MonkeyPatch.context() as patch:
            if rank() == 1:
                patch.setattr(file_copies, "_receive", lambda *_: freeze_until(tmp_path / "thaw"))
            with pytest.raises(CheckpointError) as caught:
                saver.save(2, stamped(2), tier="local")
            (tmp_path / "thaw").touch()
            patch.undo()
            dist.barrier()
            saver.save(3, stamped(3), tier="local")
        return str(caught.value)

    assert "rank 1 has shown no progress for 4 s" in run_ranks(2, run, timeout=90)[0]
    assert [file.parent.name[-1] for file in (tmp_path / "node1").rglob("model_0.pt")] == ["3"]


def test_warnings_repeat_and_come_before_the_jobs_own_timeout_and_spare_a_rank_that_works():
    def run():
        dist.barrier()
        group = dist.new_group(timeout=datetime.timedelta(seconds=2))
        coordinator = Coordinator(group)
        coordinator.barrier()
        seen = warnings()

        def work():
            end = time.monotonic() + 4
            while rank() and time.monotonic() < end:
                time.sleep(0.01)
                if rank() == 1:
                    coordinator.check()

        coordinator.run_on_all(work)
        return seen

    seen, *others = run_ranks(3, run, timeout=60)
    assert len(seen) >= 2 and all("waiting for rank 2," in message for message in seen)
    assert others == [[], []]


def test_a_death_is_noticed_though_the_rank_has_forked_a_worker(tmp_path):
    def run():
        coordinator = Coordinator()
        coordinator.barrier()
        if rank() == 0:
            with pytest.raises(CheckpointError, match="lost contact with rank 1"):
                coordinator.barrier()
            (tmp_path / "noticed").touch()
            return
        if os.fork() == 0:
            time.sleep(10)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RanksFailed, match="SIGKILL"):
        run_ranks(2, run, timeout=60)
    assert (tmp_path / "noticed").exists()


@pytest.mark.parametrize("timeout", [0, -1, "60", datetime.timedelta(seconds=5), torch.nan])
def test_a_timeout_that_cannot_work_is_refused(timeout, tmp_path):
    with pytest.raises(UsageError, match="number of seconds"):
        Checkpointer(tmp_path, timeout=timeout)
