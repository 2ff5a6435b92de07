"""A root with a disk for each node: another layout, replicas, and nodes that are new, stale or another run's."""

import shutil

import pytest

from layerzero_ckpt import Checkpointer, KeepLast
from tests.rigs.nodes import Cluster
from tests.rigs.plain import assert_same, flip_bit
from tests.rigs.ranks import run_ranks
from tests.rigs.stamped import load, rank, stamped

pytestmark = pytest.mark.slow
TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path, shared=False, replicas=1, keep=KeepLast(2))


def test_without_replicas_it_resumes_on_another_layout_and_names_a_lost_file(tmp_path):
    cluster = Cluster(tmp_path, shared=False)
    saved = cluster.run("aab", [1])
    assert_same(cluster.run("ba").state, saved.state)
    assert "No node has a good copy of model_2.pt" in cluster.run("aax").start


def test_with_replicas_the_first_node_may_come_back_empty_and_pruning_takes_the_replicas_too(cluster):
    saved = cluster.run("abc", [1, 2, 3])
    assert len(cluster.files("b")) == 4
    assert_same(cluster.run("xbc").state, saved.state)
    saved = cluster.run("xbc", [4])
    assert_same(cluster.run("cx").state, saved.state)
    assert cluster.run("xbc", iteration=3).start == 3


def test_a_damaged_file_falls_to_its_replica_and_never_to_an_earlier_save(cluster):
    saved = cluster.run("ab", [1, 2])
    flip_bit(cluster.files("a", "model_0.pt")[-1], saved.state["model"]["gain"])
    resumed = cluster.run("ab")
    assert "Trying its copy" in resumed.log
    assert_same(resumed.state, saved.state)
    flip_bit(cluster.files("b", "model_0.pt")[-1], saved.state["model"]["gain"])
    assert "choose an earlier save with iteration=N" in cluster.run("ab").start


def test_a_stale_first_node_does_not_take_the_run_back_but_an_edit_of_one_tracker_does(cluster):
    cluster.run("ab", [1])
    cluster.run("xb", [2, 3])
    assert cluster.run("ab").start == 3
    (cluster.disk("b") / TRACKER).write_text("2")
    assert cluster.run("xb").start == 2
    (cluster.disk("b") / TRACKER).write_text("3")
    flip_bit(cluster.files("b", "manifest.json")[-1], at=300)
    assert "has no good manifest" in cluster.run("ab").start


def test_a_node_with_another_runs_saves_is_named(cluster):
    cluster.run("ab", [1])
    cluster.run("yz", [1, 2])
    assert "holds another run on the nodes of ranks 1" in cluster.run("az").start


def test_it_can_have_a_local_tier_too(tmp_path):
    def places(nodes):
        return {"root": tmp_path / nodes[rank()] / "root", "local": tmp_path / nodes[rank()] / "local"}

    def save(nodes, *saves):
        with Checkpointer(**places(nodes)) as saver:
            saver.load(stamped(-1))
            for iteration, tier in saves:
                saver.save(iteration, stamped(iteration), state={"stamp": iteration}, tier=tier)

    def resumed(nodes):
        return run_ranks(2, lambda: load(**places(nodes)), timeout=60)[0]

    run_ranks(2, lambda: save("ab", (1, "durable"), (2, "durable"), (3, "local")), timeout=60)
    assert resumed("xb") == 3
    run_ranks(2, lambda: save("xb", (4, "local")), timeout=60)
    assert resumed("ax") == 4
    for node in "xb":
        shutil.rmtree(tmp_path / node / "local")
    assert resumed("xb") == 2
    (tmp_path / "b/root" / TRACKER).write_text("1")
    assert resumed("xb") == 1
