"""Putting our functions in place of Megatron's and MindSpeed's, whenever those are imported or patched."""

from __future__ import annotations

import functools
import importlib
import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

from layerzero_ckpt import trainers
from layerzero_ckpt.messages import log
from layerzero_ckpt.trainers.involvement import involvement

_CHECKPOINTING = "megatron.training.checkpointing"
_TRAINING = "megatron.training.training"
_MINDSPEED = "mindspeed.core.distributed.layerzero.state.mga_checkpoint"
_DISTILLATION = "mindspeed.core.distill.teacher_model_manager"
_LLM_TRAINING = "mindspeed_llm.training.training"


class Hook(NamedTuple):
    """One function of Megatron's or MindSpeed's that we take the place of."""

    module: str
    name: str
    ours: str  # "module.function" in this package; it gets the function that it displaces first


# A job that calls one of these has its checkpoints in our hands.
_CHECKPOINT_CALLS = ("setup_model_and_optimizer", "save_checkpoint", "load_checkpoint", "load_layerzero_checkpoint")
HOOKS = (
    Hook(_CHECKPOINTING, "save_checkpoint", "save.in_place_of_save"),
    Hook(_CHECKPOINTING, "load_checkpoint", "load.around_load"),
    Hook(_CHECKPOINTING, "load_args_from_checkpoint", "flags.around_load_args"),
    Hook("megatron.training.arguments", "_add_checkpointing_args", "flags.around_add_args"),
    Hook("megatron.training.async_utils", "maybe_finalize_async_save", "save.around_finalize"),
    Hook(_TRAINING, "get_model", "setup.around_get_model"),
    Hook(_TRAINING, "setup_model_and_optimizer", "setup.around_setup"),
    Hook(_TRAINING, "build_train_valid_test_data_iterators", "setup.around_data_iterators"),
    Hook(_MINDSPEED, "save_checkpoint", "save.in_place_of_save"),
    Hook(_MINDSPEED, "load_layerzero_checkpoint", "load.in_place_of_layerzero_load"),
    Hook(_LLM_TRAINING, "is_distributed_ckpt_complete", "mg2hf.around_completeness_check"),
    Hook(_LLM_TRAINING, "_convert_weights_mg2hf", "mg2hf.around_conversion"),
)
_ours: dict[Hook, list[Callable[..., Any]]] = {hook: [] for hook in HOOKS}
_displaced: dict[Hook, Callable[..., Any]] = {}  # the first function that each target had
_installed = False


def install() -> None:
    """Patch Megatron and MindSpeed, now if they are imported and otherwise when they are. Harmless twice."""
    global _installed
    if _installed:
        return
    _installed = True
    _show_log()
    for module in ("megatron.training", _MINDSPEED, _LLM_TRAINING):
        wrapt.register_post_import_hook(lambda _: _apply(), module)
    wrapt.register_post_import_hook(_follow_mindspeed, "mindspeed.patch_utils")
    wrapt.register_post_import_hook(_patch_teacher, _DISTILLATION)
    trainers.install()
    involvement.watch()


def _apply() -> None:
    """Go on top of each target that is imported, unless we are there."""
    for hook in HOOKS:
        current = _current_function(hook)
        if current is None or _is_ours(hook, current):
            continue
        _displaced.setdefault(hook, current)
        replacement = _replacement(hook, current)
        _ours[hook].append(replacement)
        _rebind(current, replacement)


def _current_function(hook: Hook) -> Any:
    """None if its module is not imported."""
    return getattr(sys.modules.get(hook.module), hook.name, None)


def _is_ours(hook: Hook, function: object) -> bool:
    return any(function is replacement for replacement in _ours[hook])


def _replacement(hook: Hook, current: Callable[..., Any]) -> Callable[..., Any]:
    module_name, _, function_name = hook.ours.partition(".")

    @functools.wraps(current)
    def replacement(*arguments: Any, **named: Any) -> Any:
        if hook.name in _CHECKPOINT_CALLS:
            involvement.confirm("Megatron's save_checkpoint and load_checkpoint")
        # Imported at the call, since our modules import Megatron's, which may now be only half imported.
        module = importlib.import_module(f"{__package__}.{module_name}")
        return getattr(module, function_name)(current, *arguments, **named)

    return replacement


def _rebind(old: object, new: object) -> None:
    """By identity, under any name: Megatron-FSDP has other functions of the same names."""
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and not name.startswith("torch."):
            namespace = vars(module)
            for key in [key for key, value in list(namespace.items()) if value is old]:
                namespace[key] = new


def _patch_teacher(module: Any) -> None:
    manager = module.TeacherModelManager
    hook = Hook(_DISTILLATION, "_load_checkpoint", "load.in_place_of_teacher_load")
    manager._load_checkpoint = _replacement(hook, manager._load_checkpoint)


def _follow_mindspeed(module: Any) -> None:
    """MindSpeed applies its patches in rounds, and again in repatch(). We go on top after each."""
    manager = module.MindSpeedPatchesManager
    apply_patches = manager.apply_patches
    remove_patches = getattr(manager, "remove_patches", None)

    @functools.wraps(apply_patches)
    def apply_theirs_then_ours() -> None:
        apply_patches()
        _apply()

    def remove_ours_then_theirs() -> None:
        """It removes only those of its patches that it finds on top."""
        for hook in HOOKS:
            current = _current_function(hook)
            if hook.module != _MINDSPEED and _is_ours(hook, current):
                _rebind(current, current.__wrapped__)
        if remove_patches:
            remove_patches()
        _apply()

    manager.apply_patches = staticmethod(apply_theirs_then_ours)
    manager.remove_patches = staticmethod(remove_ours_then_theirs)


class _Console(logging.Handler):
    """Megatron sets up no logging, so our lines would be lost. A job that has set it up gets them through that."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            level = f"{record.levelname}: " if record.levelno > logging.INFO else ""
            print(f"[layerzero-ckpt] {level}{record.getMessage()}", file=sys.stderr, flush=True)


def _show_log() -> None:
    log.addHandler(_Console())
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)


def unpatched(name: str) -> Callable[..., Any]:
    """The function of this name in Megatron's checkpointing module, as it was before we patched it."""
    module = importlib.import_module(_CHECKPOINTING)  # which may be what sets off the patching
    for hook, function in _displaced.items():
        if hook.module == _CHECKPOINTING and hook.name == name:
            return function
    never_patched: Callable[..., Any] = getattr(module, name)
    return never_patched
