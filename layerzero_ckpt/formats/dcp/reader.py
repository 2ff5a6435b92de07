"""Reading a plain torch.distributed.checkpoint folder.

DCP has no schema, so the model and the optimizers are found by the shape of the state dict.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from layerzero_ckpt.errors import CorruptCheckpoint, treat_as_corrupt
from layerzero_ckpt.formats.checkpoint import part_of
from layerzero_ckpt.formats.dcp import trainers
from layerzero_ckpt.formats.dcp.files import METADATA, DcpFiles
from layerzero_ckpt.formats.dcp.flattening import EMA_KEYS, MODEL_KEYS, KeyPath, dotted, unflatten
from layerzero_ckpt.formats.dcp.trainers import LLM_WRAPPER, ExtraStates
from layerzero_ckpt.formats.discovery import DCP
from layerzero_ckpt.formats.foreign import ForeignCheckpoint
from layerzero_ckpt.formats.metadata import CheckpointMetadata, ParallelLayout
from layerzero_ckpt.formats.named_optimizer import is_elementwise
from layerzero_ckpt.formats.training_state import StoredState, keys_of
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.extra_state import EXTRA_STATE, is_empty
from layerzero_ckpt.models.megatron.names import impl_of
from layerzero_ckpt.models.wrapper_names import bare_name
from layerzero_ckpt.serialization.values import decode
from layerzero_ckpt.sharding.index import EMA, MODEL
from layerzero_ckpt.tensors.lazy import LazyTensor
from optim_state.groups import SavedParam

_Entries = dict[KeyPath, Any]  # each `_take` function removes from them what it returns
_Table = dict[str, dict[str, Any]]  # by a parameter's name or a group's number, then by field


class _OptimizerState(NamedTuple):
    """What the optimizers hold: their elementwise state by part and name, and the rest by parameter."""

    parts: dict[str, dict[str, LazyTensor]]
    trained: dict[str, SavedParam]
    unavailable_reason: str | None


def open_dcp(folder: Location, optimizer_folder: Location | None = None) -> ForeignCheckpoint:
    """Open a DCP folder. Whatever is neither model, EMA nor optimizer becomes the user's state.

    `optimizer_folder` is a second DCP folder, for a program that saves the optimizer apart.

    Raises:
        CorruptCheckpoint: Files are missing or damaged, or there are no weights.
        Unsupported: The files are compressed or re-encoded.
    """
    files = DcpFiles(folder)
    apart = DcpFiles(optimizer_folder) if optimizer_folder else None
    with treat_as_corrupt(folder / METADATA):
        entries = _entries_of(files) | (_entries_of(apart) if apart else {})
        optimizers = [_take(entries, root) for root in _optimizer_roots(entries)]
        ema_root = _root_named(entries, EMA_KEYS)
        ema = _take(entries, ema_root) if ema_root else None
        weights, extra_state = _weights_and_extra_state(_take_model(entries))
        if files.is_of_mindspeed_llm:
            weights = {name.removeprefix(LLM_WRAPPER): tensor for name, tensor in weights.items()}
            entries.pop((trainers.MINDSPEED_LLM,), None)
        adapter_configs = trainers.adapter_configs(folder, weights)
        if adapter_configs:
            weights = trainers.with_base_layers(weights)
        if not weights:
            raise CorruptCheckpoint(f"{folder} holds no weights.")
        tensors = {MODEL: weights}
        if ema is not None:
            tensors[EMA] = _tensors_among(ema)
        optimizer_state = _read_optimizers(optimizers, weights, LLM_WRAPPER if files.is_of_mindspeed_llm else "")
        for part, states in optimizer_state.parts.items():
            tensors.setdefault(part, {}).update(states)
        user_values = unflatten(entries)

    of_megatron = {key: user_values.pop(key) for key in keys_of("args", "scheduler", "flops") if key in user_values}
    iteration = user_values.pop("iteration") if type(user_values.get("iteration")) is int else None
    extra_states = ExtraStates(folder, files.writers)
    if iteration is None and (extra_states.count or files.is_of_mindspeed_llm):
        iteration = extra_states.iteration()
    metadata = CheckpointMetadata(
        iteration=iteration,
        layout=ParallelLayout(extra_states.count) if extra_states.count else None,
        has_optimizer=bool(optimizer_state.trained),
        optimizer_unavailable_reason=optimizer_state.unavailable_reason,
        transformer_impl=impl_of(weights),
        warnings=_warnings_of_stray_matrices(entries),
    )
    return ForeignCheckpoint(
        location=folder,
        format=DCP,
        tensors=tensors,
        metadata=metadata,
        common_state=StoredState.from_document(of_megatron).with_fields(
            user_values=user_values, adapter_configs=adapter_configs
        ),
        stored_extra_state=extra_state,
        trained=optimizer_state.trained,
        user_values_of=functools.partial(_user_values_of, user_values, extra_states) if extra_states.count else None,
        find_damage=lambda: itertools.chain(
            files.problems(), apart.problems() if apart else (), extra_states.problems()
        ),
        file_names=None if apart else [*files.names, *map(trainers.extra_state_path, range(extra_states.count))],
    )


def _user_values_of(common: Mapping[str, object], extra_states: ExtraStates, rank: int) -> dict[str, object]:
    return {**common, trainers.EXTRA_STATE: extra_states.of_rank(rank)}


def _entries_of(files: DcpFiles) -> _Entries:
    values = {**files.tensors, **{key: files.object(key) for key in files.objects}}
    return {tuple(files.paths.get(key, (key,))): value for key, value in values.items()}


def _take(entries: _Entries, root: KeyPath) -> _Entries:
    """Take out the entries below a key, and return them with their paths from there."""
    below = [path for path in entries if path[: len(root)] == root]
    return {path[len(root) :]: entries.pop(path) for path in below}


def _take_model(entries: _Entries) -> _Entries:
    """Take out the model's entries.

    The model is under a usual key, or at the top, or the only dict with tensors. Otherwise it is all tensors.
    """
    named_root = _root_named(entries, MODEL_KEYS)
    if named_root is not None:
        return _take(entries, named_root)
    tensor_paths = [path for path, value in entries.items() if isinstance(value, LazyTensor)]
    top_level = {path for path in tensor_paths if len(path) == 1}
    if top_level:
        own = [path for path in entries if path in top_level or _is_extra_state(path)]
        return {path: entries.pop(path) for path in own}
    parents = {path[:-1] for path in tensor_paths}
    if len(parents) == 1:
        return _take(entries, parents.pop())
    return {path: entries.pop(path) for path in tensor_paths}


def _root_named(entries: _Entries, keys: Sequence[str]) -> KeyPath | None:
    """Return the dict with tensors that alone has one of these keys, at any depth. An earlier key wins."""
    parents = {path[:-1] for path, value in entries.items() if isinstance(value, LazyTensor) and len(path) > 1}
    for key in keys:
        named = [parent for parent in parents if parent[-1] == key]
        if len(named) == 1:
            return named[0]
    return None


def _optimizer_roots(entries: _Entries) -> list[KeyPath]:
    """Return the dicts below the top that have `param_groups`, nested or as the start of a flattened key."""
    roots = []
    for path in entries:
        for depth in range(1, len(path)):
            if str(path[depth]).partition(".")[0] == "param_groups":
                roots.append(path[:depth])
    return list(dict.fromkeys(roots))


def _weights_and_extra_state(model: _Entries) -> tuple[dict[str, LazyTensor], dict[str, object]]:
    weights = _tensors_among({path: value for path, value in model.items() if not _is_extra_state(path)})
    extra_state = unflatten({path: value for path, value in model.items() if _is_extra_state(path)})
    return weights, {name: value for name, value in extra_state.items() if not is_empty(value)}


def _is_extra_state(path: KeyPath) -> bool:
    return bool(path) and str(path[0]).endswith(EXTRA_STATE)


def _tensors_among(entries: _Entries) -> dict[str, LazyTensor]:
    return {dotted(path): value for path, value in entries.items() if isinstance(value, LazyTensor)}


def _warnings_of_stray_matrices(rest: _Entries) -> tuple[str, ...]:
    """Return warnings of matrices that are left over, since they may be a second model's."""
    matrices = [name for name, tensor in _tensors_among(rest).items() if len(tensor.shape) > 1]
    if not matrices:
        return ()
    return (f"these tensors are state, not part of the model: {format_list(matrices)}",)


