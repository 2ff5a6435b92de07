"""VACE: a Wan, and a branch of further blocks that turns the video to be edited into hints for some of its layers."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.models.families import wan
from layerzero_ckpt.models.mapping.diffusion import needs_folder
from layerzero_ckpt.models.mapping.family import Detection, Tensors
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.rules import Indices, Rule
from layerzero_ckpt.models.megatron.stages import count_layers

_WAN = "wan_dit."
_BRANCH = "vace_dit.vace_blocks."
_BLOCK = _BRANCH + "{layer}."
_HF_BLOCK = "vace_blocks.{layer}."
_PATCHES = "vace_dit.vace_patch_embedding"


def _in_branch(rule: Rule) -> Rule:
    """Limit a rule to the blocks of the VACE branch.

    The branch has a block for each hint, and so fewer than the model has layers.
    """

    def exists(config: Config, indices: Indices) -> bool:
        return indices["layer"] < len(config["vace_layers"]) and rule.when(config, indices)

    return dataclasses.replace(rule, when=exists)


_BRANCH_RULES = (
    Rule(_BLOCK + "before_proj", _HF_BLOCK + "proj_in", bias=True, when=lambda _, indices: indices["layer"] == 0),
    *wan.block_rules(_BLOCK + "wan_dit_block.", _HF_BLOCK),
    Rule(_BLOCK + "after_proj", _HF_BLOCK + "proj_out", bias=True),
)


def _measure(tensors: Tensors, like: Config) -> Config:
    of_wan = {name.removeprefix(_WAN): tensor for name, tensor in tensors.items() if name.startswith(_WAN)}
    settings = wan.FAMILY.measure(of_wan, like)
    hinted = like.get("vace_layers") or _hinted_layers(settings["num_layers"], count_layers(tensors)[_BRANCH])
    return {**settings, "vace_layers": hinted, "vace_in_channels": tensors[f"{_PATCHES}.weight"].shape[1]}


def _hinted_layers(layers: int, hints: int) -> list[int]:
    if hints != layers:
        raise needs_folder(f"no tensor tells which of its {layers} layers get the {hints} hints")
    return list(range(layers))


FAMILY = dataclasses.replace(
    wan.FAMILY,
    name="vace",
    architecture="WanVACETransformer3DModel",
    mm_model_id="vace",
    mm_settings={**wan.FAMILY.mm_settings, "vace_layers": ("predictor.vace_dit.vace_layers", list(range(0, 30, 2)))},
    detection=Detection(has=(f"{_PATCHES}.weight",)),
    rules=(
        *(dataclasses.replace(rule, megatron=_WAN + rule.megatron) for rule in wan.FAMILY.rules),
        Rule(_PATCHES, "vace_patch_embedding", bias=True),
        *map(_in_branch, _BRANCH_RULES),
    ),
    defaults={**wan.FAMILY.defaults, "vace_layers": list(range(0, 40, 5))},
    end_modules=None,
    measure=_measure,
)
