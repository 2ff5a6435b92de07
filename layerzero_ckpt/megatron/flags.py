"""Our own flags, and Megatron's that are read before any model exists."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from typing import Any

from layerzero_ckpt.engine.load.options import FlagNames
from layerzero_ckpt.engine.save.file_copies import NO_FILE_COPIES, FileCopies
from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.formats import discovery, registry, save_roots
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.formats.mindspeed.files import MindSpeedFile
from layerzero_ckpt.formats.native.rank_file import file_name
from layerzero_ckpt.formats.training_state import CHECKPOINT_VERSION, StoredState
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.megatron import versions
from layerzero_ckpt.megatron.versions import CheckpointFlags
from layerzero_ckpt.run.local_tier import locate_local
from layerzero_ckpt.run.retention import KeepEvery, KeepLast, Policy
from layerzero_ckpt.serialization.builders import OpaqueObject
from layerzero_ckpt.trainers import overriding

STEP_FLAG = "--ckpt-step {}"
REQUEUE = "--layerzero-requeue"
FLAG_NAMES = FlagNames(
    iteration=STEP_FLAG,
    no_optimizer="--no-load-optim",
    allow_missing="--layerzero-allow-missing GLOB",
    take_first_copy="--layerzero-take-first-copy GLOB",
    allow_other_base="--layerzero-allow-other-base",
    allow_change="--layerzero-allow-change NAME",
)


def flag_of(argument: str) -> str:
    """Return the flag that sets this attribute of Megatron's arguments."""
    return "--" + argument.replace("_", "-")


def around_add_args(original: Callable[..., Any], parser: argparse.ArgumentParser) -> Any:
    """Wrap Megatron's `_add_checkpointing_args`, and add our flags."""
    result = original(parser)
    known = parser._option_string_actions
    if "--layerzero-keep-last" in known:  # another patch has wrapped this hook, which now runs twice
        return result
    group = parser.add_argument_group("layerzero-ckpt")
    group.add_argument(
        REQUEUE,
        action="store_true",
        help="Resume from --save once it has a checkpoint, and save all that this needs. --load, --finetune, "
        "--no-load-optim and --no-load-rng then apply to the first start only.",
    )
    group.add_argument("--layerzero-keep-last", type=_positive, metavar="N", help="Keep the last N checkpoints.")
    group.add_argument("--layerzero-keep-every", type=_positive, metavar="K", help="Keep the multiples of K.")
    group.add_argument(
        "--layerzero-allow-missing",
        nargs="+",
        default=[],
        metavar="GLOB",
        help="Tensors that only one of the model and the checkpoint need have.",
    )
    group.add_argument(
        "--layerzero-take-first-copy",
        nargs="+",
        default=[],
        metavar="GLOB",
        help="Tensors of which the ranks saved different copies: on another layout, take the first.",
    )
    group.add_argument(
        "--layerzero-allow-other-base",
        action="store_true",
        help="Take frozen tensors from a base that has other values than the run was trained with.",
    )
    group.add_argument(
        "--layerzero-allow-change",
        nargs="+",
        default=[],
        metavar="NAME",
        help="Settings of the model, such as rotary-base, that are meant to differ from the checkpoint's.",
    )
    group.add_argument(
        "--layerzero-timeout",
        type=_positive,
        metavar="SECONDS",
        help="How long a save or a load waits for a rank that shows no progress. By default two hours.",
    )
    group.add_argument(
        "--layerzero-overlap-copy",
        action="store_true",
        help="With --async-save: copy the weights and the optimizer's state to the host during the next step.",
    )
    # Each version refuses --async-save, or switches it off, for reasons of its own writer. So it never sees it.
    known["--async-save"].dest = "layerzero_async_save"
    parser.set_defaults(async_save=False)
    # Older versions add the local tier's flags later than this, so those are hidden when the parsing starts.
    vars(parser)["parse_known_args"] = functools.partial(_parse_hiding_local_tier, parser, parser.parse_known_args)
    return result


def _parse_hiding_local_tier(
    parser: argparse.ArgumentParser, parse: Callable[..., Any], *arguments: Any, **named: Any
) -> Any:
    """Parse the arguments, but hide the local tier's flags, or Megatron would import NVIDIA's resiliency package."""
    known = parser._option_string_actions
    for name, default in (("replication", False), ("replication_jump", None)):
        if flag_of(name) in known:
            known[flag_of(name)].dest = f"layerzero_{name}"
            parser.set_defaults(**{name: default})
    tier = known.get("--non-persistent-ckpt-type")
    if tier:
        known["--non-persistent-ckpt-type"] = _HideLocal(tier.option_strings, tier.dest, choices=tier.choices)
    return parse(*arguments, **named)


