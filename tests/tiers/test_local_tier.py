"""The local tier beside a shared root: what a save leaves on the nodes, and what a resume takes."""

import errno
import os
import shutil
import signal
import time

import pytest
import torch
import torch.distributed as dist

from layerzero_ckpt import Checkpointer, KeepLast
from layerzero_ckpt.cluster import coordinator, rendezvous
from layerzero_ckpt.engine.save.file_copies import FileCopies, keepers_of_files
from layerzero_ckpt.engine.save.staging import Staging
from layerzero_ckpt.errors import CorruptCheckpoint, StorageError, Superseded, UsageError
from layerzero_ckpt.formats.registry import open_checkpoint
from tests.rigs.nodes import Cluster
from tests.rigs.plain import assert_same, flip_bit
from tests.rigs.ranks import RanksFailed, run_ranks
from tests.rigs.stamped import iterations, load, rank, stamped

pytestmark = pytest.mark.slow
TRACKER = "latest_checkpointed_iteration.txt"
RECORD = "latest_local_save.json"


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


def names(files):
    return [f"{file.parent.name[-1]}/{file.name}" for file in files]


def save(root, local, *saves, **options):
    with Checkpointer(root, local=local, replicas=0, **options) as saver:
        saver.load(stamped(-1))
        for iteration, tier in saves:
            saver.save(iteration, stamped(iteration), state={"stamp": iteration}, tier=tier)


def test_each_file_is_an_ordinary_one_on_two_nodes_and_only_the_newest_save_stays(cluster):
    saved = cluster.run("abc", [1, "2L", "3L"], method="save_async")
    assert iterations(cluster.root) == [1]
    assert [names(cluster.files(node)) for node in "abc"] == [
        ["3/model_0.pt", "3/model_2.pt"],
        ["3/model_0.pt", "3/model_1.pt"],
        ["3/model_1.pt", "3/model_2.pt"],
    ]
    shutil.copy(cluster.files("b", "model_1.pt")[0], cluster.files("a")[0].parent)
    assert torch.equal(open_checkpoint(cluster.files("a")[0].parent).read("gain"), saved.state["model"]["gain"])
    assert torch.load(cluster.files("a")[0], weights_only=False)["iteration"] == 3


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        ("fsdp2", "abc", "xbc"),
        ("fsdp2", "abc", "cab"),
        ("fsdp2", "aabc", "bbc"),
        ("fsdp2", "ab", "b"),
        ("fsdp2", "ab", "xxbb"),
        ("ddp", "aabb", "bbxx"),
        ("fsdp1", "abc", "ca"),
    ],
    ids=["first_is_empty", "other_order", "fewer", "one_left", "more_ranks", "ddp", "flat_parameters"],
)
def test_a_resume_fetches_what_it_lacks_from_the_nodes_that_are_left(kind, before, after, tmp_path):
    cluster = Cluster(tmp_path, kind=kind)
    saved = cluster.run(before, [1, "2L"])
    resumed = cluster.run(after)
    assert resumed.start == 2 and "Taking iteration 2 from the local tier" in resumed.log
    assert_same(resumed.state, saved.state)


def test_a_durable_save_also_restarts_from_the_nodes_and_is_whole_in_the_root(tmp_path):
    cluster = Cluster(tmp_path, kind="ddp")
    saved = cluster.run("ab", ["1L", 2], method="save_async")
    assert "from the local tier" in cluster.run("xb").log
    from_root = cluster.run("xy")
    assert from_root.start == 2 and "The local save is lost" in from_root.log
    assert_same(from_root.state, saved.state)


def test_two_replicas_outlive_two_nodes_and_one_does_not(tmp_path):
    for replicas, start in ((2, 2), (1, 1)):
        cluster = Cluster(tmp_path / str(replicas), replicas=replicas)
        cluster.run("abc", [1, "2L"])
        assert cluster.run("xyc").start == start


def test_a_damaged_copy_falls_to_its_replica_and_then_to_the_root(cluster):
    durable = cluster.run("ab", [1])
    local = cluster.run("ab", ["2L"])
    flip_bit(cluster.files("a", "manifest.json")[0], at=20)
    flip_bit(cluster.files("a", "model_0.pt")[0], local.state["model"]["gain"])
    resumed = cluster.run("ab")
    assert "model_0.pt: checksum mismatch in gain (model). Trying its copy on the node of rank 1" in resumed.log
    assert "manifest.json" in resumed.log and "Taking another node's" in resumed.log
    assert_same(resumed.state, local.state)

    os.truncate(cluster.files("b", "model_0.pt")[0], 1000)
    resumed = cluster.run("ab")
    assert resumed.start == 1 and "No node has a good copy of model_0.pt" in resumed.log
    assert f"Falling back to {cluster.root}" in resumed.log
    assert_same(resumed.state, durable.state)


def test_a_stale_node_that_comes_back_is_not_believed(cluster):
    cluster.run("ab", [1, "2L"])
    cluster.run("xb", [3])
    newest = cluster.run("xb", ["4L"])
    assert_same(cluster.run("ax").state, newest.state)
    assert cluster.run("ay").start == 3  # though node a holds all of iteration 2


