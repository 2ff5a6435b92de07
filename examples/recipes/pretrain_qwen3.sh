#!/bin/bash
# A recipe in MindSpeed-LLM's style, for `layerzero-ckpt recipes` to read. Start it from the root of that checkout.
RANKS=8
TP=2
SAVE=checkpoints/qwen3

MODEL="
    --num-layers 28 --hidden-size 1024 --ffn-hidden-size 3072 --num-attention-heads 16 --kv-channels 128
    --group-query-attention --num-query-groups 8 --qk-layernorm --normalization RMSNorm --norm-epsilon 1e-6
    --position-embedding-type rope --rotary-base 1000000 --max-position-embeddings 4096 --swiglu --disable-bias-linear
    --spec mindspeed_llm.tasks.models.spec.qwen3_spec layer_spec --transformer-impl local --use-flash-attn
"
TRAINING="
    --bf16 --use-distributed-optimizer --reuse-fp32-param --tensor-model-parallel-size $TP
    --seq-length 4096 --micro-batch-size 1 --global-batch-size $((4 * RANKS / TP)) --lr 1e-5 --train-iters 2000
    --data-path data/corpus_text_document --tokenizer-type PretrainedFromHF --tokenizer-name-or-path Qwen3-0.6B
"

torchrun --nproc-per-node $RANKS -m patches pretrain_gpt.py $MODEL $TRAINING \
    --save $SAVE --load $SAVE --save-interval 500 | tee "train_$(date +%F).log"
