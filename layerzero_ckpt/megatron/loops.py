"""What the loops of MindSpeed-LLM and MindSpeed-MM lack of Megatron's: local saves, and an end to each save."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from layerzero_ckpt.megatron import versions
from layerzero_ckpt.megatron.job import current_job
from layerzero_ckpt.megatron.save import settle

_LOOPS = ("mindspeed_llm.training.training", "mindspeed_mm.training")


def complete_loops(flags: versions.CheckpointFlags) -> None:
    """Wrap the step and the loop of each of those programs that is imported. A second call changes nothing."""
    if not flags.save:
        return
    has_local_saves = flags.local_folder and getattr(versions.get_args(), "non_persistent_save_interval", None)
    for name in _LOOPS:
        loop: Any = sys.modules.get(name)
        if loop is None:
            continue
        if has_local_saves and not hasattr(loop.train_step, "makes_local_saves"):
            loop.train_step = _with_local_saves(loop, loop.train_step)
        if hasattr(loop.train, "ends_saves"):
            continue
        if not hasattr(loop, "maybe_finalize_async_save"):
            loop.train_step = _with_polling(loop.train_step)
        _replace_train(name.partition(".")[0], loop.train)


def _with_polling(train_step: Callable[..., Any]) -> Callable[..., Any]:
    """Raise a background save's error at the next step, and not a whole interval later."""

    @functools.wraps(train_step)
    def step(*arguments: Any, **named: Any) -> Any:
        current_job().finish_save_if_done()
        return train_step(*arguments, **named)

    return step


def _replace_train(package: str, train: Callable[..., Any]) -> None:
    """Make the loop wait for its last background save. The trainers for fine-tuning have imported it by name."""

    @functools.wraps(train)
    def train_and_settle(*arguments: Any, **named: Any) -> Any:
        job = current_job()
        job.has_left_loop = False
        try:
            result = train(*arguments, **named)
        except SystemExit:  # as for --exit-interval
            settle(job)
            raise
        job.has_left_loop = True
        settle(job)
        return result

    vars(train_and_settle)["ends_saves"] = True
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == package and vars(module).get("train") is train:
            vars(module)["train"] = train_and_settle


def _with_local_saves(loop: Any, train_step: Callable[..., Any]) -> Callable[..., Any]:
    """Begin each step with the local save that is due: these loops ignore --non-persistent-save-interval."""
    first_step: list[tuple[int, int, float]] = []  # the iteration, the samples and the FLOP count before the first step

    @functools.wraps(train_step)
    def step(forward: object, data: object, model: object, optimizer: object, scheduler: object, *rest: Any) -> Any:
        args = versions.get_args()
        iteration = args.curr_iteration  # the number of steps taken
        if not first_step:
            first_step.append((iteration, args.consumed_train_samples, args.num_floating_point_operations_so_far))
        start, samples, flops = first_step[0]
        is_saved = iteration in (start, current_job().last_saved_iteration)
        if iteration % args.non_persistent_save_interval == 0 and not is_saved:
            flops += loop.num_floating_point_operations(args, args.consumed_train_samples - samples)
            loop.save_checkpoint_and_time(iteration, model, optimizer, scheduler, flops, None, non_persistent_ckpt=True)
        return train_step(forward, data, model, optimizer, scheduler, *rest)

    vars(step)["makes_local_saves"] = True
    return step
