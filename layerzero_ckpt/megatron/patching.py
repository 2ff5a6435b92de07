"""Putting our functions in place of Megatron's and MindSpeed's, whenever those are imported or patched."""

from __future__ import annotations

import functools
import importlib
import logging
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

from ..errors import log

_CHECKPOINTING, _TRAINING = "megatron.training.checkpointing", "megatron.training.training"
_MINDSPEED = "mindspeed.core.distributed.layerzero.state.mga_checkpoint"


class Target(NamedTuple):
    module: str
    name: str
    ours: str  # "module.function" in this package; it gets the function that it displaces first


TARGETS = (
    Target(_CHECKPOINTING, "save_checkpoint", "save.in_place_of_save"),
    Target(_CHECKPOINTING, "load_checkpoint", "load.around_load"),
    Target(_CHECKPOINTING, "load_args_from_checkpoint", "flags.around_load_args"),
    Target("megatron.training.arguments", "_add_checkpointing_args", "flags.around_add_args"),
    Target("megatron.training.async_utils", "maybe_finalize_async_save", "save.around_finalize"),
    Target(_TRAINING, "get_model", "setup.around_get_model"),
    Target(_TRAINING, "setup_model_and_optimizer", "setup.around_setup"),
    Target(_TRAINING, "build_train_valid_test_data_iterators", "setup.around_data_iterators"),
    Target(_MINDSPEED, "save_checkpoint", "save.in_place_of_save"),
    Target(_MINDSPEED, "load_layerzero_checkpoint", "load.in_place_of_layerzero_load"),
)
_ours: dict[Target, list[Callable[..., Any]]] = {target: [] for target in TARGETS}
_displaced: dict[Target, Callable[..., Any]] = {}  # the first function that each target had
_installed = False


def install() -> None:
    """Patch Megatron and MindSpeed, now if they are imported and otherwise when they are. Harmless twice."""
    global _installed
    if _installed:
        return
    _installed = True
    _show_log()
    for module in ("megatron.training", _MINDSPEED):
        wrapt.register_post_import_hook(lambda _: apply(), module)
    wrapt.register_post_import_hook(_follow_mindspeed, "mindspeed.patch_utils")
    if os.environ.get("RANK", "0") == "0":
        log.info(
            "Patched Megatron's save_checkpoint and load_checkpoint, and MindSpeed's LayerZero save and load "
            "(each as it is imported)."
        )


def apply() -> None:
    for target in TARGETS:
        current = getattr(sys.modules.get(target.module), target.name, None)
        if current is None or any(current is function for function in _ours[target]):
            continue
        _displaced.setdefault(target, current)
        replacement = _replacement(target, current)
        _ours[target].append(replacement)
        _rebind(current, replacement)


def _replacement(target: Target, current: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(current)
    def replacement(*arguments: Any, **options: Any) -> Any:
        module, _, function = target.ours.partition(".")
        return getattr(importlib.import_module(f"{__package__}.{module}"), function)(current, *arguments, **options)

    return replacement


def _rebind(old: object, new: object) -> None:
    """By identity, under any name: Megatron-FSDP has other functions of the same names."""
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and not name.startswith("torch."):
            namespace = vars(module)
            for key in [key for key, value in list(namespace.items()) if value is old]:
                namespace[key] = new


def _follow_mindspeed(module: Any) -> None:
    """MindSpeed applies its patches in rounds, and again in repatch(). We go on top after each."""
    manager = module.MindSpeedPatchesManager
    apply_patches, remove_patches = manager.apply_patches, getattr(manager, "remove_patches", None)

    @functools.wraps(apply_patches)
    def apply_theirs_then_ours() -> None:
        apply_patches()
        apply()

    def remove_ours_then_theirs() -> None:
        """It removes only those of its patches that it finds on top."""
        for target in TARGETS:
            current: Any = getattr(sys.modules.get(target.module), target.name, None)
            if target.module != _MINDSPEED and any(current is function for function in _ours[target]):
                _rebind(current, current.__wrapped__)
        if remove_patches:
            remove_patches()
        apply()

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


def megatrons(name: str) -> Callable[..., Any]:
    """Megatron's own function of this name in its checkpointing module, patched or not."""
    found: Callable[..., Any] = getattr(importlib.import_module(_CHECKPOINTING), name)
    return next((function for target, function in _displaced.items() if target[:2] == (_CHECKPOINTING, name)), found)
