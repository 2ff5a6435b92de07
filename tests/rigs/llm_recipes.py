"""Flags for tiny versions of the models that MindSpeed-LLM's recipes train. Of a repeated flag, the last counts."""

COMMON = """
    --use-mcore-models --transformer-impl local --ckpt-format torch --distributed-backend nccl --seed 42
    --num-layers 4 --hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 4 --init-method-std 0.2
    --seq-length 32 --max-position-embeddings 64 --position-embedding-type rope --use-rotary-position-embeddings
    --normalization RMSNorm --norm-epsilon 1e-6 --swiglu --disable-bias-linear --attention-softmax-in-fp32
    --use-flash-attn --use-fused-rmsnorm --use-fused-swiglu --use-fused-rotary-pos-emb
    --no-masked-softmax-fusion --no-gradient-accumulation-fusion --attention-dropout 0 --hidden-dropout 0
    --make-vocab-size-divisible-by 1 --padded-vocab-size 128 --split 100,0,0 --num-workers 0
    --micro-batch-size 2 --global-batch-size 4 --train-iters 4 --lr 1e-2 --min-lr 1e-3 --lr-decay-style cosine
    --weight-decay 0.1 --clip-grad 1 --log-interval 1 --eval-iters 0 --eval-interval 1000 --save-interval 1000
    --distributed-timeout-minutes 2
"""

DISTOPT = "--use-distributed-optimizer"
UNTIED = "--untie-embeddings-and-output-weights"
DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1"
TP2 = "--tensor-model-parallel-size 2 --sequence-parallel"
PP2 = "--pipeline-model-parallel-size 2"
EP2 = "--expert-model-parallel-size 2"
VPP = f"{PP2} --num-layers-per-virtual-pipeline-stage 1"
DUALPIPEV = f"{PP2} --schedules-method dualpipev --micro-batch-size 1"
GROUPED_GEMM = "--moe-grouped-gemm"
MTP = "--mtp-num-layers 1 --mtp-loss-scaling-factor 0.3"
LORA = "--lora-r 4 --lora-alpha 8 --lora-target-modules linear_qkv linear_proj linear_fc1 linear_fc2"
SFT = "--stage sft --is-instruction-dataset --prompt-type qwen"
DPO = "--stage dpo --dpo-loss-type sigmoid --is-pairwise-dataset --prompt-type qwen --lr 2e-3"

_SPECS = "mindspeed_llm.tasks.models.spec"
_GQA = "--group-query-attention --num-query-groups 2 --rotary-base 1000000"
_QWEN3 = f"{COMMON} {_GQA} --spec {_SPECS}.qwen3_spec layer_spec --qk-layernorm --kv-channels 16"
_EXPERTS = "--num-experts 4 --moe-router-topk 2 --moe-ffn-hidden-size 24 --moe-permutation-async-comm"

QWEN3 = f"{_QWEN3} --bf16 {DISTOPT}"
QWEN3_LORA = f"{_QWEN3} --bf16 {LORA}"
# In fp32, logits can be compared closely.
QWEN3_FP32 = f"{_QWEN3} {DISTOPT}"
LLAMA_FP32 = f"{COMMON} {_GQA} {DISTOPT} {UNTIED}"
QWEN3_MOE = f"""
    {QWEN3} {UNTIED} {_EXPERTS} --moe-token-dispatcher-type alltoall_seq --norm-topk-prob --moe-layer-freq -1
    --first-k-dense-replace -1 --moe-router-load-balancing-type aux_loss --moe-aux-loss-coeff 0.001
"""
DEEPSEEK = f"""
    {COMMON} --bf16 {DISTOPT} {UNTIED} {_EXPERTS} --spec {_SPECS}.deepseek_spec layer_spec --qk-layernorm
    --multi-latent-attention --q-lora-rank 16 --kv-lora-rank 8 --qk-head-dim 8 --qk-pos-emb-head-dim 4 --v-head-dim 8
    --moe-token-dispatcher-type alltoall --first-k-dense-replace 1 --moe-layer-freq 1 --expert-tensor-parallel-size 1
    --moe-shared-expert-intermediate-size 24 --moe-router-load-balancing-type none --seq-aux --moe-aux-loss-coeff 1e-4
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-dtype fp32
    --moe-router-num-groups 2 --moe-router-group-topk 1 --moe-router-topk-scaling-factor 2.5
    --rope-scaling-type yarn --rope-scaling-factor 4 --rope-scaling-original-max-position-embeddings 16
"""
LLAMA3 = """
    --rope-scaling-type llama3 --rope-scaling-factor 4 --low-freq-factor 1 --high-freq-factor 4
    --original-max-position-embeddings 16
"""
YARN = "--rope-scaling-type yarn --rope-scaling-original-max-position-embeddings 16 --rope-scaling-mscale 2"
# MindSpeed-LLM's script passes neither of these on to the model.
UNPASSED = "--use-rope-scaling --rope-scaling-factor 32 --rotary-seq-len-interpolation-factor 4"
GELU = LLAMA_FP32.replace("--swiglu", "").replace("--use-fused-swiglu", "")
EXPRESSIBLE = {
    "mistral": f"{LLAMA_FP32} --sliding-window 8 {LLAMA3}",
    "qwen3": f"{QWEN3_FP32} --sliding-window 8 {YARN} --query-pre-attn-scalar 16",
    "qwen2": f"{GELU} --gelu-tanh --add-qkv-bias {UNPASSED}",
    "llama": f"{GELU} --geglu",
}
REUSE, SWAP, DETERMINISTIC = "--reuse-fp32-param", "--swap-optimizer", "--npu-deterministic"


def without(flags, *unwanted):
    return " ".join(word for word in flags.split() if word not in unwanted)
