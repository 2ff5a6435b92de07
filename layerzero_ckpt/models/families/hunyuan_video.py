"""HunyuanVideo: blocks with one stream for the video and one for the text, and then blocks with a single stream."""

from __future__ import annotations

from layerzero_ckpt.models.mapping.cuts import TakesOutputsOf
from layerzero_ckpt.models.mapping.diffusion import DiffusionFamily, needs_folder
from layerzero_ckpt.models.mapping.family import Detection, Tensors
from layerzero_ckpt.models.mapping.operations import Concatenate, Config, Reorder
from layerzero_ckpt.models.mapping.rules import Condition, Rule, always, if_set
from layerzero_ckpt.models.megatron.stages import count_layers
from layerzero_ckpt.models.megatron.tensor_parallel import BY_COLUMNS, BY_ROWS, STACKED_QKV

IMAGE = "double_blocks.{layer}.img_"
TEXT = "double_blocks.{layer}.txt_"
_HF_DOUBLE = "transformer_blocks.{layer}."
_HF_ATTENTION = _HF_DOUBLE + "attn."
HF_IMAGE_QKV = tuple(f"{_HF_ATTENTION}to_{kind}" for kind in "qkv")
HF_TEXT_QKV = tuple(f"{_HF_ATTENTION}add_{kind}_proj" for kind in "qkv")
SWAP_SHIFT_AND_SCALE = Reorder((1, 0))

_SINGLE = "single_blocks.{single}."
_HF_SINGLE = "single_transformer_blocks.{single}."
_REFINERS = "txt_in.individual_token_refiner.blocks."
_REFINER = _REFINERS + "{refiner}."
_HF_REFINER = "context_embedder.token_refiner.refiner_blocks.{refiner}."
_HF_TEXT_TIME = "context_embedder.time_text_embed."
_ROPE = {"rope_theta": 256.0, "rope_axes_dim": [16, 56, 56]}
MM_ROPE = {"rope_theta": ("predictor.rope_theta", 256), "rope_axes_dim": ("predictor.rope_dim_list", [16, 56, 56])}

DOUBLE_BLOCK_RULES = (  # all but the queries, keys and values
    Rule(IMAGE + "mod.linear", _HF_DOUBLE + "norm1.linear", bias=True, cut=BY_ROWS),
    Rule(IMAGE + "attn_q_norm", _HF_ATTENTION + "norm_q"),
    Rule(IMAGE + "attn_k_norm", _HF_ATTENTION + "norm_k"),
    Rule(IMAGE + "attn_proj", _HF_ATTENTION + "to_out.0", bias=True, cut=BY_COLUMNS),
    Rule(IMAGE + "mlp.fc1", _HF_DOUBLE + "ff.net.0.proj", bias=True, cut=BY_ROWS),
    Rule(IMAGE + "mlp.fc2", _HF_DOUBLE + "ff.net.2", bias=True, cut=BY_COLUMNS),
    Rule(TEXT + "mod.linear", _HF_DOUBLE + "norm1_context.linear", bias=True, cut=BY_ROWS),
    Rule(TEXT + "attn_q_norm", _HF_ATTENTION + "norm_added_q"),
    Rule(TEXT + "attn_k_norm", _HF_ATTENTION + "norm_added_k"),
    Rule(TEXT + "attn_proj", _HF_ATTENTION + "to_add_out", bias=True, cut=BY_COLUMNS),
    Rule(TEXT + "mlp.fc1", _HF_DOUBLE + "ff_context.net.0.proj", bias=True, cut=BY_ROWS),
    Rule(TEXT + "mlp.fc2", _HF_DOUBLE + "ff_context.net.2", bias=True, cut=BY_COLUMNS),
)


def time_rules(layers: str, hf_module: str, when: Condition = always) -> tuple[Rule, ...]:
    """Return the rules for the embedding of a timestep, whose two linear layers are in the list `layers`."""
    return (
        Rule(f"{layers}.0", f"{hf_module}.linear_1", bias=True, when=when),
        Rule(f"{layers}.2", f"{hf_module}.linear_2", bias=True, when=when),
    )


def refiner_rules(time_layers: str) -> tuple[Rule, ...]:
    """Return the rules for the small transformer that prepares the text.

    `time_layers` is the list in its `t_embedder`.
    """
    qkv = tuple(f"{_HF_REFINER}attn.to_{kind}" for kind in "qkv")
    return (
        Rule("txt_in.input_embedder", "context_embedder.proj_in", bias=True),
        *time_rules(f"txt_in.t_embedder.{time_layers}", _HF_TEXT_TIME + "timestep_embedder"),
        Rule("txt_in.c_embedder.linear_1", _HF_TEXT_TIME + "text_embedder.linear_1", bias=True),
        Rule("txt_in.c_embedder.linear_2", _HF_TEXT_TIME + "text_embedder.linear_2", bias=True),
        Rule(_REFINER + "norm1", _HF_REFINER + "norm1", bias=True),
        Rule(_REFINER + "self_attn_qkv", qkv, (Concatenate(),), bias=True),
        Rule(_REFINER + "self_attn_proj", _HF_REFINER + "attn.to_out.0", bias=True),
        Rule(_REFINER + "norm2", _HF_REFINER + "norm2", bias=True),
        Rule(_REFINER + "mlp.fc1", _HF_REFINER + "ff.net.0.proj", bias=True),
        Rule(_REFINER + "mlp.fc2", _HF_REFINER + "ff.net.2", bias=True),
        Rule(_REFINER + "adaLN_modulation.1", _HF_REFINER + "norm_out.linear", bias=True),
    )


