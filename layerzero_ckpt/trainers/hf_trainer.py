"""transformers' `Trainer`: each `checkpoint-N` gets our save in place of its weights, optimizer and RNG files.

The Trainer still writes `trainer_state.json`, keeps track of the best checkpoint, and deletes the old ones.
"""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
import wrapt

import layerzero_ckpt
from layerzero_ckpt import PendingSave, PerRank
from layerzero_ckpt.errors import CorruptCheckpoint
from layerzero_ckpt.formats.hf.by_class import installed_config, vocabulary_of
from layerzero_ckpt.formats.trainer_names import (
    OURS_FOR_TRAINER,
    TRAINER_ARGUMENTS,
    TRAINER_PREFIX,
    TRAINER_STATE,
)
from layerzero_ckpt.trainers import hf_trainer_folders as folders
from layerzero_ckpt.trainers import overriding
from layerzero_ckpt.trainers.involvement import involvement, warn
from layerzero_ckpt.trainers.pretrained import may_have_new_weights
from layerzero_ckpt.trainers.rng import RngStates
from layerzero_ckpt.trainers.settings import Settings, naming_variables

_STOCK_WRITERS = ("save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")


def patch(module: ModuleType) -> None:
    """Patch the Trainer, whose module has just been imported."""
    wrapt.wrap_function_wrapper(module.Trainer, "train", _train)
    wrapt.wrap_function_wrapper(module.Trainer, "save_model", _save_model)
    wrapt.wrap_function_wrapper(module.Trainer, "_save_checkpoint", _save_checkpoint)
    wrapt.wrap_function_wrapper(module.Trainer, "_load_from_checkpoint", _load_from_checkpoint)
    wrapt.wrap_function_wrapper(module.Trainer, "_load_best_model", _load_best_model)
    import transformers.trainer_utils

    for owner in (module, transformers.trainer_utils):
        vars(owner)["get_last_checkpoint"] = folders.last_checkpoint


def _train(original: Callable[..., Any], trainer: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    source = arguments[0] if arguments else named.get("resume_from_checkpoint")
    if trainer.is_deepspeed_enabled:
        involvement.stand_aside("DeepSpeed makes them")
        return original(*arguments, **named)
    if source is True:
        source = folders.last_checkpoint(trainer.args.output_dir)
    reason = _reason_for_own_saves(trainer)
    job = _Job(trainer, source, saves_itself=reason is not None)
    if source:
        if trainer.args.should_save:
            folders.put_state_back(Path(source))
        trainer.accelerator.wait_for_everyone()
    if reason:  # it may still resume from a save of ours
        involvement.stand_aside(reason)
    else:
        involvement.confirm("the save and the load of transformers' Trainer")
        if trainer.args.save_strategy != "no" and not _may_overwrite(trainer):
            folders.require_own_folder(Path(trainer.args.output_dir), source)
    with overriding(trainer, layerzero_job=job, **job.methods()):
        result = original(*arguments, **named)
    job.finish_save()
    return result


def _reason_for_own_saves(trainer: Any) -> str | None:
    """Say why a Trainer must write its checkpoints itself, if it must."""
    if trainer.args.push_to_hub:
        return "push_to_hub uploads them"
    name = "_save_optimizer_and_scheduler"
    if _has_own(trainer, name):
        return f"{type(trainer).__name__} has its own {name}, which may save more than we know of"
    if _is_quantised(trainer.model):
        return "the model has quantised weights"
    if trainer.args.save_strategy != "no" and not trainer.args.save_on_each_node and not _shares_output(trainer):
        return "the nodes do not share output_dir, and without save_on_each_node the first is to have all"
    return None


def _has_own(trainer: Any, name: str) -> bool:
    """Tell whether a subclass overrides one of the Trainer's methods."""
    return sum(name in vars(kind) for kind in type(trainer).__mro__) > 1


def _is_quantised(model: torch.nn.Module) -> bool:
    packages = {type(weight).__module__.partition(".")[0] for weight in model.parameters()}
    return bool(getattr(model, "is_quantized", False)) or not packages.isdisjoint({"bitsandbytes", "torchao"})


def _shares_output(trainer: Any) -> bool:
    """Tell whether every rank sees what the first one puts into `output_dir`."""
    if trainer.args.world_size == 1:
        return True
    output = Path(trainer.args.output_dir)
    output.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        names = [""]
        if trainer.args.process_index == 0:
            names = [Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=output))).name]
        dist.broadcast_object_list(names)
        is_seen = [False] * trainer.args.world_size
        dist.all_gather_object(is_seen, (output / names[0]).exists())
    return all(is_seen)


def _may_overwrite(trainer: Any) -> bool:
    return Settings.from_environment().overwrite or getattr(trainer.args, "overwrite_output_dir", False)


