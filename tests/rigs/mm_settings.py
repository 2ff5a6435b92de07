"""The models of tiny_multimodal.py in MindSpeed-MM's terms, and the cases that mm_models.py runs."""

from typing import NamedTuple

from tests.rigs import tiny_vlms
from tests.rigs.tiny_multimodal import CHANNELS, FRAMES, SIDE, TEXT_LENGTH, TEXT_WIDTH, VISION_LANGUAGE

MEGATRON_LAYERS, CANONICAL, LIBRARY_MODULES = "megatron", "canonical", "library"


class Case(NamedTuple):
    model: str  # a key of VIDEO or of VISION_LANGUAGE
    tp: int = 1
    form: str = MEGATRON_LAYERS
    is_saved: bool = False  # in our own format too


CASES = {
    "wan2.2-i2v": Case("wan2.2-i2v"),
    "wan2.2-ti2v": Case("wan2.2-ti2v"),
    "vace": Case("vace"),
    "hunyuan-tp2": Case("hunyuan", tp=2, is_saved=True),
    "hunyuan-i2v": Case("hunyuan-i2v"),
    "hunyuan1.5": Case("hunyuan1.5"),
    "hunyuan1.5-t2v": Case("hunyuan1.5-t2v"),
    "cogvideox": Case("cogvideox"),
    "cogvideox1.5-tp2": Case("cogvideox1.5", tp=2, is_saved=True),
    "qwen2.5-vl-tp2": Case("qwen2.5-vl", tp=2),
    "qwen2.5-vl-tied": Case("qwen2.5-vl-tied"),
    "qwen2.5-vl-canonical": Case("qwen2.5-vl", form=CANONICAL),
    "qwen3-vl": Case("qwen3-vl", form=LIBRARY_MODULES),
    "qwen3-vl-tied": Case("qwen3-vl-tied", form=LIBRARY_MODULES),
    "qwen3-vl-moe": Case("qwen3-vl-moe", form=LIBRARY_MODULES),
    "qwen3-vl-layers-tp2": Case("qwen3-vl", tp=2),
    "qwen3-vl-moe-layers": Case("qwen3-vl-moe"),
}

_WAN = {"hidden_size": 24, "num_heads": 2, "text_dim": TEXT_WIDTH, "freq_dim": 8, "ffn_dim": 20, "num_layers": 3}
_WAN |= {"in_dim": CHANNELS, "out_dim": CHANNELS, "max_seq_len": 32, "cross_attn_norm": True}
_HUNYUAN = {"in_channels": CHANNELS, "out_channels": CHANNELS, "num_heads": 4, "rope_dim_list": [4, 2, 2]}
_HUNYUAN |= {"mlp_width_ratio": 2, "mm_double_blocks_depth": 2}
_FIRST_HUNYUAN = {**_HUNYUAN, "head_dim": 8, "mm_single_blocks_depth": 2, "text_states_dim": (TEXT_WIDTH, 6)}
_HUNYUAN_1_5 = {
    **_HUNYUAN,
    "patch_size": [1, 1, 1],
    "hidden_size": 32,
    "mm_single_blocks_depth": 0,
    "text_states_dim": TEXT_WIDTH,
    "attn_mode": "flash2",
    "attn_param": {},
    "glyph_byT5_v2": True,
    "byt5_in_in_dim": 7,
    "vision_projection": "linear",
    "vision_states_dim": 6,
    "use_cond_type_embedding": True,
    "task_type": "i2v",
}
_COG = {
    "num_layers": 2,
    "num_heads": 4,
    "head_dim": 16,
    "in_channels": CHANNELS,
    "out_channels": CHANNELS,
    "attention_bias": True,
    "input_size": (FRAMES, SIDE, SIDE),
    "patch_size": (1, 2, 2),
    "activation_fn": "gelu-approximate",
    "norm_type": "qk_ln",
    "interpolation_scale": (1, 1, 1),
    "text_length": TEXT_LENGTH,
    "text_hidden_size": TEXT_WIDTH,
    "time_embed_dim": 10,
    "concat_text_embed": True,
}
PREDICTORS = {
    "wan2.2-i2v": ("WanDiT", {**_WAN, "model_type": "wan2.2-i2v", "in_dim": 2 * CHANNELS}),
    "wan2.2-ti2v": ("WanDiT", {**_WAN, "model_type": "ti2v", "seperated_timestep": True}),
    "vace": ("VACEModel", {**_WAN, "vace_dit": {**_WAN, "in_dim": 6, "vace_layers": [0, 2]}}),
    "hunyuan": ("HunyuanVideoDiT", {**_FIRST_HUNYUAN, "guidance_embed": True}),
    "hunyuan-i2v": ("HunyuanVideoDiT", {**_FIRST_HUNYUAN, "i2v_condition_type": "token_replace"}),
    "hunyuan1.5": ("HunyuanVideo15DiT", _HUNYUAN_1_5),
    "hunyuan1.5-t2v": ("HunyuanVideo15DiT", {**_HUNYUAN_1_5, "vision_projection": "linear-none", "task_type": "t2v"}),
    "cogvideox": ("SatDiT", _COG),
    "cogvideox1.5": ("SatDiT", {**_COG, "patch_size": (2, 2, 2), "patch_type": "3D", "ofs_embed_dim": 10}),
}


def vision_language(case, like):
    """The content of model.json. `like` is a folder with the library's config."""
    config = VISION_LANGUAGE[case.model]
    if case.form == LIBRARY_MODULES:
        return tiny_vlms.from_transformers(config["model_type"], like)
    settings = tiny_vlms.qwen2_5vl(tied=config["tie_word_embeddings"])
    tower = settings["image_encoder"]["vision_encoder"]
    projector = settings["image_encoder"]["vision_projector"]
    text = settings["text_decoder"]
    tower |= {
        "model_id": "qwen2vit",
        "hidden_size": 16,
        "ffn_hidden_size": 24,
        "canonical_model": case.form == CANONICAL,
    }
    projector |= {"input_size": 16, "ffn_hidden_size": 64}
    text |= {"num_attention_heads": 4, "mrope_section": [2, 1, 1], "rope_theta": 100.0}
    text |= {"canonical_model": case.form == CANONICAL}
    if config["model_type"] == "qwen2_5_vl":
        return settings

    tower |= {"model_id": "qwen3vit", "num_layers": 3, "pipeline_num_layers": [3], "deepstack_visual_indexes": [1, 2]}
    tower |= {"activation_func": "gelu_pytorch_tanh", "gated_linear_unit": False, "normalization": "LayerNorm"}
    tower |= {"max_position_embeddings": 16, "llm_hidden_size": 32, "add_bias_linear": True, "add_bias_conv": True}
    tower |= {"bias_activation_fusion": False}
    del tower["window_attn_size"], tower["fullatt_block_indexes"], text["mrope_section"]
    projector |= {"normalization": "LayerNorm", "use_postshuffle_norm": False}
    text |= {"model_id": "qwen3_lm", "add_qkv_bias": False, "kv_channels": 16, "qk_layernorm": True, "use_te": False}
    text |= {"rope_scaling": config["text_config"]["rope_scaling"]}
    if config["model_type"] == "qwen3_vl_moe":
        text |= {"num_moe_experts": 4, "moe_router_topk": 2, "moe_intermediate_size": 12, "moe_ffn_hidden_size": 12}
        text |= {"norm_topk_prob": True, "moe_grouped_gemm": False}
    return {**settings, "model_id": "qwen3_vl", "video_token_id": config["video_token_id"]}
