"""The dict inside a rank file: how weights and the optimizer are laid out in it. docs/format.md lists its keys.

The layout is MindSpeed's, so that its tools read our files. `formats.training_state` has the other keys.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from layerzero_ckpt.formats.training_state import SECTION, StoredState, keys_of
from layerzero_ckpt.serialization.values import decode
from optim_state.groups import SavedParam

Document = dict[str, Any]

WEIGHTS = "model"
EMA_WEIGHTS = "ema_model"
SHARD_INFOS = "shard_state_dict"
OPTIMIZER = "optimizer"
LOCAL_PARAM_NAMES = "optimizer_param_key_to_fqn"
# These are in our section.
_EXTRA_STATE = "extra_state"
_EMA_EXTRA_STATE = "ema_extra_state"
_PARAM_NAMES = "optimizer_names"
_GROUP_OWNERS = "optimizer_groups"
_STATE_FORMS = "optimizer_forms"
_FURTHER_SHARDS = "shards"

_OPTIMIZER_KEYS = (OPTIMIZER, LOCAL_PARAM_NAMES, _PARAM_NAMES, _GROUP_OWNERS, _STATE_FORMS)
_EMA_KEYS = (EMA_WEIGHTS, *keys_of("ema_updates"))
_KEYS_THAT_NO_LOAD_READS = (WEIGHTS, EMA_WEIGHTS, SHARD_INFOS, LOCAL_PARAM_NAMES)
_LAYERZERO_UNIT = "_zero3_wrapped_module"


class OptimizerContent(NamedTuple):
    """The optimizer in a rank file. A parameter's key is its position, counted over all groups."""

    state: Mapping[int, Mapping[str, object]]
    param_groups: Sequence[Mapping[str, object]]
    names: Mapping[int, list[str]]  # in the whole model; several for a flat parameter
    local_names: Mapping[int, list[str]]  # as MindSpeed's tools expect them
    group_owners: object = None  # for each group, what `describe_optimizer` gives
    state_forms: object = None  # by key, then state: how an elementwise state is unlike its parameter


def build_document(
    *,
    weights: Mapping[str, object],
    ema_weights: Mapping[str, object],
    shard_infos: Mapping[str, object],
    extra_state: object,
    ema_extra_state: object = None,
    optimizer: OptimizerContent | None,
    state: StoredState,
) -> Document:
    """Return the dict of a rank file. A value may be a placeholder, which each save fills in."""
    section = {_EXTRA_STATE: extra_state}
    if ema_extra_state is not None:
        section[_EMA_EXTRA_STATE] = ema_extra_state
    document: Document = {WEIGHTS: weights, SHARD_INFOS: shard_infos, SECTION: section}
    if ema_weights:
        document[EMA_WEIGHTS] = ema_weights
    if optimizer:
        document[OPTIMIZER] = {OPTIMIZER: {"state": optimizer.state, "param_groups": optimizer.param_groups}}
        document[LOCAL_PARAM_NAMES] = optimizer.local_names
        section[_PARAM_NAMES] = optimizer.names
        if optimizer.group_owners is not None:
            section[_GROUP_OWNERS] = optimizer.group_owners
            section[_STATE_FORMS] = optimizer.state_forms
    state.put_into(document)
    return document


def describe_optimizer(
    kind: str, attributes: Mapping[str, object], shared_state: Mapping[object, object], wrapper_state: object
) -> dict[str, object]:
    """Return what a rank file records of the optimizer that owns a group.

    The arguments are those fields of `SavedParam`.
    """
    description: dict[str, object] = {"kind": kind, "attributes": attributes}
    if shared_state:
        description["shared_state"] = shared_state
    if wrapper_state is not None:
        description["wrapper_state"] = wrapper_state
    return description


def with_section(document: Document, *, param_names: Mapping[int, list[str]], extra_state: object) -> Document:
    """Return the dict of one of MindSpeed's files, with the section that ours would have."""
    return {**document, SECTION: {_PARAM_NAMES: param_names, _EXTRA_STATE: extra_state}}


def with_further_shards(document: Document, shards: Sequence[object]) -> Document:
    """Return a rank file's dict with tensors that the file must hold, and that no other key has in the right form."""
    return {**document, SECTION: {**document[SECTION], _FURTHER_SHARDS: shards}}


def reduced(document: Document, *, keep_optimizer: bool, keep_ema: bool) -> Document:
    """Return the dict for a converted copy of the file, which may leave out the optimizer and the EMA weights."""
    dropped = {_FURTHER_SHARDS}
    if not keep_optimizer:
        dropped.update(_OPTIMIZER_KEYS)
    if not keep_ema:
        dropped.update(_EMA_KEYS)
    copy = {key: value for key, value in document.items() if key not in dropped}
    copy[SECTION] = {key: value for key, value in document[SECTION].items() if key not in dropped}
    return copy


