"""Hugging Face models of each family: tiny random ones, and real ones to download."""

import pytest
import torch

TINY = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TINY |= {"num_key_value_heads": 2, "vocab_size": 101, "max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192, "rope_theta": 500000.0}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
FAMILIES = {
    "llama": ("llama", {**TINY, "attention_bias": True, "mlp_bias": True}),
    "llama3": (
        "llama",
        {**TINY, "tie_word_embeddings": True, "rope_parameters": LLAMA3, "max_position_embeddings": 2**14},
    ),
    "mistral": ("mistral", {**TINY, "sliding_window": 5}),
    "qwen2": ("qwen2", {**TINY, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {**TINY, "head_dim": 16}),
    "qwen3_moe": ("qwen3_moe", {**TINY, **EXPERTS, "num_experts": 4, "norm_topk_prob": True, "mlp_only_layers": [0]}),
    "qwen2_moe": ("qwen2_moe", {**TINY, **EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 40}),
    "mixtral": ("mixtral", {**TINY, "num_local_experts": 4}),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 101, "n_positions": 16}),
}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 12}
ROUTED = {**TINY, **EXPERTS, "n_routed_experts": 8, "first_k_dense_replace": 1, "num_experts_per_tok": 4}
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
LONG_ROPE = {"rope_type": "longrope", "long_factor": [1.0, 2.0, 3.0, 4.0], "short_factor": [1.0, 1.0, 1.5, 2.0]}
# Megatron Core alone cannot build these. tests/ascend/test_llm_families.py has MindSpeed-LLM's logits of them.
OF_MINDSPEED_LLM = {
    "deepseek_v3": {**ROUTED, **LATENT, "q_lora_rank": 16, "n_group": 4, "topk_group": 2, "rope_parameters": YARN},
    "deepseek_v2": {**ROUTED, **LATENT, "q_lora_rank": None, "n_group": 4, "topk_group": 2}
    | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 3.0},
    "glm4_moe": {**ROUTED, "use_qk_norm": True, "attention_bias": True, "head_dim": 16, "routed_scaling_factor": 2.0},
    "gemma2": {**TINY, "head_dim": 16, "sliding_window": 5, "final_logit_softcapping": 3.0},
    "phi3": {**TINY, "pad_token_id": 0, "rope_parameters": LONG_ROPE, "original_max_position_embeddings": 8},
    "seed_oss": {**TINY, "head_dim": 16},
    "phimoe": {**TINY, "num_local_experts": 4, "attention_bias": True, "lm_head_bias": True}
    | {
        "rope_parameters": {**LONG_ROPE, "original_max_position_embeddings": 8, "long_mscale": 1.2, "short_mscale": 1.1}
    },
    "minimax_m2": {**TINY, "head_dim": 16, "rotary_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    "longcat_flash": {**LATENT, "hidden_size": 32, "ffn_hidden_size": 48, "num_layers": 2, "num_attention_heads": 4}
    | {"vocab_size": 101, "q_lora_rank": 16, "head_dim": LATENT["qk_rope_head_dim"], "expert_ffn_hidden_size": 24}
    | {"n_routed_experts": 4, "zero_expert_num": 2, "moe_topk": 2},
}
DEEPSEEK_V4 = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 101, "head_dim": 16}
DEEPSEEK_V4 |= {**EXPERTS, "n_routed_experts": 4, "num_hash_layers": 1, "q_lora_rank": 16, "qk_rope_head_dim": 4}
DEEPSEEK_V4 |= {"o_groups": 2, "o_lora_rank": 8, "index_n_heads": 2, "index_head_dim": 8, "index_topk": 2}
DEEPSEEK_V4 |= {"compress_ratios": [0, 4, 128, 4], "compress_rate_hca": 6, "sliding_window": 5, "swiglu_limit": 0.5}
DEEPSEEK_V4 |= {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}}
INDEXER = {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 4}
OF_MINDSPEED_LLM["glm_moe_dsa"] = {**OF_MINDSPEED_LLM["deepseek_v3"], **INDEXER, "index_topk_pattern": "FS"}
OF_MINDSPEED_LLM["deepseek_v4"] = DEEPSEEK_V4


def randomised(model):
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3, generator=generator)
    return model.eval()


def tiny_model(transformers, family, folder, **save_options):
    kind, settings = FAMILIES[family]
    config = transformers.AutoConfig.for_model(kind, **settings, bos_token_id=1, eos_token_id=2)
    model = randomised(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder, **save_options)
    return model


def download(name):
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name, allow_patterns=["*.json", "model.safetensors", "merges.txt"])
    except Exception as error:
        pytest.skip(f"cannot download {name}: {type(error).__name__}")


def skip_without_class(transformers, kind):
    is_earlier_form = transformers.__version__.startswith(("4.", "5.2.")) and kind in ("longcat_flash", "glm_moe_dsa")
    if is_earlier_form or kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the class, or has an earlier form of it")
