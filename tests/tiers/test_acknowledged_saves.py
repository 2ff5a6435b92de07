"""Ways in which a save that was acknowledged could be lost, though no node was."""

import ctypes
import multiprocessing
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from layerzero_ckpt import Checkpointer, CheckpointError
from layerzero_ckpt.engine.load import loader, opening, sources
from layerzero_ckpt.engine.save import file_copies
from layerzero_ckpt.engine.save.plan import FilePlan
from layerzero_ckpt.errors import CorruptCheckpoint, Pruned, RootInUse, RootVanished, StorageError, Superseded
from tests.rigs.nodes import Cluster
from tests.rigs.plain import cli
from tests.rigs.ranks import run_ranks
from tests.rigs.stamped import iterations, load, rank, stamped

RECORD = "latest_local_save.json"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "mount/root"


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"


def put(saver, save, stamp=None):
    """`save` is an iteration, or a string such as "3L" for the local tier."""
    iteration = int(str(save).rstrip("L"))
    stamp = iteration if stamp is None else stamp
    saver.save(iteration, stamped(stamp), state={"stamp": stamp}, tier="local" if "L" in str(save) else "durable")


def resume(root, local, *saves, start=None, stamp=None, **options):
    with Checkpointer(root, local=local, **options) as saver:
        saver.load(stamped(-1), iteration=start)
        for save in saves:
            put(saver, save, stamp)


def test_two_runs_that_have_had_one_path_keep_their_own_local_saves(root, local):
    resume(root, local, 10, "90L")
    aside = root.rename(root.with_name("first"))
    resume(root, local, "1L")
    assert (load(aside, local=local), load(root, local=local)) == (90, 1)
    resume(aside, local, "91L")
    assert len(list(local.glob("*/iter_*"))) == 2  # the move has left nothing behind


def test_a_copy_of_a_root_deletes_nothing_of_the_original(root, local):
    resume(root, local, "2L")
    copy = shutil.copytree(root, root.with_name("copy"))
    resume(copy, local, "3L", stamp=torch.nan)
    assert (load(root, local=local), load(copy, local=local, iteration=2)) == (2, 2)


def test_new_credentials_leave_no_save_behind(tmp_path, local):
    for start in range(1, 4):
        resume(f"memory://{tmp_path.name}", local, f"{start}L", storage_options={"token": start})
    assert [folder.name for folder in local.glob("*/iter_*")] == ["iter_0000003"]


def test_a_root_whose_name_is_not_utf8(tmp_path, local):
    root = tmp_path / os.fsdecode("测试".encode("gbk"))
    resume(root, local, 1, "2L")
    assert load(root, local=local) == 2


@pytest.mark.parametrize("tier", ["", "L"], ids=["durable", "local"])
@pytest.mark.parametrize("gone", ["a folder above it", "the root", "the root, renamed"])
def test_saves_fail_while_the_root_is_away_and_go_on_once_it_is_back(gone, tier, root, local):
    mount = root.parent if gone == "a folder above it" else root
    with Checkpointer(root, local=local) as saver:
        put(saver, 10)
        put(saver, "20L")
        saver.load(stamped(-1))  # waits for the pruning
        away = mount.rename(mount.with_name("away"))
        if gone != "the root, renamed":
            mount.mkdir()  # as an unmount leaves it
        with pytest.raises(StorageError, match="is not mounted") as caught:
            put(saver, f"30{tier}")
        assert not isinstance(caught.value, Superseded) and not list(mount.glob("*"))
        away.rename(mount)
        assert load(root, local=local) == 20
        put(saver, f"40{tier}")
    assert load(root, local=local) == 40


def test_saves_fail_once_a_bind_mount_of_the_same_disk_is_gone(tmp_path):
    root, volume = tmp_path / "root", tmp_path / "disk/volume"
    root.mkdir()
    volume.mkdir(parents=True)
    time.sleep(0.05)  # the clock of a file system is coarse

    def run():
        own_mounts = 0x20000  # CLONE_NEWNS
        if ctypes.CDLL(None).unshare(own_mounts) or subprocess.run(["mount", "--make-rprivate", "/"]).returncode:
            return False
        subprocess.run(["mount", "--bind", volume, root], check=True)
        with Checkpointer(root) as saver:
            put(saver, 1)
            saver.load(stamped(-1))  # waits for the pruning
            subprocess.run(["umount", "--lazy", root], check=True)
            with pytest.raises(RootVanished):
                put(saver, 2)
        return True

    if not run_ranks(1, run, timeout=60)[0]:
        pytest.skip("this user may not mount")
    assert (iterations(volume), iterations(root)) == ([1], [])


def test_a_local_folder_that_is_deleted_in_mid_run_is_made_anew(root, local):
    with Checkpointer(root, local=local) as saver:
        for iteration in range(1, 4):
            put(saver, f"{iteration}L")
            assert saver.load(stamped(-1)).iteration == iteration
            shutil.rmtree(local)
        put(saver, "4L")
    assert load(root, local=local) == 4


