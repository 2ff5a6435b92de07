"""The training loops of MindSpeed-LLM and MindSpeed-MM ignore --non-persistent-save-interval, so we save for them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from layerzero_ckpt.megatron import versions
from layerzero_ckpt.megatron.job import current_job

_LOOPS = ("mindspeed_llm.training.training", "mindspeed_mm.training")


def add_to_programs_loops(flags: versions.CheckpointFlags) -> None:
    """After set-up: if the job has a local tier, let each step of those loops begin with the save that is due."""
    if not (flags.save and flags.local_folder and getattr(versions.get_args(), "non_persistent_save_interval", None)):
        return
    for name in _LOOPS:
        loop: Any = sys.modules.get(name)
        if loop is not None and not hasattr(loop.train_step, "makes_local_saves"):
            loop.train_step = _with_local_saves(loop, loop.train_step)


def _with_local_saves(loop: Any, train_step: Callable[..., Any]) -> Callable[..., Any]:
    first_step: list[tuple[int, int, float]] = []  # the iteration, the samples and the FLOP count before it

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
