"""DeepSeek-V3.2: a DeepSeek-V3 in which an indexer chooses the tokens that each token attends to."""

from __future__ import annotations

import dataclasses

import torch

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.messages import log
from layerzero_ckpt.models.families import deepseek_v3, llama
from layerzero_ckpt.models.mapping import latent, mtp
from layerzero_ckpt.models.mapping.family import Detection, MegatronArguments, Tensors
from layerzero_ckpt.models.mapping.language import ATTENTION
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.rules import Rule
from layerzero_ckpt.models.mapping.run import Run
from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.models.megatron.known_arguments import IGNORE_FLAG
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.computed import computed
from layerzero_ckpt.tensors.lazy import LazyTensor

INDEXER = ATTENTION + "dsa_indexer."
ROTATES_NEIGHBOURS = "apply_rope_no_in_complex"  # without it, an indexer pairs the two halves of its rotated part

_INDEXERS_QUERIES = "dsa_indexer.wq_b.weight"
_HF_INDEXER = llama.HF_ATTENTION + "indexer."
_SIZES = {"index_n_heads": 64, "index_head_dim": 128}  # with their defaults; the arguments have the same names
_GLM5_EPSILON = 1e-5  # MindSpeed-LLM's recipe for GLM-5 trains a model of this family
_CHOSEN = "index_topk"
_ABSORBS = "enable_mla_absorb"
ATTENTION_RULES = (
    *deepseek_v3.LATENT_RULES,
    *(Rule(INDEXER + name, _HF_INDEXER + name) for name in ("wq_b", "wk", "weights_proj")),
    Rule(INDEXER + "k_norm", _HF_INDEXER + "k_norm", bias=True),
)


def _further_arguments(config: Config) -> MegatronArguments:
    values, inexpressible = deepseek_v3.FAMILY.further_arguments({**config, "rope_interleave": True})
    return MegatronArguments(values | {key: config[key] for key in (*_SIZES, _CHOSEN)}, inexpressible)


def _further_shape(run: Run) -> Config:
    heads, _ = run.tensors[INDEXER.format(layer=0) + "weights_proj.weight"].shape
    head_size, _ = run.tensors[INDEXER.format(layer=0) + "wk.weight"].shape
    attention = latent.measure(run, published_epsilon=_GLM5_EPSILON)
    return {**attention, **deepseek_v3.expert_shape(run), "index_n_heads": heads, "index_head_dim": head_size}


def indexed_settings(run: Run) -> Config:
    """Return the settings of a DeepSeek-V3 with indexers, however those rotate."""
    settings = deepseek_v3.FAMILY.further_settings(run)
    yarn = settings["rope_scaling"]
    if yarn and yarn["mscale"] != yarn["mscale_all_dim"]:  # with an indexer, MindSpeed-LLM leaves out their ratio
        raise run.inexpressible("rope_scaling_mscale", "rope_scaling_mscale_all_dim")
    return {**settings, _CHOSEN: run.args.get(_CHOSEN, FAMILY.defaults[_CHOSEN])}


def _further_settings(run: Run) -> Config:
    args = run.args
    if args.get(ROTATES_NEIGHBOURS):
        raise run.inexpressible(ROTATES_NEIGHBOURS)
    if args.get("index_topk_pattern") or args.get("index_topk_freq", 1) != 1:  # layers share their choice
        raise run.inexpressible("index_topk_freq", "index_topk_pattern")
    return indexed_settings(run)


def _divided_by_norm(name: str, projection: LazyTensor, norm: LazyTensor) -> LazyTensor:
    """Return a projection that undoes the weights of the norm before it."""

    def rows(first: int, count: int) -> torch.Tensor:
        values = reader.read(name, projection.narrow(0, first, count)).float()
        divided = (values / reader.read(name, norm).float()).to(projection.dtype)
        if (values.isfinite() & ~divided.isfinite()).any():
            raise Mismatch(
                f"{name} cannot make up for the queries' norm, which has a weight too near 0.",
                remedy=f"To export it unchanged, pass {IGNORE_FLAG} {_ABSORBS}.",
            )
        return divided

    return computed(name, projection.dtype, projection.shape, rows)


def _as_trained(tensors: Tensors, args: Arguments) -> dict[str, LazyTensor]:
    """Make up for indexers that got their queries before the norm, where transformers' get them after it.

    The norm's weights are divided out. Its other factor is the same for all scores of a query, and changes no choice.
    """
    changed = dict(tensors)
    if args.get(_ABSORBS) is not False:
        return changed
    log.warning(
        "Without --enable-mla-absorb, the run's indexers got their queries before the norm. Their wq_b is divided by "
        "its weights, so that the export chooses the same tokens. A job that starts from the export needs that flag. "
        "To keep wq_b as it is, pass %s %s.",
        IGNORE_FLAG,
        _ABSORBS,
    )
    for name, tensor in tensors.items():
        if name.endswith(_INDEXERS_QUERIES):
            norm = tensors[name.removesuffix(_INDEXERS_QUERIES) + "q_layernorm.weight"]
            changed[name] = _divided_by_norm(name, tensor, norm)
    return changed


FAMILY = dataclasses.replace(
    deepseek_v3.FAMILY,
    name="deepseek_v32",
    also_named=(),
    architecture="DeepseekV32ForCausalLM",
    detection=Detection(has=(latent.KV_UP, INDEXER + "wk.weight")),
    rules=mtp.with_mtp(deepseek_v3.expert_rules(ATTENTION_RULES, "e_score_correction_bias")),
    defaults={
        **{key: value for key, value in deepseek_v3.FAMILY.defaults.items() if key != "rope_interleave"},
        **_SIZES,
        _CHOSEN: 2048,
        "max_position_embeddings": 163840,
    },
    fixed_arguments={**deepseek_v3.FAMILY.fixed_arguments, "enable_dsa_indexer": True},
    as_trained=_as_trained,
    further_arguments=_further_arguments,
    further_shape=_further_shape,
    further_settings=_further_settings,
    own_arguments=(*deepseek_v3.FAMILY.own_arguments, "use_sparse_flash_attn"),
    behaviour_keys=(*deepseek_v3.FAMILY.behaviour_keys, _CHOSEN),
)
