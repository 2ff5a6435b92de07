"""MindSpeed-LLM's recipes in groups, by the features that touch a checkpoint: a tiny one of each, on two layouts."""

from typing import NamedTuple

from tests.rigs.llm_recipes import (
    COMMON,
    DEEPSEEK,
    DISTOPT,
    DUALPIPEV,
    EP2,
    GROUPED_GEMM,
    LORA,
    MTP,
    PP2,
    QWEN3,
    QWEN3_MOE,
    SFT,
    TP2,
    UNTIED,
    VPP,
)


class Group(NamedTuple):
    """The flags of a model, and the ranks and flags of the layout that saves and of another that resumes."""

    model: str
    ranks: int
    layout: str
    other_ranks: int = 1
    other_layout: str = ""
    repeats_every_token: bool = True  # on another layout, as far as bf16 sums in another order do


def _spec(name):
    return f"--spec mindspeed_llm.tasks.models.spec.{name}_spec layer_spec"


_PLAIN = f"{COMMON} --bf16 {DISTOPT}"
_GQA = "--group-query-attention --num-query-groups 2"
_REUSE = "--reuse-fp32-param"
_SWAP = "--swap-optimizer"
_OVERLAP = "--overlap-grad-reduce --overlap-param-gather"
_OVERLAP_EXPERTS = "--moe-alltoall-overlap-comm"
_FUSED_LORA = f"{SFT} {LORA} --lora-fusion"
_EXPERTS = f"{GROUPED_GEMM} --num-experts 4 --moe-router-topk 2 --moe-ffn-hidden-size 24 --moe-permutation-async-comm"
_BY_SEQUENCE = "--moe-token-dispatcher-type alltoall_seq"
_BIASED_ROUTER = """
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-load-balancing-type none
    --moe-router-dtype fp32 --moe-router-num-groups 2 --moe-router-group-topk 1 --norm-topk-prob
"""
_SHARED_EXPERT = f"{_BY_SEQUENCE} --n-shared-experts 1 --first-k-dense-replace 1 --moe-layer-freq 1"
_GLM45 = f"{_PLAIN} {UNTIED} {_GQA} {_EXPERTS} {_BIASED_ROUTER} {_SHARED_EXPERT} {MTP}"
_LATENT = "--multi-latent-attention --kv-lora-rank 8 --qk-head-dim 8 --qk-pos-emb-head-dim 4 --v-head-dim 8"
_GATED_DELTA = f"""
    {_PLAIN} {UNTIED} {_GQA} {_spec("qwen3_next")} --qk-layernorm --full-attention-interval 2 --mamba-d-conv 4
    --mamba-expand 1 --mamba-chunk-size 16 --linear-key-head-dim 8 --linear-num-key-heads 2 --linear-value-head-dim 8
    --linear-num-value-heads 4 --partial-rotary-factor 0.5 --no-enable-linear-qkv --rmsnorm-weight-in-fp32
    --add-rmsnorm-offset --kv-channels 8
""".replace("--use-fused-rmsnorm", "")
_WITHOUT_SWIGLU = _PLAIN.replace("--swiglu", "").replace("--use-fused-swiglu", "")

