"""verl's FSDP engines: our saves and loads behind their checkpoint manager.

verl imports this module in each of its processes if it is named in VERL_USE_EXTERNAL_MODULES.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import wrapt

import layerzero_ckpt
from layerzero_ckpt import PendingSave, PerRank, threads
from layerzero_ckpt.errors import UsageError
from layerzero_ckpt.formats import tracker
from layerzero_ckpt.formats.trainer_names import VERL_ACTOR
from layerzero_ckpt.trainers import overriding
from layerzero_ckpt.trainers import verl_steps as steps
from layerzero_ckpt.trainers.involvement import involvement, warn
from layerzero_ckpt.trainers.pretrained import may_have_new_weights
from layerzero_ckpt.trainers.rng import RngStates, seed_all_ranks_alike
from layerzero_ckpt.trainers.settings import Settings, naming_variables

_Value = TypeVar("_Value")


class _Role:
    """The saves and loads of one manager, which serves the actor or the critic."""

    def __init__(self, manager: Any) -> None:
        involvement.confirm("the save and the load of verl's FSDP engine")
        self._manager = manager
        self._group = dist.new_group()  # so that a critic's save does not wait for the actor's in the same process
        self._pending: PendingSave | None = None
        self._last_folder: Path | None = None  # that it has loaded or saved
        self._watcher: threading.Thread | None = None
        self._stop_watching = threading.Event()

    def save(
        self,
        original: Callable[..., None],
        local_path: str,
        hdfs_path: str | None = None,
        global_step: int = 0,
        max_ckpt_to_keep: int | None = None,
    ) -> None:
        """Save the contents that the config names. verl's own code still writes the folder `huggingface`."""
        manager = self._manager
        folder = Path(local_path).absolute()
        self._wait()
        state = self._state(manager.checkpoint_save_contents, RngStates())
        tracked = steps.tracked_step(steps.root_of(folder))
        last = self._last_folder
        steps.require_own_root(steps.root_of(folder), _as_on_rank_0(tracked), last)
        if manager.rank == 0:
            is_continued = last is not None and steps.root_of(last) == steps.root_of(folder)
            steps.make_way(folder, tracked, steps.step_of(last) if last and is_continued else None)
        options = {"overwrite": True, "iteration": global_step, "group": self._group}
        is_lora_only = "model" in state and manager.should_save_lora_only and manager._has_lora()
        options["only_trainable"] = is_lora_only and not may_have_new_weights(manager.model)

        is_async = bool(manager.checkpoint_config and manager.checkpoint_config.get("async_save", False))
        writes_tracker = is_async and folder.name == VERL_ACTOR
        if writes_tracker and manager.rank == 0:
            folder.parent.mkdir(parents=True, exist_ok=True)
            (folder.parent / steps.MARK).touch()
        if is_async and self._may_save_in_background(folder):
            self._pending = layerzero_ckpt.save_async(state, folder, **options)
        else:
            layerzero_ckpt.save(state, folder, **options)
        self._last_folder = folder

        left_to_verl = [each for each in manager.checkpoint_save_contents if each == "hf_model"]
        with overriding(manager, checkpoint_save_contents=left_to_verl):
            original(local_path, hdfs_path, global_step, None)
        if manager.rank == 0:
            self._prune(max_ckpt_to_keep, tracked)
        if writes_tracker and manager.rank == 0:
            watch = functools.partial(steps.track_once_whole, folder.parent, global_step, self._stop_watching)
            self._watcher = threads.start("layerzero-tracker", watch, daemon=True)

    def load(self, original: Callable[..., None], local_path: str, *_: object, **__: object) -> None:
        """Load the contents that the config names, from a save of ours or of verl's, on any number of ranks."""
        folder = Path(local_path).absolute()
        self._wait()
        rng = RngStates()
        contents = self._manager.checkpoint_load_contents
        if "optimizer" in contents and "model" not in contents:
            raise UsageError("load_contents has the optimizer without the model.", remedy="Add model to it.")
        stock_extra = sorted(folder.glob("extra_state_world_size_*_rank_0.pt"))
        state = self._state([each for each in contents if each != "extra" or not stock_extra], rng)
        lacks_base = stock_extra and self._manager._has_lora() and _has_only_adapters(folder)
        options = Settings.from_environment().for_loads(_frozen_names(self._manager.model) if lacks_base else ())
        with naming_variables():
            layerzero_ckpt.load(state, folder, group=self._group, **options)
        if "rng" in state:
            rng.restore(local_path, steps.step_of(folder))
        elif "extra" in contents:
            self._load_stock_extra(original, folder, stock_extra[0])
        self._last_folder = folder

    def _may_save_in_background(self, folder: Path) -> bool:
        """Tell whether the driver has allowed it. One that leaves no mark names the step as soon as we return."""
        mark = steps.step_folder_of(folder) / steps.DRIVER_MARK
        text = _as_on_rank_0(mark.read_text() if self._manager.rank == 0 and mark.exists() else None)
        if text is None:
            warn(
                f"The save of {folder} blocks in spite of async_save. Only the PPO drivers wait for a background save, "
                "and only if the actor has async_save and their process has VERL_USE_EXTERNAL_MODULES."
            )
        return text not in (None, steps.LAST_STEP)

    def _load_stock_extra(self, original: Callable[..., None], folder: Path, of_rank_0: Path) -> None:
        manager = self._manager
        if of_rank_0.name == f"extra_state_world_size_{manager.world_size}_rank_0.pt":
            with overriding(manager, checkpoint_load_contents=["extra"]):
                original(str(folder))
            return
        scheduler_state = torch.load(of_rank_0, weights_only=False)["lr_scheduler"]  # as verl itself reads it
        if scheduler_state is not None and manager.lr_scheduler is not None:
            manager.lr_scheduler.load_state_dict(scheduler_state)
        seed_all_ranks_alike(str(folder), steps.step_of(folder))

    def _state(self, contents: list[str], rng: RngStates) -> dict[str, Any]:
        manager = self._manager
        state: dict[str, Any] = {}
        if "model" in contents or "optimizer" in contents:  # the optimizer's state is stored by the weights' names
            state["model"] = manager.model
        if "optimizer" in contents:
            state["optimizer"] = manager.optimizer
        if "extra" in contents:
            state["rng"] = PerRank(rng)
            if manager.lr_scheduler is not None:
                state["lr_scheduler"] = manager.lr_scheduler
        return state

    def _wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()
        if self._watcher:  # it looks once more, and can then never put its step over a later one
            self._stop_watching.set()
            self._watcher.join()
            self._stop_watching.clear()

    def _prune(self, limit: int | None, tracked: int | None) -> None:
        """Delete this job's saves beyond the limit, but none from the one that the tracker names on."""
        saved = self._manager.previous_saved_paths
        while limit and 0 < limit < len(saved) and tracked is not None:
            step = steps.step_of(Path(saved[0]))
            if step is None or step >= tracked:
                return
            self._manager.remove_previous_save_local_path(saved.pop(0))


