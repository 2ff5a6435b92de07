"""MindSpeed-MM's vision-language models, small enough for a CPU, and samples that need no tokenizer or processor."""

import sys

import torch

VOCABULARY, IMAGE, VISION_START, SEQUENCE, WIDTH, SAMPLES = 64, 60, 61, 16, 32, 16
_PATCH = 2  # pixels; an image is 4 by 4 patches, and gives 4 tokens

FLAGS = f"""
    --use-mcore-models --tokenizer-type NullTokenizer --vocab-size {VOCABULARY - 1} --seq-length {SEQUENCE}
    --make-vocab-size-divisible-by 1 --normalization RMSNorm --use-fused-rmsnorm --swiglu --use-fused-swiglu
    --no-masked-softmax-fusion --use-flash-attn --attention-mask-type causal --clip-grad 0 --eval-iters 0
"""
DATA = {
    "dataset_param": {"basic_parameters": {}},
    "dataloader_param": {
        "dataloader_mode": "sampler",
        "sampler_type": "BaseRandomBatchSampler",
        "collate_param": {"model_name": "as_it_is"},
        "drop_last": True,
        "shuffle": True,
    },
}

_BF16 = {"bf16": True, "params_dtype": "bf16", "normalization": "RMSNorm", "layernorm_epsilon": 1e-6}
_LAYERS = {
    **_BF16,
    "num_layers": 2,
    "hidden_size": WIDTH,
    "ffn_hidden_size": 48,
    "num_attention_heads": 2,
    "gated_linear_unit": True,
    "activation_func": "silu",
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "use_fused_rotary_pos_emb": True,
}


