"""The findings for a script, or for all the scripts in a folder."""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from layerzero_ckpt.errors import CheckpointError, UsageError
from layerzero_ckpt.megatron import refusals, versions
from layerzero_ckpt.models.megatron.arguments import Arguments, is_multimodal
from layerzero_ckpt.recipes import exports, groups
from layerzero_ckpt.recipes.arguments import is_on_mindspore, parse_flags
from layerzero_ckpt.recipes.exports import Verdict
from layerzero_ckpt.recipes.fsdp2 import examine_fsdp2
from layerzero_ckpt.recipes.launches import Launch, launches_in, read_settings
from layerzero_ckpt.recipes.limits import Unreadable
from layerzero_ckpt.recipes.other_trainers import FSDP2_TRAINERS, OtherTrainer


class Finding(NamedTuple):
    """What is known of one launch of a training program, or of a script that could not be read.

    Attributes:
        accepted: Whether the patches serve its program, and set-up takes its flags.
        exports: Whether `convert --to hf` takes its checkpoints.
        features: Those that its group leaves open.
        unset: The variables that were read as empty, since neither the script nor the environment sets them.
    """

    script: str
    accepted: Verdict
    exports: Verdict
    program: str | None = None
    group: str | None = None
    features: tuple[str, ...] = ()
    unset: tuple[str, ...] = ()


def examine(path: Path, environment: Mapping[str, str] = os.environ) -> list[Finding]:
    """Read one script, or each `.sh` file under a folder. Those that start no training are left out.

    Raises:
        UsageError: There is no such path, or nothing in it starts training.
    """
    if not os.path.exists(path):
        raise UsageError(f"There is no {path}.")
    scripts = [path]
    if path.is_dir():  # macOS keeps a file's attributes in ._NAME
        scripts = sorted(file for file in path.rglob("*.sh") if not file.name.startswith("._"))
    findings = [finding for script in scripts for finding in _examine_script(script, environment)]
    if not findings:
        raise UsageError(
            f"Nothing in {path} starts a training program.",
            remedy="Name the shell script that has the torchrun line and the flags.",
        )
    return findings


def examine_launch(launch: Launch) -> Finding:
    """Return the finding for one launch. Raises `Unreadable`."""
    if launch.other and launch.other.name in FSDP2_TRAINERS:
        accepted, group, features = examine_fsdp2(launch, launch.other.name)
        export = Verdict(None, "It exports if transformers has the model's class, or --like has its names and shapes.")
        return Finding(str(launch.script), accepted, export, launch.program, group, features, launch.unset)
    if launch.other:
        return _finding_for_other(launch.script, launch.other)
    args = parse_flags(launch.words)
    if is_on_mindspore(args):
        untried = Verdict(None, "It runs on MindSpore, where layerzero-ckpt has not been tried.")
        return Finding(str(launch.script), untried, untried, launch.program, "MindSpore")
    model_id = None
    if is_multimodal(args):
        try:
            model_id = _model_id(read_settings(launch, str(args["mm_model"])))
            export = exports.multimodal_model_exports(launch, args, model_id)
        except Unreadable as reason:
            export = Verdict(None, f"The model is not known: {reason}.")
    else:
        export = exports.language_model_exports(launch, args)
    return Finding(
        script=str(launch.script),
        accepted=_is_accepted(args),
        exports=export,
        program=launch.program,
        group=groups.group_of(launch, args, model_id),
        features=tuple(groups.further_features(args)),
        unset=launch.unset,
    )


def _finding_for_other(script: Path, other: OtherTrainer) -> Finding:
    if other.name == "verl":
        reason = "verl's FSDP engines are served if VERL_USE_EXTERNAL_MODULES names layerzero_ckpt.trainers.verl."
        return Finding(str(script), Verdict(None, reason), Verdict(None, reason), other.program, other.name)
    if other.name:
        reason = f"{other.name} saves with code of its own, so the patches have no part in its checkpoints."
        return Finding(str(script), Verdict(False, reason), Verdict(None, reason), other.program, other.name)
    reason = f"It starts {other.program}, which the patches serve only if it uses Megatron's loop or Trainer."
    return Finding(str(script), Verdict(None, reason), Verdict(None, reason), other.program, "other programs")


def _examine_script(script: Path, environment: Mapping[str, str]) -> list[Finding]:
    try:
        return [examine_launch(launch) for launch in launches_in(script, environment)]
    except (Unreadable, RecursionError) as reason:
        verdict = Verdict(None, f"The script cannot be read with certainty: {reason}.")
        return [Finding(str(script), accepted=verdict, exports=verdict)]


def _is_accepted(arguments: Arguments) -> Verdict:
    args = argparse.Namespace(**arguments)
    try:
        refusals.refuse_at_start(args, versions.checkpoint_flags(args=args))
    except CheckpointError as error:
        return Verdict(False, " ".join(error.lines))
    except (TypeError, ValueError):  # the program's parser has not seen these values
        return Verdict(None, "A flag that set-up checks has no usable value in the script.")
    return Verdict(True)


def _model_id(settings: Mapping[str, Any]) -> str:
    """Return MindSpeed-MM's name for the model that is trained. A YAML file has the model's settings in a section."""
    model = settings["model"] if isinstance(settings.get("model"), dict) else settings
    for section in (model.get("predictor"), model, model.get("text_decoder")):
        if isinstance(section, dict) and "model_id" in section:
            return str(section["model_id"])
    raise Unreadable("the file in --mm-model has no model_id")
