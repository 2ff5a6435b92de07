"""Restoring a Megatron job from an open checkpoint, as its flags ask."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..adapters.slots import Live
from ..engine import matching
from ..engine.finding import Opened, advising, find_together, open_together
from ..engine.loading import Load, OptimizerState, same_layout
from ..engine.matching import Rules
from ..engine.team import Team
from ..errors import Mismatch, Unsupported, log
from ..formats.discovery import Found
from ..formats.megatron.names import real_vocabulary, spellings
from ..formats.ranked import RankedCheckpoint
from ..storage.locations import locate
from ..storage.tracker import RELEASE
from . import training_state, versions
from .flags import STEP_FLAG
from .job import Job
from .versions import Options

# The scheduler sets lr and weight decay. These are what else Megatron's own load takes from a saved group.
_GROUP_OPTIONS = ("betas", "eps", "momentum")
_KEYS = (
    "args",
    "opt_param_scheduler",
    "grad_scaler",
    "rng_state",
    "rerun_state",
    "num_floating_point_operations_so_far",
)


def _spellings(name: str) -> list[str]:
    """MindSpeed-MM's video models save and load their `predictor` alone."""
    bare = name.removeprefix("predictor.")
    return [*spellings(name), *([bare, *spellings(bare)] if bare != name else ())]


def resume(
    job: Job,
    opened: Opened,
    options: Options,
    call: Mapping[str, Any],
    chunks: Sequence[Any],
    optimizer: Any,
    scheduler: Any,
) -> tuple[int, float]:
    team, (checkpoint, found), args = job.team, opened, versions.get_args()
    fresh = options.finetune or found.tag == RELEASE or checkpoint.iteration is None
    training = versions.restores_training_state(call)
    full = training and options.load_optim and not fresh
    ranked = isinstance(checkpoint, RankedCheckpoint)
    own_rank = team.rank if same_layout(checkpoint, job.layout()) else None

    def check(saved: dict[str, Any]) -> dict[str, Any]:
        absent = {}
        if full and (optimizer is not None and not checkpoint.has_optimizer):
            absent["optimizer state"] = "--no-load-optim"
        elif full and scheduler is not None and "opt_param_scheduler" not in saved:
            absent["scheduler state"] = "--no-load-optim"
        if options.load_rng and not fresh and ranked and "rng_state" not in saved:
            absent["RNG state"] = "--no-load-rng"
        if absent:
            raise Mismatch(
                f"{checkpoint.location} has no {' and no '.join(absent)}. {checkpoint.unavailable or ''}".rstrip()
                + f" Pass {' '.join(absent.values())} to go on without, or --finetune to take only the weights."
            )
        if full and scheduler is not None:
            training_state.check_scheduler(scheduler, saved["opt_param_scheduler"])
        if changed := _changed_arguments(saved.get("args"), args):
            if not fresh:
                raise Mismatch(
                    f"{checkpoint.location} was trained with {changed}. Nothing was changed. Correct the flag, or pass "
                    "--finetune to take the weights all the same."
                )
            if not team.rank:
                log.warning("%s was trained with %s.", checkpoint.location, changed)
        return saved

    with advising(team, found, STEP_FLAG):
        if own_rank is None:
            saved = team.first(lambda: check(checkpoint.values(*_KEYS)))
        else:
            saved = team.each(lambda: check(checkpoint.values(*_KEYS, rank=own_rank)))
    excused = ["*"] if call.get("strict") is False else getattr(args, "layerzero_allow_missing", [])
    rules = Rules(STEP_FLAG, "--no-load-optim", "--layerzero-allow-missing GLOB", excused, _spellings)
    rules.group_options, rules.strict_extra_state = _GROUP_OPTIONS, False
    if getattr(scheduler, "use_checkpoint_opt_param_scheduler", False):
        rules.group_options = (*_GROUP_OPTIONS, "max_lr", "min_lr")
    rules.vocabulary = _rows_in_use(saved.get("args"))

    job.place(chunks)
    live = team.each(lambda: job.describe(chunks, optimizer, loading=True))
    wanted: OptimizerState = "all" if full else "ema" if training and not fresh else "none"
    sources = [opened, *_bases(team, opened, options, live, rules)]
    Load(team, sources, rules, live, optimizer, wanted, own_rank=own_rank).run()

    iteration = 0 if fresh else checkpoint.iteration or 0
    flops = saved.get("num_floating_point_operations_so_far") or 0
    counters = {} if fresh else {name: getattr(saved.get("args"), name, 0) or 0 for name in versions.COUNTERS}
    if training and options.override_ckpt_iteration is not None:
        iteration = options.override_ckpt_iteration
        counters.update(consumed_train_samples=iteration * args.global_batch_size, skipped_train_samples=0)

    def restore() -> None:
        if training:
            versions.set_progress(iteration, flops, counters)
        if full:
            _restore_optimizer_parts(saved, optimizer, scheduler, quiet=bool(team.rank))
        if training and not fresh and own_rank is not None and saved.get("rerun_state"):
            training_state.restore_rerun(saved["rerun_state"])
        if options.load_rng and not fresh:
            exact = own_rank is not None and "rng_state" in saved
            if exact and (streams := training_state.own_streams(saved["rng_state"])):
                training_state.restore_streams(streams)
                job.resumed_streams = versions.progress().consumed_train_samples, streams
                return
            training_state.derive_streams(iteration)
            if not team.rank:
                log.warning(
                    "%s was saved on another layout, kind of device or format, so its RNG streams and per-rank state "
                    "cannot be restored. Each rank gets new streams, which follow from the seed and the iteration.",
                    checkpoint.location,
                )

    team.each(restore)
    if found.root and not fresh:
        job.resumed[str(found.root)] = checkpoint.identity
    if versions.notify("get_checkpoint_version") is None:
        versions.notify("set_checkpoint_version", 3.0)
    versions.notify("set_loaded_iteration", checkpoint.iteration or 0)
    if iteration:
        versions.notify("ft_integration.on_checkpoint_loaded", is_local_chkpt=False)
    return iteration, flops


