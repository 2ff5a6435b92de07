"""layerzero-ckpt doctor: check that this machine can save and load."""

from __future__ import annotations

import mmap
import os
import platform
import sys
import tempfile
from importlib import metadata, util
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from layerzero_ckpt.cli import doctor_report, recipes
from layerzero_ckpt.cli.output import Json, say, say_json
from layerzero_ckpt.messages import human_size, throughput

if TYPE_CHECKING:
    from layerzero_ckpt.cli.trial import TrialResult
    from layerzero_ckpt.recipes.report import Finding

_PACKAGES = "layerzero-ckpt torch torch-npu numpy megatron-core mindspeed fsspec s3fs botocore"
_MIB = 1 << 20


def run(
    folder: Annotated[
        str, typer.Argument(metavar="[FOLDER]", help="Where checkpoints are going to be saved: a folder or a URL.")
    ] = ".",
    size: Annotated[int, typer.Option(min=1, metavar="MIB", help="MiB of tensors for each rank.")] = 256,
    script: Annotated[
        str | None, typer.Option(metavar="FILE", help="Your training script. It is read, and never run.")
    ] = None,
    replica_folder: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Where replicas are tried, on each node. By default the temporary folder."),
    ] = None,
    report: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write all results there, also after a failure, with no secret.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Report versions and the device, then really save and load there. Works under torchrun too."""
    from layerzero_ckpt.cli.trial import TrialResult, run_trial

    findings = _examine(script) if script else []
    versions: dict[str, str | None] = {"python": platform.python_version()}
    versions.update({package: installed_version(package) for package in _PACKAGES.split()})
    patches = _describe_patches()
    is_first_rank = os.environ.get("RANK", "0") == "0"
    if is_first_rank and not as_json:  # before the trial, so that it is there if that fails
        for package, version in versions.items():
            _say_field(package, version or "not installed")
        for patch in patches:
            _say_field("patches", patch)
        for finding in findings:
            _say_finding(finding)

    facts = {
        "versions": versions,
        "platform": platform.platform(),
        "page_size": mmap.PAGESIZE,
        "settings": doctor_report.settings(),
        "patches": patches,
    }
    trial = TrialResult()
    with doctor_report.reporting(report if is_first_rank else None, facts, vars(trial)):
        run_trial(folder, replica_folder or tempfile.gettempdir(), size * _MIB, trial)
    if not is_first_rank:
        return
    if as_json:
        reports = [recipes.as_dict(finding) for finding in findings]
        say_json({**facts, "recipes": reports, **vars(trial)})
    else:
        _say_trial(trial)
    recipes.exit_unless_accepted(findings)


def installed_version(package: str) -> str | None:
    """Return the version of an installed distribution without importing it, or None if it is not installed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _say_field(label: str, value: str) -> None:
    say(f"{label + ':':17}{value}")


def _examine(script: str) -> list[Finding]:
    from layerzero_ckpt.recipes.report import examine

    return examine(Path(script))


def _say_finding(finding: Finding) -> None:
    _say_field("script", finding.script)
    _say_field("accepted", recipes.ANSWERS[finding.accepted.answer])
    _say_field("exports", recipes.ANSWERS[finding.exports.answer])
    for remark in recipes.remarks(finding):
        _say_field("remark", remark)


def _say_trial(trial: TrialResult) -> None:
    _say_field("device", f"{trial.device}, {trial.ranks} rank(s) on {trial.file_systems} file system(s)")
    own = trial.hardware[0]
    for direction in own["copy_rates"]:
        slowest = min(rank["copy_rates"][direction] for rank in trial.hardware)
        _say_field(direction.replace("_", " "), f"{human_size(slowest)}/s on the slowest rank")
    cores = own["cores"]
    _say_field("cores of rank 0", f"{cores['main']} for training, {cores['background']} for our threads")
    if trial.file_system_type:
        _say_field("file system", trial.file_system_type)
    for kind, is_honoured in (trial.conditions or {}).items():
        _say_field("condition", f"to {kind}: {'honoured' if is_honoured else 'not honoured'}")
    if trial.ranks == 1:
        _say_field("replicas", "not tried: that takes two ranks")
    for step, seconds in trial.seconds.items():
        _say_field(step.replace("_", " "), throughput(trial.bytes, seconds))
    say("Everything came back bit for bit.")


def _describe_patches() -> list[str]:
    """Say what would be patched, from the files alone: importing Megatron needs a device, and MindSpeed patches it."""
    lines = []
    megatron_folder = _find_megatron()
    if megatron_folder:
        lines.append(_describe_megatron(megatron_folder))
    if util.find_spec("mindspeed"):
        lines.append("MindSpeed: LayerZero's save and load would be replaced")
    return lines or ["none would apply: megatron.training is not on the path"]


def _find_megatron() -> str | None:
    """Return the folder of the `megatron` package that has the training code."""
    folders = [os.path.join(path or ".", "megatron") for path in sys.path]
    spec = util.find_spec("megatron")
    if spec and spec.submodule_search_locations:
        folders.extend(spec.submodule_search_locations)
    for folder in folders:
        if os.path.isfile(f"{folder}/training/checkpointing.py"):
            return folder
    return None


def _describe_megatron(folder: str) -> str:
    from layerzero_ckpt.megatron import versions

    release = versions.release_in(f"{folder}/core/package_info.py")
    number = ".".join(map(str, release)) if release else "?"
    if release and versions.OLDEST <= release <= versions.NEWEST:
        return f"Megatron {number}: save_checkpoint and load_checkpoint would be replaced"
    return f"Megatron {number} is not supported: a job would stop at set-up"
