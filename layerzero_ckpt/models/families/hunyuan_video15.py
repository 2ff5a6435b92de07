"""HunyuanVideo 1.5: only blocks with two streams, and further inputs for an image and for the glyphs of a text."""

from __future__ import annotations

from layerzero_ckpt.models.families import hunyuan_video as first
from layerzero_ckpt.models.mapping.diffusion import DiffusionFamily, width_of
from layerzero_ckpt.models.mapping.family import Detection, Tensors
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.rules import Rule, if_set
from layerzero_ckpt.tensors.lazy import zeros

_IMAGE_LAYER = "vision_in.proj.1.weight"
_UNSEEN = {"rope_theta": 256.0, "rope_axes_dim": [16, 56, 56], "target_size": 640, "task_type": "i2v"}

_RULES = (
    Rule("img_in.proj", "x_embedder.proj", bias=True),
    *first.refiner_rules("mlp"),
    *first.time_rules("time_in.mlp", "time_embed.timestep_embedder"),
    *first.time_rules("time_r_in.mlp", "time_embed.timestep_embedder_r", if_set("use_meanflow")),
    Rule("byt5_in.layernorm", "context_embedder_2.norm", bias=True),
    Rule("byt5_in.fc1", "context_embedder_2.linear_1", bias=True),
    Rule("byt5_in.fc2", "context_embedder_2.linear_2", bias=True),
    Rule("byt5_in.fc3", "context_embedder_2.linear_3", bias=True),
    Rule("vision_in.proj.0", "image_embedder.norm_in", bias=True),
    Rule("vision_in.proj.1", "image_embedder.linear_1", bias=True),
    Rule("vision_in.proj.3", "image_embedder.linear_2", bias=True),
    Rule("vision_in.proj.4", "image_embedder.norm_out", bias=True),
    Rule("cond_type_embedding", "cond_type_embed"),
    *(Rule(f"{first.IMAGE}attn_{kind}", hf, bias=True) for kind, hf in zip("qkv", first.HF_IMAGE_QKV)),
    *(Rule(f"{first.TEXT}attn_{kind}", hf, bias=True) for kind, hf in zip("qkv", first.HF_TEXT_QKV)),
    *first.DOUBLE_BLOCK_RULES,
    Rule("final_layer.adaLN_modulation.1", "norm_out.linear", (first.SWAP_SHIFT_AND_SCALE,), bias=True),
    Rule("final_layer.linear", "proj_out", bias=True),
)


def _measure(tensors: Tensors, like: Config) -> Config:
    settings = {
        "text_embed_2_dim": tensors["byt5_in.fc1.weight"].shape[1],
        "use_meanflow": "time_r_in.mlp.0.weight" in tensors,
        **first.measure_shared(tensors, like, "final_layer.linear"),
    }
    if _IMAGE_LAYER in tensors:
        settings["image_embed_dim"] = tensors[_IMAGE_LAYER].shape[1]
    else:
        settings["task_type"] = "t2v"
    return settings


def _unused_tensors(tensors: Tensors, config: Config) -> Tensors:
    """Return the tensors that only Diffusers' class has.

    MindSpeed-MM's text-to-video model has no image embedder. Diffusers' has one, and masks its output.
    """
    if any(name.startswith("vision_in.") for name in tensors):
        return {}
    dtype = tensors["img_in.proj.weight"].dtype
    inputs = config["image_embed_dim"]
    width = width_of(config)
    unused = {}
    for number, shape in {0: (inputs,), 1: (inputs, inputs), 3: (width, inputs), 4: (width,)}.items():
        unused[f"vision_in.proj.{number}.weight"] = zeros(dtype, shape)
        unused[f"vision_in.proj.{number}.bias"] = zeros(dtype, shape[:1])
    return unused


FAMILY = DiffusionFamily(
    name="hunyuan_video15",
    architecture="HunyuanVideo15Transformer3DModel",
    mm_model_id="hunyuanvideo15dit",
    mm_settings={
        **first.MM_ROPE,
        "task_type": ("predictor.task_type", "t2v"),
        "image_embed_dim": ("predictor.vision_states_dim", ...),
    },
    detection=Detection(has=("img_in.proj.weight", first.IMAGE + "attn_q.weight")),
    rules=_RULES,
    counts={"layer": "num_layers", "refiner": "num_refiner_layers"},
    settings=first.FAMILY.settings,
    defaults={**_UNSEEN, "qk_norm": "rms_norm", "num_refiner_layers": 2, "image_embed_dim": 1152},
    measure=_measure,
    unused_tensors=_unused_tensors,
)
