"""verl's FSDP engines: our saves and loads behind their checkpoint manager.

verl imports this module in each of its processes if it is named in VERL_USE_EXTERNAL_MODULES.
"""

from __future__ import annotations

import functools
import os
import threading
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
import wrapt

import layerzero_ckpt
from layerzero_ckpt import PendingSave, PerRank, threads
from layerzero_ckpt.errors import UsageError
from layerzero_ckpt.formats import tracker
from layerzero_ckpt.formats.native import manifest
from layerzero_ckpt.formats.trainer_names import VERL_ACTOR, VERL_RANK_FILE
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.messages import log
from layerzero_ckpt.trainers import overriding
from layerzero_ckpt.trainers.involvement import involvement, warn
from layerzero_ckpt.trainers.pretrained import may_have_new_weights
from layerzero_ckpt.trainers.rng import RngStates, seed_all_ranks_alike
from layerzero_ckpt.trainers.settings import Settings, naming_variables

_ROLES = (VERL_ACTOR, "critic")
_DATA = "data.pt"  # the driver writes it when it has called the saves of all roles
_MARK = ".in_background"  # in a step's folder: the actor is to write the tracker, for files newer than this
_QUEUE = "transfer_queue"  # the driver of an asynchronous mode writes it after the data
_DRIVER_MARK = ".driver_is_saving"  # in a step's folder, while a driver that will not write the tracker saves it
_POLL_SECONDS = 0.05


class _Role:
    """The saves and loads of one manager, which serves the actor or the critic.

    Attributes:
        last_step: That of the run, if the engine has told it.
    """

    def __init__(self, manager: Any) -> None:
        involvement.confirm("the save and the load of verl's FSDP engine")
        self.last_step: int | None = None
        self._manager = manager
        self._group = dist.new_group()  # so that a critic's save does not wait for the actor's in the same process
        self._pending: PendingSave | None = None
        self._continued_root: Path | None = None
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
        tracked = _tracked_step(folder)
        is_ahead = tracked is None or tracked < global_step
        if is_ahead and manager.rank == 0:
            _remove_cut_off_stock_save(folder)
        overwrite = is_ahead or self._continued_root == _root_of(folder)
        options = {"overwrite": overwrite, "iteration": global_step, "group": self._group}
        is_lora_only = "model" in state and manager.should_save_lora_only and manager._has_lora()
        options["only_trainable"] = is_lora_only and not may_have_new_weights(manager.model)

        is_async = bool(manager.checkpoint_config and manager.checkpoint_config.get("async_save", False))
        writes_tracker = is_async and folder.name == VERL_ACTOR
        if writes_tracker and manager.rank == 0:
            folder.parent.mkdir(parents=True, exist_ok=True)
            (folder.parent / _MARK).touch()
        # Ray ends the workers with the run, so the last save must be durable on return.
        may_be_last = self.last_step is None or global_step >= self.last_step
        if is_async and self._driver_leaves_tracker(folder) and not may_be_last:
            self._pending = layerzero_ckpt.save_async(state, folder, **options)
        else:
            layerzero_ckpt.save(state, folder, **options)

        left_to_verl = [each for each in manager.checkpoint_save_contents if each == "hf_model"]
        with overriding(manager, checkpoint_save_contents=left_to_verl):
            original(local_path, hdfs_path, global_step, None)
        if manager.rank == 0:
            self._prune(max_ckpt_to_keep, tracked)
        if writes_tracker and manager.rank == 0:
            watch = functools.partial(_track_once_whole, folder.parent, global_step, self._stop_watching)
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
        options = Settings.from_environment().for_loads()
        if stock_extra and self._manager._has_lora() and _has_only_adapters(folder):
            options["allow_missing"] += _frozen_names(self._manager.model)
        with naming_variables():
            layerzero_ckpt.load(state, folder, group=self._group, **options)
        if "rng" in state:
            rng.restore(local_path, _step_of(folder))
        elif "extra" in contents:
            self._load_stock_extra(original, folder, stock_extra[0])
        self._continued_root = _root_of(folder)

    def _driver_leaves_tracker(self, folder: Path) -> bool:
        """Tell whether a save may go on in the background. Any other driver names the step as soon as we return."""
        is_marked = _as_on_rank_0((_step_folder_of(folder) / _DRIVER_MARK).exists())
        if not is_marked:
            warn(
                f"The save of {folder} blocks in spite of async_save. Only the PPO drivers wait for a background save, "
                "and only if the actor has async_save and their process has VERL_USE_EXTERNAL_MODULES."
            )
        return is_marked

    def _load_stock_extra(self, original: Callable[..., None], folder: Path, of_rank_0: Path) -> None:
        manager = self._manager
        if of_rank_0.name == f"extra_state_world_size_{manager.world_size}_rank_0.pt":
            with overriding(manager, checkpoint_load_contents=["extra"]):
                original(str(folder))
            return
        scheduler_state = torch.load(of_rank_0, weights_only=False)["lr_scheduler"]  # as verl itself reads it
        if scheduler_state is not None and manager.lr_scheduler is not None:
            manager.lr_scheduler.load_state_dict(scheduler_state)
        seed_all_ranks_alike(str(folder), _step_of(folder))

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
        while limit and len(saved) > limit and tracked is not None:
            step = _step_of(Path(saved[0]))
            if step is None or step >= tracked:
                return
            self._manager.remove_previous_save_local_path(saved.pop(0))


