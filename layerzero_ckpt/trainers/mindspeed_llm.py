"""MindSpeed-LLM's `train_fsdp2.py`: our saves and loads in place of those of its `CheckpointManager`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from layerzero_ckpt.trainers.fsdp2 import Fsdp2Job, TrainersWords
from layerzero_ckpt.trainers.involvement import involvement, warn
from layerzero_ckpt.trainers.settings import Settings

_WORDS = TrainersWords(resume="training.resume_from_checkpoint", no_optimizer="LAYERZERO_NO_LOAD_OPTIM=1")


def patch(module: ModuleType) -> None:
    """Patch the trainer, whose module has just been imported."""

    def train(original: Callable[..., Any], trainer: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        args = trainer.args
        source = arguments[0] if arguments else named.get("resume_from_checkpoint")
        if not args.output_dir and not source:
            return original(*arguments, **named)
        involvement.confirm("the save and the load of MindSpeed-LLM's FSDP2 trainer")
        root = os.path.join(args.output_dir, "checkpoints") if args.output_dir else str(source)
        with Fsdp2Job(root, "global_step_", args.save_steps, args.save_total_limit, _WORDS) as job:
            trainer.ckpt_manager = manager = _Manager(trainer, job)
            args.save_steps = job.interval
            if not source:
                manager.check_first_save(0)
            return original(*arguments, **named)

    wrapt.wrap_function_wrapper(module.Trainer, "train", train)
    # It would delete any folder by its age, also that of a save in flight. Our retention keeps the same limit.
    vars(module)["cleanup_old_checkpoints"] = lambda *_: None


class _Manager:
    """Stands in for the trainer's `CheckpointManager`, which still writes the final export."""

    def __init__(self, trainer: Any, job: Fsdp2Job) -> None:
        self._stock = trainer.ckpt_manager
        self._trainer = trainer
        self._job = job
        self._own_interval = trainer.args.save_steps
        parallel = trainer.parallel_args
        self._stock_misplaces_experts = parallel.ep_size > 1 and parallel.ep_fsdp_size > 1
        self._has_warned = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def check_first_save(self, start: int) -> None:
        """Stop a job that is going to save over another run."""
        args = self._trainer.args
        if args.output_dir and (args.save_steps > 0 or args.save_epochs):
            self._job.check_first_save(start)

    def save(self, path: str, state: dict[str, Any], global_steps: int, save_only_model: bool = False) -> None:
        """Save the model, and unless `save_only_model` the optimizer and the trainer's `extra_state`."""
        from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_optimizer_state_dict

        engine = state["model"]
        optimizer = None if save_only_model else state["optimizer"]
        # Not the trainer's own wrappers: they list the experts' chunks on a mesh that is not the true one.
        dcp_state: dict[str, object] = {"model": get_model_state_dict(engine)}
        if optimizer is not None:
            is_several = hasattr(optimizer, "optimizers_dict")
            dcp_state["optimizer"] = (
                optimizer.state_dict() if is_several else get_optimizer_state_dict(engine, optimizer)
            )
        elif self._stock_misplaces_experts:  # without an optimizer, it would not miss the extra_state
            dcp_state = {}
        if self._stock_misplaces_experts and not self._has_warned:
            self._has_warned = True
            warn(
                "With both ep_size and ep_fsdp_size above 1, the stock trainer would load the experts into each "
                "other's places. So these saves lack what it needs, and load only with the patches."
            )
        args = self._trainer.args
        steps_in_epoch = math.ceil(len(self._trainer.train_dataloader) / args.gradient_accumulation_steps)
        self._job.save(
            global_steps,
            engine.model,
            optimizer,
            None if save_only_model else state["extra_state"],
            dcp_state,
            batch_size=self._batch_size(),
            in_background=args.save_async,
            is_last=global_steps == args.max_steps or global_steps % steps_in_epoch == 0,
            with_extra_state_files=not self._stock_misplaces_experts,
        )

    def load(self, path: str, state: dict[str, Any]) -> None:
        """Load into `state`. A checkpoint without an optimizer starts a new run from its weights."""
        model = state["model"].model
        summary = self._job.find(path)
        if not summary.has_optimizer:
            self._job.load_weights(path, model)
            self.check_first_save(0)
            return
        scheduler = self._trainer.lr_scheduler
        optimizer = None if Settings.from_environment().no_load_optim else state["optimizer"]
        resumed = self._job.resume(path, summary, model, optimizer, scheduler, with_rng=True)
        if optimizer is None:
            _set_rates(scheduler, resumed.extra_state["lr_scheduler"])
        state["extra_state"] = resumed.extra_state
        if resumed.batch_size not in (None, self._batch_size()):
            warn(
                f"The global batch size was {resumed.batch_size}, and is now {self._batch_size()}. The trainer finds "
                "its place in the data by the step, so it repeats or skips samples."
            )
        self.check_first_save(resumed.extra_state["global_step"])

    def save_args(self, args: Any, output_path: str) -> None:
        """Write the training arguments as the user gave them."""
        args.save_steps = self._own_interval
        self._stock.save_args(args, output_path)

    def _batch_size(self) -> int:
        from mindspeed_llm.fsdp2.distributed.parallel_state import ParallelState

        args = self._trainer.args
        per_rank: int = args.per_device_train_batch_size * args.gradient_accumulation_steps
        return per_rank * int(ParallelState().get_group_size("dp_fsdp"))


def _set_rates(scheduler: Any, stored: dict[str, Any]) -> None:
    """Give a fresh optimizer the stored rates. Loading the scheduler's state would leave the first step its own."""
    if isinstance(scheduler, dict):
        for name, each in scheduler.items():
            _set_rates(each, stored[name])
        return
    for group, rate in zip(scheduler.optimizer.param_groups, stored["_last_lr"], strict=True):
        group["lr"] = rate
