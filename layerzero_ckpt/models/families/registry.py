"""The list of model families, and the ways to find a model's."""

from __future__ import annotations

from collections.abc import Collection

from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.families import (
    cogvideox,
    deepseek_v2,
    deepseek_v3,
    deepseek_v4,
    deepseek_v32,
    gemma2,
    glm4_moe,
    glm_moe_dsa,
    gpt2,
    hunyuan_video,
    hunyuan_video15,
    ling,
    llama,
    longcat_flash,
    minimax_m2,
    mistral,
    mixtral,
    phi3,
    phimoe,
    qwen2,
    qwen2_5_vl,
    qwen2_moe,
    qwen3,
    qwen3_moe,
    qwen3_next,
    qwen3_vl,
    qwen3_vl_moe,
    seed_oss,
    vace,
    wan,
)
from layerzero_ckpt.models.mapping import cuts, nearest
from layerzero_ckpt.models.mapping.family import Family
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.megatron.arguments import Arguments, is_multimodal
from layerzero_ckpt.models.megatron.stages import EndModules
from layerzero_ckpt.models.wrapper_names import bare_name, is_video_encoder

# From the general to the special: of the families that detect a model, the last has it.
FAMILIES: tuple[Family, ...] = (
    llama.FAMILY,
    mistral.FAMILY,
    phi3.FAMILY,
    seed_oss.FAMILY,
    qwen2.FAMILY,
    qwen3.FAMILY,
    gemma2.FAMILY,
    gpt2.FAMILY,
    qwen3_moe.FAMILY,
    mixtral.FAMILY,
    phimoe.FAMILY,
    qwen2_moe.FAMILY,
    ling.FAMILY,
    glm4_moe.FAMILY,
    minimax_m2.FAMILY,
    deepseek_v2.FAMILY,
    deepseek_v3.FAMILY,
    deepseek_v32.FAMILY,
    glm_moe_dsa.FAMILY,
    deepseek_v4.FAMILY,
    longcat_flash.FAMILY,
    qwen3_next.FAMILY,
    wan.FAMILY,
    vace.FAMILY,
    hunyuan_video.FAMILY,
    hunyuan_video15.FAMILY,
    cogvideox.FAMILY,
    qwen2_5_vl.FAMILY,
    qwen3_vl.FAMILY,
    qwen3_vl_moe.FAMILY,
)
_WITH_VARIANTS = tuple(each for family in FAMILIES for each in (family, *family.variants))
# The module that MindSpeed-MM's video models train, and those that they keep beside it.
_TRAINED_MODULES = {"predictor": (), "actor": ("reference.",)}
_PEFT = "base_model.model."


def family_of(config: Config) -> Family | None:
    """Return the family that a config.json names, or None."""
    for family in FAMILIES:
        if (
            config.get("model_type") in (family.name, *family.also_named)
            or config.get("_class_name") == family.architecture
        ):
            return family
    return None


def family_of_mm_model(model_id: str) -> Family | None:
    """Return the family of the model that MindSpeed-MM builds for this `model_id`, or None."""
    for family in FAMILIES:
        if family.mm_model_id == model_id:
            return family
    return None


def detect_family(names: Collection[str], args: Arguments) -> Family | None:
    """Return the family of a model whose tensors have the names of Megatron's local layers, or None."""
    for family in reversed(_WITH_VARIANTS):
        if family.detection.matches(names, args):
            return family
    return None


def family_with_cuts(names: Collection[str]) -> Family | None:
    """Return the family whose rules say how these tensors are cut, or None.

    They may be one stage's, under any wrapper.
    """
    return cuts.family_with_cuts(names, _WITH_VARIANTS)


def describe_nearest(names: Collection[str]) -> str | None:
    """Return a sentence on the family that a model of none comes closest to, or None if it is like none at all."""
    return nearest.describe_nearest(names, _WITH_VARIANTS)


def trained_module(names: Collection[str], args: Arguments) -> str | None:
    """Return the prefix of the video model in a checkpoint, if all else there is an encoder or DPO's frozen copy.

    Other programs have modules of these names too. So the run must be MindSpeed-MM's, or the module of a family.
    """
    in_peft = [name.removeprefix(_PEFT) for name in names if name.startswith(_PEFT)]
    unwrapped = in_peft or names
    if in_peft and any(not name.startswith((_PEFT, "module.")) for name in names):  # `module.` has the same again
        return None
    for module, beside in _TRAINED_MODULES.items():
        start = f"{module}."
        inside = {bare_name(name.removeprefix(start)) for name in unwrapped if name.startswith(start)}
        is_alone = all(name.startswith((start, *beside)) or is_video_encoder(name) for name in unwrapped)
        if inside and is_alone and (is_multimodal(args) or detect_family(inside, args)):
            return _PEFT + module if in_peft else module
    return None


def family_names() -> str:
    """Return the names of all families, for a message."""
    return format_list((family.name for family in FAMILIES), len(FAMILIES))


def end_modules() -> list[EndModules]:
    """Return what the first and the last pipeline stage hold, in families unlike Megatron's language model."""
    return [family.end_modules for family in _WITH_VARIANTS if family.end_modules]
