"""What one Megatron process keeps between saves: its team, its savers, and the placement of its model."""

from __future__ import annotations

import functools
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from megatron.core import mpu
from torch import nn

from ..adapters import megatron as adapter
from ..adapters.models import describe
from ..adapters.slots import Live
from ..engine.pending import PendingSave
from ..engine.retention import Policy
from ..engine.saving import Saver
from ..engine.team import Team
from ..errors import Unsupported, log, some
from ..layout import stages
from ..storage.locations import locate
from ..storage.manifest import Identity
from . import versions

_current: Job | None = None


def current() -> Job:
    """All ranks make it together, on first use. A restart within the process makes a new one."""
    global _current
    world = dist.group.WORLD if dist.is_initialized() else None
    if _current is None or _current.world is not world:
        versions.require_supported()
        _current = Job(world)
    return _current


def existing() -> Job | None:
    return _current


def position() -> adapter.Position:
    return adapter.Position(
        (mpu.get_tensor_model_parallel_rank(), mpu.get_tensor_model_parallel_world_size()),
        (mpu.get_expert_tensor_parallel_rank(), mpu.get_expert_tensor_parallel_world_size()),
        (mpu.get_expert_model_parallel_rank(), mpu.get_expert_model_parallel_world_size()),
    )


def parallel_state() -> dict[str, Any]:
    found = {"global_rank": dist.get_rank() if dist.is_initialized() else 0}
    kinds = {"tp": "tensor_model", "pp": "pipeline_model", "dp": "data", "cp": "context", "ep": "expert_model"}
    for short, kind in kinds.items():
        found[f"{short}_rank"] = getattr(mpu, f"get_{kind}_parallel_rank")()
        found[f"{short}_degree"] = getattr(mpu, f"get_{kind}_parallel_world_size")()
    virtual = mpu.get_virtual_pipeline_model_parallel_world_size() or 1
    return {**found, "vp_degree": virtual, "vp_stages": list(range(virtual))}


class Job:
    def __init__(self, world: object) -> None:
        self.world, self.team = world, Team()
        self.in_flight: tuple[PendingSave, Callable[[], None]] | None = None
        self.resumed: dict[str, Identity | None] = {}  # by root
        self.deferred_load: Callable[..., Any] | None = None
        self.in_setup = False
        self.finetune_is_implied = False  # by a start from --pretrained-checkpoint, and not by the user's flag
        self.resumed_streams: tuple[int, dict[str, Any]] | None = None  # with the consumed samples at the resume
        self._savers: dict[str, Saver] = {}
        self._placers: weakref.WeakKeyDictionary[nn.Module, adapter.MegatronPlacer] = weakref.WeakKeyDictionary()

    @functools.cached_property
    def poll_team(self) -> Team:
        """For the training thread, while a background save uses the other."""
        return Team()

    def layout(self) -> dict[str, Any]:
        state = parallel_state()
        sizes = {key.removesuffix("_degree"): size for key, size in state.items() if key.endswith("_degree")}
        order = {"order": "tp-pp-dp"} if getattr(versions.get_args(), "use_tp_pp_dp_mapping", False) else {}
        return {"world_size": self.team.size, **sizes, **order}

    def saver(self, path: str, keep: Sequence[Policy]) -> Saver:
        root = locate(path)
        if str(root) not in self._savers:
            self._savers[str(root)] = Saver(root, self.team, keep)
        saver = self._savers[str(root)]
        saver.parent = self.resumed.pop(str(root), saver.parent)
        return saver

    def finish_save(self) -> None:
        """Wait for the background save, and raise its error."""
        if self.in_flight:
            pending, on_durable = self.in_flight
            try:
                pending.result()
            finally:
                if pending.seen:  # not after Ctrl-C
                    self.in_flight = None
            on_durable()

    def settle(self) -> None:
        self.finish_save()
        for saver in self._savers.values():
            saver.settle()

    def place(self, chunks: Sequence[nn.Module]) -> None:
        """A step of all ranks, since a stage's layer numbers depend on the stages before it."""
        if self.team.everyone(all(chunk in self._placers for chunk in chunks)):
            return
        here = position()
        first, size = mpu.get_pipeline_model_parallel_rank(), mpu.get_pipeline_model_parallel_world_size()

        def survey() -> dict[int, list[str]]:
            for number, chunk in enumerate(chunks):
                if here.cuts_tensors:
                    with _virtual_stage(number if len(chunks) > 1 else None):
                        adapter.note_regions(chunk)
            speaks = size > 1 and not mpu.get_data_parallel_rank(with_context_parallel=True) and not here.tp[0]
            return (
                {first + i * size: [n for n, _ in adapter.parameters(c)] for i, c in enumerate(chunks)}
                if speaks
                else {}
            )

        offsets = self.team.decide(survey, _layer_offsets)
        for number, chunk in enumerate(chunks):
            stage = first + number * size
            self._placers[chunk] = adapter.MegatronPlacer(chunk, here, stage, offsets.get(stage, Counter()))

    def describe(self, chunks: Sequence[nn.Module], optimizer: Any, *, loading: bool = False) -> Live:
        return describe(chunks, [self._placers[chunk] for chunk in chunks], optimizer, loading=loading)


@contextmanager
def _virtual_stage(number: int | None) -> Iterator[None]:
    """0.12 reads the virtual stage from a global."""
    before = mpu._VIRTUAL_PIPELINE_MODEL_PARALLEL_RANK
    mpu._VIRTUAL_PIPELINE_MODEL_PARALLEL_RANK = before if number is None else number
    try:
        yield
    finally:
        mpu._VIRTUAL_PIPELINE_MODEL_PARALLEL_RANK = before


def _layer_offsets(reports: list[dict[int, list[str]]]) -> dict[int, Counter[str]]:
    names = dict(sorted(item for report in reports for item in report.items()))
    seen = Counter(name for each in names.values() for name in set(each) if not stages.split_layer(name))
    # Under multi-token prediction, Megatron keeps the stages' embeddings equal.
    repeated = [name for name, count in seen.items() if count > 1 and not name.endswith("word_embeddings.weight")]
    if numbered := [name for name in repeated if re.search(r"\.[0-9]+\.[^.]+\.", name)]:
        raise Unsupported(
            f"Several pipeline stages have {some(numbered)}, and their layers cannot be told apart. "
            "Keep a stage's layers in a list whose name ends in `layers` or `blocks`."
        )
    if repeated:
        log.warning(
            "Several pipeline stages have %s. Each keeps its own; another layout takes the first.", some(repeated)
        )
    return dict(zip(names, stages.layer_offsets([stages.count_layers(each) for each in names.values()])))
