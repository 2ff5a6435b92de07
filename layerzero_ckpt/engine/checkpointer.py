"""The engine for any PyTorch job."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from optim_state.habits import has_stepped
from optim_state.names import is_a

from ..adapters.models import AVERAGE, describe, plain_placer
from ..adapters.optimizers import groups_of
from ..adapters.slots import Live
from ..errors import CheckpointError, Mismatch, StorageError, UsageError, log, some
from ..formats import discovery
from ..layout.catalogue import EMA, MODEL
from ..storage.locations import PathLike, locate
from ..storage.rank_file import SECTION
from ..storage.tracker import RELEASE
from . import devices, matching, user_state
from .finding import Opened, advising, find_together, open_together
from .loading import Load, OptimizerState, same_layout
from .matching import Rules
from .pending import PendingSave
from .retention import Policy
from .run_state import RunState, capture_run
from .saving import Capture, Saver
from .snapshot import Snapshot, Watcher
from .team import Team

Models = nn.Module | Sequence[nn.Module]
Names = Mapping[str, str] | Sequence[Mapping[str, str]] | None
_ITERATION = "iteration={}"


@dataclass(frozen=True)
class Restored:
    iteration: int
    state: dict[str, Any]  # the plain values of `state`


class Checkpointer:
    """Saves into, and loads from, one folder or URL. All ranks of `group` make it and call its methods together."""

    def __init__(
        self,
        root: PathLike,
        keep: Policy | Iterable[Policy] | None = None,
        group: Any = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        policies: list[Any] = list(keep) if isinstance(keep, Iterable) else [] if keep is None else [keep]
        if not all(hasattr(policy, "select") for policy in policies):
            raise UsageError(f"keep takes policies such as KeepLast(3) and KeepEvery(1000), not {keep!r}.")
        team = self._team = Team(group)
        self._root = team.each(lambda: locate(root, storage_options))
        self._options, self._closed = storage_options, False
        self._saver = Saver(self._root, team, policies)
        try:
            self._saver.prepare()
        except StorageError as error:
            if not team.first(lambda: discovery.find(self._root, None, _ITERATION, warn=False) is not None):
                raise
            if not team.rank:
                log.warning("%s Loading works; a save will fail.", error)

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.close()
        except CheckpointError as failure:
            if error is None:
                raise
            log.error("The last background save failed: %s", failure)

    def close(self) -> None:
        """Waits for a background save and for pruning, and raises an error that has not been seen."""
        self._closed = True
        try:
            self._saver.close()
        finally:
            if not self._saver.busy:  # after Ctrl-C the save goes on, and needs the other ranks
                self._team.close()

    def save(
        self,
        iteration: int,
        model: Models,
        optimizer: Any = None,
        *,
        ema: Models | None = None,
        state: Mapping[str, Any] | None = None,
        names: Names = None,
        only_trainable: bool = False,
    ) -> str:
        """Durable on return. Gives the checkpoint's folder."""
        return self._saver.save(*self._request(iteration, model, optimizer, ema, state, names, only_trainable))

    def save_async(
        self,
        iteration: int,
        model: Models,
        optimizer: Any = None,
        *,
        ema: Models | None = None,
        state: Mapping[str, Any] | None = None,
        names: Names = None,
        only_trainable: bool = False,
    ) -> PendingSave:
        """Returns once everything is copied, so any change after that is safe. Waits for an earlier save first."""
        return self._saver.save_async(*self._request(iteration, model, optimizer, ema, state, names, only_trainable))

    def _request(
        self,
        iteration: int,
        model: Models,
        optimizer: Any,
        ema: Models | None,
        state: Any,
        names: Names,
        only_trainable: bool,
    ) -> tuple[int, Capture, dict[str, Any]]:
        self._require_open()
        iteration = operator.index(iteration) if hasattr(iteration, "__index__") else iteration

        def capture(watch: Watcher) -> Snapshot:
            live = _describe(model, names, optimizer)
            used = devices.working_on(slot.data for slot in live.slots)
            devices.synchronize(used)  # counters are read here, ahead of the large tensors
            values = {"iteration": iteration, **capture_run(state, self._team.rank, self._team.size, used)}
            averaged = None if ema is None else _describe(ema, names, is_ema=True)
            values[SECTION]["ema_counts"] = [int(count) for count in _ema_counters(ema)]
            if only_trainable:
                _count_trained_as_trainable(live, optimizer)
            return Snapshot(live, optimizer, values, ema=averaged, only_trainable=only_trainable, watch=watch)

        return iteration, capture, {"layout": {"world_size": self._team.size}}

    def load(
        self,
        model: Models,
        optimizer: Any = None,
        *,
        ema: Models | None = None,
        state: Mapping[str, Any] | None = None,
        names: Names = None,
        iteration: int | None = None,
        base: PathLike | None = None,
        weights_only: bool = False,
        allow_missing: str | Iterable[str] = (),
    ) -> Restored | None:
        """Loads in place. None if there is no checkpoint yet and no `base`.

        `base` gives whatever the root does not. With a base, `weights_only` applies to a start from it, so the same
        call resumes fully once the run has a checkpoint of its own.
        """
        self._require_open()
        self._saver.settle()
        team = self._team
        globs = [allow_missing] if isinstance(allow_missing, str) else list(allow_missing)
        rules = Rules(_ITERATION, "weights_only=True, or no optimizer", "allow_missing=[glob]", globs)
        rules.base_flag, rules.bases_give_all = "base=", True
        if iteration is not None and not hasattr(iteration, "__index__") and str(iteration) != RELEASE:
            raise UsageError(f"The iteration must be a whole number, not {iteration!r}.")
        found = find_together(team, self._root, iteration, _ITERATION)
        if found is None and base is None:
            if not team.rank:
                log.info("%s holds no checkpoint: this is a new run.", self._root)
            return None

        live = team.each(lambda: _describe(model, names, optimizer, loading=True))
        averaged = team.each(lambda: None if ema is None else _describe(ema, names, loading=True, is_ema=True))
        sources = [open_together(team, found, iteration, _ITERATION)] if found else []
        own = [opened.checkpoint for opened in sources]
        if base is not None and not team.everyone(bool(own) and all(matching.find(s, own, rules) for s in live.slots)):
            sources.append(self._open_base(base, live))
        main = sources[0].checkpoint
        weights_only = weights_only and (base is None or found is None)
        if base is not None and found:
            rules.no_optimizer_flag = "no optimizer (with base=, weights_only applies only to a new run)"
        own_rank = team.rank if same_layout(main, {"world_size": team.size}) else None
        restart_ema = weights_only and (found is None or EMA not in main.tensors)

        wanted: OptimizerState = "none" if weights_only else "all"
        load = Load(
            team, sources, rules, live, optimizer, wanted, ema=averaged, ema_from_weights=restart_ema, own_rank=own_rank
        )
        with advising(team, sources[0].found, _ITERATION):
            run = None if weights_only else RunState(team, main, own_rank, user_state.unwrapped(state), rules)
            counts = team.first(lambda: main.values("ema_counts").get("ema_counts", [])) if _ema_counters(ema) else []
        load.run()
        for counter, count in zip(_ema_counters(ema), () if restart_ema else counts):
            counter.fill_(count)
        if found:
            self._saver.parent = main.identity
        if run and (optimizer is not None or state):
            run.warn_of_unclaimed(rules)
        fresh = weights_only and found is None
        used = devices.working_on(slot.data for slot in live.slots)
        return Restored(0 if fresh else main.iteration or 0, team.each(lambda: run.restore(used)) if run else {})

    def _open_base(self, base: PathLike, live: Live) -> Opened:
        location = self._team.each(lambda: locate(base, self._options if _same_scheme(base, self._root) else None))
        if (found := find_together(self._team, location, None, "base=<the folder of iteration {}>")) is None:
            raise Mismatch(f"The base {location} does not exist or holds no checkpoint.")
        checkpoint = open_together(self._team, found, None, "base=<the folder of iteration {}>").checkpoint
        if (native := checkpoint.native) is not None:  # a Hugging Face folder has two sets of names
            hits = [sum(slot.name in each.tensors[MODEL] for slot in live.slots) for each in (checkpoint, native)]
            if self._team.everyone(hits[1] >= hits[0]):
                checkpoint = native
        return Opened(checkpoint, found)

    def _require_open(self) -> None:
        if self._closed:
            raise UsageError("This Checkpointer is closed. Make a new one.")


