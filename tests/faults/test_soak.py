"""A short run of the torture test, and proof that its model notices a loss."""

import shutil

import pytest

from benchmarks.soak import director, model
from benchmarks.soak.stores import Bucket, Folder
from layerzero_ckpt import Checkpointer, CheckpointError
from tests.rigs.ranks import run_ranks

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("tier", "kinds"), [pytest.param(False, 13, marks=pytest.mark.exhaustive), (True, 15)], ids=["root", "local tier"]
)
def test_each_kind_of_fault_on_a_folder(tier, kinds, tmp_path):
    counts = director.run(Folder(tmp_path), faults=kinds, seed=1, tier=tier)
    assert set(counts["by kind"].values()) == {1} and counts["full disks that refused a save"] == 1


def test_a_few_faults_on_s3(tmp_path):
    pytest.importorskip("s3fs"), pytest.importorskip("moto")
    bucket = Bucket(tmp_path)
    try:
        assert len(director.run(bucket, faults=4, seed=2)["by kind"]) == 4
    finally:
        bucket.close()


@pytest.mark.parametrize("loss", ["the newest", "the one before", "a milestone", "the last finite", "other values"])
def test_the_audit_notices(loss, tmp_path):
    saves = [model.Save(serial, 98 + 2 * serial, serial < 4) for serial in range(1, 7)]

    def save_all():
        from torch.distributed import get_rank

        with Checkpointer(tmp_path) as saver:
            for save in saves:
                values = save._replace(serial=9) if loss == "other values" else save
                saver.save(save.iteration, model.content(values, get_rank()), state={"save": tuple(save)})

    run_ranks(model.RANKS, save_all)
    expected = model.Model()
    expected.begun = expected.acknowledged = set(saves)
    shutil.rmtree(tmp_path / "iter_0000106")  # no policy keeps it
    if loss != "other values":
        expected.audit(tmp_path, milestones=None)
        (tmp_path / "latest_checkpointed_iteration.txt").unlink()
        lost = {"the newest": 110, "the one before": 108, "a milestone": 100, "the last finite": 104}[loss]
        shutil.rmtree(tmp_path / f"iter_0000{lost}")
    with pytest.raises((AssertionError, CheckpointError)):
        expected.audit(tmp_path, milestones=None)
