"""The families for which MindSpeed-LLM has layers or routers of its own: their logits, imports and refusals."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file

import layerzero_ckpt
from layerzero_ckpt.formats.native.manifest import Manifest
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.recipes import arguments
from tests.ascend.llm_families import DEEPSEEK3, INDEXER, LONG_ROPE, assert_shapes_are_foreseen, newest_logits
from tests.formats.support import assert_same, convert, full, refused
from tests.rigs import llm_inputs
from tests.rigs.exhaustive import cases
from tests.rigs.llm_groups import GROUPS
from tests.rigs.llm_recipes import EP2, GROUPED_GEMM, LORA, MTP, PP2, SFT, TP2, without
from tests.rigs.program import WEIGHTS_ONLY
from tests.rigs.runs import assert_exact_resume


def in_fp32(group):
    return without(GROUPS[group].model, "--bf16", GROUPED_GEMM)


def route_as_in_evaluation(record):
    """In training, SparseMixer draws its experts at random."""
    from megatron.core.transformer.moe.router import TopKRouter

    TopKRouter.train = lambda router, mode=True: torch.nn.Module.train(router, False)


def allow_grouped_experts_in_fp32(record):
    """Only those apply --swiglu-limit. Megatron asks for bf16 with them, in which logits cannot be compared closely."""
    from megatron.training import initialize

    validate = initialize.validate_args

    def validate_as_sequential(args, defaults):
        args.moe_grouped_gemm = False
        validate(args, defaults)
        args.moe_grouped_gemm = True
        return args

    initialize.validate_args = validate_as_sequential


# At this rate, two steps give the biases a say in the choice of experts.
MOVING_BIASES = "--moe-router-bias-update-rate 0.1"
PHI = f"{in_fp32('phi35').replace('--moe-input-jitter-eps 0.01', '')} {LONG_ROPE}"
MINIMAX = f"{in_fp32('minimax')} --moe-router-num-groups 1 --rotary-percent 0.5 {MOVING_BIASES}"
LONGCAT = f"{in_fp32('longcat')} {MOVING_BIASES}"
ABSORBING = f"""
    {DEEPSEEK3} {INDEXER} --mla-mm-split --enable-mla-absorb --use-sparse-flash-attn --mla-fa-without-pad
    --micro-batch-size 1
"""
GLM52 = f"""
    {ABSORBING.replace("--rope-scaling-type yarn", "")} {MTP} --kv-channels 4 --apply-rope-no-in-complex
    --no-use-sparse-c8-indexer --index-topk-freq 2 --index-skip-topk-offset 1