def _same_scheme(path: PathLike, root: object) -> bool:
    return "://" not in str(root) or str(path).partition("://")[0] == str(root).partition("://")[0]


def _chunks(model: Models) -> list[nn.Module]:
    return list(model) if isinstance(model, list | tuple) else [model]  # type: ignore[list-item]


def _describe(
    model: Models, names: Names, optimizer: Any = None, *, loading: bool = False, is_ema: bool = False
) -> Live:
    chunks = _chunks(model)
    maps = [names] * len(chunks) if names is None or isinstance(names, Mapping) else list(names)
    if len(maps) != len(chunks):
        raise UsageError(f"names has {len(maps)} mappings for {len(chunks)} modules.")
    live = describe(chunks, [plain_placer(each) for each in maps], optimizer, loading=loading, is_ema=is_ema)
    if given := {name for each in maps for name in (each or {}).values() if name}:
        held = {name for slot in live.slots for name in (slot.name, *slot.aliases)}
        if isinstance(names, Mapping) and not any(n in held or any(h.startswith(f"{n}.") for h in held) for n in given):
            raise UsageError(f"names= maps {some(names)}, but the model has no such tensor or module.")
    return live


def _ema_counters(ema: Models | None) -> list[torch.Tensor]:
    """Those of torch's AveragedModel."""
    modules = (module for chunk in (() if ema is None else _chunks(ema)) for module in chunk.modules())
    return [module.get_buffer("n_averaged") for module in modules if is_a(module, AVERAGE)]


def _count_trained_as_trainable(live: Live, optimizer: Any) -> None:
    """A parameter that was stepped and then frozen no longer equals the base's."""
    for group in groups_of(live, optimizer):
        for param, slots in group.params:
            for slot in slots if has_stepped(group.optimizer.state.get(param)) else ():
                slot.trainable = True
