"""An export of a MindSpeed-LLM run gives that run's logits in transformers, or is refused."""

import json
import math

import pytest
from safetensors.torch import load_file

from tests.formats.support import assert_same, convert, refused
from tests.rigs.llm_recipes import (
    DEEPSEEK,
    EP2,
    EXPRESSIBLE,
    GROUPED_GEMM,
    LLAMA_FP32,
    MTP,
    PP2,
    QWEN3,
    QWEN3_FP32,
    QWEN3_MOE,
    TP2,
    YARN,
)
from tests.rigs.runs import assert_same_training


@pytest.mark.parametrize("family", EXPRESSIBLE)
def test_flags_that_transformers_can_express_are_mapped(llm, family, tmp_path):
    base = llm.trained(EXPRESSIBLE[family], ranks=1)
    convert(base.halfway, tmp_path, "--to hf")
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == family
    assert llm.logit_error(tmp_path, base.run, step=3) < 1e-5
    assert "--to hf" not in base.run.log
    if YARN in EXPRESSIBLE[family]:  # vllm-ascend multiplies the usual gain by attn_factor
        yarn = json.loads((tmp_path / "config.json").read_text())["rope_scaling"]
        assert yarn["truncate"] is True
        assert (1 + 0.1 * math.log(yarn["factor"])) * yarn["attn_factor"] == pytest.approx(yarn["attention_factor"])


UNFUSED_ROPE = QWEN3_FP32.replace("--use-fused-rotary-pos-emb", "")
INEXPRESSIBLE = {
    "query_pre_attn_scalar": f"{LLAMA_FP32} --query-pre-attn-scalar 64",
    "partial_rotary_factor": f"{UNFUSED_ROPE} --partial-rotary-factor 0.5",
    "apply_query_key_layer_scaling": f"{LLAMA_FP32} --apply-query-key-layer-scaling",
}


@pytest.mark.parametrize("name", INEXPRESSIBLE)
def test_a_flag_that_would_change_the_logits_is_refused(llm, name, tmp_path):
    base = llm.trained(INEXPRESSIBLE[name], ranks=1)
    assert f"{name}=" in refused(base.halfway, tmp_path / "hf", "--to hf")
    (told_at_setup,) = [line for line in base.run.log.splitlines() if "--to hf" in line]
    assert f"{name}=" in told_at_setup
    convert(base.halfway, tmp_path / "hf", f"--to hf --ignore-argument {name},layerzero_rope")
    assert llm.logit_error(tmp_path / "hf", base.run, step=3) > 0.05


def test_the_converters_checkpoint_exports_like_its_folder(llm, tmp_path):
    source, folder = llm.converted("qwen3"), llm.hugging_face("qwen3")
    assert "--like" in refused(source, tmp_path / "hf", "--to hf")
    convert(source, tmp_path / "hf", f"--to hf --like {folder}")
    assert_same(load_file(tmp_path / "hf/model.safetensors"), load_file(folder / "model.safetensors"))


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(f"{QWEN3} {TP2}", marks=pytest.mark.exhaustive),
        f"{QWEN3_MOE} {EP2} {GROUPED_GEMM}",
        f"{QWEN3_MOE} {PP2} --weight-decay 0",  # with decay, Megatron 0.12 mixes up the second stage's groups
    ],
    ids=["dense", "packed experts", "stages"],
)
def test_the_stock_program_resumes_from_torch_dist_with_the_optimizer(llm, flags, tmp_path):
    base = llm.trained(flags)
    convert(base.halfway, tmp_path / "out", "--to torch-dist")
    resumed = llm.run(f"{flags} --ckpt-format torch_dist --load {tmp_path / 'out'}", stock=True)
    assert resumed.losses == {step: base.run.losses[step] for step in (3, 4)}


def test_stages_that_would_decay_the_wrong_weights_are_refused(llm, tmp_path):
    base = llm.trained(f"{QWEN3_MOE} {PP2}")
    assert "without pipeline stages" in refused(base.halfway, tmp_path / "out", "--to torch-dist")
    convert(base.halfway, tmp_path / "out", "--to torch-dist --pp 1")
    flags = f"{QWEN3_MOE} --no-load-rng "
    resumed = llm.run(f"{flags} --ckpt-format torch_dist --load {tmp_path / 'out'}", 1, stock=True)
    assert_same_training(resumed, llm.run(f"{flags} --load {base.halfway}", 1))


def test_stages_whose_groups_are_in_one_order_resume_from_torch_dist(llm, tmp_path):
    """With MTP, the last stage begins with the embedding, as the first does."""
    flags = f"{DEEPSEEK} {MTP} {PP2} --first-k-dense-replace 0"
    base = llm.trained(flags)
    convert(base.halfway, tmp_path / "out", "--to torch-dist")
    resumed = llm.run(f"{flags} --ckpt-format torch_dist --load {tmp_path / 'out'}", stock=True)
    assert resumed.losses == {step: base.run.losses[step] for step in (3, 4)}


def test_stages_that_would_swap_learning_rates_are_refused_without_any_decay(llm, tmp_path):
    base = llm.trained(f"{QWEN3} {PP2} --weight-decay 0 --decoupled-lr 1e-4 --decoupled-min-lr 1e-5")
    assert "--pp 1" in refused(base.halfway, tmp_path / "out", "--to torch-dist")
