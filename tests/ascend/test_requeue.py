"""The flags that the shipped recipes have, on the real programs, in a job that its scheduler starts twice."""

import shutil

import pytest

from tests.rigs.llm_recipes import DPO, DROPOUT, QWEN3, QWEN3_LORA
from tests.rigs.mindspeed_mm import without_the_bridges_for_qwen
from tests.rigs.runs import assert_exact_resume
from tests.rigs.tiny_wan import DDP, FSDP2, LAYERZERO, LORA

RECIPE = "--no-load-optim --no-load-rng --no-save-optim --no-save-rng"
REQUEUE = "--layerzero-requeue"


def assert_requeues(program, line, ranks, **options):
    """The job is cut off after its first save. Without the flag it is stopped, and with it nothing is lost."""
    unbroken = program.trained(f"{line} {REQUEUE}", ranks, **options)
    root = shutil.copytree(unbroken.halfway, program.new_folder("requeued") / "run")
    line = f"{line} --save {root} --save-interval 2"
    assert_exact_resume(program.run(f"{line} {REQUEUE}", ranks, **options), unbroken.run)
    return line


def test_a_pretraining_recipe_of_mindspeed_llm_that_converts_its_base(llm):
    model = shutil.copytree(llm.hugging_face("qwen3"), llm.new_folder("model") / "qwen3")
    line = f"{QWEN3} {DROPOUT} {RECIPE} --load {model} --enable-hf2mg-convert --model-type-hf qwen3"
    root = llm.new_folder("run")
    line = f"{line} --save {root} --save-interval 2"
    unbroken = llm.run(f"{line} {REQUEUE}", 1)
    assert unbroken.steps == [2, 3, 4]  # its converter's output counts as iteration 1
    shutil.rmtree(root / "iter_0000004")
    (root / "latest_checkpointed_iteration.txt").write_text("2")
    assert "holds iteration 2 of a run that this job does not continue" in llm.refusal(line, 1)
    assert_exact_resume(llm.run(f"{line} {REQUEUE}", 1), unbroken)


@pytest.mark.parametrize("recipe", [f"{QWEN3} {DPO}", f"{QWEN3_LORA} --lora-ckpt-filter"], ids=["dpo", "lora"])
def test_a_tuning_recipe_of_mindspeed_llm(llm, recipe):
    assert_requeues(llm, f"{recipe} {DROPOUT} {RECIPE} --finetune --load {llm.converted('qwen3')}", 1)


def test_dpo_keeps_its_reference_when_the_run_is_resumed_by_hand(llm):
    flags = f"{QWEN3} {DPO} {DROPOUT}"
    unbroken = llm.trained(f"{flags} {RECIPE} --finetune --load {llm.converted('qwen3')} {REQUEUE}", 1)
    assert_exact_resume(llm.run(f"{flags} --load {unbroken.halfway}", 1), unbroken.run)


def test_a_layerzero_recipe_of_mindspeed_mm(mm):
    line = assert_requeues(mm, f"{LAYERZERO} {RECIPE} --load {mm.bases / 'stock'}", 2)
    assert "holds iteration 4 of a run that this job does not continue" in mm.refusal(line)


def test_a_lora_recipe_of_mindspeed_mm(mm):
    assert_requeues(mm, f"{DDP} {LORA} {RECIPE} --load {mm.bases / 'stock'}", 1)


def test_a_base_that_the_program_reads_by_itself_is_not_taken_for_a_start_from_scratch(mm):
    options = {
        "model": {"patch": {"bridge_patch": True}},
        "config": {"recompute_modules": ["predictor.blocks.{*}"]},
        "hook": without_the_bridges_for_qwen,
    }
    assert_requeues(mm, f"{FSDP2} {RECIPE} --load {mm.bases / 'diffusers'}", 1, **options)