def test_another_runs_leftovers_are_never_taken(tmp_path):
    root, local = tmp_path / "root", tmp_path / "local"
    save(root, local, (5, "local"))
    assert load(tmp_path / "other", local=local) is None
    save(tmp_path / "other", local, (7, "local"))
    assert load(root, local=local) == 5  # and the other run has pruned nothing of this one's

    shutil.rmtree(root)
    assert load(root, local=local) is None
    save(root, tmp_path / "elsewhere", (5, "local"))
    with pytest.raises(CorruptCheckpoint, match="The local save is lost"):
        load(root, local=local)  # the same root and iteration, and yet another save


@pytest.mark.parametrize("last", [(3, "local"), (3, "durable")], ids=["local", "durable"])
def test_an_edit_of_the_tracker_is_not_undone(last, tmp_path, caplog):
    root, local = tmp_path / "root", tmp_path / "local"
    save(root, local, (1, "durable"), (2, "durable"), last)
    target = 1 if last[1] == "local" else 2
    (root / TRACKER).write_text(str(target))
    assert load(root, local=local) == target and "rewound" in caplog.text


def test_a_newer_durable_save_of_a_job_without_the_tier_wins(tmp_path):
    root, local = tmp_path / "root", tmp_path / "local"
    save(root, local, (1, "durable"), (9, "local"))
    with Checkpointer(root) as saver:
        saver.load(stamped(-1), iteration=1)  # it gives the local save up on purpose
        saver.save(2, stamped(2), state={"stamp": 2})
    assert load(root, local=local) == 2
    (root / TRACKER).write_text("1")
    assert load(root, local=local) == 1


def test_a_chosen_iteration_wins_and_its_line_goes_on_in_either_tier(tmp_path):
    root, local = tmp_path / "root", tmp_path / "local"
    save(root, local, (10, "durable"), (20, "durable"), (25, "local"))
    assert [load(root, local=local, iteration=each) for each in (20, 25)] == [20, 25]
    with Checkpointer(root, local=local) as saver:
        assert saver.load(stamped(-1), iteration=10).iteration == 10
        saver.save(11, stamped(11), state={"stamp": 11}, tier="local")
    assert load(root, local=local) == 11
    assert load(root, local=tmp_path / "empty") == 10
    save(root, local, (30, "durable"), keep=KeepLast(2))
    assert iterations(root) == [10, 30]


def test_a_diverged_local_save_keeps_the_last_finite_one(tmp_path, caplog):
    root, local = tmp_path / "root", tmp_path / "local"
    with Checkpointer(root, local=local) as saver:
        for iteration, value in enumerate([0, 1, torch.nan, torch.nan]):
            saver.save(iteration, stamped(value), state={"stamp": value}, tier="local")
        assert saver.load(stamped(-1)).iteration == 3 and "local tier: use it with iteration=1" in caplog.text
    assert iterations(next(local.iterdir())) == [1, 3] and load(root, local=local, iteration=1) == 1


def test_a_damaged_record_is_told_of_and_the_root_is_taken(tmp_path, caplog):
    root, local = tmp_path / "root", tmp_path / "local"
    save(root, local, (1, "durable"), (2, "local"))
    (root / RECORD).write_text((root / RECORD).read_text().replace('"iteration": 2', '"iteration": 3'))
    assert load(root, local=local) == 1 and f"{RECORD}: the metadata is damaged" in caplog.text


def test_an_older_job_cannot_put_its_local_save_in_the_newer_ones_place(tmp_path):
    with Checkpointer(tmp_path / "root", local=tmp_path / "old") as older:
        older.save(1, stamped(1), state={"stamp": 1}, tier="local")
        shutil.copytree(tmp_path / "old", tmp_path / "new")
        run_ranks(1, lambda: save(tmp_path / "root", tmp_path / "new", (2, "local")), timeout=60)
        with pytest.raises(Superseded):
            older.save(3, stamped(3), tier="local")
    assert load(tmp_path / "root", local=tmp_path / "new") == 2


def test_a_kill_of_a_node_at_any_rename_of_a_save_leaves_it_or_the_one_before(tmp_path):
    def job(folder, nodes, fatal=None):
        with Checkpointer(folder / "root", local=folder / nodes[rank()]) as saver:
            if fatal is None:
                model = stamped(-1)
                stamp = saver.load(model).iteration
                assert_same(model.state_dict(), stamped(stamp).state_dict())
                return stamp
            saver.save(1, stamped(1))
            saver.save(2, stamped(2), tier="local")
            saver.load(stamped(-1))  # waits for the pruning
            real, calls = os.replace, iter(range(1000))
            if rank() == 0:
                os.replace = lambda *a: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == fatal else real(*a)
            saver.save(3, stamped(3))

    found = []
    for fatal in range(100):
        folder = tmp_path / str(fatal)
        try:
            run_ranks(2, lambda: job(folder, "ab", fatal), timeout=60)  # noqa: B023
            break
        except RanksFailed as failure:
            assert "SIGKILL" in failure.errors[0]
        found += set(run_ranks(2, lambda: job(folder, "xb"), timeout=60))  # noqa: B023
    assert found == sorted(found) and set(found) == {2, 3}


