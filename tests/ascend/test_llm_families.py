"""Each family's export gives the logits of MindSpeed-LLM, and its import the tensors of that program's converter."""

import functools
import json

import pytest
import torch

import layerzero_ckpt
from layerzero_ckpt.recipes import arguments
from tests.ascend.llm_families import (
    DEEPSEEK3,
    GROUPED_SIGMOID,
    INDEXER,
    LONG_ROPE,
    assert_shapes_are_foreseen,
    newest_logits,
)
from tests.formats.support import assert_same, convert, full, refused
from tests.rigs import llm_inputs
from tests.rigs.llm_groups import GROUPS
from tests.rigs.llm_recipes import (
    COMMON,
    DEEPSEEK,
    DISTOPT,
    EP2,
    LLAMA_FP32,
    LORA,
    MTP,
    QWEN3_FP32,
    QWEN3_MOE,
    SFT,
    UNTIED,
    without,
)
from tests.rigs.program import WEIGHTS_ONLY

SPECS = "--spec mindspeed_llm.tasks.models.spec"
EXPERTS = "--num-experts 4 --moe-router-topk 2 --moe-ffn-hidden-size 24 --moe-token-dispatcher-type alltoall_seq"
EVERY_LAYER = "--moe-layer-freq -1 --first-k-dense-replace -1"
DEEPSEEK2 = f"""
    {without(DEEPSEEK, "--bf16", "--moe-router-enable-expert-bias").replace("--q-lora-rank 16", "")}
    --moe-router-score-function softmax --moe-router-load-balancing-type pai_megatron_aux_loss
    --moe-shared-expert-intermediate-size 48
"""
GLM = f"""
    {LLAMA_FP32} {EXPERTS} {GROUPED_SIGMOID} --n-shared-experts 1 --first-k-dense-replace 1 --moe-layer-freq 1
    --rotary-percent 0.5 --kv-channels 16
"""
GEMMA = f"""
    {without(COMMON, "--swiglu", "--use-fused-swiglu")} {DISTOPT} {SPECS}.gemma2_spec layer_spec
    --group-query-attention --num-query-groups 2 --gelu-tanh --post-norm --add-rmsnorm-offset --input-embeds-norm
    --query-pre-attn-scalar 20 --output-logit-softcapping 3 --interleave-sliding-window 8
"""
NEXT = f"{without(GROUPS['qwen3-next'].model, '--bf16', '--moe-grouped-gemm')} --norm-topk-prob"
# By the model type: the flags of a run, and the name that the program's converter has for such a model.
RUNS = {
    "qwen3_moe": (f"{without(QWEN3_MOE, '--bf16')} {EP2}", "qwen3-moe"),
    "deepseek_v3": (f"{DEEPSEEK3} {MTP} --mla-mm-split", "deepseek3"),
    "deepseek_v2": (DEEPSEEK2, "deepseek2-lite"),
    "glm4_moe": (f"{GLM} --add-qkv-bias {MTP}", "glm45-air"),
    "mixtral": (f"{LLAMA_FP32} {EXPERTS} {EVERY_LAYER}", None),
    "qwen3_next": (NEXT, "qwen3-next"),
    "gemma2": (GEMMA, "gemma2"),
    "phi3": (f"{COMMON} {DISTOPT} {UNTIED} {LONG_ROPE}", "phi3.5"),
}


@functools.cache
def exported(llm, flags):
    base = llm.trained(flags, ranks=2 if EP2 in flags else 1)
    folder = llm.new_folder("exported")
    convert(base.halfway, folder, "--to hf")
    return base, folder


def by_the_programs_converter(llm, folder, model_type, flags=""):
    output = llm.new_folder("converted")
    words = f"--load-model-type hf --save-model-type mg --model-type-hf {model_type} --load-dir {folder}"
    llm.launch("convert_ckpt_v2.py", f"{words} --save-dir {output} {flags}".split(), 1, stock=True)
    return output


@pytest.mark.parametrize("family", RUNS)
def test_an_export_gives_the_logits_of_the_training(llm, family):
    base, folder = exported(llm, RUNS[family][0])
    assert json.loads((folder / "config.json").read_text())["model_type"] == family
    assert llm.logit_error(folder, base.run, step=3, cap=3 if family == "gemma2" else None) < 1e-5
    assert "--to hf" not in base.run.log


