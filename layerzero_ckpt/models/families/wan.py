"""Wan2.1's video transformer. Megatron's side of the rules has the names of MindSpeed-MM's model."""

from __future__ import annotations

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.messages import log
from layerzero_ckpt.models.mapping.diffusion import DiffusionFamily
from layerzero_ckpt.models.mapping.family import Detection, Tensors
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.rules import Rule, if_set
from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.models.megatron.stages import EndModules, count_layers

_HEAD_SIZE = 128  # in every released size

_BLOCK = "blocks.{layer}."
_SELF = _BLOCK + "self_attn."
_CROSS = _BLOCK + "cross_attn."
_HF_SELF = _BLOCK + "attn1."
_HF_CROSS = _BLOCK + "attn2."
_HF_IMAGE = "condition_embedder.image_embedder."
_TAKES_IMAGES = if_set("image_dim")
_ATTENDS_TO_IMAGES = if_set("added_kv_proj_dim")

_RULES = (
    Rule("patch_embedding", "patch_embedding", bias=True),
    Rule("text_embedding.linear_1", "condition_embedder.text_embedder.linear_1", bias=True),
    Rule("text_embedding.linear_2", "condition_embedder.text_embedder.linear_2", bias=True),
    Rule("time_embedding.0", "condition_embedder.time_embedder.linear_1", bias=True),
    Rule("time_embedding.2", "condition_embedder.time_embedder.linear_2", bias=True),
    Rule("time_projection.1", "condition_embedder.time_proj", bias=True),
    Rule(_BLOCK + "ffn.0", _BLOCK + "ffn.net.0.proj", bias=True),
    Rule(_BLOCK + "ffn.2", _BLOCK + "ffn.net.2", bias=True),
    Rule("head.head", "proj_out", bias=True),
    Rule(_SELF + "proj_q", _HF_SELF + "to_q", bias=True),
    Rule(_SELF + "proj_k", _HF_SELF + "to_k", bias=True),
    Rule(_SELF + "proj_v", _HF_SELF + "to_v", bias=True),
    Rule(_SELF + "proj_out", _HF_SELF + "to_out.0", bias=True),
    Rule(_CROSS + "proj_q", _HF_CROSS + "to_q", bias=True),
    Rule(_CROSS + "proj_k", _HF_CROSS + "to_k", bias=True),
    Rule(_CROSS + "proj_v", _HF_CROSS + "to_v", bias=True),
    Rule(_CROSS + "proj_out", _HF_CROSS + "to_out.0", bias=True),
    Rule(_SELF + "q_norm", _HF_SELF + "norm_q"),
    Rule(_SELF + "k_norm", _HF_SELF + "norm_k"),
    Rule(_CROSS + "q_norm", _HF_CROSS + "norm_q"),
    Rule(_CROSS + "k_norm", _HF_CROSS + "norm_k"),
    Rule(_BLOCK + "norm3", _BLOCK + "norm2", bias=True, when=if_set("cross_attn_norm")),
    Rule(_BLOCK + "modulation", _BLOCK + "scale_shift_table", is_tensor=True),
    Rule("head.modulation", "scale_shift_table", is_tensor=True),
    Rule("img_emb.proj.0", _HF_IMAGE + "norm1", bias=True, when=_TAKES_IMAGES),
    Rule("img_emb.proj.1", _HF_IMAGE + "ff.net.0.proj", bias=True, when=_TAKES_IMAGES),
    Rule("img_emb.proj.3", _HF_IMAGE + "ff.net.2", bias=True, when=_TAKES_IMAGES),
    Rule("img_emb.proj.4", _HF_IMAGE + "norm2", bias=True, when=_TAKES_IMAGES),
    Rule("img_emb.emb_pos", _HF_IMAGE + "pos_embed", is_tensor=True, when=if_set("pos_embed_seq_len")),
    Rule(_CROSS + "k_img", _HF_CROSS + "add_k_proj", bias=True, when=_ATTENDS_TO_IMAGES),
    Rule(_CROSS + "v_img", _HF_CROSS + "add_v_proj", bias=True, when=_ATTENDS_TO_IMAGES),
    Rule(_CROSS + "k_norm_img", _HF_CROSS + "norm_added_k", when=_ATTENDS_TO_IMAGES),
)


def _further_arguments(config: Config) -> Arguments:
    return {"hidden_size": config["num_attention_heads"] * config["attention_head_dim"]}


def _measure(tensors: Tensors, like: Config) -> Config:
    def size(name: str, dim: int) -> int | None:
        return tensors[name].shape[dim] if name in tensors else None

    width, channels, *patch_size = tensors["patch_embedding.weight"].shape
    head_size = _head_size(width, like)
    return {
        "patch_size": patch_size,
        "num_attention_heads": width // head_size,
        "attention_head_dim": head_size,
        "in_channels": channels,
        "out_channels": tensors["head.head.weight"].shape[0] // _patch_volume(patch_size),
        "text_dim": size("text_embedding.linear_1.weight", 1),
        "freq_dim": size("time_embedding.0.weight", 1),
        "ffn_dim": size("blocks.0.ffn.0.weight", 0),
        "num_layers": count_layers(tensors)["blocks."],
        "cross_attn_norm": "blocks.0.norm3.weight" in tensors,
        "image_dim": size("img_emb.proj.0.weight", 0),
        "added_kv_proj_dim": size("blocks.0.cross_attn.k_img.weight", 1),
        "pos_embed_seq_len": size("img_emb.emb_pos", 1),
    }


def _patch_volume(patch_size: list[int]) -> int:
    frames, height, width = patch_size
    return frames * height * width


def _head_size(width: int, like: Config) -> int:
    head_size: int = like.get("attention_head_dim", _HEAD_SIZE)
    if width % head_size:
        raise Mismatch(
            f"The model's width, {width}, is no multiple of the head size, {head_size}.",
            remedy="Pass its folder as --like.",
        )
    if not like:
        log.warning(
            "The tensors do not tell the head size: %d is assumed, as in all Wan releases. --like sets it.", head_size
        )
    return head_size


FAMILY = DiffusionFamily(
    name="wan",
    architecture="WanTransformer3DModel",
    mm_model_id="wandit",
    detection=Detection(has=("patch_embedding.weight", "head.modulation")),
    rules=_RULES,
    counts={"layer": "num_layers"},
    settings={"num_layers": "num_layers", "num_attention_heads": "num_attention_heads", "ffn_dim": "ffn_hidden_size"},
    defaults={"cross_attn_norm": True, "eps": 1e-6, "qk_norm": "rms_norm_across_heads", "rope_max_seq_len": 1024},
    ignored_tensors=r".*\.attn2\.norm_added_q\.weight",
    end_modules=EndModules(
        first=r"(patch_embedding|text_embedding|time_embedding|time_projection|img_emb)\.",
        last=r"head\.head\.|head\.modulation",
    ),
    further_arguments=_further_arguments,
    measure=_measure,
)
