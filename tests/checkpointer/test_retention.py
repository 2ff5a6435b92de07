"""Which checkpoints stay, in a job and with `layerzero-ckpt prune`."""

import shutil
from pathlib import Path

import pytest
import torch

from layerzero_ckpt import Checkpointer, CheckpointError, KeepEvery, KeepLast
from layerzero_ckpt.errors import StorageError
from layerzero_ckpt.formats import tracker
from tests.rigs.plain import cli, flip_bit
from tests.rigs.stamped import iterations, load, save, stamped


@pytest.mark.parametrize(
    ("keep", "flags", "expected"),
    [
        ([KeepLast(3)], "--keep-last 3", [9, 10, 11]),
        ([KeepEvery(4)], "--keep-every 4", [4, 8, 11]),
        ([KeepLast(2), KeepEvery(3, last=2)], "--keep-last 2 --keep-every 3:2", [6, 9, 10, 11]),
    ],
)
def test_policies_combine_alike_in_a_job_and_on_the_command_line(keep, flags, expected, tmp_path):
    save(tmp_path / "job", *range(1, 12), keep=keep)
    assert iterations(tmp_path / "job") == expected
    save(root := tmp_path / "all", *range(1, 12))
    assert cli("prune", root, *flags.split(), "--dry-run", "--json")[1]["kept"] == expected
    assert iterations(root) == list(range(1, 12))
    assert cli("prune", root, *flags.split())[0] == 0
    assert iterations(root) == expected and load(root) == 11


def test_after_a_rewind_the_abandoned_iterations_are_not_the_newest(tmp_path):
    save(tmp_path, 10, 20, 30, 40, 50)

    def resume_and_save(iteration, start=None):
        with Checkpointer(tmp_path, keep=[KeepLast(2)]) as saver:
            saver.load(stamped(0), iteration=start)
            saver.save(iteration, stamped(iteration), state={"stamp": iteration})
        assert load(tmp_path) == iteration
        return iterations(tmp_path)

    assert resume_and_save(35, start=20) == [20, 35, 40, 50]
    assert resume_and_save(45) == [35, 45, 50]
    assert resume_and_save(55) == [45, 55]


@pytest.mark.parametrize("failures", [1, 2])
def test_an_iteration_stays_in_the_run_when_saving_it_again_fails_at_the_tracker(failures, tmp_path, monkeypatch):
    def no_space(*_):
        raise StorageError("The disk is full.")

    with Checkpointer(tmp_path, keep=[KeepLast(2)]) as saver:
        model = stamped(0)
        saver.save(10, model)
        saver.save(20, model)
        with monkeypatch.context() as patch:
            patch.setattr(tracker, "write_tracker", no_space)
            for _ in range(failures):
                with pytest.raises(StorageError, match="full"):
                    saver.save(20, model)
        saver.save(30, model)
    assert iterations(tmp_path) == [20, 30]


def test_what_is_not_surely_ours_is_never_deleted(tmp_path):
    root = tmp_path / "run"
    save(root, 1, 2, 4, 5, 6)
    shutil.copytree(Path(__file__).parents[1] / "data/mindspeed/a_dp2/iter_0000003", root / "iter_0000003")
    shutil.copytree(root / "iter_0000001", root / "iter_0000001.bak")
    (root / "iter_0000002").rename(tmp_path / "archived")
    (root / "iter_0000002").symlink_to(tmp_path / "archived")
    (root / "iter_0000004/eval.json").write_text("{}")
    (root / "iter_0000005/manifest.json").write_text("damaged")
    before = {path for path in tmp_path.rglob("*") if path.is_file()}
    save(root, 7, keep=[KeepLast(1)])
    gone = {str(path.relative_to(root)) for path in before if not path.exists()}
    assert gone == {f"iter_000000{i}/{name}" for i in (1, 4, 6) for name in ("manifest.json", "model_0.pt")}


def test_prune_spares_the_trackers_the_newest_good_one_and_a_save_in_progress(tmp_path):
    save(tmp_path, 1, 2, 3, 4, 5)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("4")
    flip_bit(tmp_path / "iter_0000004/model_0.pt", torch.arange(4.0) + 0.5)
    (writing := tmp_path / f".iter_0000006.{'b' * 32}.saving").mkdir()
    status, _, warnings = cli("prune", tmp_path, "--keep-last", 1)
    assert (status, iterations(tmp_path), writing.exists()) == (0, [3, 4, 5], True)
    assert "iter_0000004 is damaged" in warnings


@pytest.mark.parametrize("make", [lambda: KeepLast(0), lambda: KeepEvery(2, last=0), lambda: KeepEvery(1.5)])
def test_a_policy_that_keeps_nothing_is_refused(make):
    with pytest.raises(CheckpointError, match="at least 1"):
        make()


@pytest.mark.parametrize("weights_only", [True, False])
def test_loading_an_old_iteration_into_a_second_model_is_no_rewind(weights_only, tmp_path):
    save(tmp_path, 100, 110, 120)
    with Checkpointer(tmp_path, keep=[KeepLast(3), KeepEvery(100)]) as saver:
        saver.load(stamped(0))
        saver.load(stamped(0), iteration=100, weights_only=weights_only)
        saver.save(130, stamped(130))
        saver.save(140, stamped(140))
    assert iterations(tmp_path) == [100, 120, 130, 140]