@pytest.mark.parametrize("family", RUNS)
def test_transformers_4_gives_the_same_logits(llm, mm, family):
    _, folder = exported(llm, RUNS[family][0])
    tokens = torch.arange(32).unsqueeze(0)
    older, newer = (program.compute(llm_inputs.logits, folder, tokens) for program in (mm, llm))
    torch.testing.assert_close(older, newer, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", [family for family, (_, model_type) in RUNS.items() if model_type])
def test_an_import_gives_the_tensors_of_the_programs_converter(llm, family, tmp_path):
    flags, model_type = RUNS[family]
    _, folder = exported(llm, flags)
    theirs = by_the_programs_converter(llm, folder, model_type, "--mtp-num-layers 1" if MTP in flags else "")
    assert_same(full(folder, tmp_path), full(theirs, tmp_path))


def test_deepseek_v32_chooses_the_same_tokens_in_the_newest_transformers(llm, tmp_path):
    """Without --enable-mla-absorb the indexer gets its queries before their norm, and the export makes up for that."""
    base, folder = exported(llm, f"{DEEPSEEK3} {INDEXER} --lr 0.1")
    assert llm.logit_error(folder, base.run, step=3, logits=newest_logits) < 1e-5
    convert(base.halfway, tmp_path / "unchanged", "--to hf --ignore-argument enable_mla_absorb")
    assert llm.logit_error(tmp_path / "unchanged", base.run, step=3, logits=newest_logits) > 1e-3
    theirs = by_the_programs_converter(llm, folder, "deepseek32")
    assert_same(full(folder, tmp_path), full(theirs, tmp_path))


def test_the_tensors_of_linear_attention_are_those_that_a_recipes_flags_foretell(llm):
    base, _ = exported(llm, NEXT)
    args = {**arguments.MINDSPEED_LLM_DEFAULTS, **arguments.parse_flags(NEXT.split())}
    assert_shapes_are_foreseen(layerzero_ckpt.open(base.halfway), args)


def test_gated_deltanet_is_a_qwen3_next_without_experts(llm):
    base, folder = exported(llm, without(GROUPS["gated-deltanet"].model, "--bf16"))
    assert llm.logit_error(folder, base.run, step=3) < 1e-5


def test_deepseek_v2_under_yarn_needs_a_transformers_that_scales_its_attention(llm, tmp_path):
    base = llm.trained(f"{DEEPSEEK2} --rope-scaling-mscale 0.707 --rope-scaling-mscale-all-dim 0.707", ranks=1)
    convert(base.halfway, tmp_path / "hf", "--to hf")
    assert llm.logit_error(tmp_path / "hf", base.run, step=3, logits=newest_logits) < 1e-5
    assert llm.logit_error(tmp_path / "hf", base.run, step=3) > 1e-2


def test_qwen2_moe_is_imported_as_by_the_programs_converter(llm, tmp_path):
    assert_same(full(llm.hugging_face("qwen2_moe"), tmp_path), full(llm.converted("qwen2_moe"), tmp_path))


def test_ling_is_a_glm_without_its_folder_and_has_its_own_names_with_it(llm, tmp_path):
    base, as_glm = exported(llm, f"{GLM} {SPECS}.bailing_spec layer_spec --qk-layernorm {MTP}")
    assert llm.logit_error(as_glm, base.run, step=3) < 1e-5
    config = json.loads((as_glm / "config.json").read_text())
    config |= {"model_type": "bailing_moe", "architectures": ["BailingMoeV2ForCausalLM"]}
    config |= {"num_experts": config.pop("n_routed_experts"), "num_shared_experts": config.pop("n_shared_experts")}
    (tmp_path / "like").mkdir()
    (tmp_path / "like/config.json").write_text(json.dumps(config))
    convert(base.halfway, tmp_path / "ling", f"--to hf --like {tmp_path / 'like'}")
    theirs = by_the_programs_converter(llm, tmp_path / "ling", "bailing_mini", "--mtp-num-layers 1")
    assert_same(full(theirs, tmp_path), full(as_glm, tmp_path))


def test_gemma_2_has_its_window_where_the_run_had_masks(llm):
    base, folder = exported(llm, f"{GEMMA} {SFT}")
    assert "sliding_attention" in json.loads((folder / "config.json").read_text())["layer_types"]
    assert llm.logit_error(folder, base.run, step=3, cap=3, length=14) < 1e-5  # padding follows, which has a mask too


@pytest.mark.parametrize(
    "model",
    [f"{DEEPSEEK3} --moe-token-dispatcher-type alltoall_seq", f"{GLM} --add-qkv-bias"],
    ids=["deepseek_v3", "glm4_moe"],
)
def test_merged_adapters_give_the_logits_of_the_training(llm, model):
    base, folder = exported(llm, f"{model} {LORA} --lr 0.1")
    assert llm.logit_error(folder, base.run, step=3) < 1e-5
    assert "--to hf" not in base.run.log


def error_with_adapter(llm, folder, adapter, run):
    return llm.logit_error(
        folder, run, step=3, logits=functools.partial(llm.compute, llm_inputs.logits_with_adapter, adapter)
    )


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("qwen3_untied", f"{QWEN3_FP32} {UNTIED} --lora-modules-to-save output_layer"),
        ("qwen3_moe", without(QWEN3_MOE, "--bf16")),
    ],
    ids=["with a whole head", "on experts"],
)
def test_peft_loads_the_adapters_on_their_base(llm, model, flags, tmp_path):
    base = llm.trained(f"{flags} {LORA} --lr 0.1 --load {llm.converted(model)} {WEIGHTS_ONLY}", ranks=1)
    convert(base.halfway, tmp_path / "adapter", "--to peft")
    assert error_with_adapter(llm, llm.hugging_face(model), tmp_path / "adapter", base.run) < 1e-5
    assert llm.logit_error(llm.hugging_face(model), base.run, step=3) > 1e-2


