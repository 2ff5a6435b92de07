"""The list of model families, and the ways to find a model's."""

from __future__ import annotations

from collections.abc import Collection

from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.families import (
    deepseek_v2,
    deepseek_v3,
    gemma2,
    glm4_moe,
    gpt2,
    ling,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_moe,
    seed_oss,
    wan,
)
from layerzero_ckpt.models.mapping.diffusion import DiffusionFamily
from layerzero_ckpt.models.mapping.family import Family
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.models.megatron.stages import EndModules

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
    qwen2_moe.FAMILY,
    ling.FAMILY,
    glm4_moe.FAMILY,
    deepseek_v2.FAMILY,
    deepseek_v3.FAMILY,
    wan.FAMILY,
)


def family_of(config: Config) -> Family | None:
    """The family that a config.json names, or None."""
    for family in FAMILIES:
        if (
            config.get("model_type") in (family.name, *family.also_named)
            or config.get("_class_name") == family.architecture
        ):
            return family
    return None


def family_of_mm_model(model_id: str) -> Family | None:
    """The family of the model that MindSpeed-MM builds for this `model_id`, or None."""
    for family in FAMILIES:
        if isinstance(family, DiffusionFamily) and family.mm_model_id == model_id:
            return family
    return None


def detect_family(names: Collection[str], args: Arguments) -> Family | None:
    """The family of a model whose tensors have the names of Megatron's local layers, or None."""
    for family in reversed(FAMILIES):
        if family.detection.matches(names, args):
            return family
    return None


def family_names() -> str:
    """The names of all families, for a message."""
    return format_list((family.name for family in FAMILIES), len(FAMILIES))


def end_modules() -> list[EndModules]:
    """What the first and the last pipeline stage hold, in the families that differ from Megatron's language model."""
    return [family.end_modules for family in FAMILIES if family.end_modules]
