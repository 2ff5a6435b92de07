"""The video transformer of Wan2.1 and Wan2.2. Megatron's side of the rules has the names of MindSpeed-MM's model."""

from __future__ import annotations

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.models.mapping.diffusion import DiffusionFamily, needs_folder, size_of
from layerzero_ckpt.models.mapping.family import Detection, Tensors
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.rules import Rule, if_set
from layerzero_ckpt.models.megatron.stages import EndModules, count_layers

_BLOCK = "blocks.{layer}."
_HF_IMAGE = "condition_embedder.image_embedder."
_TAKES_IMAGES = if_set("image_dim")
_ATTENDS_TO_IMAGES = if_set("added_kv_proj_dim")


def block_rules(block: str, hf_block: str) -> list[Rule]:
    """Return the rules for a block that attends to the video and to text, under these two prefixes."""
    rules = [
        Rule(block + "ffn.0", hf_block + "ffn.net.0.proj", bias=True),
        Rule(block + "ffn.2", hf_block + "ffn.net.2", bias=True),
        Rule(block + "norm3", hf_block + "norm2", bias=True, when=if_set("cross_attn_norm")),
        Rule(block + "modulation", hf_block + "scale_shift_table", is_tensor=True),
    ]
    for attention, hf_attention in (("self_attn.", "attn1."), ("cross_attn.", "attn2.")):
        ours = block + attention
        theirs = hf_block + hf_attention
        rules += [
            Rule(ours + "proj_q", theirs + "to_q", bias=True),
            Rule(ours + "proj_k", theirs + "to_k", bias=True),
            Rule(ours + "proj_v", theirs + "to_v", bias=True),
            Rule(ours + "proj_out", theirs + "to_out.0", bias=True),
            Rule(ours + "q_norm", theirs + "norm_q"),
            Rule(ours + "k_norm", theirs + "norm_k"),
        ]
    return rules


_RULES = (
    Rule("patch_embedding", "patch_embedding", bias=True),
    Rule("text_embedding.linear_1", "condition_embedder.text_embedder.linear_1", bias=True),
    Rule("text_embedding.linear_2", "condition_embedder.text_embedder.linear_2", bias=True),
    Rule("time_embedding.0", "condition_embedder.time_embedder.linear_1", bias=True),
    Rule("time_embedding.2", "condition_embedder.time_embedder.linear_2", bias=True),
    Rule("time_projection.1", "condition_embedder.time_proj", bias=True),
    *block_rules(_BLOCK, _BLOCK),
    Rule("head.head", "proj_out", bias=True),
    Rule("head.modulation", "scale_shift_table", is_tensor=True),
    Rule("img_emb.proj.0", _HF_IMAGE + "norm1", bias=True, when=_TAKES_IMAGES),
    Rule("img_emb.proj.1", _HF_IMAGE + "ff.net.0.proj", bias=True, when=_TAKES_IMAGES),
    Rule("img_emb.proj.3", _HF_IMAGE + "ff.net.2", bias=True, when=_TAKES_IMAGES),
    Rule("img_emb.proj.4", _HF_IMAGE + "norm2", bias=True, when=_TAKES_IMAGES),
    Rule("img_emb.emb_pos", _HF_IMAGE + "pos_embed", is_tensor=True, when=if_set("pos_embed_seq_len")),
    Rule(_BLOCK + "cross_attn.k_img", _BLOCK + "attn2.add_k_proj", bias=True, when=_ATTENDS_TO_IMAGES),
    Rule(_BLOCK + "cross_attn.v_img", _BLOCK + "attn2.add_v_proj", bias=True, when=_ATTENDS_TO_IMAGES),
    Rule(_BLOCK + "cross_attn.k_norm_img", _BLOCK + "attn2.norm_added_k", when=_ATTENDS_TO_IMAGES),
)


def _measure(tensors: Tensors, like: Config) -> Config:
    width, channels, *patch_size = tensors["patch_embedding.weight"].shape
    head_size = _head_size(width, like)
    return {
        "patch_size": patch_size,
        "num_attention_heads": width // head_size,
        "attention_head_dim": head_size,
        "in_channels": channels,
        "out_channels": tensors["head.head.weight"].shape[0] // _patch_volume(patch_size),
        "text_dim": size_of(tensors, "text_embedding.linear_1.weight", 1),
        "freq_dim": size_of(tensors, "time_embedding.0.weight", 1),
        "ffn_dim": size_of(tensors, "blocks.0.ffn.0.weight", 0),
        "num_layers": count_layers(tensors)["blocks."],
        "cross_attn_norm": "blocks.0.norm3.weight" in tensors,
        "image_dim": size_of(tensors, "img_emb.proj.0.weight", 0),
        "added_kv_proj_dim": size_of(tensors, "blocks.0.cross_attn.k_img.weight", 1),
        "pos_embed_seq_len": size_of(tensors, "img_emb.emb_pos", 1),
    }


def _patch_volume(patch_size: list[int]) -> int:
    frames, height, width = patch_size
    return frames * height * width


def _head_size(width: int, like: Config) -> int:
    if "num_attention_heads" not in like:
        raise needs_folder("no tensor tells the number of its heads")
    heads: int = like["num_attention_heads"]
    if width % heads:
        raise Mismatch(
            f"The model's width, {width}, is no multiple of the number of heads, {heads}.",
            remedy="Pass its folder as --like.",
        )
    return width // heads


FAMILY = DiffusionFamily(
    name="wan",
    architecture="WanTransformer3DModel",
    mm_model_id="wandit",
    mm_settings={"num_attention_heads": ("predictor.num_heads", 16), "eps": ("predictor.eps", 1e-6)},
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
    measure=_measure,
)
