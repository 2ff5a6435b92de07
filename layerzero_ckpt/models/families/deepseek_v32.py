"""DeepSeek-V3.2: a DeepSeek-V3 in which an indexer chooses the tokens that each token attends to."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.models.families import deepseek_v3, llama
from layerzero_ckpt.models.mapping import latent, mtp
from layerzero_ckpt.models.mapping.family import Detection, MegatronArguments
from layerzero_ckpt.models.mapping.language import ATTENTION
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.rules import Rule
from layerzero_ckpt.models.mapping.run import Run
from layerzero_ckpt.models.megatron.known_arguments import IGNORE_FLAG

_INDEXER = ATTENTION + "dsa_indexer."
_HF_INDEXER = llama.HF_ATTENTION + "indexer."
_SIZES = {"index_n_heads": 64, "index_head_dim": 128}  # with their defaults; the arguments have the same names
_CHOSEN = "index_topk"
_ABSORBS = "enable_mla_absorb"
_RULES = (
    *deepseek_v3.LATENT_RULES,
    *(Rule(_INDEXER + name, _HF_INDEXER + name) for name in ("wq_b", "wk", "weights_proj")),
    Rule(_INDEXER + "k_norm", _HF_INDEXER + "k_norm", bias=True),
)


def _further_arguments(config: Config) -> MegatronArguments:
    values, inexpressible = deepseek_v3.FAMILY.further_arguments({**config, "rope_interleave": True})
    return MegatronArguments(values | {key: config[key] for key in (*_SIZES, _CHOSEN)}, inexpressible)


def _further_shape(run: Run) -> Config:
    heads, _ = run.tensors[_INDEXER.format(layer=0) + "weights_proj.weight"].shape
    head_size, _ = run.tensors[_INDEXER.format(layer=0) + "wk.weight"].shape
    return {**deepseek_v3.FAMILY.further_shape(run), "index_n_heads": heads, "index_head_dim": head_size}


def _further_settings(run: Run) -> Config:
    args = run.args
    if args.get("apply_rope_no_in_complex"):  # the indexer then pairs other dimensions
        raise run.inexpressible("apply_rope_no_in_complex")
    if args.get("index_topk_pattern") or args.get("index_topk_freq", 1) != 1:  # layers share their choice
        raise run.inexpressible("index_topk_freq", "index_topk_pattern")
    if args.get(_ABSORBS) is False:
        raise Mismatch(
            "Without --enable-mla-absorb, MindSpeed-LLM gives the indexer its queries before their norm, and "
            f"{run.architecture} does so after it. So the two may choose other tokens.",
            remedy=f"To export the weights all the same, pass {IGNORE_FLAG} {_ABSORBS}.",
        )
    settings = deepseek_v3.FAMILY.further_settings(run)
    yarn = settings["rope_scaling"]
    if yarn and yarn["mscale"] != yarn["mscale_all_dim"]:  # with an indexer, the program leaves out their ratio
        raise run.inexpressible("rope_scaling_mscale", "rope_scaling_mscale_all_dim")
    return {**settings, _CHOSEN: args.get(_CHOSEN, FAMILY.defaults[_CHOSEN])}


FAMILY = dataclasses.replace(
    deepseek_v3.FAMILY,
    name="deepseek_v32",
    also_named=(),
    architecture="DeepseekV32ForCausalLM",
    detection=Detection(has=(latent.KV_UP, _INDEXER + "wk.weight")),
    rules=mtp.with_mtp(deepseek_v3.expert_rules(_RULES, "e_score_correction_bias")),
    defaults={
        **{key: value for key, value in deepseek_v3.FAMILY.defaults.items() if key != "rope_interleave"},
        **_SIZES,
        _CHOSEN: 2048,
        "max_position_embeddings": 163840,
    },
    fixed_arguments={**deepseek_v3.FAMILY.fixed_arguments, "enable_dsa_indexer": True},
    further_arguments=_further_arguments,
    further_shape=_further_shape,
    further_settings=_further_settings,
    own_arguments=(*deepseek_v3.FAMILY.own_arguments, "use_sparse_flash_attn"),
    behaviour_keys=(*deepseek_v3.FAMILY.behaviour_keys, _CHOSEN),
)
