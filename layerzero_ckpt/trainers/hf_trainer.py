"""transformers' `Trainer`: each `checkpoint-N` gets our save in place of its weights, optimizer and RNG files.

The Trainer still writes `trainer_state.json`, keeps track of the best checkpoint, and deletes the old ones.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import wrapt

import layerzero_ckpt
from layerzero_ckpt import PendingSave, PerRank
from layerzero_ckpt.errors import CorruptCheckpoint, RootInUse
from layerzero_ckpt.formats.hf.by_class import installed_config, vocabulary_of
from layerzero_ckpt.formats.native import manifest
from layerzero_ckpt.formats.trainer_names import (
    OURS_FOR_TRAINER,
    TRAINER_ARGUMENTS,
    TRAINER_PREFIX,
    TRAINER_STATE,
    step_of,
)
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.trainers import overriding
from layerzero_ckpt.trainers.involvement import involvement, warn
from layerzero_ckpt.trainers.pretrained import may_have_new_weights
from layerzero_ckpt.trainers.rng import RngStates
from layerzero_ckpt.trainers.settings import Settings, naming_variables


def patch(module: ModuleType) -> None:
    """Patch the Trainer, whose module has just been imported."""
    wrapt.wrap_function_wrapper(module.Trainer, "train", _train)
    wrapt.wrap_function_wrapper(module.Trainer, "save_model", _save_model)
    wrapt.wrap_function_wrapper(module.Trainer, "_load_from_checkpoint", _load_from_checkpoint)
    import transformers.trainer_utils

    for owner in (module, transformers.trainer_utils):
        vars(owner)["get_last_checkpoint"] = _last_checkpoint


def _train(original: Callable[..., Any], trainer: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    source = arguments[0] if arguments else named.get("resume_from_checkpoint")
    if trainer.is_deepspeed_enabled:
        involvement.stand_aside("DeepSpeed makes them")
        return original(*arguments, **named)
    if source is True:
        source = _last_checkpoint(trainer.args.output_dir)
    job = _Job(trainer, source)
    if source:
        _put_state_back(trainer, Path(source))
    methods = job.methods()
    reason = _reason_for_own_saves(trainer)
    if reason:  # it may still resume from a save of ours
        involvement.stand_aside(reason)
        methods["_save_checkpoint"] = job.let_trainer_save
    else:
        involvement.confirm("the save and the load of transformers' Trainer")
        if trainer.args.save_strategy != "no" and not getattr(trainer.args, "overwrite_output_dir", False):
            _require_own_folder(Path(trainer.args.output_dir), source)
    with overriding(trainer, **methods):
        result = original(*arguments, **named)
    job.finish_save()
    return result


def _reason_for_own_saves(trainer: Any) -> str | None:
    """Say why a Trainer must write its checkpoints itself, if it must."""
    if trainer.args.push_to_hub:
        return "push_to_hub uploads them"
    name = "_save_optimizer_and_scheduler"
    owners = [kind.__name__ for kind in type(trainer).__mro__ if name in vars(kind)]
    if len(owners) > 1:
        return f"{owners[0]} has its own {name}, which may save more than we know of"
    return None


def _save_model(original: Callable[..., None], trainer: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
    """Write the model for `from_pretrained` also under FSDP's sharded state dict, where the Trainer writes nothing."""
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if not trainer.is_fsdp_enabled or named.get("_internal_call") or plugin is None:
        return original(*arguments, **named)
    from torch.distributed.fsdp import StateDictType

    with overriding(plugin, state_dict_type=StateDictType.FULL_STATE_DICT):
        return original(*arguments, **named)


def _load_from_checkpoint(
    original: Callable[..., None], trainer: Any, arguments: tuple[Any, ...], named: dict[str, Any]
) -> None:
    folder = arguments[0] if arguments else named["resume_from_checkpoint"]
    if not _is_ours(folder):
        original(*arguments, **named)
    elif not trainer.is_in_train:  # otherwise the weights come with the optimizer
        _load({"model": trainer.model}, folder)