class _HideLocal(argparse.Action):
    """An argparse action that stores the value `local` under a name of ours, and any other value as usual."""

    def __call__(self, parser: object, namespace: argparse.Namespace, value: object, flag: str | None = None) -> None:
        is_local = value == "local"
        setattr(namespace, self.dest, None if is_local else value)
        setattr(namespace, f"layerzero_{self.dest}", value if is_local else None)


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def retention_policies(flags: CheckpointFlags) -> list[Policy]:
    """Return the retention policies that the job's flags ask for. With none, everything is kept."""
    args = versions.get_args()
    policies: list[Policy] = []
    last = getattr(args, "layerzero_keep_last", None)
    if last:
        policies.append(KeepLast(last))
    for interval in (getattr(args, "layerzero_keep_every", None), flags.save_retain_interval):
        if interval:
            policies.append(KeepEvery(interval))
    return policies


def replication_of(flags: CheckpointFlags) -> FileCopies:
    """Return the file copies that --replication asks for. Its factor counts the original too."""
    if not flags.replication:
        return NO_FILE_COPIES
    return FileCopies(flags.replication_factor - 1, flags.replication_jump or 0)


def local_tier_of(flags: CheckpointFlags) -> Location | None:
    """Return this node's folder of the local tier, if the job has one."""
    if flags.local_folder:
        return locate_local(flags.local_folder)
    return None


def or_non_persistent(
    persistent: CheckpointRef | None, flags: CheckpointFlags, find: Callable[[str], CheckpointRef | None]
) -> CheckpointRef | None:
    """Return the newer of `persistent` and the non-persistent checkpoint. `find` looks into a root."""
    root = flags.non_persistent_root(flags.load)
    if not root or flags.non_persistent_ckpt_type != "global" or flags.ckpt_step is not None:
        return persistent
    candidates = [ref for ref in (find(root), persistent) if ref]
    return max(candidates, key=_iteration_of, default=None)  # the first wins a tie


def _iteration_of(ref: CheckpointRef) -> int:
    return ref.tag if isinstance(ref.tag, int) else -1


def around_load_args(
    original: Callable[..., Any], args: argparse.Namespace, load_arg: str = "load", *rest: Any, **named: Any
) -> Any:
    """Wrap Megatron's load for --use-checkpoint-args. We fetch the arguments, and Megatron chooses among them."""
    path = getattr(args, load_arg)
    if path is None:
        return original(args, load_arg, *rest, **named)
    if load_arg == "load":
        flags = versions.checkpoint_flags(args=args)
        ref = or_non_persistent(_find_step_alone(path, flags), flags, _find_alone)
    else:
        ref = _find_alone(path)
    document = _document_of_arguments(ref) if ref else None

    def load_base_checkpoint(*_: object, **__: object) -> tuple[object, ...]:
        return document, path, False, None

    with overriding(versions.checkpointing(), _load_base_checkpoint=load_base_checkpoint):
        return original(args, load_arg, *rest, **named)


def _find_step_alone(root: str, flags: CheckpointFlags) -> CheckpointRef | None:
    try:
        return _find_alone(root, flags.ckpt_step)
    except Mismatch:
        if not flags.requeue:
            raise
    return _find_alone(root)  # the step may be one of --save; if it is not, the load says so


def _find_alone(root: str, step: int | None = None) -> CheckpointRef | None:
    """Find a root's checkpoint on this rank alone, since there is no process group yet."""
    return save_roots.find(locate(root), step, STEP_FLAG)


def _document_of_arguments(ref: CheckpointRef) -> dict[str, Any]:
    """Return the part of a Megatron file's dict that `load_args_from_checkpoint` reads."""
    with registry.with_recovery_hint(ref, STEP_FLAG):
        if ref.format == discovery.MINDSPEED:  # opening it would read every rank's file, and one is enough
            stored = StoredState.from_document(MindSpeedFile(ref.location / file_name(0)).document)
            saved_args = stored.read("args").args
            iteration = stored.iteration
        else:
            checkpoint = registry.open_ref(ref)
            saved_args = checkpoint.args
            iteration = checkpoint.iteration
    state = StoredState().with_fields(iteration=iteration or 0, checkpoint_version=CHECKPOINT_VERSION)
    if saved_args is not None:
        # The job keeps its own value where the saved one is of an unknown class.
        known = {name: value for name, value in vars(saved_args).items() if not isinstance(value, OpaqueObject)}
        state = state.with_fields(args=argparse.Namespace(**known))
    document: dict[str, Any] = {}
    state.put_into(document)
    return document
