"""A tiny model of each video and vision-language family in the library's terms, and what the library computes."""

import copy
import inspect

import torch

TEXT_WIDTH, TEXT_LENGTH, CHANNELS, FRAMES, SIDE = 12, 5, 4, 2, 4
VOCABULARY, IMAGE, VISION_START, WIDTH = 64, 60, 61, 32

_WAN = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": TEXT_WIDTH, "freq_dim": 8, "ffn_dim": 20}
_WAN |= {"in_channels": CHANNELS, "out_channels": CHANNELS, "num_layers": 3, "rope_max_seq_len": 32}
_HUNYUAN = {"num_attention_heads": 4, "attention_head_dim": 8, "rope_axes_dim": (4, 2, 2), "mlp_ratio": 2.0}
_HUNYUAN |= {"in_channels": CHANNELS, "out_channels": CHANNELS, "num_layers": 2, "text_embed_dim": TEXT_WIDTH}
_COG = {"num_attention_heads": 4, "attention_head_dim": 16, "in_channels": CHANNELS, "out_channels": CHANNELS}
_COG |= {"num_layers": 2, "time_embed_dim": 10, "text_embed_dim": TEXT_WIDTH, "max_text_seq_length": TEXT_LENGTH}
_COG |= {"sample_height": SIDE, "sample_width": SIDE, "sample_frames": 5, "use_rotary_positional_embeddings": True}
_FIRST_HUNYUAN = {**_HUNYUAN, "num_single_layers": 2, "pooled_projection_dim": 6}
_HUNYUAN_1_5 = {**_HUNYUAN, "in_channels": 2 * CHANNELS + 1, "text_embed_2_dim": 7, "image_embed_dim": 6}
VIDEO = {
    "wan2.2-i2v": ("WanTransformer3DModel", {**_WAN, "in_channels": 2 * CHANNELS}),
    "wan2.2-ti2v": ("WanTransformer3DModel", _WAN),
    "vace": ("WanVACETransformer3DModel", {**_WAN, "vace_layers": [0, 2], "vace_in_channels": 6}),
    "hunyuan": ("HunyuanVideoTransformer3DModel", _FIRST_HUNYUAN),
    "hunyuan-i2v": (
        "HunyuanVideoTransformer3DModel",
        {**_FIRST_HUNYUAN, "guidance_embeds": False, "image_condition_type": "token_replace"},
    ),
    "hunyuan1.5": ("HunyuanVideo15Transformer3DModel", _HUNYUAN_1_5),
    "hunyuan1.5-t2v": ("HunyuanVideo15Transformer3DModel", {**_HUNYUAN_1_5, "task_type": "t2v"}),
    "cogvideox": ("CogVideoXTransformer3DModel", _COG),
    "cogvideox1.5": ("CogVideoXTransformer3DModel", {**_COG, "patch_size_t": 2, "ofs_embed_dim": 10}),
}

_TOKENS = {"image_token_id": IMAGE, "vision_start_token_id": VISION_START, "video_token_id": 62}
_TEXT = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64, "rope_theta": 100.0}
_TEXT |= {"rms_norm_eps": 1e-6, "bos_token_id": 1, "eos_token_id": 2}
_VISION = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 2}
_VISION |= {"out_hidden_size": WIDTH}
_QWEN2_5 = {  # with the language model's settings at the top, as in the releases
    **_TOKENS,
    **_TEXT,
    "model_type": "qwen2_5_vl",
    "rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]},
    "vision_config": {**_VISION, "window_size": 8, "fullatt_block_indexes": [1], "tokens_per_second": 2},
    "tie_word_embeddings": False,
}
_INTERLEAVED = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
_QWEN3 = {
    **_TOKENS,
    "model_type": "qwen3_vl",
    "text_config": {**_TEXT, "head_dim": 16, "rope_scaling": _INTERLEAVED},
    "vision_config": {**_VISION, "depth": 3, "num_position_embeddings": 16, "deepstack_visual_indexes": [1, 2]},
    "tie_word_embeddings": False,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "norm_topk_prob": True}
VISION_LANGUAGE = {
    "qwen2.5-vl": _QWEN2_5,
    "qwen2.5-vl-tied": {**_QWEN2_5, "tie_word_embeddings": True},
    "qwen3-vl": _QWEN3,
    "qwen3-vl-tied": {
        **_QWEN3,
        "text_config": {**_QWEN3["text_config"], "tie_word_embeddings": True},
        "tie_word_embeddings": True,
    },
    "qwen3-vl-moe": {**_QWEN3, "model_type": "qwen3_vl_moe", "text_config": {**_QWEN3["text_config"], **_EXPERTS}},
}


