"""The checkpoints that DeepSpeed writes under ZeRO."""

import functools
import shutil

import pytest

import layerzero_ckpt
from tests.formats.support import assert_same, flip, full, refused
from tests.formats.trainer_checks import assert_copies, assert_holds, command, listed
from tests.rigs import trainer_jobs as jobs
from tests.rigs.trainers import tiny_qwen

BF16 = {"bf16": {"enabled": True}}


@pytest.fixture(scope="module")
def saved(trainers, tmp_path_factory):
    root = tmp_path_factory.mktemp("deepspeed")
    return root, trainers.call(3, jobs.deepspeed, root, {"stage": 3})[0][0]


@pytest.mark.parametrize(
    ("zero", "settings"),
    [
        ({"stage": 1}, {}),
        ({"stage": 2}, BF16),
        ({"stage": 3, "sub_group_size": 1000}, BF16),
        pytest.param({"stage": 1}, {**BF16, "data_types": {"grad_accum_dtype": "fp32"}}, marks=pytest.mark.exhaustive),
    ],
)
def test_masters_and_moments_are_the_live_ones(trainers, tmp_path, zero, settings):
    job = functools.partial(jobs.deepspeed, tmp_path / "run", zero, frozen=True, **settings)
    state = trainers.call(3, job)[0][0]
    assert jobs.FROZEN not in state["exp_avg"]
    assert_holds(tmp_path / "run", state)
    if "data_types" in settings:  # zero_to_fp32.py refuses this optimizer's files
        return
    ours = full(tmp_path / "run", tmp_path)
    if zero["stage"] == 1:  # zero_to_fp32.py drops this stage's frozen parameters
        del ours[jobs.FROZEN]
    assert_same(ours, trainers.call(1, jobs.zero_to_fp32, tmp_path / "run")[0][0])


def test_round_robin_gradients_reorder_the_parameters(trainers, tmp_path):
    """Only zero_to_fp32.py can tell: under this option, DeepSpeed's accessors give other parameters' values."""
    trainers.call(2, jobs.deepspeed, tmp_path / "run", {"stage": 2, "round_robin_gradients": True})
    assert_same(full(tmp_path / "run", tmp_path), trainers.call(1, jobs.zero_to_fp32, tmp_path / "run")[0][0])


def test_a_job_of_another_size_loads_weights_and_moments(trainers, saved):
    root, state = saved
    (loaded, steps, rate), _ = trainers.call(2, jobs.load_by_name, root, True)[0]
    assert (steps, rate) == ({2}, 0.01)
    for part in state:
        assert_same(loaded[part], state[part])


def test_the_commands_and_a_base_follow_the_file_latest(saved, tmp_path):
    root = shutil.copytree(saved[0], tmp_path / "run")
    assert listed(root) == (2, {1: "complete", 2: "complete"})
    assert "exp_avg_sq" in command("inspect", root).stdout
    command("verify", root)
    command("diff", root, root / "global_step1", status=1)
    model = tiny_qwen(tie_word_embeddings=True)
    with layerzero_ckpt.Checkpointer(tmp_path / "new") as checkpointer:
        checkpointer.load(model, base=root)
    assert_same(model.state_dict(), saved[1]["model"])

    (root / "global_step1").rename(root / "best")
    (root / "latest").write_text("best")
    assert listed(root) == (1, {1: "complete", 2: "complete"})
    command("diff", root, saved[0] / "global_step1")


def test_damage_is_named(saved, tmp_path):
    root = shutil.copytree(saved[0], tmp_path / "run")
    file = root / "global_step2/zero_pp_rank_0_mp_rank_00_optim_states.pt"
    assert "Pass its folder" in refused(file, tmp_path / "out.pt", status=2)
    flip(file, saved[1]["exp_avg"]["model.embed_tokens.weight"][4].numpy().tobytes())
    assert file.name in command("verify", root, status=1).stdout
    shutil.copy(root / "global_step1" / file.name, file)
    assert "different saves, at steps 1, 2" in refused(root, tmp_path / "out.pt")
    (root / "global_step2/zero_pp_rank_2_mp_rank_00_optim_states.pt").unlink()
    message = refused(root, tmp_path / "out.pt")
    assert "zero_pp_rank_2_mp_rank_00_optim_states.pt" in message and "--iteration 1" in message


def test_a_copy_moves_the_file_latest_only_forward(saved, tmp_path):
    command("copy", saved[0], tmp_path, "--iteration", 1)
    assert (tmp_path / "latest").read_text() == "global_step1"
    assert_copies(saved[0], tmp_path)
    command("copy", saved[0], tmp_path, "--iteration", 1)
    assert (tmp_path / "latest").read_text() == "global_step2"
