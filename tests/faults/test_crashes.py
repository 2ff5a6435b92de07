"""SIGKILL before every call that changes the disk, and the order of those calls."""

import itertools
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from layerzero_ckpt import Checkpointer, CheckpointError, KeepLast
from tests.faults.file_calls import before_each_call
from tests.rigs.ranks import RanksFailed, run_ranks
from tests.rigs.stamped import load, rank, save, stamped


def killed_save(root, iteration, method, victim, at, acknowledged):
    with Checkpointer(root, keep=[KeepLast(1)]) as saver:
        saver.load(stamped(-1))
        if rank() == victim:
            count = itertools.count()
            before_each_call(lambda *_: next(count) == at and os.kill(os.getpid(), signal.SIGKILL))
        outcome = getattr(saver, method)(iteration, stamped(50), state={"stamp": 50})
        if method == "save_async":
            outcome.result()
        os.close(os.open(acknowledged, os.O_CREAT))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "victim", "separate", "before", "iteration", "method"),
    [
        (1, 0, False, (), 1, "save"),
        (1, 0, False, (1, 2), 3, "save"),
        (1, 0, False, (1, 2), 2, "save_async"),
        pytest.param(2, 0, False, (2,), 2, "save", marks=pytest.mark.exhaustive),
        (2, 1, False, (2,), 3, "save_async"),
        (2, 0, True, (2,), 2, "save"),
        pytest.param(2, 1, True, (2,), 2, "save", marks=pytest.mark.exhaustive),
    ],
    ids=["first", "pruning", "again-background", "rank0", "rank1-background", "own-disks-rank0", "own-disks-rank1"],
)
def test_a_kill_at_any_boundary_leaves_a_whole_checkpoint(world, victim, separate, before, iteration, method, tmp_path):
    def root():
        return tmp_path / "disks" / str(rank() if separate else 0)

    def recover():
        stamp = load(root())
        save(root(), 9, keep=[KeepLast(1)], resume=True)
        return stamp

    run_ranks(world, lambda: save(root(), *before))
    shutil.copytree(tmp_path / "disks", tmp_path / "start")
    acknowledged, outcomes = tmp_path / "acknowledged", set()
    for at in itertools.count():
        shutil.rmtree(tmp_path / "disks")
        shutil.copytree(tmp_path / "start", tmp_path / "disks")
        acknowledged.unlink(missing_ok=True)
        try:
            run_ranks(world, lambda at=at: killed_save(root(), iteration, method, victim, at, acknowledged), timeout=30)
            break
        except RanksFailed as failure:
            assert "SIGKILL" in failure.errors.pop(victim)
            assert all(f"lost contact with rank {victim}" in error for error in failure.errors.values())
        (stamp,) = set(run_ranks(world, recover))
        assert stamp == 50 or (stamp == max(before, default=None) and not acknowledged.exists())
        outcomes.add(stamp)
        for disk in (tmp_path / "disks").iterdir():
            assert sorted(os.listdir(disk)) == ["iter_0000009", "latest_checkpointed_iteration.txt"]
    assert at >= 3 and len(outcomes) == (1 if victim and not separate else 2)


def test_everything_is_synced_before_what_points_to_it(tmp_path, monkeypatch):
    save(tmp_path, 1, 2)
    events = []

    def record(name, arguments):
        if name == "rmdir" and os.path.isabs(arguments[0]) and os.listdir(arguments[0]):
            return  # it will change nothing
        paths = [os.readlink(f"/proc/self/fd/{arguments[0]}")] if isinstance(arguments[0], int) else arguments
        paths = [os.path.relpath(os.path.realpath(path), tmp_path) for path in paths if isinstance(path, str)]
        paths = [re.sub("[0-9a-f]{16,}", "ID", path) for path in paths]
        if name in ("pwrite", "fsync", "replace") or paths[0].startswith("iter_"):
            events.append(" ".join([name, *paths]))

    with Checkpointer(tmp_path, keep=[KeepLast(1)]) as saver:
        saver.load(stamped(-1))
        before_each_call(record, monkeypatch.setattr)
        saver.save(2, stamped(3))
    work, tracker = ".iter_0000002.ID.saving", "latest_checkpointed_iteration.txt"
    assert events == [
        "fsync .",
        *(f"{call} {work}/{file}" for file in ("model_0.pt", "manifest.json") for call in ("pwrite", "fsync")),
        f"fsync {work}",
        "replace iter_0000002 .iter_0000002.ID.replaced",
        f"replace {work} iter_0000002",
        "fsync .",
        *(f"{call} .{tracker}.ID.tmp" for call in ("pwrite", "fsync")),
        f"replace .{tracker}.ID.tmp {tracker}",
        "fsync .",
        "replace iter_0000001/manifest.json iter_0000001/.unfinished",
        "unlink iter_0000001/manifest.json",
        "fsync iter_0000001",
        "unlink iter_0000001/model_0.pt",
        "unlink iter_0000001/.needed_by.this_root",
        "unlink iter_0000001/.unfinished",
        "rmdir iter_0000001",
    ]


def test_leftovers_are_skipped_with_a_warning(tmp_path, caplog):
    save(tmp_path, 1, 2, 3)
    (tmp_path / "latest_checkpointed_iteration.txt").unlink()
    (tmp_path / "iter_0000003").rename(tmp_path / f".iter_0000003.{'a' * 32}.saving")
    (tmp_path / "iter_0000002/manifest.json").unlink()
    assert load(tmp_path) == 1
    assert "iter_0000003 has not finished" in caplog.text and "iter_0000002: it has no manifest" in caplog.text
    with pytest.raises(CheckpointError, match=r"manifest\.json is missing"):
        load(tmp_path, iteration=2)


SCRIPT = """
import os, resource, signal, sys
from layerzero_ckpt import Checkpointer
from tests.rigs.stamped import stamped
saver = Checkpointer(sys.argv[1])
if sys.argv[2] == "fail":
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
saver.save_async(4, stamped(4, 5_000_000), state={"stamp": 4})
"""


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "status", "stamp"), [("work", 0, 4), ("fail", 1, None)])
def test_exit_drains_a_background_save_and_reports_its_failure(mode, status, stamp, tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path, mode], capture_output=True, text=True, timeout=120)
    assert (done.returncode, "File too large" in done.stderr) == (status, bool(status))
    assert load(tmp_path, 5_000_000) == stamp
