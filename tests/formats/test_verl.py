"""The rank files of verl's FSDP engines, written by its own checkpoint manager."""

import functools
import shutil

import pytest
import torch
from safetensors.torch import load_file

import layerzero_ckpt
from tests.formats.support import assert_same, convert, flip, refused
from tests.formats.trainer_checks import assert_exports, assert_holds, command, listed
from tests.rigs import trainer_jobs as jobs
from tests.rigs.trainers import tiny_qwen


def train(trainers, root, ranks, kind, **options):
    return trainers.call(ranks, functools.partial(jobs.verl, root, kind, **options))[0][0]


@pytest.fixture(scope="module")
def saved(trainers, tmp_path_factory):
    root = tmp_path_factory.mktemp("verl") / "run"
    return root, *train(trainers, root, 3, "fsdp2")


@pytest.mark.parametrize(
    ("kind", "ranks", "tied"),
    [
        ("fsdp1", 3, True),
        ("fsdp1-orig", 3, False),
        ("fsdp1-hybrid", 4, False),
        ("fsdp2", 2, True),
        pytest.param("fsdp2-hybrid", 4, False, marks=pytest.mark.exhaustive),
        pytest.param("fsdp1", 1, True, marks=pytest.mark.exhaustive),
        pytest.param("fsdp2", 1, False, marks=pytest.mark.exhaustive),
    ],
)
def test_weights_and_moments_are_the_live_ones(trainers, tmp_path, kind, ranks, tied):
    state, logits = train(trainers, tmp_path / "run", ranks, kind, tied=tied)
    assert_holds(tmp_path / "run", state)
    assert_exports(tmp_path / "run", tmp_path / "out", logits)


def test_the_export_is_that_of_verls_merger(trainers, saved, tmp_path):
    actor = saved[0] / "global_step_2/actor"
    trainers.call(1, jobs.verl_merger, actor, tmp_path / "theirs")
    convert(actor, tmp_path / "ours", "--to hf --dtype bf16")
    assert_same(load_file(tmp_path / "ours/model.safetensors"), load_file(tmp_path / "theirs/model.safetensors"))


def test_a_job_of_another_size_loads_weights_and_moments(trainers, saved):
    root, state, _ = saved
    (loaded, steps, rate), _ = trainers.call(2, jobs.load_by_name, root / "global_step_2/actor")[0]
    assert (steps, rate) == ({2}, 0.01 * (1 / 3))
    for part in state:
        assert_same(loaded[part], state[part])


def test_the_commands_and_a_base_take_a_root_a_step_and_a_role(saved, tmp_path):
    root, state, _ = saved
    assert listed(root) == (2, {1: "complete", 2: "complete"})
    assert "lm_head.weight" in command("inspect", root / "global_step_1").stdout
    command("verify", root)
    command("diff", root, root / "global_step_2/actor")
    command("diff", root, root / "global_step_1", status=1)
    model = tiny_qwen()
    with layerzero_ckpt.Checkpointer(tmp_path) as checkpointer:
        checkpointer.load(model, base=root)
    assert_same(model.state_dict(), state["model"])


def test_what_the_files_leave_open_is_not_guessed(trainers, tmp_path):
    trainers.call(2, jobs.verl_with_oddities, tmp_path / "actor")
    assert "seen" in refused(tmp_path / "actor", tmp_path / "out.pt")
    assert "does not follow the order" in refused(tmp_path / "actor", tmp_path / "out.pt", "--part exp_avg")


def test_damage_is_named(saved, tmp_path):
    root = shutil.copytree(saved[0], tmp_path / "run")
    actor = root / "global_step_2/actor"
    flip(actor / "model_world_size_3_rank_2.pt", saved[1]["model"]["lm_head.weight"][-1].numpy().tobytes())
    assert "lm_head.weight" in command("verify", root, status=1).stdout
    (actor / "optim_world_size_3_rank_1.pt").unlink()
    assert listed(root, status=1)[1] == {1: "complete", 2: "incomplete"}
    assert "optim_world_size_3_rank_1.pt" in refused(root, tmp_path / "out.pt")

    earlier = root / "global_step_1/actor"
    shutil.copy(earlier / "model_world_size_3_rank_0.pt", earlier / "model_world_size_3_rank_1.pt")
    assert "a copy of another's" in refused(earlier, tmp_path / "out.pt")
    (earlier / "fsdp_config.json").unlink()
    shutil.rmtree(earlier / "huggingface")
    assert "did not finish" in refused(earlier, tmp_path / "out.pt")


@pytest.mark.parametrize(
    ("kind", "lora_only"),
    [
        ("fsdp1", False),
        ("fsdp2", True),
        pytest.param("fsdp2", False, marks=pytest.mark.exhaustive),
        pytest.param("fsdp1", True, marks=pytest.mark.exhaustive),
    ],
)
def test_lora_is_merged_or_written_for_peft(trainers, tmp_path, kind, lora_only):
    import peft

    state, logits = train(trainers, tmp_path / "run", 2, kind, tied=True, lora=True, lora_only=lora_only)
    assert not torch.allclose(jobs.logits(tiny_qwen(tie_word_embeddings=True)), logits, atol=1e-3)
    if lora_only:
        state["model"] = {name: tensor for name, tensor in state["model"].items() if "lora_" in name}
        assert "--base" in refused(tmp_path / "run", tmp_path / "out", "--to hf")
    assert_holds(tmp_path / "run", state)
    assert_exports(tmp_path / "run", tmp_path / "out", logits, f"--base {tmp_path / 'base'}" if lora_only else "")
    convert(tmp_path / "run", tmp_path / "adapter", "--to peft")
    adapted = peft.PeftModel.from_pretrained(tiny_qwen(tie_word_embeddings=True), tmp_path / "adapter")
    torch.testing.assert_close(jobs.logits(adapted), logits)