def _as_on_rank_0(value: _Value) -> _Value:
    values = [value]
    dist.broadcast_object_list(values)
    return values[0]


def _has_only_adapters(folder: Path) -> bool:
    return all("lora_" in name for name in layerzero_ckpt.open(folder).names())


def _frozen_names(model: torch.nn.Module) -> list[str]:
    return [name for name in model.state_dict() if "lora_" not in name]


def _role_of(manager: Any) -> _Role:
    if not hasattr(manager, "layerzero_role"):
        manager.layerzero_role = _Role(manager)
    role: _Role = manager.layerzero_role
    return role


def _patch_manager(module: ModuleType) -> None:
    def call(method: str, original: Callable[..., None], manager: Any, arguments: Any, named: Any) -> None:
        if (arguments[0] if arguments else named["local_path"]) is not None:
            getattr(_role_of(manager), method)(original, *arguments, **named)

    for method in ("save", "load"):
        wrapt.wrap_function_wrapper(
            module.FSDPCheckpointManager, f"{method}_checkpoint", functools.partial(call, method)
        )


def _patch_driver(class_name: str, module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module, f"{class_name}._load_checkpoint", _load_as_driver)
    wrapt.wrap_function_wrapper(module, f"{class_name}._save_checkpoint", _save_as_driver)


def _load_as_driver(original: Callable[..., Any], driver: Any, arguments: Any, named: Any) -> Any:
    """Stop a new run in an old run's folder before it trains, and not only at its first save."""
    result = original(*arguments, **named)
    config = driver.config
    is_served = config.actor_rollout_ref.actor.get("strategy", "").startswith("fsdp")
    will_save = config.trainer.save_freq > 0 and not config.trainer.get("val_only")
    mode = config.trainer.resume_mode
    if is_served and will_save and mode != "auto":
        root = Path(config.trainer.default_local_dir).resolve()
        source = Path(config.trainer.resume_from_path, VERL_ACTOR).absolute() if mode == "resume_path" else None
        steps.require_own_root(root, steps.tracked_step(root), source)
    return result


def _save_as_driver(original: Callable[..., None], driver: Any, arguments: Any, named: Any) -> None:
    """Mark the step that is being saved. Under `async_save`, the PPO drivers leave the tracker to us."""
    if not driver.config.actor_rollout_ref.actor.get("checkpoint", {}).get("async_save", False):
        return original(*arguments, **named)
    step = driver.global_steps
    is_last = step >= driver.total_training_steps  # Ray ends the workers with the run, so nothing may be left to them
    folder = Path(driver.config.trainer.default_local_dir, f"{tracker.STEP_PREFIX}{step}")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / steps.DRIVER_MARK).write_text(steps.LAST_STEP if is_last else "")
    original(*arguments, **named)
    (folder / steps.DRIVER_MARK).unlink()  # after a failure it stays, since the step is not whole
    if is_last and (folder / steps.MARK).exists() and steps.is_whole(folder):
        steps.track(folder, step)


wrapt.register_post_import_hook(functools.partial(_patch_driver, "PPOTrainer"), "verl.trainer.ppo.v1.trainer_base")
wrapt.register_post_import_hook(functools.partial(_patch_driver, "RayPPOTrainer"), "verl.trainer.ppo.ray_trainer")
wrapt.register_post_import_hook(_patch_manager, "verl.utils.checkpoint.fsdp_checkpoint_manager")
