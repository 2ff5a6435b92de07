"""Megatron's checkpoint flags keep their meaning."""

import functools
import shutil
import sys

import pytest
import torch

from tests.megatron.support import DISTOPT, PP2, TP2, TRACKER, UNTIED, iterations
from tests.rigs.job import drop_flags, only_setup
from tests.rigs.runs import assert_exact_resume, assert_same_parts

EMA = "--fsdp 1 --ema"


def test_an_empty_folder_starts_a_new_run_and_says_so(megatron, unbroken, tmp_path):
    run = megatron.run(f"--load {tmp_path} --exit-interval 1")
    assert run.losses == {1: unbroken().run.losses[1]}
    assert "new run" in run.log


def test_exit_on_missing_checkpoint(megatron, tmp_path):
    run = megatron.run(f"--load {tmp_path} --exit-on-missing-checkpoint")
    assert run.steps == []
    assert [rank.exit_status for rank in run.ranks] == [int(megatron.version >= (0, 20))] * 2  # as stock does


def test_ckpt_step_chooses_an_earlier_checkpoint(megatron, unbroken):
    assert_exact_resume(megatron.run(f"--load {unbroken().root} --ckpt-step 3"), unbroken().run)


def test_ckpt_step_that_is_not_there_is_an_error(megatron, unbroken):
    assert "iter_0000005" in megatron.refusal(f"--load {unbroken().root} --ckpt-step 5")


@pytest.mark.parametrize("how", ["--finetune --load", "--load missing --pretrained-checkpoint"])
def test_finetuning_takes_only_the_weights_and_restarts_the_ema(megatron, unbroken, how):
    base = unbroken(EMA)
    run = megatron.run(f"{EMA} {how} {base.root} --exit-interval 1")
    assert run.steps == [1]
    assert_same_parts(run.state(0), {"model": base.run.state(6)["model"]})
    assert run.ranks[0].facts[1] == base.run.ranks[0].facts[1]
    assert run.ranks[0].draws[1] == base.run.ranks[0].draws[1]
    before, after = run.state(0)["model"], run.state(1)
    torch.testing.assert_close(after["ema"], {n: before[n].lerp(after["model"][n], 1 - 2 / 11) for n in before})


def test_the_runs_own_checkpoint_wins_over_the_pretrained_one(megatron, unbroken):
    run = megatron.run(f"--load {unbroken().halfway} --pretrained-checkpoint {unbroken().root}")
    assert_exact_resume(run, unbroken().run)


def test_a_missing_pretrained_checkpoint_is_an_error(megatron, tmp_path):
    assert str(tmp_path) in megatron.refusal(f"--pretrained-checkpoint {tmp_path}")


@pytest.mark.parametrize("flags", ["--bf16", f"--bf16 {DISTOPT}"])
def test_a_step_with_rate_zero_does_not_undo_loaded_weights(megatron, unbroken, flags):
    base = unbroken(f"--bf16 {DISTOPT}")
    run = megatron.run(f"{flags} --load {base.root} --finetune --lr 0 --exit-interval 1")
    for step in (0, 1):
        assert_same_parts(run.state(step), base.run.state(6), ["model", "compute"])


def test_no_load_optim_keeps_progress_and_the_ema_with_zero_moments(megatron, unbroken):
    base = unbroken(EMA)
    run = megatron.run(f"{EMA} --load {base.halfway} --no-load-optim --exit-interval 4")
    assert run.steps == [4]
    assert_same_parts(run.state(3), base.run.state(3), ["model", "ema"])
    assert not any(tensor.any() for part in ("exp_avg", "exp_avg_sq") for tensor in run.state(3)[part].values())
    facts = run.ranks[0].facts[4]
    assert (facts["train_samples"], facts["ema_updates"], facts["adam_step"]) == (24, [4], ["1"])
    assert run.losses[4] == base.run.losses[4]


def test_state_that_was_not_saved_is_an_error_that_names_the_flag(megatron, unbroken):
    base = unbroken(f"{EMA} --no-save-optim --no-save-rng")
    load = f"{EMA} --load {base.halfway}"
    assert "--no-load-optim" in megatron.refusal(f"{load} --no-load-rng")
    assert "--no-load-rng" in megatron.refusal(f"{load} --no-load-optim")
    run = megatron.run(f"{load} --no-load-optim --no-load-rng", hook=only_setup)
    assert_same_parts(run.state(3), base.run.state(3), ["model", "ema"])
    assert run.ranks[0].facts[3]["ema_updates"] == [3]


def test_the_scheduler_flags(megatron, unbroken):
    def rate(flags):
        run = megatron.run(f"--load {unbroken().halfway} {flags}", 1, hook=only_setup)
        return run.ranks[0].facts[3]["lr"], run.ranks[0].facts[3]["weight_decay"]

    saved = unbroken().run.ranks[0].facts[3]
    assert rate("") == (saved["lr"], saved["weight_decay"])
    assert rate("--lr 0.5 --weight-decay 0.3 --use-checkpoint-opt_param-scheduler") == rate("")
    assert rate("--lr 0.5 --weight-decay 0.3 --override-opt_param-scheduler") == ([pytest.approx(0.25)], [0, 0.3])


