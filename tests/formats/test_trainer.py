"""The output folder of transformers' Trainer, and the checkpoints in it."""

import functools
import shutil

import pytest

import layerzero_ckpt
from tests.formats.support import assert_same, refused, sample
from tests.formats.trainer_checks import assert_copies, assert_exports, assert_holds, command, listed
from tests.rigs import trainer_jobs as jobs
from tests.rigs.trainers import tiny_qwen


def train(trainers, output, **arguments):
    return trainers.call(2, functools.partial(jobs.trainer, output, **arguments))[0][0]


def fsdp(state_dict_type):
    return {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": state_dict_type}}


def zero(stage, **options):
    return {"deepspeed": {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": stage, **options}}}


@pytest.fixture(scope="module")
def saved(trainers, tmp_path_factory):
    output = tmp_path_factory.mktemp("trainer")
    return output, *train(trainers, output)


def test_the_commands_and_a_base_take_the_output_folder(saved, tmp_path):
    output, state, logits = saved
    assert listed(output) == (4, {2: "complete", 4: "complete"})
    assert listed(output / "checkpoint-2") == (2, {2: "complete"})
    assert "optimizer.pt has no names" in command("inspect", output, "--part", "exp_avg", status=1).stderr
    command("verify", output)
    command("diff", output, output / "checkpoint-4")
    command("diff", output, output / "checkpoint-2", status=1)
    assert_exports(output, tmp_path / "out", logits)
    model = tiny_qwen()
    with layerzero_ckpt.Checkpointer(tmp_path / "new") as checkpointer:
        checkpointer.load(model, base=output)
    assert_same(model.state_dict(), state["model"])


def test_the_final_model_comes_before_the_checkpoints_beside_it(saved, tmp_path):
    output = shutil.copytree(saved[0], tmp_path / "run")
    tiny_qwen().save_pretrained(output)
    assert_exports(output, tmp_path / "final", jobs.logits(tiny_qwen()))
    assert_exports(output, tmp_path / "fourth", saved[2], "--iteration 4")


def test_prune_leaves_the_checkpoints_alone(saved, tmp_path):
    output = shutil.copytree(saved[0], tmp_path / "run")
    command("prune", output, "--keep-last", "1")
    assert listed(output) == (4, {2: "complete", 4: "complete"})


def test_a_half_written_checkpoint_is_told_from_a_whole_one(saved, tmp_path):
    output = shutil.copytree(saved[0], tmp_path / "run")
    last = output / "checkpoint-4"
    optimizer = (last / "optimizer.pt").read_bytes()
    (last / "optimizer.pt").write_bytes(optimizer[:1000])
    assert "optimizer.pt" in command("verify", last, status=1).stdout
    (last / "optimizer.pt").write_bytes(optimizer)

    (last / "trainer_state.json").unlink()
    assert "did not finish" in refused(last, tmp_path / "out.pt")
    in_reverse_order = ["rng_state_1.pth", "rng_state_0.pth", "scheduler.pt", "optimizer.pt", "training_args.bin"]
    for name in [*in_reverse_order, "model.safetensors", "generation_config.json", "config.json"]:
        (last / name).unlink()
        assert listed(output) == (2, {2: "complete", 4: "incomplete"})
    assert "Skipping" in command("inspect", output).stderr
    shutil.rmtree(output / "checkpoint-2")
    assert "did not finish" in refused(output, tmp_path / "out.pt")


@pytest.mark.parametrize(
    "arguments",
    [
        fsdp("SHARDED_STATE_DICT"),
        fsdp("FULL_STATE_DICT"),
        zero(3),
        pytest.param(zero(2), marks=pytest.mark.exhaustive),
    ],
)
def test_sharded_weights_and_moments_are_the_live_ones(trainers, tmp_path, arguments):
    state, logits = train(trainers, tmp_path / "run", **arguments)
    assert listed(tmp_path / "run") == (4, {2: "complete", 4: "complete"})
    command("verify", tmp_path / "run")
    assert_holds(tmp_path / "run", state)
    flags = ""
    if not (tmp_path / "run/checkpoint-4/config.json").exists():
        assert arguments == fsdp("SHARDED_STATE_DICT")
        tiny_qwen().config.save_pretrained(tmp_path / "like")
        flags = f"--like {tmp_path / 'like'}"
    assert_exports(tmp_path / "run", tmp_path / "out", logits, flags)
    ((loaded, steps, _),) = trainers.call(1, jobs.load_by_name, tmp_path / "run/checkpoint-4")[0]
    assert steps == {4}
    for part in state:
        assert_same(loaded[part], state[part])


@pytest.mark.parametrize(
    "arguments",
    [
        zero(2),
        pytest.param(zero(3), marks=pytest.mark.exhaustive),
        pytest.param(fsdp("SHARDED_STATE_DICT"), marks=pytest.mark.exhaustive),
        pytest.param({}, marks=pytest.mark.exhaustive),
        pytest.param(fsdp("FULL_STATE_DICT"), marks=pytest.mark.exhaustive),
    ],
)
def test_lora_is_merged_into_its_base(trainers, tmp_path, arguments):
    _, logits = train(trainers, tmp_path / "run", lora=True, **arguments)
    if arguments == fsdp("SHARDED_STATE_DICT"):
        assert "put the run's adapter_config.json" in refused(tmp_path / "run", tmp_path / "out", "--to hf")
        jobs.with_lora(tiny_qwen()).peft_config["default"].save_pretrained(tmp_path / "run/checkpoint-4")
    assert_exports(tmp_path / "run", tmp_path / "out", logits, f"--base {tmp_path / 'base'}")


def test_a_copy_gets_no_tracker_and_no_folder_that_would_hide_the_others(saved, tmp_path):
    assert_copies(saved[0], tmp_path)
    assert "another trainer" in command("copy", sample("a"), tmp_path, status=2).stderr
