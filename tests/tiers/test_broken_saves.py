"""What a failed or killed save leaves in the two tiers, and how the run goes on from there."""

import contextlib
import errno
import os
import re
import shutil

import pytest

from layerzero_ckpt import Checkpointer
from layerzero_ckpt.errors import StorageError
from tests.rigs.ranks import run_ranks
from tests.rigs.stamped import iterations, load, rank, stamped

pytestmark = pytest.mark.slow
TRACKER = "latest_checkpointed_iteration.txt"
RECORD = "latest_local_save.json"


def save(root, local, iteration, tier="local", stamp=None):
    stamp = stamp or iteration
    with Checkpointer(root, local=local) as saver:
        saver.load(stamped(-1))
        saver.save(iteration, stamped(stamp), state={"stamp": stamp}, tier=tier)


@contextlib.contextmanager
def breaking_off(pattern, after=0):
    """The save ends at a rename to such a path, once `after` of them have been made."""
    real, seen = os.replace, []

    def replace(source, target):
        if re.search(pattern, os.path.normpath(target)):
            seen.append(target)
            if len(seen) > after:
                raise OSError(errno.EIO, "Input/output error")
        real(source, target)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(os, "replace", replace)
        yield


@pytest.mark.parametrize("last_rename", ["root/iter_0000003", f"root/{TRACKER}"])
def test_a_run_does_not_go_on_past_a_durable_save_that_the_root_lacks(last_rename, tmp_path):
    root, local = tmp_path / "root", tmp_path / "local"
    save(root, local, 1, "durable")
    save(root, local, 2)
    with breaking_off(last_rename):
        save(root, local, 3, "durable")
    assert load(root, local=local) == 2  # from 3, a run of 3 steps would end with 1 in its root


def test_a_durable_save_counts_once_the_tracker_names_it(tmp_path, caplog):
    root, local = tmp_path / "root", tmp_path / "local"
    save(root, local, 2)
    with breaking_off(RECORD, after=1):
        save(root, local, 3, "durable")
    with breaking_off(f"root/{TRACKER}"):
        save(root, local, 4, "durable")
    assert load(root, local=local) == 3 and "passed over" not in caplog.text and "is lost" not in caplog.text


def test_saves_that_were_never_acknowledged_take_no_room_from_the_next(tmp_path):
    root, local = tmp_path / "root", tmp_path / "local"
    save(root, local, 1)
    for iteration in (2, 1, 3):
        with breaking_off(RECORD):
            save(root, local, iteration, stamp=9)
        assert len(list(local.rglob("model_0.pt"))) == 2 and load(root, local=local) == 1


def test_a_durable_save_goes_on_if_the_local_folder_cannot_be_made(tmp_path, caplog):
    root, local = tmp_path / "root", tmp_path / "local"
    save(root, local, 1, "durable")
    shutil.rmtree(local)
    local.touch()
    with pytest.raises(StorageError):
        save(root, local, 2)
    save(root, local, 3, "durable")
    assert iterations(root) == [1, 3] and "Iteration 3 gets no copy in the local tier" in caplog.text
    assert load(root, local=local) == 3


def test_a_record_that_reached_only_a_node_that_then_left_does_not_come_back_with_it(tmp_path):
    def job():
        def places(nodes):
            return tmp_path / nodes[rank()] / "root", tmp_path / nodes[rank()] / "local"

        save(*places("ab"), 1)
        with breaking_off(f"b/root/{RECORD}"):
            save(*places("ab"), 2)
        save(*places("xb"), 5)
        root, local = places("ab")
        return load(root, local=local)

    assert run_ranks(2, job, timeout=60) == [5, 5]


def test_a_manifest_whose_version_is_damaged_falls_to_another_nodes(tmp_path):
    def job():
        root, local = tmp_path / "root", tmp_path / f"node{rank()}"
        save(root, local, 1)
        if rank() == 0:
            manifest = next(local.rglob("manifest.json"))
            manifest.write_text(re.sub(r'("version": ?)\d', r"\g<1>6", manifest.read_text()))
        return load(root, local=local)

    assert run_ranks(2, job, timeout=60) == [1, 1]
