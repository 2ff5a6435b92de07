"""Stock Megatron checkpoints go to Megatron's own loader wherever that works.

It alone reads optimizer state that has no names, and it honours a model's own load_state_dict. We verify the
checksums first, and keep the files' pickles from running code.
"""

from __future__ import annotations

import dataclasses
import enum
import fnmatch
import inspect
import pickle
import sys
import types
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from ..adapters.megatron import is_flattened
from ..engine.finding import advising
from ..engine.team import Team
from ..errors import CorruptCheckpoint, Mismatch, Unsupported, log
from ..formats import discovery, opening
from ..formats.checkpoint import Checkpoint
from ..formats.discovery import Found
from ..storage import reader, tracker
from ..storage.archives import Archive
from ..storage.builders import BUILDERS, DTYPES, STORAGES
from ..storage.locations import locate
from . import patching, versions
from .flags import STEP_FLAG
from .versions import Options

_DATA = {
    *BUILDERS,
    *(f"torch.{name}" for name in (*DTYPES, *STORAGES, "Tensor", "device", "storage.UntypedStorage")),
    *("numpy.dtype", "numpy.ndarray", "numpy._core.multiarray._reconstruct", "numpy._core.multiarray.scalar"),
    *("torch.serialization._get_layout", "torch.nn.parameter.Parameter", "types.SimpleNamespace", "_io.BytesIO"),
    *("pathlib.PosixPath", "builtins.int", "builtins.float", "builtins.list", "builtins.dict", "builtins.slice"),
}
_delegating = False


def is_delegating() -> bool:
    return _delegating


def megatron_should_load(
    team: Team, found: Found, options: Options, chunks: Sequence[Any], layout: dict[str, Any], *, too_early: bool
) -> bool:
    stock = found.format in (discovery.MEGATRON, discovery.TORCH_DIST)
    if not stock or found.root is None or not found.root.renames or any(map(is_flattened, chunks)):
        return False
    wants_optimizer = options.load_optim and not options.finetune and found.tag != tracker.RELEASE

    def suits_megatron() -> bool:
        assert found.root
        if tracker.read_tracker(found.root) is None or not (found.root / tracker.NAME).read_all(4096).strip().isalnum():
            return False  # Megatron takes only a tidy tracker
        try:
            checkpoint = opening.open_found(found)
        except (Unsupported, Mismatch):
            _verify(team, found, None)
            return True
        saved = checkpoint.about.get("layout", {})
        if found.format == discovery.MEGATRON:
            impl = versions.get_args().transformer_impl
            other_layout = any(saved.get(kind, 1) != layout[kind] for kind in ("tp", "pp", "ep", "vp"))
            if other_layout or checkpoint.about.get("transformer_impl", impl) != impl:
                return False
        if too_early and wants_optimizer and checkpoint.has_optimizer:
            return False
        _verify(team, found, checkpoint)
        return True

    with advising(team, found, STEP_FLAG):
        suits: bool = team.decide(suits_megatron, all)
    if suits and too_early and wants_optimizer and not team.rank:
        log.warning(
            "LayerZero cannot use the optimizer state of %s, so the optimizer and scheduler start afresh.",
            found.location,
        )
    return suits


def _verify(team: Team, found: Found, checkpoint: Checkpoint | None) -> None:
    """The ranks share the work."""
    with reader.scratch_buffer() as scratch:
        folders = [found.location / name for name in sorted(found.location.entries()) if name.startswith("mp_rank_")]
        files = [folder / name for folder in folders for name in sorted(folder.entries()) if name.endswith(".pt")]
        for file in files[team.rank :: team.size]:
            try:
                records = Archive(file).records
            except Unsupported as error:
                raise CorruptCheckpoint(str(error)) from error
            for key, record in records.items():
                record.verify(f"record {key}", scratch)
    if checkpoint and not files:
        tensors = [
            (f"{name} ({part})", each) for part in checkpoint.parts for name, each in checkpoint.tensors[part].items()
        ]
        for label, stored in tensors[team.rank :: team.size]:
            for _ in reader.slabs(label, stored):
                pass


class _StandIn:
    """What a class that we do not know unpickles as."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...

    def __setitem__(self, *_: Any) -> None: ...

    def extend(self, _: Any) -> None: ...


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{'builtins' if module == '__builtin__' else module}.{name}" in _DATA:
            return super().find_class(module, name)
        known = vars(sys.modules[module]).get(name) if module in sys.modules else None
        if isinstance(known, type) and module.startswith(("megatron.", "torch.distributed.checkpoint.", "signal")):
            is_record = dataclasses.is_dataclass(known) and ("checkpoint" in module or "rerun" in module)
            if is_record or issubclass(known, enum.Enum | tuple):
                return known
        return _StandIn


@contextmanager
def delegating(found: Found, options: Options, call: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Gives further arguments for Megatron's loader, which must take the very checkpoint that we chose and verified."""
    global _delegating
    real_load, guarded = torch.load, types.ModuleType("pickle")
    vars(guarded).update(Unpickler=_Unpickler, load=lambda file, **options: _Unpickler(file, **options).load())

    def load(*arguments: Any, **options: Any) -> Any:
        return real_load(*arguments, **{**options, "weights_only": False, "pickle_module": guarded})

    # It expands neither ~ nor file://, and up to 0.18 reads the distributed optimizer from the tracker's iteration.
    root, step = str(found.root), found.tag if isinstance(found.tag, int) else None
    is_base = options.finetune and options.pretrained_checkpoint and str(locate(options.pretrained_checkpoint)) == root
    load_dir, pretrained = (None, root) if is_base else (root, None)
    choice: dict[str, Any] = {"ckpt_step": step, "pretrained_checkpoint": pretrained, "non_persistent_ckpt_type": None}
    flags: dict[str, Any] = {**choice, call.get("load_arg", "load"): load_dir}
    known = inspect.signature(patching.megatrons("load_checkpoint")).parameters  # 0.21 takes the choice from there
    _delegating = True
    try:
        with (
            mock.patch.object(torch, "load", load),
            mock.patch.object(pickle, "load", guarded.load),
            mock.patch.multiple(versions.get_args(), create=True, **flags),
            mock.patch.object(versions.checkpointing(), "read_metadata", lambda _: (step or 0, step is None)),
        ):
            yield {name: value for name, value in (choice | {"load_dir": load_dir}).items() if name in known}
    finally:
        _delegating = False


@contextmanager
def refusing_gaps(team: Team, found: Found) -> Iterator[None]:
    """Later Megatrons answer a failed strict load with a lenient one, which leaves weights random without a word."""
    real, refused = torch.nn.Module.load_state_dict, set()
    gaps: dict[str, list[str]] = {"missing from the checkpoint": [], "in the checkpoint, but not in the model": []}
    excused = ("*_extra_state", *getattr(versions.get_args(), "layerzero_allow_missing", ()))

    def load_state_dict(module: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
        try:
            result = real(module, *arguments, **options)
        except RuntimeError:
            refused.add(module)
            raise
        for listed, names in zip(gaps.values(), result) if module in refused else ():
            listed += [name for name in names if not any(fnmatch.fnmatchcase(name, glob) for glob in excused)]
        return result

    def judge() -> None:
        if lists := [f"{heading}: {', '.join(names)}" for heading, names in gaps.items() if names]:
            raise Mismatch(
                f"{found.location} does not fit this job ({'; '.join(lists)}). "
                "To go on without them, pass --layerzero-allow-missing GLOB."
            )

    with mock.patch.object(torch.nn.Module, "load_state_dict", load_state_dict):
        yield
    team.each(judge)