def _step_folder_of(folder: Path) -> Path:
    """Return the `global_step_N` of a role's folder. verl's SFT trainer saves straight into that."""
    return folder.parent if folder.name in _ROLES else folder


def _root_of(folder: Path) -> Path:
    return _step_folder_of(folder).parent.resolve()


def _step_of(folder: Path) -> int | None:
    tag = tracker.tag_of(_step_folder_of(folder).name)
    return tag if isinstance(tag, int) else None


def _tracked_step(folder: Path) -> int | None:
    tag = tracker.read_tracker(locate(_root_of(folder)))
    return tag if isinstance(tag, int) else None


def _remove_cut_off_stock_save(folder: Path) -> None:
    """Remove verl's own rank files from a role's folder, if the driver never got to write its data for that step."""
    if any(_step_folder_of(folder).glob("data*.pt")):
        return
    for file in list(folder.glob("*.pt")):
        if VERL_RANK_FILE.fullmatch(file.name):
            file.unlink()


def _as_on_rank_0(flag: bool) -> bool:
    flags = [flag]
    dist.broadcast_object_list(flags)
    return flags[0]


def _has_only_adapters(folder: Path) -> bool:
    return all("lora_" in name for name in layerzero_ckpt.open(folder).names())


def _frozen_names(model: torch.nn.Module) -> list[str]:
    return [name for name in model.state_dict() if "lora_" not in name]


def _track_once_whole(step_folder: Path, step: int, stop: threading.Event) -> None:
    """Name a step in the tracker once all its roles and the driver's data are durable."""
    began = (step_folder / _MARK).stat().st_mtime_ns
    while not _is_whole(step_folder, began):
        if stop.wait(_POLL_SECONDS) and not _is_whole(step_folder, began):
            return
    for path in [step_folder / _DATA, *step_folder.glob(_QUEUE), *step_folder.glob(f"{_QUEUE}/**/*")]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    locate(step_folder).sync_folder()
    tracker.write_tracker(locate(step_folder.parent), step)
    log.info("%s is whole, and the tracker names it.", step_folder)


def _is_whole(step_folder: Path, began: int) -> bool:
    """Files from before `began` are an earlier run's."""

    def is_new(file: Path) -> bool:
        return file.exists() and file.stat().st_mtime_ns >= began

    if not is_new(step_folder / _DATA) or not zipfile.is_zipfile(step_folder / _DATA):
        return False
    if (step_folder / _DRIVER_MARK).exists():
        return False
    return all(is_new(step_folder / role / manifest.NAME) for role in _ROLES if (step_folder / role).exists())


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


def _patch_engine(module: ModuleType) -> None:
    def tell_last_step(original: Callable[..., None], engine: Any, arguments: Any, named: Any) -> None:
        _role_of(engine.checkpoint_manager).last_step = engine.optimizer_config.total_training_steps
        original(*arguments, **named)

    wrapt.wrap_function_wrapper(module.FSDPEngine, "save_checkpoint", tell_last_step)


def _patch_driver(class_name: str, module: ModuleType) -> None:
    """Have a driver mark the step that it is saving. Under `async_save`, these classes leave the tracker to us."""

    def mark_step(original: Callable[..., None], driver: Any, arguments: Any, named: Any) -> None:
        if not driver.config.actor_rollout_ref.actor.get("checkpoint", {}).get("async_save", False):
            return original(*arguments, **named)
        folder = Path(driver.config.trainer.default_local_dir, f"{tracker.STEP_PREFIX}{driver.global_steps}")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _DRIVER_MARK).touch()
        original(*arguments, **named)
        (folder / _DRIVER_MARK).unlink()  # after a failure it stays, since the step is not whole

    wrapt.wrap_function_wrapper(module, f"{class_name}._save_checkpoint", mark_step)


wrapt.register_post_import_hook(functools.partial(_patch_driver, "PPOTrainer"), "verl.trainer.ppo.v1.trainer_base")
wrapt.register_post_import_hook(functools.partial(_patch_driver, "RayPPOTrainer"), "verl.trainer.ppo.ray_trainer")
wrapt.register_post_import_hook(_patch_manager, "verl.utils.checkpoint.fsdp_checkpoint_manager")
wrapt.register_post_import_hook(_patch_engine, "verl.workers.engine.fsdp.transformer_impl")
