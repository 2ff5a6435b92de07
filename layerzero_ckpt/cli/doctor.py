"""layerzero-ckpt doctor"""

import os
import platform
import sys
from importlib import metadata, util
from typing import Annotated, Any

import typer

from ..errors import human_size
from .output import Json, say, say_json

_PACKAGES = ("layerzero-ckpt", "torch", "torch-npu", "numpy", "megatron-core", "mindspeed", "fsspec", "s3fs")


def run(
    folder: Annotated[str, typer.Argument(help="Where checkpoints are going to be saved: a folder or a URL.")] = ".",
    size: Annotated[int, typer.Option(min=1, help="MiB of tensors for each rank.")] = 256,
    as_json: Json = False,
) -> None:
    """Report versions and the device, then really save and load there. Works under torchrun too."""
    from ..engine.trial import run_trial

    versions = {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}}
    report: dict[str, Any] = {"versions": versions, "patches": _patches()}
    speaks = os.environ.get("RANK", "0") == "0"
    if speaks and not as_json:  # before the trial, so that it is there if that fails
        say("\n".join(f"{name + ':':17}{version or 'not installed'}" for name, version in versions.items()))
        say("\n".join(f"{'patches:':17}{line}" for line in report["patches"]))
    report.update(trial := run_trial(folder, size << 20))
    if speaks and as_json:
        say_json(report)
    elif speaks:
        say(f"{'device:':17}{trial['device']}, {trial['ranks']} rank(s) on {trial['file_systems']} file system(s)")
        for step, seconds in trial["seconds"].items():
            rate = human_size(trial["bytes"] / seconds)
            say(f"{step.replace('_', ' ') + ':':17}{human_size(trial['bytes'])} in {seconds:.2f} s ({rate}/s)")
        say("Everything came back bit for bit.")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _patches() -> list[str]:
    """Looks at the files: importing Megatron needs a device, and importing MindSpeed patches it."""
    from ..megatron import versions

    lines = []
    folders = [os.path.join(path or ".", "megatron") for path in sys.path]
    folders += list(getattr(util.find_spec("megatron"), "submodule_search_locations", None) or ())
    if home := next((path for path in folders if os.path.isfile(f"{path}/training/checkpointing.py")), None):
        found = versions.release_in(f"{home}/core/package_info.py")
        if found and versions.OLDEST <= found <= versions.NEWEST:
            lines.append(f"Megatron {found[0]}.{found[1]}: save_checkpoint and load_checkpoint would be replaced")
        else:
            lines.append(f"Megatron {'.'.join(map(str, found or '?'))} is not supported: a job would stop at set-up")
    if util.find_spec("mindspeed"):
        lines.append("MindSpeed: LayerZero's save and load would be replaced")
    return lines or ["none would apply: megatron.training is not on the path"]
