"""`import patches` under transformers' Trainer. The oracles are the stock Trainer, and the live model."""

import functools
import shutil

import pytest
import transformers

import layerzero_ckpt
from tests.rigs import patched_trainers
from tests.rigs.patched_trainers import FSDP2
from tests.rigs.plain import assert_same, cli, flip_bit
from tests.rigs.ranks import RanksFailed
from tests.rigs.trainers import tiny_qwen

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("trainers")]
each_wrapper = pytest.mark.parametrize("wrapper", [{}, FSDP2], ids=["DDP", "FSDP2"])


@pytest.fixture
def train(trainers):
    def call(output, arguments=(), ranks=2, **options):
        job = functools.partial(patched_trainers.train, **options)
        outcomes, call.log = trainers.call(ranks, job, output, dict(arguments))
        return outcomes[0]

    return call


def after_step_2(by_step):
    return {step: value for step, value in by_step.items() if step > 2}


def checkpoints(output):
    return sorted(path.name for path in output.glob("checkpoint-*"))


def final_weights(output):
    return transformers.AutoModelForCausalLM.from_pretrained(output).state_dict()


@each_wrapper
def test_a_resume_has_the_losses_of_the_stock_run_and_works_on_other_ranks(train, wrapper, tmp_path):
    stock = train(tmp_path / "stock", wrapper, stock=True)
    whole = train(tmp_path / "whole", wrapper)
    assert "they serve this job" in train.log and whole.losses == stock.losses
    assert layerzero_ckpt.open(tmp_path / "whole/checkpoint-4").format == "layerzero"
    assert_same(final_weights(tmp_path / "whole"), whole.states["end"]["model"])

    for source in ("whole", "stock"):
        resumed = train(tmp_path / f"from {source}", wrapper, resume=tmp_path / source / "checkpoint-2")
        assert resumed.losses == after_step_2(stock.losses)
        assert_same(resumed.states["end"], stock.states["end"])
    moved = train(tmp_path / "moved", wrapper, ranks=3, resume=tmp_path / "whole/checkpoint-2")
    assert_same(moved.states[2], stock.states[2])
    assert moved.rates == after_step_2(stock.rates)
    assert cli("convert", tmp_path / "whole/checkpoint-6", tmp_path / "hf", "--to", "hf")[0] == 0
    assert_same(final_weights(tmp_path / "hf"), stock.states["end"]["model"])


def test_a_killed_save_is_passed_over_and_no_run_is_replaced_by_accident(train, tmp_path):
    whole = train(tmp_path / "whole")
    output = tmp_path / "killed"
    with pytest.raises(RanksFailed):
        train(output, kill_in_step=4)
    assert checkpoints(output) == ["checkpoint-2", "checkpoint-4"]
    assert cli("list", output, "--json")[1]["current"] == 2
    with pytest.raises(RanksFailed, match="holds checkpoint-2 of a run that this job does not continue"):
        train(output)
    assert train(output, resume=True).losses == after_step_2(whole.losses)

    flip_bit(tmp_path / "whole/checkpoint-4/model_0.pt", whole.states[4]["model"]["model.norm.weight"])
    shutil.rmtree(tmp_path / "whole/checkpoint-6")
    with pytest.raises(RanksFailed, match="checksum mismatch"):
        train(tmp_path / "whole", resume=True)


@each_wrapper
def test_the_limit_and_the_best_model_keep_their_meaning_with_background_saves(train, wrapper, tmp_path):
    arguments = {**wrapper, "save_total_limit": 2}
    train(tmp_path / "stock", arguments, best=2, stock=True)
    run = train(tmp_path / "ours", arguments, best=2, variables={"LAYERZERO_ASYNC_SAVE": "1"})
    assert checkpoints(tmp_path / "ours") == checkpoints(tmp_path / "stock") == ["checkpoint-2", "checkpoint-6"]
    assert_same(final_weights(tmp_path / "ours"), run.states[2]["model"])


def test_a_lora_run_stores_no_base_and_resumes(train, tmp_path):
    base = tmp_path / "base"
    tiny_qwen(attention_dropout=0.1).save_pretrained(base)
    whole = train(tmp_path / "whole", FSDP2, base=base)
    assert all("lora_" in name for name in layerzero_ckpt.open(tmp_path / "whole/checkpoint-2").names())
    resumed = train(tmp_path / "resumed", FSDP2, base=base, resume=tmp_path / "whole/checkpoint-2")
    assert resumed.losses == after_step_2(whole.losses)
    assert_same(resumed.states["end"], whole.states["end"])
    moved = train(tmp_path / "moved", FSDP2, ranks=3, base=base, resume=tmp_path / "whole/checkpoint-2")
    assert_same(moved.states[2], whole.states[2])

    other = tiny_qwen(attention_dropout=0.1)
    other.model.norm.weight.data[15] += 1
    other.save_pretrained(base)
    with pytest.raises(RanksFailed, match=r"(?s)other values.*model\.norm\.weight"):
        train(tmp_path / "other", FSDP2, ranks=3, base=base, resume=tmp_path / "whole/checkpoint-2")


def test_overwrite_output_dir_starts_over_in_a_stock_runs_folder(train, tmp_path):
    train(tmp_path, {"max_steps": 2}, ranks=1, stock=True)
    train(tmp_path, {"max_steps": 2, "overwrite_output_dir": True}, ranks=1)
    assert layerzero_ckpt.open(tmp_path / "checkpoint-2").format == "layerzero"


def test_nodes_that_do_not_share_the_folder_leave_the_saves_to_the_trainer(trainers, tmp_path):
    _, log = trainers.call(2, patched_trainers.train_on_own_disks, tmp_path)
    assert "the nodes do not share output_dir" in log
    assert (tmp_path / "node0/run/checkpoint-2/optimizer.pt").exists()


def test_a_save_of_the_model_alone_resumes_with_a_warning(train, tmp_path):
    whole = train(tmp_path / "whole", {"save_only_model": True}, ranks=1)
    resumed = train(tmp_path / "resumed", ranks=1, resume=tmp_path / "whole/checkpoint-2")
    assert_same(resumed.states[2]["model"], whole.states[2]["model"])
    assert "the optimizer and the scheduler start afresh" in train.log


def test_under_deepspeed_we_say_that_we_have_no_part(train, tmp_path):
    zero = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": 2}}
    train(tmp_path, {"deepspeed": zero, "max_steps": 2})
    assert "no part in this job's saves: DeepSpeed makes them" in train.log
    assert (tmp_path / "checkpoint-2/global_step2").is_dir()
