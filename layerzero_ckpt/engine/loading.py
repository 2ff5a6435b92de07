"""A load: check everything on every rank, then read each rank's own bytes into place."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch

from ..adapters.slots import Live, Slot
from ..errors import Mismatch, log, some, throughput
from ..formats.checkpoint import Checkpoint, natural
from ..layout.assignment import Report, assign
from ..layout.catalogue import EMA, MODEL
from ..storage import reader
from . import devices, matching
from .finding import Opened, advising
from .matching import Findings, Match, Rules
from .optimizer_loading import OptimizerLoad
from .snapshot import is_empty
from .team import Team

OptimizerState = Literal["all", "ema", "none"]


def same_layout(checkpoint: Checkpoint, layout: dict[str, Any]) -> bool:
    """The sizes of parallelism agree, so each rank can take up its own earlier state. The wrapper may differ."""

    def essentials(sizes: dict[str, Any]) -> dict[str, Any]:
        return {key: size for key, size in sizes.items() if key != "dp" and (size != 1 or key == "world_size")}

    return essentials(checkpoint.about.get("layout") or {}) == essentials(layout)


class Load:
    """Made by all ranks together. If that raises, nothing has changed."""

    def __init__(
        self,
        team: Team,
        sources: Sequence[Opened],
        rules: Rules,
        live: Live,
        optimizer: Any,
        wanted: OptimizerState,
        *,
        ema: Live | None = None,
        ema_from_weights: bool = False,
        own_rank: int | None = None,
    ) -> None:
        """Later sources give the weights that the first lacks. `own_rank` is set on the layout of the save."""
        self._started = time.perf_counter()
        self._team, self._found, self._rules, self._live, self._ema = team, sources[0].found, rules, live, ema
        self._checkpoints = [opened.checkpoint for opened in sources]
        self._main, self._own_rank = self._checkpoints[0], own_rank
        self._weights: list[tuple[Slot, Match, str]] = []
        self._optimizer: OptimizerLoad | None = None
        self._ema_updates: int | None = None
        if own_rank is not None:
            self._main.read_as(own_rank)
        with advising(team, self._found, rules.iteration_flag):
            team.decide(lambda: self._plan(optimizer, wanted, ema_from_weights), self._judge)

    def _plan(self, optimizer: Any, wanted: OptimizerState, ema_from_weights: bool) -> tuple[Findings, Report]:
        findings, rules, main = Findings(), self._rules, self._main
        matches = {}
        for slot in self._live.slots:
            sources = self._checkpoints if rules.bases_give_all or slot.ignored else [main]
            if match := matching.match(slot, sources, rules, findings):
                matches[slot] = match
            elif slot.ignored and not rules.excuses(slot.name):
                findings.warning("These ignored parameters are not stored, and stay as the script set them", slot.name)
        self._weights = [(slot, match, MODEL) for slot, match in matches.items()]
        # An average that is allowed to be missing starts from the stored weight.
        trained = {slot.name for slot in self._live.slots if slot.trainable and not rules.excuses(slot.name)}
        for slot in self._ema.slots if self._ema else ():
            averaged = not ema_from_weights and (slot.name in trained or matching.find(slot, [main], rules, EMA))
            part = EMA if averaged else MODEL
            if match := matching.match(slot, [main] if averaged else self._checkpoints, rules, findings, part):
                self._weights.append((slot, match, part))

        self._extra_state = main.extra_state(self._live.extra_state)
        for name, (_, module) in self._live.extra_state.items() if rules.strict_extra_state else ():
            for base in self._checkpoints[1:] if name not in self._extra_state else ():
                self._extra_state.update(base.extra_state([name]))
            if name not in self._extra_state and not rules.excuses(name) and not is_empty(module.get_extra_state()):
                findings.problem(
                    f"missing from the checkpoint (to go on without them: {rules.allow_missing_flag})", name
                )

        if optimizer is not None and wanted == "all" and not main.has_optimizer:
            why = main.unavailable or "It was saved without."
            findings.problem(
                "needed, but not in the checkpoint", f"the optimizer's state. {why} Pass {rules.no_optimizer_flag}."
            )
        elif optimizer is not None and (wanted == "all" or (wanted == "ema" and EMA in main.tensors)):
            self._optimizer = OptimizerLoad(self._live, optimizer, main, matches, rules, findings)
            (self._optimizer.plan_everything if wanted == "all" else self._optimizer.plan_ema)()
            if EMA in main.tensors:
                self._ema_updates = main.values("ema_updates", rank=self._own_rank or 0).get("ema_updates")

        report = Report.of((slot.name, slot.holding(MODEL, slot.data.dtype)) for slot in self._live.slots)
        report.aliases = {match.name: slot.name for slot, match in matches.items() if match.name != slot.name}
        report.aliases.update((alias, slot.name) for slot in self._live.slots for alias in slot.aliases)
        report.extra_state = tuple(self._live.extra_state)
        return findings, report

    def _judge(self, results: list[tuple[Findings, Report]]) -> None:
        """On rank 0: the job's own shards must form whole tensors, and it must have a place for all that is stored."""
        job, _ = assign([report for _, report in results], [0] * len(results))
        merged, rules, main = Findings(), self._rules, self._main
        for findings, _ in results:
            for mine, theirs in ((merged.problems, findings.problems), (merged.warnings, findings.warnings)):
                for heading, items in theirs.items():
                    mine[heading] = list(dict.fromkeys([*mine.get(heading, ()), *items]))
        used = {*job.tensors.get(MODEL, ()), *job.aliases, *job.extra_state}
        stored = [*main.tensors[MODEL], *(main.extra_state_names if rules.strict_extra_state else ())]
        read = {id(main.tensors[MODEL][name]) for name in main.tensors[MODEL].keys() & used}
        for name in stored:
            is_copy = name in main.ties or id(main.tensors[MODEL].get(name)) in read
            if name not in used and not is_copy and not rules.excuses(name):
                merged.problem(
                    f"in the checkpoint, but not in the model (to leave them out: {rules.allow_missing_flag})", name
                )
        if merged.problems:
            lists = (
                f"\n{heading[0].upper()}{heading[1:]}:\n  " + "\n  ".join(sorted(items, key=natural))
                for heading, items in merged.problems.items()
            )
            raise Mismatch(f"{main.location} does not fit this job. Nothing was changed.{''.join(lists)}")
        for heading, items in merged.warnings.items():
            log.warning("%s: %s.", heading, some(items))
        if self._own_rank is None or not used.issuperset(main.ties):
            main.drifted  # noqa: B018  warns if tied copies differ

    def run(self) -> None:
        team = self._team
        with advising(team, self._found, self._rules.iteration_flag):
            size = team.decide(self._read, lambda sizes: sum(sizes))
        team.each(self._finish)
        if not team.rank:
            log.info("Loaded %s: %s", self._main.location, throughput(size, time.perf_counter() - self._started))

    def _targets(self) -> Iterator[tuple[Slot, Match, str, torch.Tensor]]:
        yield from ((slot, match, part, slot.data) for slot, match, part in self._weights if slot.shard.numel)
        if self._optimizer:
            yield from self._optimizer.targets()

    @torch.no_grad()
    def _read(self) -> int:
        requests = [
            reader.Request(f"{match.name} ({part})", match.source(slot, part), slot.shard, target)
            for slot, match, part, target in self._targets()
        ]
        used = devices.working_on(request.target for request in requests)
        devices.synchronize(used)
        plain = [devices.is_plain(request.target) for request in requests]
        size = reader.fill(
            (request for request, direct in zip(requests, plain) if direct), lambda _: self._team.check()
        )
        for request in (request for request, direct in zip(requests, plain) if not direct):
            staged = torch.empty(request.target.shape, dtype=request.target.dtype, device="cpu")
            size += reader.fill([request._replace(target=staged)])
            request.target.copy_(staged)
        devices.synchronize(used)
        return size

    @torch.no_grad()
    def _finish(self) -> None:
        if self._optimizer:
            self._optimizer.finish(self._ema_updates)
        for name, value in self._extra_state.items():
            self._live.extra_state[name][1].set_extra_state(value)
        for step in (*self._live.after_load, *(self._ema.after_load if self._ema else ())):
            step()
