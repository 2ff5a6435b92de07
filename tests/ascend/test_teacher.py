"""MindSpeed's --qad-teacher-load."""

import sys

import pytest
import torch

from tests.formats.support import convert
from tests.megatron.support import stock_weights
from tests.rigs.mindspeed import PATCHES_FIRST, MindSpeed
from tests.rigs.runs import assert_same_parts


@pytest.fixture(scope="module")
def mindspeed():
    server = MindSpeed(PATCHES_FIRST, "--qad-enable --qad-teacher-load none")
    yield server
    server.close()


@pytest.fixture(scope="module")
def trained(mindspeed, tmp_path_factory):
    """A run's folder and its record. It has no teacher itself."""
    root = tmp_path_factory.mktemp("teacher")
    return root, mindspeed.run(f"--no-qad-enable --save {root} --save-interval 3", 1)


def note_the_teacher(job):
    def after_setup():
        from mindspeed.core.distill.qad_adapter import get_teacher_manager

        teacher = get_teacher_manager().teacher_model
        job.record.notes["teacher"] = {name: value.detach() for name, value in teacher.named_parameters()}
        sys.exit()

    job.after_setup = after_setup


@pytest.mark.parametrize("form", ["ours", "stock"])
def test_the_teacher_gets_its_weights_and_the_run_its_own_state(mindspeed, trained, tmp_path, form):
    root, run = trained
    teacher = root
    if form == "stock":
        teacher = tmp_path / "stock"
        convert(root, teacher, "--to megatron")
    resumed = mindspeed.run(f"--qad-teacher-load {teacher} --load {root} --ckpt-step 3", 1, hook=note_the_teacher)
    torch.testing.assert_close(resumed.ranks[0].notes["teacher"], run.state(6)["model"], rtol=0, atol=0)
    assert_same_parts(resumed.state(3), run.state(3), ["model", "exp_avg"])
    assert resumed.ranks[0].facts[3]["train_samples"] == 3 * 8
    assert resumed.ranks[0].draws[3] == run.ranks[0].draws[3]


def test_a_teacher_that_lacks_a_weight_is_refused(mindspeed, trained, tmp_path):
    weights = trained[1].state(6)["model"]
    del weights["decoder.layers.2.mlp.linear_fc1.weight"]
    stock_weights(tmp_path, weights)
    assert "decoder.layers.2.mlp.linear_fc1.weight" in mindspeed.refusal(f"--qad-teacher-load {tmp_path}", 1)
