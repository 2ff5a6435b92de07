"""load_checkpoint and load_layerzero_checkpoint: which checkpoint to take, who reads it, and when."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

from ..engine import randomness
from ..engine.finding import find_together, open_together
from ..errors import Mismatch, log
from ..formats.discovery import Found
from ..storage.locations import locate
from . import job, patching, setup, stock, versions
from .flags import STEP_FLAG, or_non_persistent
from .resume import resume
from .versions import Options

Progress = tuple[int, float]  # the iteration and the FLOP count


def load_checkpoint(
    ddp_model: Any, optimizer: Any, opt_param_scheduler: Any, *arguments: Any, **named: Any
) -> Progress:
    """Takes the arguments of any supported Megatron's."""
    return around_load(
        patching.megatrons("load_checkpoint"), ddp_model, optimizer, opt_param_scheduler, *arguments, **named
    )


def around_load(
    original: Callable[..., Progress],
    ddp_model: Any,
    optimizer: Any,
    opt_param_scheduler: Any,
    *arguments: Any,
    **named: Any,
) -> Progress:
    if stock.is_delegating():  # someone has wrapped us, and we them
        return original(ddp_model, optimizer, opt_param_scheduler, *arguments, **named)
    this, args = job.current(), versions.get_args()
    this.settle()
    setup.refuse_flags()
    call = versions.named_arguments(patching.megatrons("load_checkpoint"), 3, arguments, named)
    # MindSpeed loads before it wraps the model and makes the optimizer.
    too_early = this.in_setup and getattr(args, "layerzero", False) and optimizer is None
    preferred = _yaml_path(args) if too_early else None
    if preferred and not this.team.rank:
        log.info("ckpt_load_path in %s wins over --load: resuming from %s.", args.layerzero_config, locate(preferred))
    found, options = _choose(this, versions.options(call), call, quiet=bool(preferred))
    if found is None:
        return 0, 0

    if stock.megatron_should_load(this.team, found, options, ddp_model, this.layout(), too_early=too_early):
        with stock.refusing_gaps(this.team, found), stock.delegating(found, options, call) as extra:
            progress = original(ddp_model, optimizer, opt_param_scheduler, *arguments, **{**named, **extra})
        if preferred:  # it only supplies ignored modules, as under MindSpeed alone
            versions.set_progress(0, 0, dict.fromkeys(versions.COUNTERS, 0))
        elif progress[0] and options.load_rng:
            this.resumed_streams = versions.progress().consumed_train_samples, randomness.capture_host()
        return progress
    load = functools.partial(_load, this, found, options, call)
    if too_early:
        this.deferred_load = None if preferred else load
        return 0, 0
    return load(ddp_model, optimizer, opt_param_scheduler)


def in_place_of_layerzero_load(displaced: Callable[..., Any], *arguments: Any, **named: Any) -> Progress:
    return load_layerzero_checkpoint(*arguments, **named)


def load_layerzero_checkpoint(
    models: Any, ckpt_dir: str, optimizer: Any = None, opt_param_scheduler: Any = None
) -> Progress:
    """`ckpt_dir` is one iteration's folder or a save root, and must hold a checkpoint."""
    this, options = job.current(), versions.options()
    this.settle()
    this.deferred_load = None
    if (found := find_together(this.team, locate(ckpt_dir), options.ckpt_step, STEP_FLAG)) is None:
        raise Mismatch(
            f"{locate(ckpt_dir)} holds no checkpoint. Correct ckpt_load_path, or remove it to start a new run."
        )
    if this.finetune_is_implied:  # that was meant for the pretrained checkpoint, not for this one
        versions.get_args().finetune, options = False, dataclasses.replace(options, finetune=False)
    return _load(this, found, options, {"restore_training_state": True}, models, optimizer, opt_param_scheduler)


def _load(
    this: job.Job, found: Found, options: Options, call: dict[str, Any], model: Any, optimizer: Any, scheduler: Any
) -> Progress:
    opened = open_together(this.team, found, options.ckpt_step, STEP_FLAG)
    return resume(
        this, opened, options, call, model if isinstance(model, list | tuple) else [model], optimizer, scheduler
    )


def _choose(this: job.Job, options: Options, call: dict[str, Any], *, quiet: bool) -> tuple[Found | None, Options]:
    def find(path: str | None, step: int | None = None) -> Found | None:
        return find_together(this.team, locate(path), step, STEP_FLAG) if path else None

    if quiet:  # ckpt_load_path is resumed, and --ckpt-step is meant for that
        options = dataclasses.replace(options, ckpt_step=None)
    found = find(options.load, options.ckpt_step) if not options.pretrained_checkpoint or find(options.load) else None
    found = or_non_persistent(found, options, find)
    if found is None and options.pretrained_checkpoint:
        if (found := find(options.pretrained_checkpoint, options.ckpt_step)) is None:
            raise Mismatch(
                f"No checkpoint in --load, nor in --pretrained-checkpoint {locate(options.pretrained_checkpoint)}."
            )
        if not this.team.rank:
            log.info("There is no checkpoint in --load: fine-tuning from %s.", found.location)
        this.finetune_is_implied = not options.finetune
        versions.note_finetune(call)
        return found, dataclasses.replace(options, finetune=True)
    if found is None and not quiet:
        where = locate(options.load) if options.load else "--load"
        if options.exit_on_missing_checkpoint:
            log.error("%s holds no checkpoint, and --exit-on-missing-checkpoint is set.", where)
            sys.exit(versions.missing_checkpoint_status())
        if not this.team.rank:
            log.warning("%s holds no checkpoint: starting a new run from random weights.", where)
    if options.finetune:
        versions.note_finetune(call)
    return found, options


def _yaml_path(args: Any) -> str | None:
    import yaml

    with open(args.layerzero_config, encoding="utf-8") as file:
        path: str | None = (yaml.safe_load(file) or {}).get("ckpt_load_path")
    return path
