"""Parameter groups at load, when they may be cut differently from the saved ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch

# These choose a kernel or describe the group itself, so they stay as the job has them.
_OWN = frozenset(("params", "param_names", "step", "foreach", "fused", "capturable", "differentiable"))
_UNIVERSAL = frozenset(("lr", "initial_lr", "betas", "eps", "weight_decay"))


class SavedParam(NamedTuple):
    """What a checkpoint holds for one parameter, besides its elementwise state."""

    values: dict[str, Any]  # such as `step`, or a factored moment
    group: dict[str, Any]
    group_id: Hashable  # equal for the parameters of one saved group
    kind: str | None = None  # the optimizer's class, where the format tells
    attributes: dict[str, Any] = {}  # noqa: RUF012  of the optimizer itself, such as EMA's num_updates
    same_shard: bool = False  # whether `values` belong to just the shard that was asked for

    @property
    def step(self) -> Any:
        return self.values.get("step", self.group.get("step"))


class LiveGroup(NamedTuple):
    options: dict[str, Any]
    kind: str
    saved: Sequence[SavedParam]


def same(first: Any, second: Any) -> bool:
    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return value.tolist() if hasattr(value, "tolist") else value

    return bool(plain(first) == plain(second))


def saved_options(groups: Sequence[LiveGroup], only: Collection[str] | None) -> tuple[list[dict[str, Any]], set[str]]:
    """For each live group the options to take from the checkpoint, and the names of those that cannot be taken.

    An option is taken if the group's parameters were all saved with one value, unless the job has split a saved
    group in order to set that very option differently.
    """
    heirs: dict[Hashable, list[LiveGroup]] = defaultdict(list)
    origins = [list({saved.group_id: saved for saved in group.saved}.values()) for group in groups]
    for group, sources in zip(groups, origins):
        for source in sources:
            heirs[source.group_id].append(group)
    split = {
        (origin, key)
        for origin, (first, *rest) in heirs.items()
        for key in first.options.keys() - _OWN
        if any(not same(first.options[key], other.options.get(key)) for other in rest)
    }
    taken, left = [], set()
    for group, sources in zip(groups, origins):
        options = {}
        for key, value in sources[0].group.items() if sources else ():
            if key in _OWN or (only is not None and (key not in only or key not in group.options)):
                continue
            if (
                only is None
                and sources[0].kind != group.kind
                and not (key in _UNIVERSAL and key in {*group.options, "initial_lr"})
            ):
                continue
            if all(same(s.group.get(key), value) and (s.group_id, key) not in split for s in sources):
                options[key] = value
            else:
                left.add(key)
        taken.append(options)
    return taken, left


def set_option(options: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(live := options.get(key), torch.Tensor):
        live.copy_(torch.as_tensor(value))  # captured graphs hold its address
    else:
        options[key] = value.item() if isinstance(value, torch.Tensor) and isinstance(live, float) else value