def test_a_local_folder_that_is_deleted_during_a_save_costs_only_its_local_copy(root, local, monkeypatch, caplog):
    real = FilePlan.write

    def after_a_cleaner(*arguments):
        monkeypatch.undo()
        shutil.rmtree(local)
        return real(*arguments)

    with Checkpointer(root, local=local) as saver:
        put(saver, "1L")
        monkeypatch.setattr(FilePlan, "write", after_a_cleaner)
        put(saver, 2)
        assert "was deleted during the save" in caplog.text
        put(saver, "3L")
    assert (load(root), load(root, local=local)) == (2, 3)


@pytest.mark.parametrize("has_saved", [False, True])
def test_a_root_that_is_deleted_and_made_again_takes_saves(has_saved, root):
    with Checkpointer(root) as saver:
        if has_saved:
            put(saver, 1)
            saver.load(stamped(-1))  # waits for the pruning
        # As if it had been deleted, and its inode had gone to the next new folder.
        logs = root.rename(root.with_name("logs"))
        subprocess.run(["find", logs, "-mindepth", "1", "-delete"], check=True)
        (logs / "train.log").touch()
        root.mkdir()
        put(saver, 2)
    assert load(root) == 2


def test_a_new_checkpointer_works_where_the_root_of_a_live_one_was_moved_away(root):
    with Checkpointer(root) as old:
        put(old, 5)
        old.load(stamped(-1))  # waits for the pruning
        aside = root.rename(root.with_name("root.old"))
        with Checkpointer(root) as new:
            put(new, 1)
            with pytest.raises(RootVanished):
                put(old, 6)
            put(new, 2)
    assert (iterations(aside), iterations(root)) == ([5], [1, 2])


def train_on(root, **options):
    with Checkpointer(root, local=options.pop("local", None)) as saver:
        return saver.load(stamped(-1), state={"stamp": None}, **options).iteration


@pytest.mark.parametrize("is_rewound", [False, True])
def test_a_job_without_the_tier_does_not_train_on_past_a_local_save(is_rewound, root, local):
    resume(root, local, 10)
    if is_rewound:
        resume(root, local, 200)
    resume(root, local, "90L", start=10 if is_rewound else None)
    with pytest.raises(RootInUse, match=r"iteration 90 into its local tier.*local=FOLDER.*iteration=10"):
        train_on(root)
    assert (load(root), train_on(root, weights_only=True), train_on(root, iteration=10)) == (10, 10, 10)
    assert train_on(root, local=local) == 90
    shutil.rmtree(local)
    assert train_on(root, local=local) == 10


def test_a_job_without_the_tier_or_an_optimizer_does_not_overtake_a_local_save(root, local):
    run_ranks(1, lambda: resume(root, local, 10, "90L"), timeout=60)
    with pytest.raises(RootInUse, match="iteration 90"):
        resume(root, None, 20)
    assert load(root, local=local) == 90


def test_a_job_without_the_tier_trains_on_from_a_save_that_both_tiers_have(root, local):
    resume(root, local, "5L", 10)
    assert train_on(root) == 10


def save_before(module, name, monkeypatch, job):
    """Have another job run just before the next call of a function."""
    real = getattr(module, name)

    def after_the_job(*arguments):
        monkeypatch.undo()
        run_ranks(1, job, timeout=60)
        return real(*arguments)

    monkeypatch.setattr(module, name, after_the_job)


def test_a_load_beside_a_job_that_saves_takes_the_newer_save(root, local, monkeypatch):
    resume(root, local, "100L")
    save_before(sources, "RankFile", monkeypatch, lambda: resume(root, local, "101L"))
    assert load(root, local=local) == 101


def test_a_load_does_not_take_a_local_save_that_has_replaced_the_one_it_chose(root, local, monkeypatch):
    """It would not know that save's durable parent, which the run falls back to."""
    resume(root, local, 1, "2L")
    save_before(opening, "_open_native", monkeypatch, lambda: resume(root, local, "2L"))
    with pytest.raises(Pruned, match="replaced by another save"):
        resume(root, local, "3L")


@pytest.mark.parametrize("step", ["_open_native", "fill_on_all_ranks"])
def test_a_load_is_told_that_another_node_than_the_first_has_cleared_its_save(step, tmp_path, monkeypatch):
    cluster = Cluster(tmp_path)
    cluster.run("ab", [1, "2L"])
    (folder,) = cluster.disk("b").glob("*/iter_0000002")
    module = opening if step == "_open_native" else loader
    real = getattr(module, step)

    def once_cleared(coordinator, *arguments):
        coordinator.run_on_rank_0(lambda: shutil.rmtree(folder))
        return real(coordinator, *arguments)

    monkeypatch.setattr(module, step, once_cleared)
    assert cluster.run("ab").start.startswith("Pruned: ")


def test_a_local_save_loses_its_manifest_before_its_other_files(root, local, monkeypatch):
    resume(root, local, "1L")
    (folder,) = local.glob("*/iter_0000001")
    real = shutil.rmtree
    left = []

    def rmtree(path, **options):
        if path.endswith(folder.name):
            left.extend(os.listdir(path))
        real(path, **options)

    monkeypatch.setattr(shutil, "rmtree", rmtree)
    resume(root, local, "2L")
    assert left == ["model_0.pt"] and not folder.exists()