def qwen2_5vl(stages=1, *, tied=False):
    """The settings for pretrain_vlm.py. As in the recipes, the vision tower is frozen, and on the first stage."""
    vision = {
        **_LAYERS,
        "model_id": "qwen2_5_vit",
        "pipeline_num_layers": [2] + [0] * (stages - 1),
        "in_channels": 3,
        "patch_size": _PATCH,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "tokens_per_second": 2,
        "window_attn_size": 4 * _PATCH,
        "fullatt_block_indexes": [1],
        "post_layer_norm": False,
        "attention_mask_type": "general",
        "freeze": True,
    }
    projector = {
        **_BF16,
        "model_id": "lnmlp",
        "num_layers": 1,
        "input_size": WIDTH,
        "hidden_size": WIDTH,
        "ffn_hidden_size": 4 * WIDTH,
        "activation_func": "gelu",
        "gated_linear_unit": False,
        "bias_activation_fusion": False,
        "add_bias_linear": True,
        "freeze": True,
    }
    text = {
        **_LAYERS,
        "model_id": "qwen2_5_lm",
        "pipeline_num_layers": [2 // stages] * stages,
        "vocab_size": VOCABULARY,
        "seq_length": SEQUENCE,
        "max_position_embeddings": 64,
        "group_query_attention": True,
        "num_query_groups": 2,
        "position_embedding_type": "mrope",
        "mrope_section": [2, 3, 3],
        "rope_theta": 1e6,
        "rope_scaling": None,
        "add_bias_linear": False,
        "add_qkv_bias": True,
        "untie_embeddings_and_output_weights": not tied,
        "parallel_output": True,
    }
    return {
        "model_id": "qwen2_5vl",
        "img_context_token_id": IMAGE,
        "vision_start_token_id": VISION_START,
        "image_encoder": {"vision_encoder": vision, "vision_projector": projector},
        "text_decoder": text,
        "text_encoder": None,
        "video_encoder": None,
    }


def qwen3_5(tp, ep):
    """The settings for pretrain_qwen3_5.py: one layer of linear attention and one of full attention, with experts."""
    vision = {
        "num_layers": 1,
        "hidden_size": WIDTH,
        "ffn_hidden_size": 48,
        "num_attention_heads": 2,
        "num_position_embeddings": 16,
        "out_hidden_size": WIDTH,
        "kv_channels": 16,
        "num_query_groups": 2,
        "patch_size": _PATCH,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
    }
    text = {
        "model_id": "qwen3_5_moe",
        "tensor_model_parallel_size": tp,
        "expert_model_parallel_size": ep,
        "sequence_parallel": tp > 1,
        "bf16": True,
        "num_layers": 2,
        "hidden_size": WIDTH,
        "num_attention_heads": 4,
        "kv_channels": 32,
        "mrope_section": [2, 1, 1],
        "linear_attention_freq": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "num_moe_experts": 4,
        "moe_router_topk": 4,  # all of them, or rounding on another layout would change the choice
        "moe_ffn_hidden_size": 16,
        "moe_shared_expert_intermediate_size": 16,
        "moe_router_load_balancing_type": "none",
        "moe_grouped_gemm": True,
        "moe_permute_fusion": False,
        "image_token_id": IMAGE,
        "vision_start_token_id": VISION_START,
        "vocab_size": VOCABULARY,
        "seq_length": SEQUENCE,
        "max_position_embeddings": 64,
        "init_method_std": 0.2,
    }
    frozen = {"freeze_vision_model": True, "freeze_vision_projection": True, "freeze_language_model": False}
    return {"model_id": "qwen3_5_moe", **frozen, "image_encoder": {"vision_encoder": vision}, "text_decoder": text}


def bagel():
    """The settings for pretrain_omni.py: the half that generates images."""
    text = {
        "model_id": "qwen2MoT",
        "model_type": "qwen2",
        "layer_module": "Qwen2MoTDecoderLayer",
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 64,
        "tie_word_embeddings": False,
        "freeze_und": False,
        "qk_norm": True,
        "use_moe": True,
    }
    vae = {"model_id": "flux_vae", "ch": 32, "ch_mult": [1], "num_res_blocks": 1, "z_channels": 2, "downsample": 1}
    vae |= {"max_latent_size": 2, "latent_patch_size": 2, "timestep_shift": 1.0}
    patch = {"get_dist_model_load_from_pt": True}
    return {"model_id": "bagel", "mllm": text, "ae": vae, "image_encoder": None, "patch": patch}


def from_transformers(model_id, folder):
    """The settings for pretrain_transformers.py, which takes the model's sizes from the config in `folder`."""
    unread = {"num_layers": 2, "hidden_size": WIDTH, "num_attention_heads": 2, "attn_implementation": "sdpa"}
    vision = {"vision_encoder": {**unread, "attn_layout": "BNSD", "freeze": True}, "vision_projector": {"freeze": True}}
    return {
        "model_id": model_id,
        "init_from_hf_path": str(folder),
        "image_encoder": vision,
        **vision,  # where Mistral has them
        "audio_encoder": {"audio_encoder": vision["vision_encoder"]},
        "text_decoder": {**unread, "attn_layout": "BNSD", "max_position_embeddings": 64, "freeze": False},
        "loss_cfg": {"compute_mode": "default"},
        "patch": {"clip_grad_async": True, "bridge_patch": model_id.startswith("qwen3_vl")},
    }


def write_bases(model_id, folder, for_lora):
    """A random model as the library saves it, in `hf`, and as MindSpeed-MM's converter makes it, in `dcp`."""
    from checkpoint.vlm_model.converters.mistral3 import Mistral3Converter
    from checkpoint.vlm_model.converters.moe_expert import ExpertMergeDcpConverter
    from checkpoint.vlm_model.converters.qwen3vl import Qwen3VLConverter

    _write_model(model_id, folder / "hf")
    if model_id in ("glm4v_moe", "qwen3_omni_moe"):
        ExpertMergeDcpConverter.hf_to_dcp(folder / "hf", folder / "dcp")
    else:
        converter = Mistral3Converter() if model_id == "mistral3" else Qwen3VLConverter()
        converter.hf_to_dcp(str(folder / "hf"), str(folder / "dcp"), is_lora_base=for_lora)


def _write_model(model_id, folder):
    import transformers

    rope = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    sizes = {"hidden_size": WIDTH, "intermediate_size": 48}
    text = {**sizes, "vocab_size": VOCABULARY, "num_hidden_layers": 2, "num_attention_heads": 2}
    text |= {"num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 64}
    experts = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
    vision = {**sizes, "depth": 2, "num_heads": 2, "patch_size": _PATCH, "out_hidden_size": WIDTH}
    qwen_vision = {**vision, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    qwen = {"vision_config": qwen_vision, "image_token_id": IMAGE, "vision_start_token_id": VISION_START}
    qwen_experts = {**text, **experts, "num_experts": 4, "moe_intermediate_size": 12, "rope_scaling": rope}
    glm_text = {**text, **experts, "n_routed_experts": 4, "rope_scaling": {**rope, "mrope_section": [2, 1, 1]}}
    pixtral = {**sizes, "model_type": "pixtral", "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16}
    audio = {"encoder_layers": 1, "d_model": WIDTH, "encoder_ffn_dim": 48, "encoder_attention_heads": 2}
    audio |= {"output_dim": WIDTH, "downsample_hidden_size": 4}
    settings = {
        "qwen3_vl": {**qwen, "text_config": {**text, "rope_scaling": rope}},
        "qwen3_vl_moe": {**qwen, "text_config": qwen_experts},
        "qwen3_omni_moe": {
            "thinker_config": {
                **qwen,
                "text_config": {**qwen_experts, "rope_parameters": {**rope, "rope_theta": 1e6}},
                "audio_config": audio,
            },
            "enable_audio_output": False,
        },
        "glm4v_moe": {
            "text_config": glm_text,
            "vision_config": {**vision, "image_size": 4 * _PATCH, "spatial_merge_size": 2, "temporal_patch_size": 2},
            "image_token_id": IMAGE,
        },
        "mistral3": {
            "text_config": {**text, "model_type": "mistral", "sliding_window": None},
            "vision_config": {**pixtral, "patch_size": _PATCH, "image_size": 4 * _PATCH},
            "image_token_index": IMAGE,
        },
    }[model_id]
    config = transformers.AutoConfig.for_model(model_id, tie_word_embeddings=False, **settings)
    omni = model_id == "qwen3_omni_moe"
    build = (
        transformers.Qwen3OmniMoeForConditionalGeneration
        if omni
        else transformers.AutoModelForImageTextToText.from_config
    )
    torch.manual_seed(7)
    build(config).bfloat16().save_pretrained(folder, max_shard_size="50KB")


def use_made_up_samples(record):
    """A hook. Each sample is a whole micro-batch, with one image. The sampler is the program's own."""
    from mindspeed_mm import data
    from mindspeed_mm.data.dataloader.data_collator import DATA_COLLATOR

    data.build_mm_dataset = lambda _: _samples(sys.modules["megatron.training"].get_args().mm.model.model_id)
    DATA_COLLATOR["as_it_is"] = lambda **_: lambda samples: dict(samples[0])


def _samples(model_id):
    draw = torch.Generator().manual_seed(0)
    if model_id == "bagel":
        return [_text_then_image(draw) for _ in range(SAMPLES)]
    return [_text_around_image(model_id, draw) for _ in range(SAMPLES)]


def _text_around_image(model_id, draw):
    tokens = torch.randint(IMAGE, (1, SEQUENCE), generator=draw)
    tokens[0, 1] = VISION_START
    tokens[0, 2:6] = IMAGE
    sample = {"input_ids": tokens, "labels": tokens.clone(), "attention_mask": torch.ones_like(tokens)}
    if model_id == "mistral3":
        side = 4 * _PATCH
        sample["pixel_values"] = torch.randn(1, 3, side, side, generator=draw)
        sample["image_sizes"] = torch.tensor([[side, side]])
    else:
        sample["pixel_values"] = torch.randn(16, 3 * 2 * _PATCH**2, generator=draw)
        sample["image_grid_thw"] = torch.tensor([[1, 4, 4]])
    return sample


def _text_then_image(draw):
    """Four tokens of text, and four of an image that is to be generated."""
    places = torch.arange(8)
    return {
        "sequence_length": 8,
        "sample_lens": [8],
        "packed_position_ids": places,
        "nested_attention_masks": [torch.ones(8, 8, dtype=torch.bool).tril()],
        "packed_text_ids": torch.randint(IMAGE, (4,), generator=draw),
        "packed_text_indexes": places[:4],
        "padded_images": torch.randn(1, 3, 4, 4, generator=draw),
        "patchified_vae_latent_shapes": [(2, 2)],
        "packed_latent_position_ids": places[:4],
        "packed_vae_token_indexes": places[4:],
        "packed_timesteps": torch.randn(1, generator=draw).repeat(4),
        "mse_loss_indexes": places[4:],
    }
