"""Which differences between a job's settings and a checkpoint's count as a change of the model, and by what name."""

import pytest

from layerzero_ckpt.models.families.registry import family_of
from layerzero_ckpt.models.settings import converted, multimodal
from layerzero_ckpt.models.settings.flags import flag_changes
from layerzero_ckpt.recipes.arguments import MINDSPEED_LLM_DEFAULTS, parse_flags

DENSE = """
    --num-layers 4 --hidden-size 32 --num-attention-heads 4 --seq-length 64 --max-position-embeddings 128 --swiglu
    --normalization RMSNorm --norm-epsilon 1e-6 --position-embedding-type rope --rotary-base 500 --use-flash-attn
    --transformer-impl local --micro-batch-size 1 --train-iters 4
"""
EXPERTS = "--num-experts 8 --moe-router-topk 2 --moe-router-load-balancing-type aux_loss"
YARN = "--rope-scaling-type yarn --rope-scaling-original-max-position-embeddings 32"
LLAMA3 = """
    --rope-scaling-type llama3 --rope-scaling-factor 8 --low-freq-factor 1 --high-freq-factor 4
    --original-max-position-embeddings 8192
"""
CONFIG = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "rope_theta": 500.0}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 8, "rms_norm_eps": 1e-6}


def arguments(flags):
    off = {"rope_scaling_type": None, "use_rope_scaling": False, "gelu_tanh": False, "norm_topk_prob": False}
    return {**MINDSPEED_LLM_DEFAULTS, **off, "moe_router_pre_softmax": False, **parse_flags(f"{DENSE} {flags}".split())}


def names(changes):
    return " ".join(change.name for change in changes)


@pytest.mark.parametrize(
    ("saved", "job", "expected"),
    [
        ("", "--seq-length 128 --max-position-embeddings 4096 --hidden-dropout 0.3 --use-fused-swiglu --bf16", ""),
        ("", "--tensor-model-parallel-size 2 --transformer-impl transformer_engine --mtp-num-layers 1", ""),
        ("", "--sliding-window 64", ""),
        ("", "--sliding-window 8", "--sliding-window"),
        ("--sliding-window 8", "--sliding-window 8 --transformer-impl transformer_engine", "--transformer-impl"),
        ("", "--gelu-tanh", "--gelu-tanh"),
        ("", "--num-attention-heads 2 --kv-channels 8", "--num-attention-heads"),
        ("", "--output-multiplier-scale 0.5 --scale-emb 12", "--scale-emb --output-multiplier-scale"),
        ("", YARN, "--rope-scaling-type"),
        (YARN, f"{YARN} --max-position-embeddings 256", "--max-position-embeddings"),
        ("--use-rope-scaling", LLAMA3, ""),
        (EXPERTS, f"{EXPERTS} --moe-router-load-balancing-type none --moe-aux-loss-coeff 1 --moe-grouped-gemm", ""),
        (EXPERTS, f"{EXPERTS} --moe-router-topk 4 --moe-router-load-balancing-type none", "--moe-router-topk"),
        (EXPERTS, f"{EXPERTS} --moe-router-pre-softmax", "--moe-router-pre-softmax"),
        (EXPERTS, f"{EXPERTS} --moe-router-load-balancing-type sinkhorn", "--moe-router-load-balancing-type"),
        ("--enable-dsa-indexer --index-topk 8", "--enable-dsa-indexer --index-topk 4", "--index-topk"),
        ("--index-topk 8", "--index-topk 4", ""),
    ],
)
def test_two_runs(saved, job, expected):
    assert names(flag_changes(arguments(saved), arguments(job))) == expected


def scaled(kind, **parameters):
    return {"rope_scaling": {"rope_type": kind, **parameters}}


def llama3(factor):
    return scaled(
        "llama3", factor=factor, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=8192
    )


@pytest.mark.parametrize(
    ("config", "job", "expected"),
    [
        (llama3(8.0), LLAMA3, ""),
        (llama3(32.0), LLAMA3, "--rope-scaling-factor"),
        (llama3(8.0), "", "--use-rope-scaling"),
        (scaled("yarn", factor=4.0, original_max_position_embeddings=32), YARN, ""),
        (scaled("yarn", factor=4.0, original_max_position_embeddings=32), "", "--rope-scaling-type"),
        ({"model_type": "mistral", "sliding_window": 16}, "--sliding-window 16", ""),
        ({"model_type": "mistral", "sliding_window": 16}, "--sliding-window 8", "--sliding-window"),
        ({"model_type": "mistral", "sliding_window": 4096}, "", ""),
        ({"model_type": "qwen2", "use_sliding_window": False, "sliding_window": 16}, "", ""),
        ({"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 16}, "", "--sliding-window"),
        ({"hidden_act": "gelu_pytorch_tanh"}, "--gelu-tanh", ""),
        ({"hidden_act": "gelu_pytorch_tanh"}, "", "--gelu-tanh"),
        ({"hidden_act": "relu"}, "", "hidden_act"),
    ],
)
def test_a_config_and_a_run(config, job, expected):
    stored = {"model_type": "llama", **CONFIG, **config}
    family = family_of(stored)
    assert names(converted.changes_from_config(family, family.complete(stored), arguments(job))) == expected


def test_what_a_converter_has_left_at_its_default_is_not_compared():
    saved = {"num_attention_heads": 4, "norm_epsilon": 1e-5, "rotary_base": 10000}
    assert converted.changes_from_converter(saved, arguments("")) == []
    assert names(converted.changes_from_converter({**saved, "rotary_base": 9}, arguments(""))) == "--rotary-base"


@pytest.mark.parametrize(
    ("is_same_run", "expected"), [(True, "predictor.eps predictor.theta"), (False, "predictor.eps")]
)
def test_model_json(is_same_run, expected):
    saved = {"predictor": {"eps": 1e-6, "theta": 5, "pipeline_num_layers": [2], "dtype": "bf16", "freeze": False}}
    current = {"predictor": {"eps": 1e-3, "pipeline_num_layers": [1, 1], "dtype": "fp32", "use_fused_rmsnorm": True}}
    assert names(multimodal.section_changes(saved, current, is_same_run=is_same_run)) == expected