"""
# With few heads in an indexer, several keys score exactly 0, and the choice among those is arbitrary.
UNLIMITED_V4 = f"{in_fp32('deepseek4')} --micro-batch-size 1 --index-n-heads 16 --swiglu-limit 0 {MOVING_BIASES}"
V4_WITHOUT_MTP = without(UNLIMITED_V4.replace(MTP, ""), "--use-rotary-position-embeddings")
# MindSpeed-LLM does not sum the gradients of these over the TP ranks.
DRIFTING = ("*.hc_base", "*.hc_scale", "*compressor.ape", "*compressor.norm.weight")
RUNS = {
    "phimoe": (f"{PHI} --rope-scaling-original-max-position-embeddings 32", route_as_in_evaluation),
    "minimax_m2": (MINIMAX, None),
    "longcat_flash": (LONGCAT, None),
    "deepseek_v32": (ABSORBING, None),
    "glm_moe_dsa": (GLM52, None),
    "deepseek_v4": (f"{UNLIMITED_V4} {GROUPED_GEMM} --swiglu-limit 0.5", allow_grouped_experts_in_fp32),
}
WHOLE_GLM52 = without(GLM52, "--mla-mm-split", "--enable-mla-absorb", "--use-sparse-flash-attn")
IMPORTED = {family: RUNS[family] for family in ("phimoe", "minimax_m2", "longcat_flash", "glm_moe_dsa", "deepseek_v4")}


@functools.cache
def exported(llm, flags, hook=None, ranks=1):
    base = llm.trained(flags, ranks, hook=hook)
    folder = llm.new_folder("exported")
    convert(base.halfway, folder, "--to hf")
    return base, folder


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def logit_error(llm, folder, run):
    return llm.logit_error(folder, run, step=3, logits=newest_logits)


@pytest.mark.parametrize("family", cases(RUNS, exhaustive=["deepseek_v32"]))
def test_an_export_gives_the_logits_of_the_training(llm, family):
    base, folder = exported(llm, *RUNS[family])
    assert config_in(folder)["model_type"] == family
    assert logit_error(llm, folder, base.run) < 1e-5
    assert "--to hf" not in base.run.log


@pytest.mark.parametrize("family", ["phimoe", "minimax_m2", "longcat_flash", "glm_moe_dsa", "deepseek_v4"])
def test_the_tensors_are_those_that_a_recipes_flags_foretell(llm, family):
    flags, hook = RUNS[family]
    if family == "deepseek_v4":  # the forecast is of separate experts
        flags, hook = UNLIMITED_V4, None
    if family == "glm_moe_dsa":  # and of whole projections
        flags = WHOLE_GLM52
    base, _ = exported(llm, flags, hook)
    args = {**arguments.MINDSPEED_LLM_DEFAULTS, **arguments.parse_flags(flags.split())}
    assert_shapes_are_foreseen(layerzero_ckpt.open(base.halfway), args)


@pytest.mark.parametrize("family", cases(IMPORTED, exhaustive=["minimax_m2", "longcat_flash", "phimoe"]))
def test_a_job_that_starts_from_an_export_computes_what_the_run_did(llm, family):
    flags, hook = IMPORTED[family]
    base, folder = exported(llm, flags, hook)
    again = f"{flags} {WEIGHTS_ONLY} --train-iters 1"
    from_export = llm.run(f"{again} --pretrained-checkpoint {folder}", 1, hook=hook)
    from_save = llm.run(f"{again} --load {base.halfway}", 1, hook=hook)
    tokens = config_in(folder)["vocab_size"]  # the other rows are padding, which an export drops
    found, expected = (run.ranks[0].logits[1][..., :tokens] for run in (from_export, from_save))
    assert torch.equal(found, expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "model_type"),
    [
        ("minimax_m2", "minimax_m2"),
        ("longcat_flash", "longcat"),
        ("deepseek_v4", "deepseek4"),
    ],
)
def test_an_import_gives_the_tensors_of_mindspeeds_converter(llm, family, model_type, tmp_path):
    """For Phi-3.5-MoE, that converter loses the biases of the norms and of the attention's output."""
    base, _ = exported(llm, *RUNS[family])
    folder = tmp_path / "hf"
    convert(base.halfway, folder, "--to hf --dtype bf16")  # it takes no other dtype of DeepSeek-V4
    words = f"--load-model-type hf --save-model-type mg --model-type-hf {model_type} --load-dir {folder}"
    words += f" --save-dir {tmp_path / 'theirs'}"
    if family == "deepseek_v4":
        words += " --mtp-num-layers 1"
    llm.launch("convert_ckpt_v2.py", words.split(), 1, stock=True)
    assert_same(full(folder, tmp_path), full(tmp_path / "theirs", tmp_path))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("flags", "layout", "options"),
    [
        (UNLIMITED_V4, f"{TP2} {EP2}", "--tp 2 --ep 2 --expert-tp 1"),
        (V4_WITHOUT_MTP, PP2, "--pp 2"),
        (LONGCAT, f"{TP2} {EP2}", "--tp 2 --ep 2 --expert-tp 1"),
        (RUNS["phimoe"][0], TP2, "--tp 2"),
    ],
    ids=["deepseek_v4-tp-ep", "deepseek_v4-pp", "longcat_flash-tp-ep", "phimoe-tp"],
)
def test_the_stock_program_loads_an_import_on_a_layout(llm, flags, layout, options, tmp_path):
    hook = route_as_in_evaluation
    _, folder = exported(llm, flags, hook)
    convert(folder, tmp_path / "cut", f"--to megatron {options}")
    again = f"{flags} {WEIGHTS_ONLY} --train-iters 1 --padded-vocab-size {256 if TP2 in layout else 128}"
    cut = llm.run(f"{again} {layout} --load {tmp_path / 'cut'}", 2, stock=True, hook=hook)
    whole = llm.run(f"{again} --pretrained-checkpoint {folder}", 1, hook=hook)
    assert cut.losses[1] == pytest.approx(whole.losses[1], abs=1e-5)