def _read_optimizers(
    optimizers: Sequence[_Entries], weights: Mapping[str, LazyTensor], wrapper: str
) -> _OptimizerState:
    """Sort the optimizers' entries by parameter. `wrapper` is what their names have before the weights' names."""
    parts: dict[str, dict[str, LazyTensor]] = {}
    trained = {}
    unavailable_reason = None
    for number, entries in enumerate(optimizers):
        states, groups = _under_names_of(weights, *_optimizer_tables(entries, wrapper))
        unknown_names = [name for name in states if name not in weights]
        if unknown_names:
            unavailable_reason = (
                f"Its optimizer state is not under the model's names ({format_list(unknown_names, 3)}). Save what "
                "torch.distributed.checkpoint.state_dict.get_state_dict returns."
            )
            continue
        group_keys = _group_keys(groups, weights)
        grouped_names = [name for name in group_keys if name in weights]
        for name in dict.fromkeys([*states, *grouped_names]):
            values = {}
            for key, value in states.get(name, {}).items():
                if is_elementwise(key, value, weights[name]):
                    parts.setdefault(part_of(key), {})[name] = value
                else:
                    values[key] = value
            options, group_id = _group_of(name, groups, group_keys.get(name))
            trained[name] = SavedParam(values, options, (number, group_id))
    return _OptimizerState(parts, trained, unavailable_reason)