@pytest.mark.parametrize("stock", [False, True], ids=["ours", "stock"])
def test_a_save_of_adapters_alone_is_merged_into_its_base(llm, stock, tmp_path):
    converted, like = llm.converted("qwen3"), llm.hugging_face("qwen3")
    base = llm.trained(f"{QWEN3_FP32} {LORA} --lora-ckpt-filter --load {converted} {WEIGHTS_ONLY}", 1, stock=stock)
    if stock:  # its files have no digests of the base
        assert "--base" in refused(base.halfway, tmp_path / "hf", "--to hf")
        other = f"--to hf --base {llm.trained(QWEN3_FP32, 1).root}"
        assert f"name {converted}" in refused(base.halfway, tmp_path / "other", other)
        convert(base.halfway, tmp_path / "other", f"{other} --allow-other-base")
    convert(base.halfway, tmp_path / "hf", f"--to hf --dtype fp32 {f'--base {like}' if stock else ''}")
    assert llm.logit_error(tmp_path / "hf", base.run, step=3) < 1e-5
    assert llm.logit_error(like, base.run, step=3) > 1e-2

    convert(base.halfway, tmp_path / "adapter", f"--to peft {f'--base {like}' if stock else ''}")
    assert error_with_adapter(llm, like, tmp_path / "adapter", base.run) < 1e-5

    convert(base.halfway, tmp_path / "merged", f"--to megatron --dtype fp32 --base {converted} --vocab-size 128")
    plain = llm.run(f"{QWEN3_FP32} --load {tmp_path / 'merged'} --no-load-optim --no-load-rng", 1, stock=True)
    assert plain.losses[3] == pytest.approx(base.run.losses[3], abs=1e-5)


def test_a_job_starts_from_a_published_mixture_as_from_its_conversion(llm):
    flags = f"{QWEN3_MOE} --moe-grouped-gemm {WEIGHTS_ONLY} --train-iters 1"
    ours = llm.run(f"{flags} --pretrained-checkpoint {llm.hugging_face('qwen3_moe')}", 1)
    stock = llm.run(f"{flags} --load {llm.converted('qwen3_moe', '--moe-grouped-gemm')}", 1, stock=True)
    assert ours.losses == stock.losses


def test_a_router_that_transformers_cannot_express_is_refused(llm, tmp_path):
    base = llm.trained(f"{DEEPSEEK3} --moe-router-topk 2", ranks=1)
    assert "moe_router_group_topk=2" in refused(base.halfway, tmp_path / "hf", "--to hf")