GROUPS = {
    "qwen2": Group(f"{_PLAIN} {_GQA} {UNTIED} --add-qkv-bias", 4, f"{TP2} {VPP} {_REUSE} {_OVERLAP}"),
    "dense-lora": Group(f"{QWEN3} {SFT} {LORA}", 2, f"{TP2} {_REUSE}"),
    "gemma2": Group(
        f"""
        {_WITHOUT_SWIGLU} {_GQA} {_spec("gemma2")} --gelu-tanh --post-norm --query-pre-attn-scalar 8
        --add-rmsnorm-offset --output-logit-softcapping 30 --interleave-sliding-window 16 --input-embeds-norm
        """,
        4,
        f"{TP2} {PP2} --num-layer-list 1,3",
    ),
    # Without --q-lora-rank, the program's latent attention computes another function at TP 2. Its recipes have TP 1.
    "plm": Group(f"{_WITHOUT_SWIGLU} {_spec('plm')} {_LATENT} --rope-scaling-type plm --squared-relu", 2, PP2),
    "qwen3-moe": Group(
        f"{QWEN3_MOE} {GROUPED_GEMM} --micro-batch-size 1", 4, f"{EP2} {VPP} {_OVERLAP_EXPERTS} {_REUSE} {_OVERLAP}"
    ),
    "qwen3-moe-lora": Group(f"{QWEN3_MOE} {GROUPED_GEMM} {SFT} {LORA}", 2, TP2),
    "sequential-experts-lora": Group(f"{QWEN3_MOE} {SFT} {LORA}", 4, f"{TP2} {EP2} {_REUSE} {_OVERLAP}"),
    "glm45": Group(
        f"{_GLM45} --add-qkv-bias",
        4,
        f"{TP2} {EP2} --moe-tp-extend-ep {_REUSE} {_OVERLAP}",
    ),
    "ling": Group(
        f"{_GLM45} {_spec('bailing')} --qk-layernorm",
        4,
        f"{TP2} --moe-tp-extend-ep {_OVERLAP_EXPERTS} {EP2} {_SWAP}",
    ),
    "minimax": Group(
        f"""
        {_PLAIN} {UNTIED} {_GQA} {_spec("minimax")} --qk-layernorm --kv-channels 8 --q-lora-rank 32 --kv-lora-rank 16
        {_EXPERTS} {_BY_SEQUENCE} {_BIASED_ROUTER} --moe-layer-freq -1 --first-k-dense-replace -1
        """,
        2,
        EP2,
    ),
    "phi35": Group(
        f"""
        {_PLAIN.replace("--use-fused-rmsnorm", "")} {UNTIED} {_GQA} {_spec("phi35_moe")} --normalization LayerNorm
        --add-qkv-bias --add-output-layer-bias --add-dense-bias {_EXPERTS} {_BY_SEQUENCE}
        --moe-router-load-balancing-type sparsemixer_topk --moe-input-jitter-eps 0.01
        """,
        2,
        VPP,
        repeats_every_token=False,  # its router draws random numbers, and another layout has other streams
    ),
    "deepseek3": Group(
        f"{DEEPSEEK} {GROUPED_GEMM} {MTP} --mla-mm-split --micro-batch-size 1 --num-layers 7",
        4,
        f"{TP2} {EP2} {DUALPIPEV} {_SWAP} --moe-fb-overlap --num-layers 8 --noop-layers 7",
    ),
    "deepseek3-lora": Group(
        f"{DEEPSEEK} {GROUPED_GEMM} {_BY_SEQUENCE} {_FUSED_LORA}", 2, f"{EP2} {_OVERLAP_EXPERTS} {_REUSE}"
    ),
    "deepseek32": Group(
        f"""
        {DEEPSEEK} {GROUPED_GEMM} {MTP} --enable-dsa-indexer --index-topk 1 --index-n-heads 4 --index-head-dim 8
        --indexer-loss-coeff 1.0
        """,
        2,
        f"{TP2} {EP2} {_SWAP}",
        repeats_every_token=False,  # each attends to one other, and the order of a sum can change which
    ),
    "longcat": Group(
        f"""
        {_PLAIN} {UNTIED} {_spec("longcat")} {_LATENT} --q-lora-rank 16 --qk-layernorm --enable-mla-scale-q-lora
        --enable-mla-scale-kv-lora {_EXPERTS} --num-zero-experts 2 --moe-router-dtype fp32
        --kv-channels 4 --moe-router-enable-expert-bias
        --moe-router-load-balancing-type softmax_topk --moe-router-topk-scaling-factor 6 --moe-aux-loss-coeff 0.001
        --moe-token-dispatcher-type alltoall --expert-tensor-parallel-size 1 --no-bias-dropout-fusion --num-layers 2
        """,
        2,
        f"{EP2} {_SWAP}",
    ),
    "deepseek4": Group(
        f"""
        {DEEPSEEK.replace("--use-fused-rotary-pos-emb", "")} {GROUPED_GEMM} {MTP} {_spec("deepseek4")}
        --mtp-spec mindspeed_llm.tasks.models.spec.deepseek4_spec mtp_spec --position-embedding-type deepseek4
        --enable-mhc --hc-mult 2 --enable-dsa-indexer --index-n-heads 4 --index-head-dim 8 --index-topk 4
        --indexer-loss-coeff 1.0 --qk-head-dim 8 --o-lora-rank 8 --o-groups 2 --kv-compress --sliding-window-size 8
        --original-seq-len 16 --rope-factor 4 --compress-rope-theta 16000 --max-batch-size 4
        --compress-ratios 0 4 8 4 0 --first-k-dense-replace -1 --moe-router-score-function sqrtsoftplus
        --n-hash-layers 1 --moe-router-num-groups 1 --swiglu-limit 10 --vocab-size 128
        --rope-scaling-original-max-position-embeddings 32
        """,
        2,
        f"{EP2} {_SWAP}",
    ),
    "gated-deltanet": Group(_GATED_DELTA, 2, PP2),
    "qwen3-next": Group(
        f"{_GATED_DELTA} {_EXPERTS} {_BY_SEQUENCE} --n-shared-experts 1 --shared-expert-gate --moe-layer-freq 1",
        2,
        f"{EP2} {_SWAP}",
    ),
}
