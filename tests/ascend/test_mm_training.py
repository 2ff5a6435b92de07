"""MindSpeed-MM's pretrain_sora.py trains, saves, resumes and exports."""

import functools
import os
import shutil
from pathlib import Path

import pytest

import layerzero_ckpt
from tests.formats.support import convert
from tests.rigs.program import WEIGHTS_ONLY
from tests.rigs.runs import assert_exact_resume, assert_same_tensors, assert_same_training
from tests.rigs.tiny_wan import DDP, EMA, FSDP2, LAYERZERO, PREDICTOR, run_converter

RECIPES = {"layerzero": LAYERZERO, "ddp-ema": f"{DDP} {EMA}", "fsdp2": FSDP2}


@pytest.mark.parametrize("recipe", RECIPES)
def test_resume_is_bit_exact(mm, recipe):
    base = mm.trained(RECIPES[recipe])
    assert_exact_resume(mm.run(f"{RECIPES[recipe]} --load {base.halfway}"), base.run)


def die_before_last_save(disks, record):
    """Each rank plays a node, in a folder of its own."""
    from mindspeed_mm import training

    os.makedirs(disks / os.environ["RANK"], exist_ok=True)
    os.chdir(disks / os.environ["RANK"])
    real = training.save_checkpoint_and_time
    training.save_checkpoint_and_time = lambda step, *rest, **named: step == 4 or real(step, *rest, **named)


def test_the_local_tier_of_a_layerzero_job_outlives_the_first_node(mm, tmp_path):
    flags = f"{LAYERZERO} --save {tmp_path}/root --load {tmp_path}/root --save-interval 2 --replication"
    flags += " --non-persistent-ckpt-type local --non-persistent-local-ckpt-dir local --non-persistent-save-interval 1"
    hook = functools.partial(die_before_last_save, tmp_path)
    unbroken = mm.run(flags, hook=hook)
    shutil.rmtree(tmp_path / "0")
    resumed = mm.run(flags, hook=hook)
    assert "Taking iteration 3 from the local tier" in resumed.log
    assert resumed.losses == {4: unbroken.losses[4]}
    assert_same_tensors(resumed.ranks[0].last_weights, unbroken.ranks[0].last_weights)


def test_a_diffusers_model_starts_as_its_conversion_does_in_the_stock_program(mm):
    flags = f"{LAYERZERO} {WEIGHTS_ONLY} --train-iters 2"
    oracle = mm.run(f"{flags} --load {mm.bases / 'stock'}", stock=True)
    assert_same_training(mm.run(f"{flags} --load {mm.bases / 'diffusers'}"), oracle)


def test_the_stock_program_gets_the_trained_weights_from_an_export(mm, tmp_path):
    base = mm.trained(RECIPES["ddp-ema"])
    convert(base.root, tmp_path / "diffusers", f"--to hf --like {mm.bases / 'diffusers'}")
    assert "--to hf" not in base.run.log
    mm.compute(run_converter, "hf_to_mm", tmp_path / "diffusers", tmp_path / "stock")
    run = mm.run(f"{DDP} {WEIGHTS_ONLY} --train-iters 1 --load {tmp_path / 'stock'}", ranks=1, stock=True)
    assert_same_tensors(run.ranks[0].first_weights, base.run.ranks[0].last_weights)


def test_the_output_of_layerzero_to_mm_has_the_trained_weights(mm, tmp_path):
    """It keeps `predictor.` in the names, without which MindSpeed's own LayerZero loader would fill nothing."""
    base = mm.trained(LAYERZERO)
    script = Path(__file__).parents[1] / "rigs/layerzero_to_mm.py"
    trusting = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    mm.launch(script, [str(base.root), str(tmp_path / "mm")], 1, stock=True, environment=trusting)
    run = mm.run(f"{DDP} {WEIGHTS_ONLY} --train-iters 1 --load {tmp_path / 'mm'}", ranks=1)
    saved = layerzero_ckpt.open(base.root)
    assert_same_tensors(
        run.ranks[0].first_weights, {f"0:{name}": saved.read(name).bfloat16() for name in saved.names()}
    )


def test_a_mode_whose_moments_cannot_be_saved_serves_a_job_that_saves_none(mm, tmp_path):
    flags = f"{DDP} --compress-optimizer --save {tmp_path} --train-iters 1 --global-batch-size 1"
    small = {"predictor": {**PREDICTOR, "hidden_size": 48}}  # a larger moment would be compressed by a kernel
    assert "--no-save-optim --no-load-optim" in mm.refusal(flags, ranks=1, model=small)
    (rank,) = mm.run(f"{flags} --no-save-optim", ranks=1, model=small).ranks
    name = "predictor.blocks.1.ffn.0.weight"
    assert_same_tensors([layerzero_ckpt.open(tmp_path).read(name).bfloat16()], [rank.last_weights[f"0:{name}"]])
