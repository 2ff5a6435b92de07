"""Full, forbidden, separate and unusual file systems."""

import errno
import fcntl
import os
import stat
import threading
import time

import pytest
import torch

from layerzero_ckpt import Checkpointer, CheckpointError, KeepLast, PerRank
from layerzero_ckpt.io.sink import DISK_CHUNK
from tests.rigs.plain import assert_same, flip_bit, job, train, whole
from tests.rigs.ranks import run_ranks
from tests.rigs.stamped import iterations, load, rank, save, stamped

pytestmark = pytest.mark.slow


def error_of(action):
    with pytest.raises(CheckpointError) as caught:
        action()
    return f"{type(caught.value).__name__}: {caught.value}"


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_a_full_disk_is_every_ranks_error_and_harms_nothing(method, mount):
    root = mount("tmpfs", "size=6m")

    def run():
        save(root, 1)
        with Checkpointer(root) as saver:

            def too_much():
                getattr(saver, method)(2, stamped(2, 2_000_000 if rank() else 10))
                saver.save(3, stamped(3))  # a background save's error comes out of the next one

            message = error_of(too_much)
            assert load(root) == 1
            saver.save(4, stamped(4), state={"stamp": 4})
        return message, load(root)

    ((message, stamp),) = set(run_ranks(2, run))
    assert stamp == 4 and "rank 1: cannot write" in message and "model_1.pt" in message and "disk is full" in message
    assert sorted(os.listdir(root)) == ["iter_0000001", "iter_0000004", "latest_checkpointed_iteration.txt"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to change the user of one rank")
def test_a_folder_that_one_rank_cannot_write_is_reported_at_the_start(tmp_path):
    def run():
        real = os.makedirs

        def as_nobody(*arguments, **options):  # only here, since the ranks meet through a file of root's
            os.seteuid(65534 * rank())
            try:
                real(*arguments, **options)
            finally:
                os.seteuid(0)

        os.makedirs = as_nobody
        return error_of(lambda: Checkpointer(tmp_path / str(rank())))

    (message,) = set(run_ranks(2, run))
    assert "rank 1: The save folder" in message and "Permission denied" in message


def test_a_path_under_a_file_is_reported_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    assert "cannot be written" in error_of(lambda: Checkpointer(tmp_path / "file/run"))


def test_a_read_only_folder_loads_and_refuses_saves(mount):
    root = mount("tmpfs")
    save(root, 1)
    mount("tmpfs", "remount,ro")
    assert load(root) == 1
    assert "Read-only file system" in error_of(lambda: save(root, 2))


class Broken:
    def state_dict(self):
        return {"value": 1 // (1 - rank())}

    def load_state_dict(self, state):
        raise OSError("the data set is gone")


def test_an_exception_on_one_rank_is_raised_on_all(tmp_path):
    def run():
        with Checkpointer(tmp_path) as saver:
            saving = error_of(lambda: saver.save(1, stamped(1), state={"loader": PerRank(Broken())}))
            saver.save(1, stamped(1), state={"loader": {}})
            return saving, error_of(lambda: saver.load(stamped(0), state={"loader": Broken()} if rank() else {}))

    ((saving, loading),) = set(run_ranks(2, run))
    assert "rank 1: ZeroDivisionError" in saving and "rank 1: OSError: the data set is gone" in loading


def test_a_rank_in_a_long_write_stops_when_another_fails(tmp_path):
    def run():
        model = torch.nn.ModuleDict({f"rank{rank()}": torch.nn.ParameterList(torch.zeros(1 << 20) for _ in range(60))})
        writes, real = [], os.pwrite

        def pwrite(*arguments):
            if rank():
                raise OSError(errno.EIO, "Input/output error")
            writes.append(time.sleep(1))
            return real(*arguments)

        with Checkpointer(tmp_path) as saver:
            os.pwrite = pwrite
            return error_of(lambda: saver.save(1, model)), len(writes)

    (first, writes), (second, _) = run_ranks(2, run)
    assert first == second and "rank 1: cannot write" in first and writes < (240 << 20) // DISK_CHUNK


def test_damage_in_one_ranks_file_is_every_ranks_error(tmp_path):
    run_ranks(2, lambda: save(tmp_path, 1, 2))
    flip_bit(tmp_path / "iter_0000002/model_1.pt", torch.arange(4.0) + 1000.25)
    (message,) = set(run_ranks(2, lambda: error_of(lambda: load(tmp_path))))
    assert "CorruptCheckpoint: rank 1:" in message and "model_1.pt: checksum mismatch in rank1.0 (model)" in message
    assert "iteration=1" in message


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_a_separate_disk_for_each_node(kind, tmp_path):
    def run(saving):
        model, optimizer = job(kind, seed=saving)
        with Checkpointer(tmp_path / str(rank()), keep=[KeepLast(2)]) as saver:
            for step in range(3) if saving else ():
                train(model, optimizer, 1, step)
                saver.save(step + 1, model, optimizer)
            assert saving or saver.load(model, optimizer).iteration == 3
        return whole(model, optimizer)

    saved = run_ranks(2, lambda: run(True))
    assert iterations(tmp_path / "0") == iterations(tmp_path / "1") == [2, 3]
    assert sorted(os.listdir(tmp_path / "1/iter_0000003")) == ["manifest.json", "model_1.pt"]
    assert_same(run_ranks(2, lambda: run(False)), saved)
    (message,) = run_ranks(1, lambda: error_of(lambda: run(False)))
    assert "model_1.pt: the file is missing" in message and "cannot see those files" in message


def test_a_file_system_that_refuses_direct_io(mount):
    root = mount("ramfs")
    with pytest.raises(OSError, match="Invalid argument"):
        os.open(root / "probe", os.O_CREAT | os.O_DIRECT)
    save(root, 1, size=3_000_000)
    assert load(root, 3_000_000) == 1


@pytest.mark.parametrize("refuse", [True, False], ids=["refused", "taken"])
def test_direct_io_that_opens_and_is_then_refused_or_taken(refuse, tmp_path, monkeypatch):
    direct = set()
    for name, real in (("pwrite", os.pwrite), ("preadv", os.preadv)):

        def call(fd, *arguments, name=name, real=real):
            if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
                direct.add(name)
                if refuse:
                    raise OSError(errno.EINVAL, "Invalid argument")
            return real(fd, *arguments)

        monkeypatch.setattr(os, name, call)
    save(tmp_path, 1, size=3_000_000)
    with open(tmp_path / "iter_0000001/model_0.pt") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert load(tmp_path, 3_000_000) == 1
    if "preadv" not in direct:
        pytest.skip("this file system keeps everything in memory")
    assert direct == {"pwrite", "preadv"}


def test_files_respect_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        save(tmp_path / "run", 1)
    finally:
        os.umask(before)
    assert {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")} == {
        (True, 0o750),
        (False, 0o640),
    }


def test_no_thread_or_file_outlives_a_checkpointer(tmp_path):
    before = set(threading.enumerate()), len(os.listdir("/proc/self/fd"))
    with Checkpointer(tmp_path, keep=[KeepLast(1)]) as saver:
        saver.save(1, stamped(1, 3_000_000))
        saver.load(stamped(0, 3_000_000))
        saver.save_async(2, stamped(2, 3_000_000))
    assert (set(threading.enumerate()), len(os.listdir("/proc/self/fd"))) == before
