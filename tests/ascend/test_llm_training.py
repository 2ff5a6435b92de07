"""MindSpeed-LLM's own scripts train, save, resume and export."""

import pytest

from tests.formats.support import convert
from tests.rigs.llm_recipes import DEEPSEEK, DROPOUT, EP2, GROUPED_GEMM, MTP, QWEN3, QWEN3_FP32, SFT, TP2, VPP
from tests.rigs.program import WEIGHTS_ONLY
from tests.rigs.runs import assert_exact_resume, assert_same_training

RECIPES = {
    "qwen3": QWEN3,
    "tp2-dropout": f"{QWEN3} {TP2} {DROPOUT}",
    "sft-virtual-pipeline": f"{QWEN3} {SFT} {VPP}",
    "deepseek-mtp-ep2": f"{DEEPSEEK} {GROUPED_GEMM} {MTP} {EP2}",
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_resume_is_bit_exact(llm, recipe):
    base = llm.trained(RECIPES[recipe])
    assert_exact_resume(llm.run(f"{RECIPES[recipe]} --load {base.halfway}"), base.run)


def test_a_converted_model_starts_as_in_the_stock_program(llm):
    flags = f"{QWEN3} --load {llm.converted('qwen3')} {WEIGHTS_ONLY} --train-iters 1"
    assert_same_training(llm.run(flags, ranks=1), llm.run(flags, ranks=1, stock=True))


def test_an_export_gives_the_logits_of_the_training(llm, tmp_path):
    base = llm.trained(QWEN3_FP32, ranks=1)
    convert(base.halfway, tmp_path / "hf", "--to hf")
    assert llm.logit_error(tmp_path / "hf", base.run, step=3) < 1e-5