def _changed_arguments(saved: Any, args: Any) -> str:
    """Those that Megatron holds fixed, and that no name or shape would show."""
    names = ("num_attention_heads", *(["tokenizer_type"] if getattr(args, "vocab_file", None) else ()))
    values = ((name, getattr(saved, name, None), getattr(args, name, None)) for name in names)
    return ", and ".join(
        f"--{name.replace('_', '-')} {then}, not {now}" for name, then, now in values if then and now and then != now
    )


def _bases(team: Team, main: Opened, options: Options, live: Live, rules: Rules) -> Iterator[Opened]:
    """LayerZero's frozen `ignored_modules` are not saved. They come from where the run's first start took them."""
    if team.everyone(all(matching.find(slot, [main.checkpoint], rules) for slot in live.slots if slot.ignored)):
        return
    for path in filter(None, (options.load, options.pretrained_checkpoint)):
        try:
            found = find_together(team, locate(path), None, STEP_FLAG, warn=False)
            if found and not _same_run(found, main.found):
                yield open_together(team, found, None, STEP_FLAG)
        except (Unsupported, Mismatch) as error:  # the load then names those that stay as they are
            if not team.rank:
                log.warning("The ignored parameters cannot be taken from %s: %s", locate(path), error)


def _same_run(one: Found, other: Found) -> bool:
    return str(one.root or one.location) in (str(other.location), str(other.location.parent))


def _rows_in_use(saved_args: Any) -> int | None:
    """Without the saved tokenizer's size, this job's stands in for it."""
    found: int | None = real_vocabulary(saved_args) if saved_args else None
    return found or versions.args_to_save().get("layerzero_vocab_size")


def _restore_optimizer_parts(saved: dict[str, Any], optimizer: Any, scheduler: Any, *, quiet: bool) -> None:
    for scaler in training_state.scalers(optimizer):
        if saved.get("grad_scaler"):
            training_state.restore_scaler(scaler, saved["grad_scaler"])
        elif scaler.state_dict() and not quiet:
            log.warning("The checkpoint was not trained with a dynamic loss scale, so the scale starts afresh.")
    if scheduler is not None:
        training_state.restore_scheduler(scheduler, saved["opt_param_scheduler"])
