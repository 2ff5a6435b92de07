"""Our own flags, and Megatron's that are read before any model exists."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any
from unittest import mock

from ..engine.retention import KeepEvery, KeepLast, Policy
from ..formats import discovery, opening
from ..formats.discovery import Found
from ..formats.mindspeed.files import MindSpeedFile
from ..storage.locations import locate
from ..storage.rank_file import file_name
from ..storage.values import decode
from . import versions

STEP_FLAG = "--ckpt-step {}"


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def around_add_args(original: Callable[..., Any], parser: argparse.ArgumentParser) -> Any:
    result = original(parser)
    known = parser._option_string_actions
    if "--layerzero-keep-last" not in known:
        group = parser.add_argument_group("layerzero-ckpt")
        group.add_argument("--layerzero-keep-last", type=_positive, metavar="N", help="Keep the last N checkpoints.")
        group.add_argument("--layerzero-keep-every", type=_positive, metavar="K", help="Keep the multiples of K.")
        group.add_argument(
            "--layerzero-allow-missing",
            nargs="+",
            default=[],
            metavar="GLOB",
            help="Tensors that only one of the model and the checkpoint need have.",
        )
        # Each version refuses --async-save, or switches it off, for reasons of its own writer. So it never sees it.
        known["--async-save"].dest = "layerzero_async_save"
        parser.set_defaults(async_save=False)
    return result


def policies(args: Any, options: versions.Options) -> list[Policy]:
    last = getattr(args, "layerzero_keep_last", None)
    intervals = (getattr(args, "layerzero_keep_every", None), options.save_retain_interval)
    return [*([KeepLast(last)] if last else ()), *(KeepEvery(k) for k in intervals if k)]


def or_non_persistent(
    found: Found | None, options: versions.Options, find: Callable[[str], Found | None]
) -> Found | None:
    """The later of this checkpoint in --load and the non-persistent one."""

    def number(each: Found) -> int:
        return each.tag if isinstance(each.tag, int) else -1

    wanted = options.non_persistent_ckpt_type == "global" and options.ckpt_step is None
    passing = find(root) if wanted and (root := options.non_persistent_root(options.load)) else None
    return passing if passing and (found is None or number(passing) >= number(found)) else found


def around_load_args(original: Callable[..., Any], args: Any, load_arg: str = "load", *rest: Any, **named: Any) -> Any:
    """--use-checkpoint-args. Megatron still chooses which arguments to take; we only fetch them."""
    if (path := getattr(args, load_arg)) is None:
        return original(args, load_arg, *rest, **named)

    def find(root: str, step: int | None = None) -> Found | None:
        return discovery.find(locate(root), step, STEP_FLAG, warn=False)

    options = versions.options(args=args)
    found = or_non_persistent(find(path, options.ckpt_step), options, find) if load_arg == "load" else find(path)
    state: dict[str, Any] | None = None
    if found:
        with opening.advising(found, STEP_FLAG):
            if found.format == discovery.MINDSPEED:  # one file is enough, and there is no process group to share more
                document = MindSpeedFile(found.location / file_name(0)).document
                saved, iteration = decode(document["args"], "args"), document.get("iteration")
            else:
                checkpoint = opening.open_found(found)
                saved, iteration = checkpoint.args, checkpoint.iteration
        state = {"iteration": iteration or 0, "checkpoint_version": 3.0}
        if saved is not None:
            state["args"] = versions.without_inert(saved)
    with mock.patch.object(
        versions.checkpointing(), "_load_base_checkpoint", lambda *_, **__: (state, path, False, None)
    ):
        return original(args, load_arg, *rest, **named)
