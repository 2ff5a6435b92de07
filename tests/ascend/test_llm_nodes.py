"""--no-shared-storage. Each rank plays a node: it works in a folder of its own, and the job's paths are relative."""

import argparse
import functools
import os
import shutil

import pytest

from tests.rigs.llm_recipes import DUALPIPEV, PP2, QWEN3, UNTIED, VPP
from tests.rigs.runs import assert_exact_resume

FLAGS = f"{QWEN3} {PP2} --no-shared-storage"
TRACKER = "latest_checkpointed_iteration.txt"


def enter_own_disk(disks, record):
    from mindspeed_llm.core.datasets import blended_megatron_dataset_builder as datasets

    datasets.get_args = lambda: argparse.Namespace(no_shared_storage=False)  # the text is in one place for all
    disk = disks / os.environ["RANK"]
    disk.mkdir(exist_ok=True)
    os.chdir(disk)


def skip_last_save(disks, record):
    """As if the job had died in its last step."""
    from mindspeed_llm.training import training

    enter_own_disk(disks, record)
    real = training.save_checkpoint_and_time
    training.save_checkpoint_and_time = lambda step, *rest, **named: step == 4 or real(step, *rest, **named)


@pytest.fixture
def on_own_disks(tmp_path):
    return {"hook": functools.partial(enter_own_disk, tmp_path)}


def test_a_run_resumes_from_each_nodes_own_disk(llm, on_own_disks, tmp_path):
    unbroken = llm.run(f"{FLAGS} --save run --save-interval 2", **on_own_disks)
    assert not (tmp_path / "0/run/iter_0000002/model_1.pt").exists()
    assert_exact_resume(llm.run(f"{FLAGS} --load run --ckpt-step 2", **on_own_disks), unbroken)


def test_a_run_resumes_without_gloo_groups(llm, tmp_path):
    flags = f"{QWEN3} {PP2} --disable-gloo-group"
    unbroken = llm.run(f"{flags} --save {tmp_path} --save-interval 2")
    assert_exact_resume(llm.run(f"{flags} --load {tmp_path} --ckpt-step 2"), unbroken)


def test_a_stock_run_moves_over_once_every_node_has_the_tracker(llm, on_own_disks, tmp_path):
    unbroken = llm.run(f"{FLAGS} --save run --save-interval 2", stock=True, **on_own_disks)
    resume = f"{FLAGS} --load run --ckpt-step 2"
    assert f"has no {TRACKER}. Copy that to every node." in llm.refusal(resume, **on_own_disks)
    shutil.copy(tmp_path / "0/run" / TRACKER, tmp_path / "1/run")
    assert llm.run(resume, **on_own_disks).losses == {step: unbroken.losses[step] for step in (3, 4)}


def test_a_spread_stock_run_is_refused_under_a_schedule_that_holds_other_layers(llm, on_own_disks, tmp_path):
    llm.run(f"{FLAGS} {UNTIED} {VPP} --save run --save-interval 4", stock=True, **on_own_disks)
    shutil.copy(tmp_path / "0/run" / TRACKER, tmp_path / "1/run")
    resume = f"{FLAGS} {UNTIED} {DUALPIPEV} --load run"
    assert "was saved on another layout" in llm.refusal(resume, **on_own_disks)


def test_the_local_tier_outlives_the_first_node(llm, on_own_disks, tmp_path):
    flags = f"{FLAGS} --save {tmp_path}/root --load {tmp_path}/root --save-interval 2 --replication"
    flags += " --non-persistent-ckpt-type local --non-persistent-local-ckpt-dir local --non-persistent-save-interval 1"
    unbroken = llm.run(flags, hook=functools.partial(skip_last_save, tmp_path))
    shutil.rmtree(tmp_path / "0")
    resumed = llm.run(flags, **on_own_disks)
    assert "Taking iteration 3 from the local tier" in resumed.log
    assert resumed.losses == {4: unbroken.losses[4]}
