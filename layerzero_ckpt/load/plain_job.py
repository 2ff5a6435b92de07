"""The load of a plain PyTorch job: which checkpoints it reads, and how much of the run it restores."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from layerzero_ckpt.adapters.library_model import transformers_model
from layerzero_ckpt.adapters.local_tensor import LocalModelState
from layerzero_ckpt.adapters.plain import Models, Names, averaged_counts, collect_plain_state
from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.formats.metadata import ParallelLayout
from layerzero_ckpt.formats.registry import OpenedCheckpoint
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.load.choice import find_together, open_together, with_recovery_hint
from layerzero_ckpt.load.library_base import as_the_library_loads
from layerzero_ckpt.load.loader import Load, LoadTarget, OptimizerScope
from layerzero_ckpt.load.matcher import Matcher
from layerzero_ckpt.load.model_settings import require_same_settings
from layerzero_ckpt.load.options import FlagNames, LoadOptions
from layerzero_ckpt.load.run_state import RunStateLoad
from layerzero_ckpt.runtime import devices, user_state
from layerzero_ckpt.runtime.coordinator import Coordinator
from layerzero_ckpt.sharding.index import EMA
from layerzero_ckpt.tensors.garbage import without_garbage_collection
from optim_state.protocols import OptimizerLike

FLAGS = FlagNames(
    iteration="iteration={}",
    no_optimizer="weights_only=True, or no optimizer",
    allow_missing="allow_missing=[glob]",
    take_first_copy="take_first_copy=[glob]",
    allow_other_base="allow_other_base=True",
    base="base=",
)
_FLAGS_BESIDE_BASE = dataclasses.replace(
    FLAGS, no_optimizer="no optimizer (with base=, weights_only applies only to a new run)"
)
_BASE_ITERATION = "base=<the folder of iteration {}>"


@dataclass(frozen=True, eq=False, kw_only=True)
class PlainLoadRequest:
    """The arguments of `Checkpointer.load`, which documents them.

    Attributes:
        own: The run's own checkpoint, if it has one. If it has none, there is a base.
        locate_base: Gives the location of `base`, if there is one.
    """

    model: Models
    optimizer: OptimizerLike | None
    ema: Models | None
    state: Mapping[str, object] | None
    names: Names
    iteration: int | None
    own: CheckpointRef | None
    locate_base: Callable[[], Location] | None
    weights_only: bool
    allow_missing: Sequence[str]
    take_first_copy: Sequence[str]
    allow_other_base: bool
    allow_change: Sequence[str]

    @property
    def starts_from_base(self) -> bool:
        """Whether the run has no checkpoint of its own yet."""
        return self.own is None

    @property
    def resumes_beside_base(self) -> bool:
        """Whether the run has a checkpoint of its own, and the base only gives what that lacks."""
        return self.own is not None and self.locate_base is not None

    @property
    def takes_only_weights(self) -> bool:
        """With a base, `weights_only` is for the start alone, so that the same call later resumes fully."""
        return self.weights_only and not self.resumes_beside_base


class PlainLoadResult(NamedTuple):
    """What a load has given the job besides tensors."""

    checkpoint: Checkpoint  # the main one
    iteration: int
    values: dict[str, object]  # the plain ones of `state=`


def load_plain_job(coordinator: Coordinator, request: PlainLoadRequest) -> PlainLoadResult:
    """Steps of all ranks. Whatever can be known beforehand is raised before anything in the job changes."""
    options = _options(request)
    model, ema = coordinator.run_on_all(lambda: _collect(request))
    first, *bases = _open_sources(coordinator, request, Matcher(model, options))
    main = first.checkpoint
    same_layout = ParallelLayout(coordinator.size).has_same_ranks_as(main.metadata.layout)
    if same_layout:
        main = main.for_rank(coordinator.rank)

    only_weights = request.takes_only_weights
    target = LoadTarget(
        model=model,
        optimizer=request.optimizer,
        optimizer_scope=OptimizerScope.NONE if only_weights else OptimizerScope.ALL,
        ema=ema,
        ema_from_weights=only_weights and (request.starts_from_base or EMA not in main.tensors),
    )
    load = Load(coordinator, [OpenedCheckpoint(main, first.ref), *bases], target, options, same_layout=same_layout)
    run_state = None
    ema_counters = [] if target.ema_from_weights else list(averaged_counts(request.ema))
    saved_counts: list[int] = []
    with with_recovery_hint(coordinator, first.ref, FLAGS.iteration):
        require_same_settings(coordinator, request.model, main, request.allow_change)
        if not only_weights:
            entries = user_state.unwrapped(request.state)
            run_state = RunStateLoad(coordinator, main, entries, options, same_layout=same_layout)
        if ema_counters:
            saved_counts = coordinator.run_on_root(lambda: main.training_state("ema_counts").ema_counts or [])

    load.run()
    for counter, count in zip(ema_counters, saved_counts):
        counter.fill_(count)
    if run_state is None:
        iteration = 0 if request.starts_from_base else main.iteration
        return PlainLoadResult(main, iteration or 0, {})
    if request.optimizer is not None or request.state:
        run_state.warn_of_unclaimed()
    model_devices = devices.working_on(tensor.data for tensor in model.tensors)
    values = coordinator.run_on_all(lambda: run_state.restore(model_devices))
    return PlainLoadResult(main, main.iteration or 0, values)


def _options(request: PlainLoadRequest) -> LoadOptions:
    return LoadOptions(
        flags=_FLAGS_BESIDE_BASE if request.resumes_beside_base else FLAGS,
        allow_missing=request.allow_missing,
        take_first_copy=request.take_first_copy,
        allow_other_base=request.allow_other_base,
        bases_give_all=True,
        expects_new_adapters=request.takes_only_weights or request.starts_from_base,
    )


@without_garbage_collection()
def _collect(request: PlainLoadRequest) -> tuple[LocalModelState, LocalModelState | None]:
    model = collect_plain_state(request.model, request.names, request.optimizer, loading=True)
    if request.ema is None:
        return model, None
    return model, collect_plain_state(request.ema, request.names, loading=True, is_ema=True)


def _open_sources(coordinator: Coordinator, request: PlainLoadRequest, matcher: Matcher) -> list[OpenedCheckpoint]:
    """The run's own checkpoint, and the base unless that has every tensor."""
    if request.own is None:
        return [_open_base(coordinator, request, matcher)]
    own = open_together(coordinator, request.own, request.iteration, FLAGS.iteration)
    if request.locate_base is None:
        return [own]
    has_every_tensor = matcher.count_matches(own.checkpoint) == len(matcher.model.tensors)
    if coordinator.all_true(has_every_tensor):
        return [own]
    return [own, _open_base(coordinator, request, matcher)]


def _open_base(coordinator: Coordinator, request: PlainLoadRequest, matcher: Matcher) -> OpenedCheckpoint:
    assert request.locate_base
    location = coordinator.run_on_all(request.locate_base)
    ref = find_together(coordinator, location, None, _BASE_ITERATION)
    if ref is None:
        raise Mismatch(f"The base {location} does not exist or holds no checkpoint.")
    checkpoint = open_together(coordinator, ref, None, _BASE_ITERATION).checkpoint
    # A Hugging Face folder has two sets of names: Megatron's, and its own.
    as_stored = checkpoint.under_own_names
    model = None if request.names else transformers_model(request.model)
    if as_stored and coordinator.all_true(model is not None):
        return OpenedCheckpoint(as_the_library_loads(coordinator, as_stored, model, matcher.model), ref)
    if as_stored and coordinator.all_true(matcher.count_matches(as_stored) >= matcher.count_matches(checkpoint)):
        return OpenedCheckpoint(as_stored, ref)
    return OpenedCheckpoint(checkpoint, ref)