_HF_SINGLE_QKV = tuple(f"{_HF_SINGLE}attn.to_{kind}" for kind in "qkv")
_ATTENTION_AND_MLP = TakesOutputsOf({"linear1_qkv": 3, "linear1_mlp": 1})
_RULES = (
    Rule("img_in.proj", "x_embedder.proj", bias=True),
    *refiner_rules("time_embed"),
    *time_rules("time_in.time_embed", "time_text_embed.timestep_embedder"),
    *time_rules("guidance_in.time_embed", "time_text_embed.guidance_embedder", if_set("guidance_embeds")),
    Rule("vector_in.fc1", "time_text_embed.text_embedder.linear_1", bias=True, cut=BY_ROWS),
    Rule("vector_in.fc2", "time_text_embed.text_embedder.linear_2", bias=True, cut=BY_COLUMNS),
    Rule(IMAGE + "attn_qkv", HF_IMAGE_QKV, (Concatenate(),), bias=True, cut=STACKED_QKV),
    Rule(TEXT + "attn_qkv", HF_TEXT_QKV, (Concatenate(),), bias=True, cut=STACKED_QKV),
    *DOUBLE_BLOCK_RULES,
    Rule(_SINGLE + "modulation.linear", _HF_SINGLE + "norm.linear", bias=True, cut=BY_ROWS),
    Rule(_SINGLE + "linear1_qkv", _HF_SINGLE_QKV, (Concatenate(),), bias=True, cut=STACKED_QKV),
    Rule(_SINGLE + "q_norm", _HF_SINGLE + "attn.norm_q"),
    Rule(_SINGLE + "k_norm", _HF_SINGLE + "attn.norm_k"),
    Rule(_SINGLE + "linear1_mlp", _HF_SINGLE + "proj_mlp", bias=True, cut=BY_ROWS),
    Rule(_SINGLE + "linear2", _HF_SINGLE + "proj_out", bias=True, cut=_ATTENTION_AND_MLP),
    Rule("adaLN_modulation.1", "norm_out.linear", (SWAP_SHIFT_AND_SCALE,), bias=True, cut=BY_ROWS),
    Rule("proj_out", "proj_out", bias=True, cut=BY_ROWS),
)


def measure_shared(tensors: Tensors, like: Config, output_layer: str) -> Config:
    """Return the settings that both generations have. `output_layer` is the name of the last linear layer."""
    width, channels, frames, height, patch_width = tensors["img_in.proj.weight"].shape
    (head_size,) = tensors[IMAGE.format(layer=0) + "attn_q_norm.weight"].shape
    if not like:
        raise needs_folder("no tensor tells its RoPE, nor whether it makes videos from text or from images")
    layers = count_layers(tensors)
    return {
        "in_channels": channels,
        "out_channels": tensors[f"{output_layer}.weight"].shape[0] // (frames * height * patch_width),
        "patch_size": height,
        "patch_size_t": frames,
        "num_attention_heads": width // head_size,
        "attention_head_dim": head_size,
        "num_layers": layers["double_blocks."],
        "num_refiner_layers": layers[_REFINERS],
        "mlp_ratio": tensors[IMAGE.format(layer=0) + "mlp.fc1.weight"].shape[0] / width,
        "text_embed_dim": tensors["txt_in.input_embedder.weight"].shape[1],
    }


def _measure(tensors: Tensors, like: Config) -> Config:
    return {
        **measure_shared(tensors, like, "proj_out"),
        "num_single_layers": count_layers(tensors)["single_blocks."],
        "guidance_embeds": "guidance_in.time_embed.0.weight" in tensors,
        "pooled_projection_dim": tensors["vector_in.fc1.weight"].shape[1],
    }


def _count_heads(tensors: Tensors, config: Config) -> dict[str, int]:
    (head_size,) = tensors[IMAGE.format(layer=0) + "attn_q_norm.weight"].shape
    return {"attention heads": tensors["img_in.proj.weight"].shape[0] // head_size}


FAMILY = DiffusionFamily(
    name="hunyuan_video",
    architecture="HunyuanVideoTransformer3DModel",
    mm_model_id="hunyuanvideodit",
    mm_settings={**MM_ROPE, "image_condition_type": ("predictor.i2v_condition_type", None)},
    detection=Detection(has=("img_in.proj.weight", "time_in.time_embed.0.weight", IMAGE + "attn_qkv.weight")),
    rules=_RULES,
    counts={"layer": "num_layers", "single": "num_single_layers", "refiner": "num_refiner_layers"},
    settings={"num_layers": "num_layers", "num_attention_heads": "num_attention_heads"},
    defaults={**_ROPE, "qk_norm": "rms_norm", "guidance_embeds": True, "num_refiner_layers": 2},
    count_heads=_count_heads,
    measure=_measure,
)
