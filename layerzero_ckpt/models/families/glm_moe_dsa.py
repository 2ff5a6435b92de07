"""GLM-5: a DeepSeek-V3.2 whose indexer rotates neighbouring dimensions, and whose layers may share its choice."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.messages import log
from layerzero_ckpt.models.families import deepseek_v3, deepseek_v32
from layerzero_ckpt.models.families.deepseek_v32 import INDEXER, ROTATES_NEIGHBOURS
from layerzero_ckpt.models.mapping import mtp
from layerzero_ckpt.models.mapping.family import MegatronArguments, Tensors
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.rules import Indices, Rule
from layerzero_ckpt.models.mapping.run import Run
from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.tensors.lazy import LazyTensor, concatenate

_KINDS = "indexer_types"
_OWN = "full"
_SHARED = "shared"  # such a layer attends to the tokens that the last indexer before it chose
_WITH_ROTATED_ROWS = ("wq_b.weight", "wk.weight", "k_norm.weight", "k_norm.bias")


def _has_indexer(config: Config, indices: Indices) -> bool:
    is_of_mtp = indices["layer"] >= config["num_hidden_layers"]
    return bool(is_of_mtp or config[_KINDS][indices["layer"]] == _OWN)


def _where_it_has_indexer(rule: Rule) -> Rule:
    if rule.megatron.startswith(INDEXER):
        return dataclasses.replace(rule, when=_has_indexer)
    return rule


def _is_glm(args: Arguments) -> bool:
    shares = args.get("index_topk_pattern") or (args.get("index_topk_freq") or 1) > 1
    return bool(args.get(ROTATES_NEIGHBOURS) or shares)


def _kinds_of_layers(config: Config) -> list[str]:
    """Work out which layers have an indexer, from any of the three ways in which a config says it."""
    listed = config.get(_KINDS) or config.get("index_topk_pattern")
    if listed:
        return [_OWN if kind in ("F", _OWN) else _SHARED for kind in listed]
    period = max(config.get("index_topk_freq", 1), 1)
    offset = config.get("index_skip_topk_offset", 2)
    kinds = []
    for number in range(1, config["num_hidden_layers"] + 1):
        kinds.append(_SHARED if number > offset and (number - offset) % period else _OWN)
    return kinds


def _fill_in(stored: Config) -> Config:
    config = dict(deepseek_v3.FAMILY.fill_in(stored))
    config[_KINDS] = _kinds_of_layers(config)
    if len(config[_KINDS]) < config["num_hidden_layers"]:
        raise ValueError(f"{_KINDS} has fewer entries than the model has layers")
    if config.get("mlp_layer_types"):  # in transformers, this list wins
        config["first_k_dense_replace"] = config["mlp_layer_types"].count("dense")
    return config


def _further_arguments(config: Config) -> MegatronArguments:
    values, inexpressible = deepseek_v32.FAMILY.further_arguments(config)
    return MegatronArguments({**values, ROTATES_NEIGHBOURS: True}, inexpressible)


def _further_shape(run: Run) -> Config:
    kinds = []
    for layer in range(run.layers):
        kinds.append(_OWN if INDEXER.format(layer=layer) + "wk.weight" in run.tensors else _SHARED)
    return {**deepseek_v32.FAMILY.further_shape(run), _KINDS: kinds}


def _with_pairs_adjacent(tensor: LazyTensor, head_size: int, rotated_size: int) -> LazyTensor:
    """Reorder each head's rotated rows: a row of their first half, then its partner in the second, and so on."""
    half = rotated_size // 2
    pieces = []
    for start in range(0, tensor.shape[0], head_size):
        for row in range(start, start + half):
            pieces += [tensor.narrow(0, row, 1), tensor.narrow(0, row + half, 1)]
        if head_size > rotated_size:
            pieces.append(tensor.narrow(0, start + rotated_size, head_size - rotated_size))
    return concatenate(pieces)


def _as_trained(tensors: Tensors, args: Arguments) -> dict[str, LazyTensor]:
    """Reorder the rows of indexers that rotated as DeepSeek-V3.2's. Queries and keys move alike, so scores stay."""
    changed = deepseek_v32.FAMILY.as_trained(tensors, args)
    if args.get(ROTATES_NEIGHBOURS) is not False:
        return changed
    log.warning(
        "Without --apply-rope-no-in-complex, the run's indexers paired other dimensions than GLM-5's do. Their rows "
        "are reordered, so that the export chooses the same tokens. A job that starts from the export needs that flag."
    )
    head_size = tensors[INDEXER.format(layer=0) + "wk.weight"].shape[0]
    for name, tensor in changed.items():
        if name.partition(".dsa_indexer.")[2] in _WITH_ROTATED_ROWS:
            changed[name] = _with_pairs_adjacent(tensor, head_size, args["qk_pos_emb_head_dim"])
    return changed


_RULES = tuple(map(_where_it_has_indexer, deepseek_v32.ATTENTION_RULES))

FAMILY = dataclasses.replace(
    deepseek_v32.FAMILY,
    name="glm_moe_dsa",
    architecture="GlmMoeDsaForCausalLM",
    detection=dataclasses.replace(deepseek_v32.FAMILY.detection, arguments=_is_glm),
    rules=mtp.with_mtp(deepseek_v3.expert_rules(_RULES, "e_score_correction_bias")),
    defaults={
        **deepseek_v32.FAMILY.defaults,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "intermediate_size": 12288,
        "q_lora_rank": 2048,
        "n_group": 1,
        "topk_group": 1,
        "index_n_heads": 32,
    },
    fill_in=_fill_in,
    further_arguments=_further_arguments,
    further_shape=_further_shape,
    further_settings=deepseek_v32.indexed_settings,
    as_trained=_as_trained,
)