def abridged(document: Document, elementwise: Mapping[int, Container[str]]) -> Document:
    """Return a rank file's dict without what the file's index says too, and without what only MindSpeed's tools read.

    Args:
        document: The whole dict.
        elementwise: For each parameter's key, the keys of its optimizer state that the index lists.
    """
    copy = {key: value for key, value in document.items() if key not in _KEYS_THAT_NO_LOAD_READS}
    if OPTIMIZER in document:
        optimizer = torch_optimizer_in(document)
        state = {}
        for key, values in optimizer["state"].items():
            state[key] = {name: value for name, value in values.items() if name not in elementwise[key]}
        copy[OPTIMIZER] = {**document[OPTIMIZER], OPTIMIZER: {**optimizer, "state": state}}
    return copy


def renamed(document: Document, rename: Callable[[str], str]) -> Document:
    """Return a rank file's dict with every name of the whole model passed through `rename`."""

    def rename_keys(by_name: Mapping[str, object]) -> dict[str, object]:
        return {rename(name): value for name, value in by_name.items()}

    def rename_lists(names_by_key: Mapping[int, list[str]]) -> dict[int, list[str]]:
        return {key: [rename(name) for name in names] for key, names in names_by_key.items()}

    section = dict(document[SECTION])
    if _EXTRA_STATE in section:
        section[_EXTRA_STATE] = rename_keys(section[_EXTRA_STATE])
    if _PARAM_NAMES in section:
        section[_PARAM_NAMES] = rename_lists(section[_PARAM_NAMES])
    copy = {**document, SECTION: section}
    if has_stage_names(document):
        return copy
    for key in document.keys() & {WEIGHTS, EMA_WEIGHTS, SHARD_INFOS}:
        copy[key] = rename_keys(document[key])
    if LOCAL_PARAM_NAMES in document:
        copy[LOCAL_PARAM_NAMES] = rename_lists(document[LOCAL_PARAM_NAMES])
    return copy


def has_stage_names(document: Document) -> bool:
    """Return whether the keys that MindSpeed's tools read have the stage's own layer numbers, as under LayerZeRO3."""
    return any(_LAYERZERO_UNIT in name for name in document[WEIGHTS])


def extra_state_in(document: Document) -> Mapping[str, object]:
    """Return the modules' extra state in a rank file, still unread."""
    stored: Mapping[str, object] = document[SECTION].get(_EXTRA_STATE, {})
    return stored


def ema_extra_state_in(document: Document) -> Mapping[str, object]:
    """Return the extra state of the EMA module in a rank file, still unread."""
    stored: Mapping[str, object] = document[SECTION].get(_EMA_EXTRA_STATE, {})
    return stored


def torch_optimizer_in(document: Document) -> dict[str, Any]:
    """Return the state dict of the torch optimizer in a rank file that has one: `state` and `param_groups`."""
    state_dict: dict[str, Any] = document[OPTIMIZER][OPTIMIZER]
    return state_dict


def saved_params_in(document: Document) -> Iterator[tuple[str, SavedParam]]:
    """Yield the name and the entry of each parameter that a rank's optimizer trained.

    The groups are read. An entry's `values` are still unread, and include the elementwise state.
    """
    if OPTIMIZER not in document:
        return
    optimizer = torch_optimizer_in(document)
    section = document[SECTION]
    names = section.get(_PARAM_NAMES, {})
    forms = section.get(_STATE_FORMS, {})
    groups = decode(optimizer["param_groups"], "the optimizer's groups")
    owners = decode(section.get(_GROUP_OWNERS), "the optimizer") or [{}] * len(groups)
    for number, (group, owner) in enumerate(zip(groups, owners)):
        of_group = SavedParam(
            values={},
            group=group,
            group_id=_group_id(number, group),
            kind=owner.get("kind"),
            attributes=owner.get("attributes", {}),
            shared_state=owner.get("shared_state", {}),
            wrapper_state=owner.get("wrapper_state"),
        )
        for key in group["params"]:
            for name in names.get(key, ()):
                yield name, of_group._replace(values=optimizer["state"].get(key, {}), forms=forms.get(key, {}))


def _group_id(number: int, group: Mapping[str, object]) -> tuple[int, str]:
    """Return what identifies an optimizer's group across ranks.

    Ranks that hold different parameters may use one number for different groups, so the options count too.
    """
    options = sorted((key, repr(value)) for key, value in group.items() if key not in ("params", "param_names", "step"))
    return number, f"{zlib.crc32(repr(options).encode()):08x}"