def test_the_override_puts_the_scheduler_where_stock_megatron_does(megatron, tmp_path):
    def rate(patches):
        flags = f"--load {tmp_path}/{patches} --save {tmp_path}/{patches} --save-interval 100 --ckpt-format torch"
        megatron.run(f"{flags} --exit-interval 2", 1, patches=patches)
        megatron.run(f"{flags} --exit-interval 3 --no-load-optim", 1, patches=patches)  # its scheduler lags
        run = megatron.run(f"{flags} --override-opt_param-scheduler", 1, patches=patches, hook=only_setup)
        return run.ranks[0].facts[3]["lr"]

    assert rate(True) == rate(False)


def test_another_number_of_heads_is_refused_though_all_shapes_fit(megatron, unbroken):
    flags = f"--load {unbroken().halfway} --num-attention-heads 8"
    for start in ("", "--finetune"):
        assert "--num-attention-heads is 4 in the checkpoint, and 8" in megatron.refusal(f"{flags} {start}")


def use_other_tokenizer(job, vocab_file):
    """After the tokenizer is built, which would need real vocabulary files."""
    from megatron.training import get_args, training

    real = training.setup_model_and_optimizer

    def setup(*args, **kwargs):
        get_args().tokenizer_type, get_args().vocab_file = "GPT2BPETokenizer", vocab_file
        return real(*args, **kwargs)

    training.setup_model_and_optimizer, job.after_setup = setup, sys.exit


def test_another_tokenizer_is_refused_where_megatron_refuses_it(megatron, unbroken):
    flags = f"--load {unbroken().halfway}"
    message = megatron.refusal(flags, hook=functools.partial(use_other_tokenizer, vocab_file="vocab.json"))
    assert "--tokenizer-type is 'NullTokenizer' in the checkpoint, and 'GPT2BPETokenizer' in this job" in message
    assert megatron.run(flags, hook=functools.partial(use_other_tokenizer, vocab_file=None)).start == 3


def test_untied_weights_are_refused_by_a_pipeline_that_ties_them(megatron, unbroken):
    message = megatron.refusal(f"--load {unbroken(UNTIED).halfway} {PP2}")
    assert "output_layer.weight and embedding.word_embeddings.weight" in message


def test_use_checkpoint_args_finds_a_non_persistent_checkpoint(megatron, unbroken, tmp_path):
    shutil.copytree(unbroken().halfway, tmp_path / "non_persistent")
    flags = f"--load {tmp_path} --non-persistent-ckpt-type global --use-checkpoint-args --swiglu"
    assert_same_parts(megatron.run(flags, 1, hook=only_setup).state(3), unbroken().run.state(3), ["model"])


def test_another_schedule_without_those_flags_is_refused(megatron, unbroken):
    assert "--override-opt" in megatron.refusal(f"--load {unbroken().halfway} --lr 0.5")


def test_use_checkpoint_args_takes_the_model_from_the_checkpoint(megatron, unbroken):
    flags = f"--load {unbroken().halfway} --use-checkpoint-args --swiglu --hidden-dropout 0.5"
    hook = functools.partial(drop_flags, names=["--num-layers", "--hidden-size", "--num-attention-heads"])
    assert_exact_resume(megatron.run(flags, hook=hook), unbroken().run)


def test_all_mismatched_names_and_shapes_are_listed(megatron, unbroken):
    message = megatron.refusal(f"--load {unbroken().root} --finetune --num-layers 6 --ffn-hidden-size 64 {TP2}")
    assert "Nothing was changed" in message
    for layer in (0, 3, 4, 5):
        assert f"decoder.layers.{layer}.mlp.linear_fc1.weight" in message


@pytest.mark.parametrize("damage", ["flipped bit", "missing file", "missing manifest"])
def test_a_damaged_checkpoint_stops_the_job_and_names_the_last_good_one(megatron, unbroken, tmp_path, damage):
    root = shutil.copytree(unbroken().root, tmp_path / "root")
    victim = root / "iter_0000006" / ("manifest.json" if damage == "missing manifest" else "model_1.pt")
    if damage == "flipped bit":
        data = bytearray(victim.read_bytes())
        needles = (tensor.numpy().tobytes()[-64:] for tensor in unbroken().run.state(6)["exp_avg"].values())
        data[max(data.find(needle) for needle in needles)] ^= 1
        victim.write_bytes(data)
    else:
        victim.unlink()
    message = megatron.refusal(f"--load {root}")
    assert "iter_0000006" in message
    assert "--ckpt-step 3" in message


def test_a_run_is_rewound_by_editing_the_tracker(megatron, unbroken, tmp_path):
    root = shutil.copytree(unbroken().root, tmp_path / "root")
    (root / TRACKER).write_text("3\n")
    assert_exact_resume(megatron.run(f"--load {root} --save {root} --save-interval 2"), unbroken().run)
    assert iterations(root) == [3, 4, 6]
    assert (root / TRACKER).read_text().strip() == "6"
