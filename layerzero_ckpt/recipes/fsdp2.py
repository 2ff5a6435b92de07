"""The recipes of MindSpeed's FSDP2 trainers: a YAML file, and flags such as `--parallel.ep_size 2` on top of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from layerzero_ckpt.recipes.exports import Verdict
from layerzero_ckpt.recipes.launches import Launch, read_settings
from layerzero_ckpt.recipes.limits import Unreadable

_OFF = ("", "0", "false", "none", "null")
_SIZES_OF_EP = ("parallel.ep_size", "parallel.expert_parallel_size")
# By the setting that switches each on.
_GROUP_FEATURES = {"optimization.moe_grouped_gemm": "grouped GEMM", "training.lora.enable": "LoRA"}
_FURTHER_FEATURES = {
    "model.init_model_with_meta_device": "meta device",
    "training.init_model_with_meta_device": "meta device",
    "training.no_save_optim": "weights only",
    "training.save_only_model": "weights only",
}
_QUANTISATION = "recipe_name"  # the end of that setting's name in both trainers


class Fsdp2Recipe(NamedTuple):
    """What is known of one launch of an FSDP2 trainer."""

    accepted: Verdict
    group: str
    features: tuple[str, ...]


def examine_fsdp2(launch: Launch, trainer: str) -> Fsdp2Recipe:
    """Examine a launch of the FSDP2 trainer by its settings."""
    settings: dict[str, Any] = {}
    accepted = Verdict(True)
    if launch.words and not launch.words[0].startswith("--"):
        try:
            _flatten(read_settings(launch, launch.words[0]), "", settings)
        except Unreadable as reason:
            accepted = Verdict(True, f"Only its flags were read, since {reason}.")
    settings.update(_flags_in(launch.words))

    group = [trainer]
    if any(_is_on(settings.get(name)) and str(settings[name]) != "1" for name in _SIZES_OF_EP):
        group.append("EP")
    group += _switched_on(settings, _GROUP_FEATURES)
    if any(name.endswith(_QUANTISATION) and _is_on(value) for name, value in settings.items()):
        group.append("FP8")

    has_only_weights = _is_on(settings.get("training.no_save_optim")) and _is_on(settings.get("training.no_save_rng"))
    if has_only_weights and settings.get("training.save_format") == "hf":
        accepted = Verdict(False, "With save_format: hf, MindSpeed-MM writes the saves itself. Set it to dcp.")
    return Fsdp2Recipe(accepted, " + ".join(group), tuple(_switched_on(settings, _FURTHER_FEATURES)))


def _flags_in(words: Sequence[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for word, following in zip(words, (*words[1:], "--")):
        name, has_value, value = word.removeprefix("--").partition("=")
        if has_value and word.startswith("--"):
            settings[name] = value
        elif word.startswith("--"):
            settings[name] = True if following.startswith("--") else following
    return settings


def _flatten(section: dict[str, Any], prefix: str, settings: dict[str, Any]) -> None:
    for key, value in section.items():
        if isinstance(value, dict):
            _flatten(value, f"{prefix}{key}.", settings)
        else:
            settings[f"{prefix}{key}"] = value


def _is_on(value: object) -> bool:
    return str(value).lower() not in _OFF


def _switched_on(settings: dict[str, Any], features: dict[str, str]) -> list[str]:
    return list(dict.fromkeys(feature for name, feature in features.items() if _is_on(settings.get(name))))
