"""CogVideoX 1.0 and 1.5. Megatron's side of the rules has the names of MindSpeed-MM's SatDiT.

Learnt positions, which CogVideoX-5B-I2V has, are left without a rule. Diffusers adds their first rows to the text, and
MindSpeed-MM adds those to the video, so the same tensor does not make the same model.
"""

from __future__ import annotations

from layerzero_ckpt.models.mapping.diffusion import DiffusionFamily, needs_folder, size_of
from layerzero_ckpt.models.mapping.family import Detection, Tensors
from layerzero_ckpt.models.mapping.operations import Concatenate, Config, Reorder
from layerzero_ckpt.models.mapping.rules import Indices, Rule, if_set
from layerzero_ckpt.models.megatron.stages import EndModules, count_layers
from layerzero_ckpt.models.megatron.tensor_parallel import BY_COLUMNS, BY_ROWS, STACKED_QKV

_BLOCK = "videodit_blocks.{layer}."
_ATTENTION = _BLOCK + "self_atten."
_HF_BLOCK = "transformer_blocks.{layer}."
_HF_ATTENTION = _HF_BLOCK + "attn1."
_HF_QKV = tuple(f"{_HF_ATTENTION}to_{kind}" for kind in "qkv")
_HF_MODULATIONS = (_HF_BLOCK + "norm1.linear", _HF_BLOCK + "norm2.linear")
# Each of Diffusers' two norms has a shift, a scale and a gate for the video, and then those for the text.
_VIDEO_BEFORE_TEXT = Reorder((0, 1, 2, 6, 7, 8, 3, 4, 5, 9, 10, 11))
_SAMPLE = {"sample_frames": 49, "sample_height": 60, "sample_width": 90}
_FRAMES_IN_LATENT = 4


def _has_patch_bias(config: Config, indices: Indices) -> bool:
    return bool(config["patch_bias"] or config.get("patch_size_t"))  # 1.5 has one, whatever its config says


_RULES = (
    Rule("patch_embed.proj", "patch_embed.proj"),
    Rule("patch_embed.proj.bias", "patch_embed.proj.bias", is_tensor=True, when=_has_patch_bias),
    Rule("caption_projection", "patch_embed.text_proj", bias=True),
    Rule("time_embed.time_embed.0", "time_embedding.linear_1", bias=True),
    Rule("time_embed.time_embed.2", "time_embedding.linear_2", bias=True),
    Rule("ofs_embed.0", "ofs_embedding.linear_1", bias=True, when=if_set("ofs_embed_dim")),
    Rule("ofs_embed.2", "ofs_embedding.linear_2", bias=True, when=if_set("ofs_embed_dim")),
    Rule(_BLOCK + "scale_shift_table.1", _HF_MODULATIONS, (_VIDEO_BEFORE_TEXT,), bias=True, cut=BY_ROWS),
    Rule(_BLOCK + "norm1", _HF_BLOCK + "norm1.norm", bias=True),
    Rule(_ATTENTION + "proj_qkv", _HF_QKV, (Concatenate(),), bias="attention_bias", cut=STACKED_QKV),
    Rule(_ATTENTION + "q_norm", _HF_ATTENTION + "norm_q", bias=True),
    Rule(_ATTENTION + "k_norm", _HF_ATTENTION + "norm_k", bias=True),
    Rule(_ATTENTION + "proj_out", _HF_ATTENTION + "to_out.0", bias=True, cut=BY_COLUMNS),
    Rule(_BLOCK + "norm2", _HF_BLOCK + "norm2.norm", bias=True),
    Rule(_BLOCK + "ff.net.0.proj", _HF_BLOCK + "ff.net.0.proj", bias=True, cut=BY_ROWS),
    Rule(_BLOCK + "ff.net.2", _HF_BLOCK + "ff.net.2", bias=True, cut=BY_COLUMNS),
    Rule("norm_final", "norm_final", bias=True),
    Rule("adaLN_modulation.1", "norm_out.linear", bias=True, cut=BY_ROWS),
    Rule("norm_out", "norm_out.norm", bias=True),
    Rule("proj_out_linear", "proj_out", bias=True),
)


def _measure(tensors: Tensors, like: Config) -> Config:
    first_attention = _ATTENTION.format(layer=0)
    return {
        **_patches(tensors, like),
        "num_attention_heads": _count_heads(tensors, like)["attention heads"],
        "attention_head_dim": tensors[first_attention + "q_norm.weight"].shape[0],
        "num_layers": count_layers(tensors)["videodit_blocks."],
        "time_embed_dim": tensors["time_embed.time_embed.0.weight"].shape[0],
        "text_embed_dim": tensors["caption_projection.weight"].shape[1],
        "ofs_embed_dim": size_of(tensors, "ofs_embed.0.weight", 0),
        "attention_bias": first_attention + "proj_qkv.bias" in tensors,
    }


def _patches(tensors: Tensors, like: Config) -> Config:
    """Work out the settings of the patches and samples.

    CogVideoX 1.0 embeds the patches of each frame by a convolution, and 1.5 those of several frames by a linear layer.
    """
    _, inputs, *kernel = tensors["patch_embed.proj.weight"].shape
    outputs = tensors["proj_out_linear.weight"].shape[0]
    if not like.get("_input_size") and "sample_frames" not in like:
        raise needs_folder("no tensor tells the size of its samples")
    sample = {}
    if like.get("_input_size") and "sample_frames" not in like:
        frames, height, width = like["_input_size"]
        sample = {"sample_frames": (frames - 1) * _FRAMES_IN_LATENT + 1, "sample_height": height, "sample_width": width}
    if kernel:
        side, _ = kernel
        depth = None
    elif like.get("_patch_size"):
        depth, side, _ = like["_patch_size"]
    else:
        depth = like.get("patch_size_t") or 1
        side = like.get("patch_size", 2)
    volume = (depth or 1) * side**2
    if outputs % volume or (not kernel and inputs % volume):
        raise needs_folder(f"its patches are not of {volume} pixels")
    channels = {"in_channels": inputs if kernel else inputs // volume, "out_channels": outputs // volume}
    return {**sample, **channels, "patch_size": side, "patch_size_t": depth}


def _count_heads(tensors: Tensors, config: Config) -> dict[str, int]:
    (head_size,) = tensors[_ATTENTION.format(layer=0) + "q_norm.weight"].shape
    return {"attention heads": tensors["patch_embed.proj.weight"].shape[0] // head_size}


FAMILY = DiffusionFamily(
    name="cogvideox",
    architecture="CogVideoXTransformer3DModel",
    mm_model_id="satdit",
    mm_settings={
        "norm_eps": ("predictor.norm_eps", 1e-5),
        "_input_size": ("predictor.input_size", ...),
        "_patch_size": ("predictor.patch_size", ...),
    },
    detection=Detection(has=("caption_projection.weight", _ATTENTION + "proj_qkv.weight")),
    rules=_RULES,
    counts={"layer": "num_layers"},
    settings={"num_layers": "num_layers", "num_attention_heads": "num_attention_heads"},
    defaults={**_SAMPLE, "attention_bias": True, "patch_bias": True, "use_rotary_positional_embeddings": False},
    built_in={"use_rotary_positional_embeddings": True},
    end_modules=EndModules(
        first=r"(patch_embed|caption_projection|time_embed|ofs_embed)\.",
        last=r"(norm_final|adaLN_modulation|norm_out|proj_out_linear)\.",
    ),
    count_heads=_count_heads,
    measure=_measure,
)
