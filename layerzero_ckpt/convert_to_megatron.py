"""MindSpeed's converter command line: python -m layerzero_ckpt.convert_to_megatron"""

from __future__ import annotations

import argparse
import dataclasses
import functools
from collections.abc import Sequence

from .cli.convert import unwinding_on_sigterm
from .cli.output import guarded, progress, say, show_warnings
from .errors import UsageError

_DEFAULT_PREFIX = "predictor"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m layerzero_ckpt.convert_to_megatron",
        description="Write a checkpoint in Megatron's torch format. `layerzero-ckpt convert` does this and more.",
    )
    parser.add_argument("--input_folder", required=True, help="a save root, or one iteration's folder")
    parser.add_argument("--output_folder", required=True, help="the Megatron save root to write into")
    parser.add_argument(
        "--prefix", help=f"the prefix to remove from names (default: {_DEFAULT_PREFIX}, if they have it)"
    )
    parser.add_argument("--target_tp", type=int, default=1, help="the tensor-parallel size (default: 1)")
    parser.add_argument("--target_pp", type=int, default=1, help="the pipeline-parallel size (default: 1)")
    parser.add_argument("--for_release", action="store_true", help="write release/, with the counters at zero")
    parser.add_argument("--ema_model", action="store_true", help="take the EMA weights as the model")
    parser.add_argument("--force", action="store_true", help="overwrite an earlier output of the same iteration")
    return parser


def _run(given: argparse.Namespace) -> None:
    from .formats.checkpoint import Checkpoint
    from .formats.converting import convert
    from .formats.exporting import Options
    from .storage.locations import locate
    from .storage.tracker import RELEASE, folder_name

    if min(given.target_tp, given.target_pp) < 1:
        raise UsageError("--target_tp and --target_pp must be at least 1.")
    output = locate(given.output_folder)

    def adjust(checkpoint: Checkpoint, options: Options) -> Options:
        # Scripts collect several iterations in one folder, so only the same iteration counts as overwriting.
        folder = output / folder_name(RELEASE if options.release else checkpoint.iteration or RELEASE)
        if folder.stat() and not given.force:
            raise UsageError(f"{folder} already exists. Pass --force to overwrite it.")
        prefix = _DEFAULT_PREFIX if given.prefix is None else given.prefix.rstrip(".")
        present = any(name.startswith(f"{prefix}.") for name in checkpoint.tensors["model"])
        return dataclasses.replace(options, prefix=prefix if present or prefix not in ("", _DEFAULT_PREFIX) else None)

    part = "ema" if given.ema_model else None
    options = Options(part=part, tp=given.target_tp, pp=given.target_pp, ep=1, release=given.for_release)
    with unwinding_on_sigterm():
        _, export = convert(
            locate(given.input_folder),
            output,
            "megatron",
            options,
            iteration=None,
            flag="--input_folder <the folder of iteration {}>",
            force=True,
            progress=functools.partial(progress, "Converting"),
            adjust=adjust,
        )
    say(f"Wrote {output}: {export.tensors} tensors.")


def main(argv: Sequence[str] | None = None) -> None:
    given = _parser().parse_args(argv)
    show_warnings()
    guarded(_run)(given)


if __name__ == "__main__":
    main()