def test_deepseek_v4_under_tp_has_all_its_sinks_and_names_what_mindspeed_lets_drift(llm, tmp_path):
    base = llm.trained(f"{UNLIMITED_V4} {TP2} {EP2}", 2)
    message = refused(base.root, tmp_path / "hf", "--to hf")
    assert "attn_mhc.hc_base (model) differs on ranks 0, 1" in message
    convert(base.root, tmp_path / "hf", "--to hf " + " ".join(f"--take-first-copy {glob}" for glob in DRIFTING))
    sinks = [rank.last_weights["0:decoder.layers.1.self_attention.attn_sink"] for rank in base.run.ranks]
    assert torch.equal(load_file(tmp_path / "hf/model.safetensors")["layers.1.attn.attn_sink"], torch.cat(sinks))


def take_sinks_for_copies(record):
    """Save as the releases did that knew nothing of the sinks."""
    from layerzero_ckpt.megatron import resolver

    resolver.ATTENTION_SINK = "no such tensor"


def test_sinks_that_an_earlier_release_took_for_copies_resume_and_convert(llm, tmp_path):
    flags = f"{UNLIMITED_V4} {TP2} {EP2}"
    old = llm.trained(flags, 2, hook=take_sinks_for_copies)
    name = "decoder.layers.1.self_attention.attn_sink"
    assert name in Manifest.read(locate(old.root / "iter_0000004")).caveats["diverged"]["model"]
    new = llm.trained(flags, 2)
    from_old, from_new = (llm.run(f"{flags} --load {base.halfway}", 2) for base in (old, new))
    assert_exact_resume(from_old, from_new)

    convert(old.root, tmp_path / "copy", "--to layerzero " + " ".join(f"--take-first-copy {glob}" for glob in DRIFTING))
    expected = layerzero_ckpt.open(new.root)
    for found in map(layerzero_ckpt.open, (old.root, tmp_path / "copy")):
        assert found.find_diverged() == expected.find_diverged()
        for part in ("model", "exp_avg", "exp_avg_sq"):
            assert torch.equal(found.read(name, part), expected.read(name, part))


@pytest.mark.exhaustive
def test_the_merged_adapters_of_deepseek_v4_give_the_logits_of_the_training(llm, tmp_path):
    modules = "linear_q linear_kv linear_fc1 linear_fc2 linear_q_up_proj linear_o_down_proj linear_o_up_proj"
    flags = f"{V4_WITHOUT_MTP} --moe-token-dispatcher-type alltoall_seq --lr 0.1"
    base, folder = exported(llm, f"{flags} {SFT} --prompt-type deepseek4 --lora-r 4 --lora-target-modules {modules}")
    assert logit_error(llm, folder, base.run) < 1e-5
    assert "names its modules otherwise" in refused(base.halfway, tmp_path / "adapter", "--to peft")