@pytest.mark.parametrize("cause", ["not mounted", "no tier", "a damaged record"])
def test_a_run_whose_only_save_cannot_be_found_does_not_start_anew(cause, root, local):
    resume(root, local, "500L")
    if cause == "not mounted":
        local.rename(local.with_name("away"))
    if cause == "a damaged record":
        (root / RECORD).write_text("{")
    with pytest.raises(CorruptCheckpoint, match=f"no other checkpoint of that run.*delete .*{RECORD}"):
        load(root, local=None if cause == "no tier" else local)
    (root / RECORD).unlink()
    assert load(root, local=local) is None


def test_a_job_that_starts_over_spares_a_run_with_only_local_saves(root, local):
    run_ranks(1, lambda: resume(root, local, "500L"), timeout=60)
    with Checkpointer(root, local=local) as saver, pytest.raises(RootInUse, match="iteration 500"):
        put(saver, "10L")
    assert load(root, local=local) == 500


def test_a_durable_save_with_nan_leaves_the_finite_one_of_its_iteration(root, local):
    with Checkpointer(root, local=local) as saver:
        put(saver, "5L")
        with pytest.raises(CheckpointError, match="the only finite one"):
            put(saver, 5, stamp=torch.nan)
    assert load(root, local=local) == 5


def test_a_resume_and_list_name_the_last_finite_save_of_either_tier(root, local):
    resume(root, local, 100, "190L")
    listed = cli("list", root, "--json")[1]
    assert listed["current"] == 190 and [row["fallback"] for row in listed["checkpoints"]] == [True, False]
    resume(root, local, "200L", stamp=torch.nan)
    with Checkpointer(root, local=local) as saver, pytest.raises(CheckpointError) as caught:
        saver.load(stamped(-1), state={"stamp": None})
    assert "iteration 190, in the local tier" in str(caught.value) and "100" not in caught.value.remedy
    status, _, error = cli("list", root)
    assert status == 1 and "These are finite: 190, 100" in error


@pytest.mark.slow
def test_the_last_finite_save_gets_back_the_copies_that_a_node_took_with_it(root, tmp_path):
    def on_nodes(work):
        return run_ranks(3, lambda: work(tmp_path / f"node{rank()}"), timeout=60)

    def diverge(local):
        resume(root, local, "2L")
        resume(root, local, "3L", stamp=torch.nan)

    on_nodes(diverge)
    shutil.rmtree(tmp_path / "node0")
    on_nodes(lambda local: resume(root, local, "4L", "5L", stamp=torch.nan))
    shutil.rmtree(tmp_path / "node1")
    assert on_nodes(lambda local: load(root, local=local, iteration=2)) == [2] * 3


def test_an_older_job_that_copies_its_last_finite_save_spares_the_save_of_a_newer_job(root, tmp_path):
    stalled, overtaken = multiprocessing.Event(), multiprocessing.Event()

    def on_nodes(work):
        return run_ranks(2, lambda: work(tmp_path / f"node{rank()}"), timeout=60)

    def diverge(local):
        resume(root, local, 1, "2L")
        resume(root, local, "3L", stamp=torch.nan)

    def stall_before_copying(local):
        real = file_copies._start_folder

        def once_overtaken(*arguments):
            stalled.set()
            overtaken.wait(60)
            real(*arguments)

        file_copies._start_folder = once_overtaken
        with pytest.raises(RootVanished):  # the newer job has ended, and left no fence
            resume(root, local, "4L", stamp=torch.nan)

    on_nodes(diverge)
    shutil.rmtree(tmp_path / "node0")
    with ThreadPoolExecutor() as pool:
        older = pool.submit(on_nodes, stall_before_copying)
        assert stalled.wait(60)
        on_nodes(lambda local: resume(root, local, "2L", start=1, stamp=22))
        overtaken.set()
    shutil.rmtree(tmp_path / "node1")
    assert on_nodes(lambda local: load(root, local=local)) == [22, 22]
    older.result()


def test_prune_keeps_what_a_rewound_run_falls_back_to(root, local):
    resume(root, local, 100, 200, 300)
    resume(root, local, "110L", start=100)
    assert cli("prune", root, "--keep-last", 1)[0] == 0
    shutil.rmtree(local)
    assert (iterations(root), load(root, local=local)) == ([100, 300], 100)


def test_a_run_resumes_from_a_local_folder_that_cannot_be_written(root, local, monkeypatch, caplog):
    resume(root, local, "7L")
    real = os.mkdir

    def mkdir(path, *rest, **named):
        if str(path).startswith(str(local)):
            raise OSError(30, "Read-only file system")
        real(path, *rest, **named)

    monkeypatch.setattr(os, "mkdir", mkdir)
    with Checkpointer(root, local=local) as saver:
        assert saver.load(stamped(-1)).iteration == 7
        put(saver, 8)
    assert load(root) == 8 and "gets no copy in the local tier" in caplog.text