def _optimizer_tables(entries: _Entries, wrapper: str) -> tuple[_Table, _Table]:
    """Return the optimizer's `state` and `param_groups`.

    get_state_dict's nested form and its flattened one have the same dotted keys.
    """
    tables: dict[str, _Table] = defaultdict(dict)
    for path, value in entries.items():
        table, _, rest = dotted(path).partition(".")
        row, _, field = rest.rpartition(".")
        if wrapper and field == "params":
            value = [name.removeprefix(wrapper) for name in value]
        tables[table].setdefault(row.removeprefix(wrapper), {})[field] = value
    return tables["state"], tables["param_groups"]


def _under_names_of(weights: Mapping[str, LazyTensor], states: _Table, groups: _Table) -> tuple[_Table, _Table]:
    """Rename the optimizer's state to match the weights.

    MindSpeed-MM stores its predictor's weights under bare names, and their state under the whole model's.
    """
    by_bare_name = defaultdict(list)
    for name in weights:
        by_bare_name[bare_name(name)].append(name)

    def weight_of(name: str) -> str:
        namesakes = by_bare_name.get(bare_name(name), [])
        return namesakes[0] if len(namesakes) == 1 else name

    renamed_states = {weight_of(name): state for name, state in states.items()}
    if not weights.keys().isdisjoint(states) or len(renamed_states) < len(states):
        return states, groups  # the pieces tell tensors apart, so they are no wrapper's
    renamed_groups = {}
    for key, group in groups.items():
        params = [weight_of(name) for name in group.get("params", ()) if isinstance(name, str)]
        renamed_groups[weight_of(key)] = {**group, "params": params}
    return renamed_states, renamed_groups


def _group_keys(groups: _Table, weights: Mapping[str, LazyTensor]) -> dict[str, str]:
    """Map each parameter to its row in `groups`. In the flattened form, each parameter has a row under its own name."""
    keys = {name: name for name in groups if name in weights}
    for key, group in groups.items():
        keys.update(dict.fromkeys(group.get("params", ()), key))
    return keys


def _group_of(name: str, groups: _Table, group_key: str | None) -> tuple[dict[str, Any], Hashable]:
    """Return a parameter's options, and what tells its group from the others."""
    group = groups.get(group_key or "", {})
    options = {key: value for key, value in group.items() if key != "params"}
    if group_key == name:  # the flattened form has lost the groups, so equal options make one
        return options, repr(decode(options, name))
    return options, group_key
