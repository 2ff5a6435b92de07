"""The guard that keeps a Megatron checkpoint's pickles from running code while Megatron's own loader reads it.

`torch.load` and `pickle.load` themselves are left alone. For the length of one load, the modules that do the reading
get a view of `torch` and `pickle` in which those two are guarded, and only for the thread that loads.
"""

from __future__ import annotations

import dataclasses
import enum
import importlib
import pickle
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from layerzero_ckpt.serialization.builders import BUILDERS, DTYPES, STORAGES
from layerzero_ckpt.trainers import overriding

_READERS = ("megatron.", "mindspeed", "torch.distributed.checkpoint.")
# Megatron imports these only in the middle of a load.
_LATE_READERS = (
    "megatron.core.dist_checkpointing.strategies.common",
    "megatron.core.dist_checkpointing.strategies.torch",
)
_DATA = {
    *BUILDERS,
    *(f"torch.{name}" for name in (*DTYPES, *STORAGES, "Tensor", "device", "storage.UntypedStorage")),
    *("numpy.dtype", "numpy.ndarray", "numpy._core.multiarray._reconstruct", "numpy._core.multiarray.scalar"),
    *("torch.serialization._get_layout", "torch.nn.parameter.Parameter", "types.SimpleNamespace", "_io.BytesIO"),
    *("pathlib.PosixPath", "builtins.int", "builtins.float", "builtins.list", "builtins.dict", "builtins.slice"),
}


class _StandIn:
    """What a class that we do not know unpickles as."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...

    def __setitem__(self, *_: Any) -> None: ...

    def extend(self, _: Any) -> None: ...


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        present_module = "builtins" if module == "__builtin__" else module
        if f"{present_module}.{name}" in _DATA:
            return super().find_class(module, name)
        return _record_class(module, name) or _StandIn


def _record_class(module: str, name: str) -> type | None:
    """Return the named class if it is one of the loader's plain records, or else None. Nothing is imported."""
    if module not in sys.modules or not module.startswith(("megatron.", "torch.distributed.checkpoint.", "signal")):
        return None
    known = vars(sys.modules[module]).get(name)
    if not isinstance(known, type):
        return None
    is_record = dataclasses.is_dataclass(known) and ("checkpoint" in module or "rerun" in module)
    if is_record or issubclass(known, enum.Enum | tuple):
        return known
    return None


class _View(types.ModuleType):
    """A module, with another `load` for the thread that made the view."""

    def __init__(self, module: types.ModuleType, guarded_load: Callable[..., Any]) -> None:
        super().__init__(module.__name__)
        self.real_module = module
        self._guarded_load = guarded_load
        self._thread = threading.current_thread()

    def __getattr__(self, name: str) -> Any:
        if name == "load" and threading.current_thread() is self._thread:
            return self._guarded_load
        return getattr(self.real_module, name)


def _load_pickle(file: Any, **options: Any) -> Any:
    return _Unpickler(file, **options).load()


@contextmanager
def guarding(*, without_keys: Collection[str] = ()) -> Iterator[None]:
    """Guard the readers for the length of the block. They do not see the files' entries in `without_keys`."""
    safe_pickle = types.ModuleType("pickle")
    vars(safe_pickle).update(Unpickler=_Unpickler, load=_load_pickle)

    def load_torch_file(*arguments: Any, **options: Any) -> Any:
        document = torch.load(*arguments, **{**options, "weights_only": False, "pickle_module": safe_pickle})
        if isinstance(document, dict):
            for key in without_keys:
                document.pop(key, None)
        return document

    for name in _LATE_READERS:
        with suppress(ImportError):
            importlib.import_module(name)
    torch_view = _View(torch, load_torch_file)
    views = [torch_view, _View(pickle, _load_pickle)]
    readers = [module for name, module in list(sys.modules.items()) if module and name.startswith(_READERS)]
    with ExitStack() as stack:
        for module in readers:
            for view in views:
                if vars(module).get(view.__name__) is view.real_module:
                    stack.enter_context(overriding(module, **{view.__name__: view}))
        # Later versions reach torch through this object, which may stand for a remote store's client.
        client = getattr(sys.modules.get("megatron.core.msc_utils"), "maybe_msc", None)
        if client is not None and client.torch is torch:
            stack.enter_context(overriding(client, torch=torch_view))
        yield
