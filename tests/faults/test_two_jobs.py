"""One writer: the job that began to save last owns the root."""

import itertools
import os
import shutil
import signal
import threading

import pytest

from layerzero_ckpt import Checkpointer, KeepLast
from layerzero_ckpt.errors import Superseded
from tests.faults.file_calls import CALLS, before_each_call
from tests.rigs.plain import Gate, cli
from tests.rigs.ranks import RanksFailed, run_ranks
from tests.rigs.stamped import iterations, load, save, stamped

REAL_CALLS = {name: getattr(os, name) for name in CALLS}


def in_another_process(work):
    pid = os.fork()
    if pid == 0:
        try:
            vars(os).update(REAL_CALLS)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0


def save_stamp(saver, iteration, stamp):
    saver.save(iteration, stamped(stamp), state={"stamp": stamp})


@pytest.mark.slow
@pytest.mark.parametrize("iteration", [1, 2], ids=["replacing", "pruning"])
def test_a_job_that_stalls_before_any_call_changes_nothing_of_a_newer_one(iteration, tmp_path, monkeypatch):
    def newer_job():
        with Checkpointer(root) as saver:
            saver.load(stamped(0))
            for each in (2, 3, 1):
                save_stamp(saver, each, 70 + each)

    outcomes = []
    for at in itertools.count():
        root = tmp_path / str(at)
        calls = itertools.count()
        with monkeypatch.context() as patch, Checkpointer(root, keep=KeepLast(1)) as older:
            save_stamp(older, 1, 1)
            older.load(stamped(0))  # waits for its pruning
            before_each_call(
                lambda *_, calls=calls, at=at: next(calls) == at and in_another_process(newer_job), patch.setattr
            )
            try:
                save_stamp(older, iteration, 50)
                outcomes.append("saved")
            except Superseded:
                outcomes.append("superseded")
        if next(calls) <= at:
            break
        assert [load(root, iteration=each) for each in (None, 1, 2, 3)] == [71, 71, 72, 73], at
    assert outcomes.count("superseded") > 10 and outcomes.count("saved") > 3


@pytest.mark.slow
def test_every_rank_of_the_older_job_is_told_at_each_later_save(tmp_path):
    def older_job():
        from torch.distributed import barrier, get_rank

        with Checkpointer(tmp_path, keep=KeepLast(1)) as saver:
            save_stamp(saver, 1, 1)
            if get_rank() == 0:
                (tmp_path / f".writer.2.{32 * 'a'}").mkdir()  # as a newer job does
                next(tmp_path.glob(".writer.1.*")).rmdir()
            barrier()
            for method in (saver.save, lambda *arguments: saver.save_async(*arguments).result()):
                with pytest.raises(Superseded, match="A newer job has begun to save into"):
                    method(2, stamped(2))
            return saver.load(stamped(0)).iteration

    assert run_ranks(2, older_job, timeout=60) == [1, 1]


def test_readers_take_nothing(tmp_path):
    def readers():
        assert load(tmp_path) == 2
        for command in (["list"], ["verify"], ["prune", "--keep-last", 1]):
            assert cli(command[0], tmp_path, *command[1:])[0] == 0

    with Checkpointer(tmp_path) as saver:
        save_stamp(saver, 1, 1)
        save_stamp(saver, 2, 2)
        in_another_process(readers)
        save_stamp(saver, 3, 3)
    assert iterations(tmp_path) == [2, 3]


def test_a_crash_leaves_nothing_to_remove_by_hand(tmp_path):
    def crash():
        saver = Checkpointer(tmp_path)
        save_stamp(saver, 1, 1)
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RanksFailed, match="SIGKILL"):
        run_ranks(1, crash)
    assert len(list(tmp_path.glob(".writer.*"))) == 1
    save(tmp_path, 2)
    assert sorted(os.listdir(tmp_path)) == ["iter_0000001", "iter_0000002", "latest_checkpointed_iteration.txt"]


def test_a_job_goes_on_after_its_root_was_emptied(tmp_path):
    with Checkpointer(tmp_path / "run") as saver:
        save_stamp(saver, 1, 1)
        saver.load(stamped(0))
        shutil.rmtree(tmp_path / "run")
        save_stamp(saver, 2, 2)
    assert load(tmp_path / "run") == 2


def test_two_checkpointers_take_turns_in_a_root_that_is_emptied(tmp_path):
    with Checkpointer(tmp_path / "run") as first, Checkpointer(tmp_path / "run") as second:
        for iteration, saver in enumerate((first, second, first, second), start=1):
            shutil.rmtree(tmp_path / "run", ignore_errors=True)
            save_stamp(saver, iteration, iteration)
            assert load(tmp_path / "run") == iteration


def test_a_new_checkpointer_takes_the_root_back_and_the_old_one_stays_out(tmp_path):
    with Checkpointer(tmp_path) as old:
        save_stamp(old, 1, 1)
        in_another_process(lambda: save(tmp_path, 2))
        save(tmp_path, 3)
        with pytest.raises(Superseded):
            save_stamp(old, 4, 4)
    assert load(tmp_path) == 3


def test_two_checkpointers_of_one_process_take_turns(tmp_path, monkeypatch, caplog):
    (tmp_path / "run").mkdir()
    (tmp_path / "link").symlink_to("run")
    first = Checkpointer(tmp_path / "run", keep=KeepLast(2))
    second = Checkpointer(tmp_path / "link", keep=KeepLast(2))
    with first, second:
        for iteration, saver in enumerate([first, second, first, second]):
            save_stamp(saver, iteration, iteration)
        gate = Gate(monkeypatch.setattr)
        pending = first.save_async(4, stamped(4), state={"stamp": 4})
        threading.Timer(0.2, gate.open.set).start()
        save_stamp(second, 5, 5)
        assert pending.done()
    assert (iterations(tmp_path / "run"), load(tmp_path / "run"), caplog.text) == ([4, 5], 5, "")


def test_of_two_saves_that_kills_left_aside_the_later_counts(tmp_path):
    for stamp, name in ((1, "f"), (2, "a")):
        with Checkpointer(tmp_path) as saver:
            saver.load(stamped(0))
            save_stamp(saver, 1, stamp)
        shutil.copytree(tmp_path / "iter_0000001", tmp_path / f"aside {name}")
    shutil.rmtree(tmp_path / "iter_0000001")
    for name in "fa":
        (tmp_path / f"aside {name}").rename(tmp_path / f".iter_0000001.{name * 32}.replaced")
    assert load(tmp_path) == 2
    save(tmp_path, 5)
    assert load(tmp_path, iteration=1) == 2