class _Job:
    """The saves and the resume of one call of `train`."""

    def __init__(self, trainer: Any, source: str | None) -> None:
        self._trainer = trainer
        self._stock = {name: getattr(trainer, name) for name in self.methods()}
        self._settings = Settings.from_environment()
        self._rng = RngStates()
        self._pending: tuple[PendingSave, Path] | None = None
        if source and (Path(source) / OURS_FOR_TRAINER).exists() and not _is_ours(source):
            raise CorruptCheckpoint(f"The save of {source} did not finish.", remedy="Pass resume_from_checkpoint=True.")

    def methods(self) -> dict[str, Callable[..., Any]]:
        """Return what stands in for the Trainer's methods."""
        return {
            "_save_checkpoint": self._save_checkpoint,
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

    def let_trainer_save(self, model: Any, trial: Any, *arguments: Any, **named: Any) -> None:
        """Have the Trainer write its own files. A save of ours in their folder would hide them, so remove that."""
        trainer = self._trainer
        folder = Path(self._get_output_dir(trial), f"{TRAINER_PREFIX}{trainer.state.global_step}")
        if trainer.args.should_save and ((folder / OURS_FOR_TRAINER).exists() or _is_ours(folder)):
            shutil.rmtree(folder)
        trainer.accelerator.wait_for_everyone()
        self._stock["_save_checkpoint"](model, trial, *arguments, **named)

    def _get_output_dir(self, trial: Any) -> Any:
        """Finish a save first: at the end of a run, the Trainer asks for this folder to delete checkpoints in it."""
        self.finish_save()
        return self._stock["_get_output_dir"](trial)

    def _save_checkpoint(self, model: Any, trial: Any, *arguments: Any, **named: Any) -> None:
        self.finish_save()
        trainer = self._trainer
        args = trainer.args
        step = trainer.state.global_step
        folder = Path(trainer._get_output_dir(trial=trial), f"{TRAINER_PREFIX}{step}")
        skipped = dict.fromkeys(
            ("save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state"), _pass
        )
        self._begin(folder)
        with overriding(trainer, **skipped), overriding(args, save_total_limit=None):
            self._stock["_save_checkpoint"](model, trial, *arguments, **named)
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
            if folder.exists() and not _is_ours(folder):  # it is half-written, or the user allows overwriting
                shutil.rmtree(folder)
            elif (folder / TRAINER_STATE).exists() and not _state_set_aside(folder).exists():
                (folder / TRAINER_STATE).rename(_state_set_aside(folder))
            folder.mkdir(parents=True, exist_ok=True)
            (folder / OURS_FOR_TRAINER).touch()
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
        for replaced in folder.glob(f".*.{TRAINER_STATE}"):
            replaced.unlink()
        if trainer.args.save_total_limit:
            _remove_cut_off_saves(folder.parent, trainer.state.global_step)
        if hasattr(trainer, "_rotate_checkpoints"):  # before transformers 5.2
            trainer._rotate_checkpoints(use_mtime=False, output_dir=str(folder.parent))
        else:
            limit = trainer.args.save_total_limit
            best = trainer.state.best_model_checkpoint
            transformers.trainer_utils.rotate_checkpoints(str(folder.parent), limit, best, use_mtime=True)

    def _resume(self, folder: str | None) -> None:
        if folder is None or not _is_ours(folder):
            self._stock["_load_optimizer_and_scheduler"](folder)
        else:
            self._below_subclasses("_load_optimizer_and_scheduler", lambda: self._load_run_state(folder), folder)

    def _load_run_state(self, folder: str) -> None:
        saved: dict[str, Any] = {"global_batch": None}
        _load(saved, folder)
        if saved["global_batch"] is None:
            warn(f"{folder} was saved with save_only_model, so the optimizer and the scheduler start afresh.")
            _load({"model": self._trainer.model}, folder)
            return
        _load(self._run_state(), folder)
        if saved["global_batch"] != self._global_batch() and not self._trainer.args.ignore_data_skip:
            warn(
                f"The global batch size was {saved['global_batch']}, and is now {self._global_batch()}. The Trainer "
                "finds its place in the data by the step, so it repeats or skips samples."
            )

    def _load_rng_state(self, folder: str | None) -> None:
        if folder is not None and _is_ours(folder):
            step = self._trainer.state.global_step
            self._below_subclasses("_load_rng_state", lambda: self._rng.restore(folder, step), folder)
        else:
            self._stock["_load_rng_state"](folder)

    def _load_best_model(self) -> None:
        self.finish_save()
        folder = self._trainer.state.best_model_checkpoint
        if _is_ours(folder):
            self._below_subclasses("_load_best_model", lambda: _load({"model": self._trainer.model}, folder))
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


def _has_base(model: Any) -> bool:
    """Tell whether a model has peft's adapters on a pretrained model, whose folder has all its frozen weights."""
    if not getattr(model, "peft_config", None) or not getattr(model, "name_or_path", None):
        return False
    return vocabulary_of(installed_config(model.name_or_path)) is not None and not may_have_new_weights(model)


def _is_ours(folder: str | Path) -> bool:
    is_marked = Path(folder, OURS_FOR_TRAINER).exists()  # a copy may lack hidden files
    return Path(folder, manifest.NAME).exists() and (is_marked or manifest.save_id_in(locate(folder)) is not None)


def _state_set_aside(folder: Path) -> Path:
    """Return where the `trainer_state.json` of a folder's present save waits while another save replaces both.

    If that one fails, the file still has the present save's id in its name, and a resume puts it back.
    """
    return folder / f".{manifest.save_id_in(locate(folder))}.{TRAINER_STATE}"


def _put_state_back(trainer: Any, folder: Path) -> None:
    if trainer.args.should_save and _state_set_aside(folder).exists():
        _state_set_aside(folder).replace(folder / TRAINER_STATE)
    trainer.accelerator.wait_for_everyone()


def _is_whole(folder: Path) -> bool:
    return (folder / (manifest.NAME if (folder / OURS_FOR_TRAINER).exists() else TRAINER_STATE)).exists()


def _whole_checkpoints(output: Path) -> dict[int, Path]:
    found = {}
    for folder in output.iterdir() if output.is_dir() else ():
        step = step_of(folder.name)
        if step is not None and folder.name.startswith(TRAINER_PREFIX) and _is_whole(folder):
            found[step] = folder
    return found


def _remove_cut_off_saves(output: Path, step: int) -> None:
    """Remove our unfinished saves of other steps. The Trainer's limit would keep one in place of a whole save."""
    for mark in list(output.glob(f"{TRAINER_PREFIX}*/{OURS_FOR_TRAINER}")):
        if step_of(mark.parent.name) not in (None, step) and not _is_whole(mark.parent):
            shutil.rmtree(mark.parent, ignore_errors=True)


def _last_checkpoint(output: str) -> str | None:
    """Return the newest checkpoint that is whole. The stock function also takes one whose save was cut off."""
    found = _whole_checkpoints(Path(output))
    return str(found[max(found)]) if found else None


def _require_own_folder(output: Path, source: str | None) -> None:
    """Stop a job, before it trains, whose saves would replace checkpoints that it does not continue."""
    found = _whole_checkpoints(output)
    resumed = [step for step, folder in found.items() if source and os.path.exists(source) and folder.samefile(source)]
    if found and not resumed:
        raise RootInUse(
            f"{output} holds {found[max(found)].name} of a run that this job does not continue. Nothing was changed.",
            remedy="To continue it, pass resume_from_checkpoint=True. For a new run, choose another output_dir.",
        )
    in_the_way = [folder.name for step, folder in found.items() if step > resumed[0] and not _is_ours(folder)]
    if in_the_way:
        raise RootInUse(
            f"{output} holds the later {in_the_way[0]}, which another writer made. Nothing was changed.",
            remedy="Resume from that one, move it away, or choose another output_dir.",
        )


def _pass(*_: object, **__: object) -> None:
    pass