def _save_model(original: Callable[..., None], trainer: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
    """Write the model for `from_pretrained` also under FSDP's sharded state dict, where the Trainer writes nothing."""
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    is_internal = arguments[1] if len(arguments) > 1 else named.get("_internal_call")
    if not trainer.is_fsdp_enabled or is_internal or plugin is None:
        return original(*arguments, **named)
    from torch.distributed.fsdp import StateDictType

    with overriding(plugin, state_dict_type=StateDictType.FULL_STATE_DICT):
        return original(*arguments, **named)


def _save_checkpoint(
    original: Callable[..., None], trainer: Any, arguments: tuple[Any, ...], named: dict[str, Any]
) -> None:
    """Save where the Trainer's own method is called, so that a subclass can still add to a save, or replace it."""
    job = getattr(trainer, "layerzero_job", None)
    if job is None:
        return original(*arguments, **named)
    trial = arguments[1] if len(arguments) > 1 else named["trial"]
    job.save(functools.partial(original, *arguments, **named), trial)


def _load_best_model(
    original: Callable[..., None], trainer: Any, arguments: tuple[Any, ...], named: dict[str, Any]
) -> None:
    folder = trainer.state.best_model_checkpoint
    if folder and folders.is_ours(folder):
        _load_weights(trainer, folder)
    else:
        original(*arguments, **named)


def _load_from_checkpoint(
    original: Callable[..., None], trainer: Any, arguments: tuple[Any, ...], named: dict[str, Any]
) -> None:
    folder = arguments[0] if arguments else named["resume_from_checkpoint"]
    job = getattr(trainer, "layerzero_job", None)
    if not folders.is_ours(folder):
        original(*arguments, **named)
    elif job is None or not job.is_resuming:  # otherwise the weights come with the optimizer
        _load_weights(trainer, folder)


class _Job:
    """The saves and the resume of one call of `train`.

    Attributes:
        is_resuming: Whether the optimizer is yet to be loaded.
    """

    def __init__(self, trainer: Any, source: str | None, *, saves_itself: bool) -> None:
        self.is_resuming = bool(source)
        self._trainer = trainer
        self._saves_itself = saves_itself
        self._stock_start = (Path(source).resolve(), folders.stock_step(Path(source))) if source else None
        self._takes_only_model = getattr(trainer.args, "resume_only_model", False)  # an option of ms-swift
        self._stock = {name: getattr(trainer, name) for name in self.methods()}
        self._settings = Settings.from_environment()
        self._rng = RngStates()
        self._pending: tuple[PendingSave, Path] | None = None
        if source and (Path(source) / OURS_FOR_TRAINER).exists() and not folders.is_ours(source):
            raise CorruptCheckpoint(f"The save of {source} did not finish.", remedy="Pass resume_from_checkpoint=True.")

    def methods(self) -> dict[str, Callable[..., Any]]:
        """Return what stands in for the Trainer's methods."""
        return {
            "_load_optimizer_and_scheduler": self._resume,
            "_load_rng_state": self._load_rng_state,
            "_load_best_model": self._load_best_model,
            "_get_output_dir": self._get_output_dir,
        }

    def finish_save(self) -> None:
        """Wait for a background save, and only then let the Trainer delete old checkpoints."""
        if self._pending:
            save, folder = self._pending
            self._pending = None
            save.result()
            self._clear_after(folder)

    def save(self, stock_save: Callable[[], None], trial: Any) -> None:
        """Make the checkpoint of this step. `stock_save` is the Trainer's own method."""
        trainer = self._trainer
        folder = Path(self._get_output_dir(trial), f"{TRAINER_PREFIX}{trainer.state.global_step}")
        if self._saves_itself:
            if trainer.args.should_save:
                folders.remove_our_save(folder)
            trainer.accelerator.wait_for_everyone()
            stock_save()
        elif self._stock_start != (folder.resolve(), trainer.state.global_step):  # or it has nothing new
            self._save(folder, stock_save)

    def _get_output_dir(self, trial: Any) -> Any:
        """Finish a save first: at the end of a run, the Trainer asks for this folder to delete checkpoints in it."""
        self.finish_save()
        return self._stock["_get_output_dir"](trial)

    def _save(self, folder: Path, stock_save: Callable[[], None]) -> None:
        trainer = self._trainer
        args = trainer.args
        step = trainer.state.global_step
        # A subclass's own method still runs, since it may write more than our save holds.
        skipped = [name for name in _STOCK_WRITERS if not _has_own(trainer, name)]
        if _has_own(trainer, "_save") and "save_model" in skipped:
            skipped.remove("save_model")
        self._begin(folder)
        with overriding(trainer, **dict.fromkeys(skipped, _pass)), overriding(args, save_total_limit=None):
            stock_save()
        if args.should_save:
            with open(folder / TRAINER_STATE) as file:
                os.fsync(file.fileno())

        state = {"model": trainer.model, "global_batch": None}
        if not args.save_only_model:
            state = {**self._run_state(), "global_batch": self._global_batch()}
        options = {"overwrite": True, "iteration": step, "only_trainable": _has_base(trainer.model)}
        in_background = self._settings.async_save or self._settings.overlap
        if in_background and not trainer.control.should_training_stop:
            save = layerzero_ckpt.save_async(state, folder, overlap=self._settings.overlap, **options)
            self._pending = (save, folder)
        else:
            layerzero_ckpt.save(state, folder, **options)
            self._clear_after(folder)

    def _begin(self, folder: Path) -> None:
        """Make a checkpoint's folder, with the small files that the Trainer keeps beside a model."""
        trainer = self._trainer
        if trainer.args.should_save:
            folders.begin(folder)
            torch.save(trainer.args, folder / TRAINER_ARGUMENTS)
            if trainer.processing_class is not None:
                trainer.processing_class.save_pretrained(folder)
        trainer.accelerator.wait_for_everyone()

    def _clear_after(self, folder: Path) -> None:
        """Delete what the finished save in this folder has replaced, and the checkpoints beyond the limit."""
        import transformers.trainer_utils

        trainer = self._trainer
        if not trainer.args.should_save:
            return
        folders.remove_replaced_state(folder)
        if trainer.args.save_total_limit:
            folders.remove_cut_off_saves(folder.parent, trainer.state.global_step)
        if hasattr(trainer, "_rotate_checkpoints"):  # before transformers 5.2
            trainer._rotate_checkpoints(use_mtime=False, output_dir=str(folder.parent))
        else:
            limit = trainer.args.save_total_limit
            best = trainer.state.best_model_checkpoint
            transformers.trainer_utils.rotate_checkpoints(str(folder.parent), limit, best, use_mtime=True)

    def _resume(self, folder: str | None) -> None:
        self.is_resuming = False
        if folder is None or not folders.is_ours(folder):
            self._stock["_load_optimizer_and_scheduler"](folder)
        elif self._takes_only_model:
            _load_weights(self._trainer, folder)
        else:
            self._below_subclasses("_load_optimizer_and_scheduler", lambda: self._load_run_state(folder), folder)

    def _load_run_state(self, folder: str) -> None:
        saved: dict[str, Any] = {"global_batch": None}
        _load(saved, folder)
        if saved["global_batch"] is None:
            warn(f"{folder} was saved with save_only_model, so the optimizer and the scheduler start afresh.")
            _load_weights(self._trainer, folder)
            return
        _load(self._run_state(), folder)
        if saved["global_batch"] != self._global_batch() and not self._trainer.args.ignore_data_skip:
            warn(
                f"The global batch size was {saved['global_batch']}, and is now {self._global_batch()}. The Trainer "
                "finds its place in the data by the step, so it repeats or skips samples."
            )

    def _load_rng_state(self, folder: str | None) -> None:
        if folder is not None and folders.is_ours(folder) and not self._takes_only_model:
            step = self._trainer.state.global_step
            self._below_subclasses("_load_rng_state", lambda: self._rng.restore(folder, step), folder)
        else:
            self._stock["_load_rng_state"](folder)

    def _load_best_model(self) -> None:
        self.finish_save()
        folder = self._trainer.state.best_model_checkpoint
        if folders.is_ours(folder):
            self._below_subclasses("_load_best_model", lambda: _load_weights(self._trainer, folder))
        else:
            self._stock["_load_best_model"]()

    def _below_subclasses(self, name: str, load: Callable[[], None], *arguments: object) -> None:
        """Load where a subclass's method calls the Trainer's own, or after it if it does not."""
        *_, base = (kind for kind in type(self._trainer).__mro__ if name in vars(kind))
        stock = vars(base)[name]
        pending = [load]
        setattr(base, name, lambda *_, **__: pending and pending.pop()())
        try:
            getattr(type(self._trainer), name)(self._trainer, *arguments)
        finally:
            setattr(base, name, stock)
        if pending:
            load()

    def _run_state(self) -> dict[str, Any]:
        trainer = self._trainer
        state = {
            "model": trainer.model,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "rng": PerRank(self._rng),
        }
        if getattr(trainer.accelerator, "scaler", None) is not None:
            state["scaler"] = trainer.accelerator.scaler
        return state

    def _global_batch(self) -> int:
        args = self._trainer.args
        return int(args.train_batch_size * args.gradient_accumulation_steps * args.world_size)


def _load(state: dict[str, Any], folder: str) -> None:
    with naming_variables():
        layerzero_ckpt.load(state, folder, **Settings.from_environment().for_loads())


def _load_weights(trainer: Any, folder: str) -> None:
    _load({"model": trainer.model}, folder)


def _has_base(model: Any) -> bool:
    """Tell whether a model has peft's adapters on a pretrained model, whose folder has all its frozen weights."""
    if not getattr(model, "peft_config", None) or not getattr(model, "name_or_path", None):
        return False
    return vocabulary_of(installed_config(model.name_or_path)) is not None and not may_have_new_weights(model)


def _pass(*_: object, **__: object) -> None:
    pass
