"""Writing plain torch.distributed.checkpoint, in the form that get_state_dict gives."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch

from optim_state.groups import SavedParam
from optim_state.habits import is_portable

from ...errors import Unsupported, log, some
from ...layout.catalogue import EMA, MODEL
from ...layout.shards import Shard
from ...storage.pickling import Payload
from ...storage.stored import Stored
from ..checkpoint import Checkpoint
from ..exporting import Export, Options, cast, select, unprefixed
from ..full import module_extra_state
from ..ranked import state_key_of
from .files import SUPERSEDED, DcpWriter

# dcp.load asks for every option of the live optimizer, and Megatron's Adam has few of torch's.
_ADAMW = {
    **dict.fromkeys(("amsgrad", "maximize", "capturable", "differentiable"), False),
    **dict.fromkeys(("foreach", "fused")),
    "decoupled_weight_decay": True,
}


def export_dcp(checkpoint: Checkpoint, options: Options) -> Export:
    weights = select(checkpoint, options)
    state: dict[str, Any] = {"model": {**weights, **module_extra_state(checkpoint, options)}}
    if options.part is None:
        if EMA in checkpoint.tensors:
            state["ema"] = cast(unprefixed(options.prefix, checkpoint.state_dict(EMA)), options.dtype)
        if trained := whole_optimizer(checkpoint):
            state["optimizer"] = _optimizer(checkpoint, trained, options.prefix)
        if left := checkpoint.values("state").get("state"):
            log.warning("The output does not have these entries of the source's state: %s.", some(left))
    if checkpoint.iteration is not None:
        state["iteration"] = checkpoint.iteration
    writer, paths = DcpWriter(), {}
    for path, value in _leaves(state, ()):
        key = ".".join(map(str, path))
        paths[key] = path
        if isinstance(value, torch.Tensor):
            value = Payload.of_tensor(value)
        if isinstance(value, Stored | Payload):
            writer.add_tensor(key, value)
        else:
            writer.add_object(key, value)
    return Export(writer.files(paths), len(weights), writer.nbytes, rf"{SUPERSEDED}|metadata\.json|common\.pt")


def whole_optimizer(checkpoint: Checkpoint) -> dict[str, SavedParam]:
    """The optimizer's entries for whole parameters."""
    if not checkpoint.has_optimizer:
        if checkpoint.unavailable:
            log.warning("The output has no optimizer state. %s", checkpoint.unavailable)
        return {}
    wanted = {name: Shard.whole(stored.shape) for name, stored in checkpoint.state_dict().items()}
    trained = checkpoint.saved_params(wanted)
    for name, saved in trained.items():
        if not saved.same_shard and (
            odd := [key for key, value in saved.values.items() if not is_portable(key, value)]
        ):
            raise Unsupported(
                f"{checkpoint.location}: the optimizer's {odd[0]!r} of {name} belongs to one rank's shard, and cannot "
                "be joined. Pass --part model to convert the weights alone."
            )
    return trained


def _optimizer(checkpoint: Checkpoint, trained: dict[str, SavedParam], prefix: str | None) -> dict[str, Any]:
    moments = {
        state_key_of(part): unprefixed(prefix, tensors)
        for part, tensors in checkpoint.tensors.items()
        if part not in (MODEL, EMA)
    }
    states: dict[str, dict[str, Any]] = {}
    groups: dict[Hashable, dict[str, Any]] = {}
    by_name: dict[str, Any] = {}
    for name, saved in unprefixed(prefix, trained).items():
        own = {key: tensors[name] for key, tensors in moments.items() if name in tensors}
        if own or saved.values:
            step = {} if saved.step is None else {"step": torch.tensor(float(saved.step))}
            states[name] = {**saved.values, **step, **own}
        options = {key: value for key, value in saved.group.items() if key not in ("params", "param_names", "step")}
        options = {**_ADAMW, **options} if "exp_avg_sq" in moments else options
        groups.setdefault(saved.group_id, {**options, "params": []})["params"].append(name)
        # The spelling of flatten_optimizer_state_dict=True, which suits any grouping of the parameters.
        by_name.update((f"param_groups.{name}.{key}", value) for key, value in options.items())
    ordered = sorted(groups, key=lambda identity: repr(identity).rjust(100))
    return {"state": states, "param_groups": [groups[identity] for identity in ordered], **by_name}


def _leaves(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """DCP's flattening: it enters mappings, and lists that hold mappings or tensors."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, (*path, str(key)))
    elif isinstance(value, list) and _is_entered(value):
        for index, item in enumerate(value):
            yield from _leaves(item, (*path, index))
    else:
        yield path, value


def _is_entered(items: list[Any]) -> bool:
    return any(isinstance(i, Mapping | torch.Tensor) or (isinstance(i, list) and _is_entered(i)) for i in items)
