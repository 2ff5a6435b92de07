"""Reading a plain torch.distributed.checkpoint folder."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from optim_state.groups import SavedParam

from ...errors import CorruptCheckpoint, some
from ...layout.catalogue import EMA, MODEL
from ...storage.locations import Location
from ...storage.manifest import parsing
from ...storage.stored import Stored
from ...storage.values import decode
from ..discovery import DCP
from ..megatron.names import impl_of
from ..plain import EXTRA_STATE, PlainCheckpoint, is_empty
from ..ranked import part_of
from .files import METADATA, DcpFiles

_Path = tuple[Any, ...]
_MODEL_KEYS = ("model", "model_state_dict", "model_state", "state_dict", "module")
_EMA_KEYS = ("ema", "ema_model", "model_ema")
_MEGATRON_KEYS = ("args", "opt_param_scheduler", "num_floating_point_operations_so_far")


class DcpCheckpoint(PlainCheckpoint):
    """DCP has no schema, so the model and the optimizer are found by the shape of the state dict."""

    def __init__(self, folder: Location) -> None:
        super().__init__(folder, DCP, {})
        files = self._files = DcpFiles(folder)
        with parsing(folder / METADATA):
            entries: dict[_Path, Any] = {tuple(files.paths.get(key, (key,))): t for key, t in files.tensors.items()}
            entries.update((tuple(files.paths.get(key, (key,))), files.object(key)) for key in files.objects)
            optimizers = [_take(entries, root) for root in _optimizer_roots(entries)]
            if root := _root_named(entries, _EMA_KEYS):
                self.tensors[EMA] = {n: t for n, t in _dotted(_take(entries, root)).items() if isinstance(t, Stored)}
            self._read_model(entries)
            for number, optimizer in enumerate(optimizers):
                self._read_optimizer(number, _dotted(optimizer))
            state = _nested(entries)
        self.saved = {key: state.pop(key) for key in _MEGATRON_KEYS if key in state}
        if type(state.get("iteration")) is int:
            self.iteration = state.pop("iteration")
        self.saved["state"] = state
        if impl := impl_of(self.tensors[MODEL]):
            self.about["transformer_impl"] = impl

    def _read_model(self, entries: dict[_Path, Any]) -> None:
        root = _root_named(entries, _MODEL_KEYS)
        tensors = [path for path, value in entries.items() if isinstance(value, Stored)]
        if root is None and any(len(path) == 1 for path in tensors):  # the model's entries are at the top
            own = [p for p in entries if (len(p) == 1 and isinstance(entries[p], Stored)) or _is_extra(p)]
            model = {path: entries.pop(path) for path in own}
        elif root is None and len(roots := {path[:-1] for path in tensors}) != 1:
            model = {path: entries.pop(path) for path in tensors}
        else:
            model = _take(entries, roots.pop() if root is None else root)
        extras = _nested({path: value for path, value in model.items() if _is_extra(path)})
        self.extras = {name: value for name, value in extras.items() if not is_empty(value)}
        rest = _dotted({path: value for path, value in model.items() if not _is_extra(path)})
        self.tensors[MODEL] = {name: value for name, value in rest.items() if isinstance(value, Stored)}
        if not self.tensors[MODEL]:
            raise CorruptCheckpoint(f"{self.location} holds no weights.")
        if left := [path for path, value in entries.items() if isinstance(value, Stored) and len(value.shape) > 1]:
            self.warnings.append(f"these tensors are state, not part of the model: {some(map(_joined, left))}")

    def _read_optimizer(self, number: int, entries: dict[str, Any]) -> None:
        """Takes get_state_dict's nested form and its flattened one, whose keys have the same dotted spelling."""
        tables: dict[str, dict[str, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
        for key, value in entries.items():
            kind, _, rest = key.partition(".")
            owner, _, field = rest.rpartition(".")
            tables[kind][owner][field] = value
        states, groups, weights = tables["state"], tables["param_groups"], self.tensors[MODEL]
        if nameless := [name for name in states if name not in weights]:
            self.unavailable = (
                f"Its optimizer state is not under the model's names ({some(nameless, 3)}). Save what "
                "torch.distributed.checkpoint.state_dict.get_state_dict returns."
            )
            return
        owners = {name: name for name in groups if name in weights}
        owners.update((name, key) for key, group in groups.items() for name in group.get("params", ()))
        for name in dict.fromkeys([*states, *(name for name in owners if name in weights)]):
            values = {}
            for key, value in states.get(name, {}).items():
                if key != "step" and isinstance(value, Stored) and value.shape == weights[name].shape:
                    self.tensors.setdefault(part_of(key), {})[name] = value
                else:
                    values[key] = value
            group = {key: value for key, value in groups.get(owners.get(name, ""), {}).items() if key != "params"}
            identity = repr(decode(group, name)) if owners.get(name) == name else owners.get(name)
            self.trained[name] = SavedParam(values, group, (number, identity))

    def problems(self) -> Iterator[str]:
        return self._files.problems()


def _joined(path: _Path) -> str:
    return ".".join(map(str, path))


def _dotted(entries: dict[_Path, Any]) -> dict[str, Any]:
    return {_joined(path): value for path, value in entries.items()}


def _is_extra(path: _Path) -> bool:
    return bool(path) and str(path[0]).endswith(EXTRA_STATE)


def _take(entries: dict[_Path, Any], root: _Path) -> dict[_Path, Any]:
    return {path[len(root) :]: entries.pop(path) for path in list(entries) if path[: len(root)] == root}


def _optimizer_roots(entries: dict[_Path, Any]) -> list[_Path]:
    marks = (p[:i] for p in entries for i, step in enumerate(p) if i and str(step).partition(".")[0] == "param_groups")
    return list(dict.fromkeys(marks))


def _root_named(entries: dict[_Path, Any], keys: tuple[str, ...]) -> _Path | None:
    roots = {path[:-1] for path, value in entries.items() if isinstance(value, Stored) and len(path) > 1}
    for key in keys:
        if len(found := [root for root in roots if root[-1] == key]) == 1:
            return found[0]
    return None


def _nested(entries: dict[_Path, Any]) -> dict[Any, Any]:
    """DCP's flattening undone. Only list positions are ints: it turns the keys of a dict into strings."""
    groups: dict[Any, dict[_Path, Any]] = defaultdict(dict)
    for path, value in entries.items():
        groups[path[0]][path[1:]] = value
    nested = {}
    for key, group in groups.items():
        value = group[()] if () in group else _nested(group)
        is_list = () not in group and set(value) == set(range(len(value)))
        nested[key] = [value[index] for index in range(len(value))] if is_list else value
    return nested