@pytest.mark.exhaustive
def test_no_adapter_is_written_for_a_base_whose_indexers_an_export_would_change(llm, tmp_path):
    base = llm.trained(f"{DEEPSEEK3} {INDEXER} --moe-token-dispatcher-type alltoall_seq {LORA}", 1)
    options = "--to peft --ignore-argument moe_router_bias_update_rate"
    assert "dsa_indexer.wq_b.weight" in refused(base.halfway, tmp_path / "adapter", options)
    convert(base.halfway, tmp_path / "adapter", f"{options},enable_mla_absorb")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("flags", "argument"),
    [("--micro-batch-size 2", "micro_batch_size"), ("--swiglu-limit 0.5", "swiglu_limit")],
    ids=["hashed by other tokens", "limited in some experts"],
)
def test_a_deepseek_v4_that_computes_something_else_is_refused(llm, flags, argument, tmp_path):
    base = llm.trained(f"{UNLIMITED_V4} {flags}", 1)
    assert f"--ignore-argument {argument}" in refused(base.halfway, tmp_path / "hf", "--to hf")
    convert(base.halfway, tmp_path / "hf", f"--to hf --ignore-argument {argument}")
    assert logit_error(llm, tmp_path / "hf", base.run) > 1e-2


def test_minimax_with_the_softmax_router_of_its_recipe_is_refused(llm, tmp_path):
    base = llm.trained(f"{MINIMAX} --moe-router-score-function softmax --moe-router-load-balancing-type aux_loss", 1)
    assert "by a softmax" in refused(base.halfway, tmp_path / "hf", "--to hf")
    convert(base.halfway, tmp_path / "hf", "--to hf --ignore-argument moe_router_score_function")
    assert llm.logit_error(tmp_path / "hf", base.run, step=3) > 1e-2


@pytest.mark.exhaustive
def test_long_sequences_of_phi_need_a_transformers_that_takes_the_long_factors(llm, mm):
    base, folder = exported(llm, f"{PHI} --long-mscale 1.2 --short-mscale 1.1", route_as_in_evaluation)
    assert llm.logit_error(folder, base.run, step=3) < 1e-5
    assert llm.logit_error(folder, base.run, step=3, logits=functools.partial(mm.compute, llm_inputs.logits)) < 1e-5
    assert logit_error(llm, folder, base.run) > 1e-2


@pytest.mark.exhaustive
def test_the_recipe_of_glm_5_is_a_deepseek_v32_without_its_folder_and_a_glm_with_it(llm, tmp_path):
    base, as_deepseek = exported(llm, ABSORBING)
    config = {**config_in(as_deepseek), "model_type": "glm_moe_dsa", "architectures": ["GlmMoeDsaForCausalLM"]}
    (tmp_path / "like").mkdir()
    (tmp_path / "like/config.json").write_text(json.dumps(config))
    options = f"--to hf --like {tmp_path / 'like'}"
    convert(base.halfway, tmp_path / "glm", options)
    assert config_in(tmp_path / "glm")["model_type"] == "glm_moe_dsa"
    assert logit_error(llm, tmp_path / "glm", base.run) < 1e-5
    convert(base.halfway, tmp_path / "unchanged", f"{options} --ignore-argument apply_rope_no_in_complex")
    assert logit_error(llm, tmp_path / "unchanged", base.run) > 1e-3


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", [GLM52, LONGCAT], ids=["glm_moe_dsa", "longcat_flash"])
def test_the_published_epsilon_is_warned_of_and_any_other_is_refused(llm, flags, tmp_path):
    base = llm.trained(f"{flags} --norm-epsilon 1e-5", 1)
    assert "transformers takes 1e-06" in convert(base.halfway, tmp_path / "hf", "--to hf").stderr
    assert logit_error(llm, tmp_path / "hf", base.run) < 1e-5
    other = llm.trained(f"{flags} --norm-epsilon 1e-4", 1)
    assert "norm_epsilon=0.0001" in refused(other.halfway, tmp_path / "other", "--to hf")


@pytest.mark.exhaustive
def test_latent_attention_that_rotates_too_few_dimensions_is_refused(llm, tmp_path):
    base = llm.trained(f"{LONGCAT} --kv-channels 2", 1)
    assert "kv_channels=2" in refused(base.halfway, tmp_path / "hf", "--to hf")
    convert(base.halfway, tmp_path / "hf", "--to hf --ignore-argument kv_channels,layerzero_rope")
    assert logit_error(llm, tmp_path / "hf", base.run) > 1e-3