def test_a_node_without_room_for_a_replica_fails_the_local_save_and_not_the_durable_one(tmp_path, caplog):
    def run():
        real = os.pwrite

        def pwrite(fd, *arguments):
            path = os.readlink(f"/proc/self/fd/{fd}")
            if "/node1/" in path and path.endswith("model_0.pt"):
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(fd, *arguments)

        with Checkpointer(tmp_path / "root", local=tmp_path / f"node{rank()}") as saver:
            saver.save(1, stamped(1, 4_000_000), tier="local")
            os.pwrite = pwrite
            with pytest.raises(StorageError, match=r"rank 1: cannot write .*model_0\.pt"):
                saver.save(2, stamped(2, 4_000_000), tier="local")
            assert saver.load(stamped(-1, 4_000_000)).iteration == 1
            saver.save(3, stamped(3, 4_000_000))
            assert saver.load(stamped(-1, 4_000_000)).iteration == 3
            os.pwrite = real
            saver.save(4, stamped(4, 4_000_000), state={"stamp": 4}, tier="local")
        return load(tmp_path / "root", 4_000_000, local=tmp_path / f"node{1 - rank()}"), caplog.text

    (stamp, log), _ = run_ranks(2, run, timeout=60)
    assert stamp == 4 and "Iteration 3 gets no copy in the local tier" in log


def test_both_tiers_share_one_staged_copy_and_no_byte_moves_on_the_trainings_groups(tmp_path):
    def run():
        layouts = []
        real = Staging.lay_out
        Staging.lay_out = lambda self, tensors: (layouts.append(self), real(self, tensors))
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
        dist.barrier()
        before = dist.group.WORLD._get_sequence_number_for_group()
        with Checkpointer(tmp_path / "root", local=tmp_path / f"node{rank()}") as saver:
            for iteration, tier in enumerate(["local", "durable"] * 2):
                saver.save_async(iteration, model, tier=tier)
        with Checkpointer(tmp_path / "root", local=tmp_path / f"node{rank() + 1}") as saver:
            assert saver.load(model).iteration == 3
        return len(layouts), dist.group.WORLD._get_sequence_number_for_group() - before

    assert run_ranks(2, run, timeout=60) == [(1, 0)] * 2


@pytest.mark.parametrize(
    ("disks", "replication", "keepers"),
    [
        ([0, 0, 2, 2, 4], FileCopies(1), [[2], [3], [4], [4], [0]]),
        ([0, 1, 2, 3], FileCopies(2, jump=2), [[2, 1], [3, 2], [0, 3], [1, 0]]),
        ([0, 0, 2, 2], FileCopies(5, jump=1), [[2], [3], [0], [1]]),
        ([0, 0], FileCopies(1), [[], []]),
    ],
)
def test_replicas_go_to_other_nodes(disks, replication, keepers):
    assert keepers_of_files(disks, replication) == keepers


def test_a_local_tier_with_a_replica_adds_at_most_two_collectives_to_a_later_durable_save(tmp_path):
    def count_collectives(root, **options):
        real = coordinator.Coordinator.reduce_scatter
        collectives = []

        def counted(*arguments):
            collectives.append(arguments)
            return real(*arguments)

        with Checkpointer(root, **options) as saver, pytest.MonkeyPatch.context() as patch:
            saver.save(1, stamped(1))
            patch.setattr(coordinator.Coordinator, "reduce_scatter", counted)
            saver.save(2, stamped(2))
        return len(collectives)

    def run():
        return count_collectives(tmp_path / "a"), count_collectives(tmp_path / "b", local=tmp_path / f"node{rank()}")

    without_tier, with_tier = run_ranks(2, run, timeout=60)[0]
    assert without_tier < with_tier <= without_tier + 2
    assert len(list((tmp_path / "node0").rglob("model_*.pt"))) == 2


def test_ranks_meet_again_in_a_store_that_has_outlived_a_restart_though_a_new_node_counts_from_0():
    def run():
        coordinator.Coordinator().close()
        dist.barrier()
        coordinator._coordinators_made.clear()  # as in a new process
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank())
        rendezvous._REFUSED_SECONDS = 0.01  # the old address must not even be tried
        if rank() == 0:
            time.sleep(0.3)
        return coordinator.Coordinator(timeout=20).all_reduce(rank, sum)

    assert run_ranks(2, run, timeout=60) == [1, 1]


def test_what_cannot_work_is_said(tmp_path, caplog):
    with pytest.raises(UsageError, match="replicas must be"):
        Checkpointer(tmp_path, replicas=-1)
    with pytest.raises(UsageError, match="cannot be at a URL"):
        Checkpointer(tmp_path, local="memory://disk")
    with Checkpointer(tmp_path) as saver, pytest.raises(UsageError, match="has no local tier"):
        saver.save(1, stamped(1), tier="local")
    with Checkpointer(tmp_path, local=tmp_path / "local") as saver, pytest.raises(UsageError, match="tier must be"):
        saver.save(1, stamped(1), tier="fast")
    assert "gets 0 replica(s) and not 1" in caplog.text