def drawn(name, *shape):
    """The same values in every process."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(name.encode())))


def draw_weight(name, weight, draw):
    """Large enough that a swapped head shows, and small enough that no softmax blows up the rounding."""
    if weight.dim() == 1:
        weight.normal_(0 if name.endswith("bias") else 1, 0.3, generator=draw)
    else:
        weight.normal_(0, weight[0].numel() ** -0.5, generator=draw)


def randomised(model):
    draw = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        draw_weight(name, tensor, draw)
    return model.eval()


def video_model(name, **changes):
    import diffusers

    class_name, settings = VIDEO[name]
    return randomised(getattr(diffusers, class_name)(**{**settings, **changes}))


def vision_language_model(name, **text_changes):
    import transformers

    settings = copy.deepcopy(VISION_LANGUAGE[name])
    if text_changes:
        settings["text_config"] |= text_changes
    config = transformers.AutoConfig.for_model(**settings)
    return randomised(transformers.AutoModelForImageTextToText.from_config(config))


def strictly_loaded(name, folder):
    """The model in a folder, by the library's own loader."""
    if name in VIDEO:
        import diffusers

        loader = type(VIDEO[name][0], (getattr(diffusers, VIDEO[name][0]),), {"_keep_in_fp32_modules": None})
    else:
        from transformers import AutoModelForImageTextToText as loader
    model, report = loader.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    for weight in model.parameters():
        weight.data = weight.data.clone()  # a mapped file is aligned otherwise, and some CPUs then round otherwise
    return model.float().eval()


def latents(channels=CHANNELS):
    return drawn("latents", 1, channels, FRAMES, SIDE, SIDE)


def text_around_image():
    tokens = torch.arange(16)[None] * 7 % IMAGE
    tokens[0, 1] = VISION_START
    tokens[0, 2:10] = IMAGE
    image = {"pixel_values": drawn("pixels", 32, 24), "image_grid_thw": torch.tensor([[1, 4, 8]])}
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), **image}


@torch.no_grad()
def library_output(name, model):
    """mm_models.py gives MindSpeed-MM's model the same inputs."""
    if name in VISION_LANGUAGE:
        inputs = text_around_image()
        if "mm_token_type_ids" in inspect.signature(model.forward).parameters:  # transformers 5
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE).int()
        return model(**inputs).logits

    inputs = {
        "hidden_states": latents(model.config.in_channels),
        "timestep": torch.tensor([3.0]),
        "encoder_hidden_states": drawn("text", 1, TEXT_LENGTH, TEXT_WIDTH),
    }
    if name == "wan2.2-ti2v":  # the first frame is given, so its tokens have no noise
        inputs["timestep"] = torch.tensor([[0.0] * 4 + [3.0] * 4])
    if name == "vace":
        inputs["control_hidden_states"] = drawn("context", 1, 6, FRAMES, SIDE, SIDE)
    if name.startswith("hunyuan"):
        inputs["encoder_attention_mask"] = torch.ones(1, TEXT_LENGTH, dtype=torch.long)
    if name in ("hunyuan", "hunyuan-i2v"):
        inputs |= {"pooled_projections": drawn("pooled", 1, 6), "guidance": torch.tensor([2.0])}
    if name.startswith("hunyuan1.5"):
        inputs["encoder_hidden_states_2"] = drawn("glyphs", 1, 3, 7)
        inputs["encoder_attention_mask_2"] = torch.ones(1, 3, dtype=torch.long)
        inputs["image_embeds"] = torch.zeros(1, 2, 6) if name.endswith("t2v") else drawn("image", 1, 2, 6)
    if name.startswith("cogvideox"):
        return _cogvideox_output(model, inputs)
    return model(**inputs).sample


def _cogvideox_output(model, inputs):
    """Its pipeline makes the rotary embedding, and has the frames before the channels."""
    from diffusers.models.embeddings import get_3d_rotary_pos_embed

    grid = (SIDE // 2, SIDE // 2)
    frames = FRAMES // (model.config.patch_size_t or 1)
    rope = get_3d_rotary_pos_embed(16, None, grid, frames, grid_type="slice", max_size=grid)
    inputs = {**inputs, "hidden_states": inputs["hidden_states"].transpose(1, 2), "image_rotary_emb": rope}
    return model(**inputs, ofs=torch.tensor([2.0])).sample.transpose(1, 2)
