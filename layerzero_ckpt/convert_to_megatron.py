"""MindSpeed's converter command line: python -m layerzero_ckpt.convert_to_megatron"""

from __future__ import annotations

import argparse
import dataclasses
import functools
from collections.abc import Iterable, Sequence

from layerzero_ckpt.cli.convert import unwinding_on_sigterm
from layerzero_ckpt.cli.output import guarded, progress, say, show_warnings
from layerzero_ckpt.errors import UsageError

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
    parser.add_argument(
        "--take-first-copy",
        nargs="+",
        default=[],
        metavar="GLOB",
        help="tensors of which the ranks saved different copies",
    )
    parser.add_argument("--allow-partial", action="store_true", help="write a partial checkpoint without its base")
    return parser


def _prefix_to_remove(requested: str | None, names: Iterable[str]) -> str:
    """Scripts pass MindSpeed's default for any model, so that one prefix is removed only if the names have it."""
    prefix = _DEFAULT_PREFIX if requested is None else requested.rstrip(".")
    is_present = any(name.startswith((f"{prefix}.", f"base_model.model.{prefix}.")) for name in names)
    if prefix in ("", _DEFAULT_PREFIX) and not is_present:
        return ""  # no other prefix is taken in its place
    return prefix


def _run(arguments: argparse.Namespace) -> None:
    from layerzero_ckpt.convert.completeness import Remedies
    from layerzero_ckpt.convert.conversion import convert
    from layerzero_ckpt.formats.checkpoint import Checkpoint
    from layerzero_ckpt.formats.export_plan import ExportOptions
    from layerzero_ckpt.formats.tracker import RELEASE, folder_name
    from layerzero_ckpt.io.stores import locate

    if min(arguments.target_tp, arguments.target_pp) < 1:
        raise UsageError("--target_tp and --target_pp must be at least 1.")
    output = locate(arguments.output_folder)

    def adjust(checkpoint: Checkpoint, options: ExportOptions) -> ExportOptions:
        # Scripts collect several iterations in one folder, so only the same iteration counts as overwriting.
        tag: int | str = RELEASE
        if checkpoint.iteration and not options.release:
            tag = checkpoint.iteration
        folder = output / folder_name(tag)
        if folder.stat() and not arguments.force:
            raise UsageError(f"{folder} already exists.", remedy="Pass --force to overwrite it.")
        return dataclasses.replace(options, prefix=_prefix_to_remove(arguments.prefix, checkpoint.tensors["model"]))

    part = "ema" if arguments.ema_model else None
    options = ExportOptions(
        part=part,
        tp=arguments.target_tp,
        pp=arguments.target_pp,
        ep=1,
        release=arguments.for_release,
        keep_adapters=True,
    )
    with unwinding_on_sigterm():
        _, export = convert(
            locate(arguments.input_folder),
            output,
            "megatron",
            options,
            iteration=None,
            flag="--input_folder <the folder of iteration {}>",
            force=True,
            progress=functools.partial(progress, "Converting"),
            adjust=adjust,
            remedies=Remedies(None, arguments.allow_partial, arguments.take_first_copy),
        )
    say(f"Wrote {output}: {export.tensors} tensors.")


def main(argv: Sequence[str] | None = None) -> None:
    """Convert as the arguments say, by default those of `sys.argv`. An error exits with status 1 or 2."""
    arguments = _parser().parse_args(argv)
    show_warnings()
    guarded(_run)(arguments)


if __name__ == "__main__":
    main()
