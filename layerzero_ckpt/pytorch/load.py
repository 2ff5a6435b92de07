"""The load of a plain PyTorch job: which checkpoints it reads, and how much of the run it restores."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.engine.load.loader import Load, LoadTarget, OptimizerScope
from layerzero_ckpt.engine.load.matcher import Matcher
from layerzero_ckpt.engine.load.opening import open_together, with_recovery_hint
from layerzero_ckpt.engine.load.options import LoadOptions
from layerzero_ckpt.engine.load.unsaved_buffers import recorded_buffers
from layerzero_ckpt.errors import CheckpointError, Mismatch, UsageError
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.formats.metadata import ParallelLayout
from layerzero_ckpt.formats.native.reader import NativeCheckpoint
from layerzero_ckpt.formats.registry import OpenedCheckpoint
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.models.wrapper_names import is_adapter
from layerzero_ckpt.pytorch.base import BASE_ITERATION, FLAGS, WeightsOrigin, open_base
from layerzero_ckpt.pytorch.model_settings import require_same_settings
from layerzero_ckpt.pytorch.run_state import RunStateLoad
from layerzero_ckpt.run.finder import find_base, find_base_of
from layerzero_ckpt.sharding.index import EMA, MODEL
from layerzero_ckpt.state import job_files, user_state
from layerzero_ckpt.state.hf_model import buffers_by_config
from layerzero_ckpt.state.local_tensor import LocalModelState
from layerzero_ckpt.state.plain import Models, Names, averaged_counts, collect_plain_state
from layerzero_ckpt.state.unsaved_buffers import BufferRecord
from layerzero_ckpt.tensors import devices
from layerzero_ckpt.tensors.garbage import without_garbage_collection
from optim_state.protocols import OptimizerLike

_FLAGS_BESIDE_BASE = dataclasses.replace(
    FLAGS, no_optimizer="no optimizer (with base=, weights_only applies only to a new run)"
)


@dataclass(frozen=True, eq=False, kw_only=True)
class PlainLoadRequest:
    """The arguments of `Checkpointer.load`, which documents them.

    Attributes:
        own: The run's own checkpoint, if it has one. If it has none, there is a base.
        locate_base: Gives the location of `base`, if there is one.
        is_second_model: Whether a run is under way that trains another model.
        is_beside_run: Whether that run is this root's.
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
    allow_unused: bool
    restore_rng: bool
    is_second_model: bool
    is_beside_run: bool

    @property
    def has_run_state(self) -> bool:
        """Tell whether the call passes more of a run than its model."""
        return self.optimizer is not None or bool(self.state)

    @property
    def starts_from_base(self) -> bool:
        """Return whether the run has no checkpoint of its own yet."""
        return self.own is None

    @property
    def resumes_beside_base(self) -> bool:
        """Return whether the run has a checkpoint of its own, and the base only gives what that lacks."""
        return self.own is not None and self.locate_base is not None

    @property
    def takes_only_weights(self) -> bool:
        """Return whether the load takes only the weights.

        With a base, `weights_only` is for the start alone, so that the same call later resumes fully.
        """
        return self.weights_only and not self.resumes_beside_base

    @property
    def is_resume(self) -> bool:
        """Return whether the call restores an optimizer, which shows the model to be the one that the job trains."""
        return self.optimizer is not None and not self.takes_only_weights


class PlainLoadResult(NamedTuple):
    """What a load has given the job besides tensors."""

    checkpoint: Checkpoint  # the main one
    iteration: int
    values: dict[str, object]  # the plain ones of `state=`
    origin: WeightsOrigin
    is_from_base: bool
    has_all: bool  # whether the job has taken all that the checkpoint holds


def load_plain_job(coordinator: Coordinator, request: PlainLoadRequest) -> PlainLoadResult:
    """Load a checkpoint into a plain PyTorch job.

    All ranks call it. Whatever can be known beforehand is raised before anything in the job changes.
    """
    options = _options(request)
    model, ema = coordinator.run_on_all(lambda: _collect(request))
    matcher = Matcher(model, options)
    own = None
    if request.own:
        own = open_together(
            coordinator, request.own, request.iteration, FLAGS.iteration, will_train=request.has_run_state
        )
    if own and _wants_base_alone(coordinator, request, own.checkpoint, model):
        return load_plain_job(coordinator, dataclasses.replace(request, own=None, weights_only=True))
    (main, ref), *bases = _open_sources(coordinator, request, own, matcher)
    same_layout = ParallelLayout(coordinator.size).has_same_ranks_as(main.metadata.layout)
    if same_layout:
        main = main.for_rank(coordinator.rank)

    only_weights = request.takes_only_weights
    module = None if request.names else request.model
    with with_recovery_hint(coordinator, ref, FLAGS.iteration):
        require_same_settings(coordinator, request.model, main, request.allow_change)
        unsaved_buffers = expected_buffers(coordinator, module, model, main, options, same_layout=same_layout)
    target = LoadTarget(
        model=model,
        optimizer=request.optimizer,
        optimizer_scope=OptimizerScope.NONE if only_weights else OptimizerScope.ALL,
        ema=ema,
        ema_from_weights=only_weights and (request.starts_from_base or EMA not in main.tensors),
        unsaved_buffers=unsaved_buffers,
    )
    load = Load(coordinator, [OpenedCheckpoint(main, ref), *bases], target, options, same_layout=same_layout)
    run_state = None
    ema_counters = [] if target.ema_from_weights else list(averaged_counts(request.ema))
    saved_counts: list[int] = []
    with with_recovery_hint(coordinator, ref, FLAGS.iteration):
        if not only_weights:
            entries = user_state.unwrapped(request.state)
            run_state = RunStateLoad(coordinator, main, entries, options, same_layout=same_layout)
        if run_state and request.optimizer is not None:
            coordinator.run_on_all(run_state.require_all_claimed)
        if ema_counters:
            saved_counts = coordinator.run_on_rank_0(lambda: main.training_state("ema_counts").ema_counts or [])

    load.run()
    if coordinator.is_rank_0:
        job_files.note_plain_load(request.model, main)
    for counter, count in zip(ema_counters, saved_counts):
        counter.fill_(count)
    origin = _origin(coordinator, request, OpenedCheckpoint(main, ref), bases)
    has_all = not request.starts_from_base and _takes_all(coordinator, request, main)
    if run_state is None:
        iteration = 0 if request.starts_from_base else main.iteration
        return PlainLoadResult(main, iteration or 0, {}, origin, request.starts_from_base, has_all)
    if request.has_run_state or not request.is_second_model:
        model_devices = devices.working_on(tensor.data for tensor in model.tensors)
        coordinator.run_on_all(functools.partial(run_state.restore, model_devices, with_rng=request.restore_rng))
    return PlainLoadResult(
        main, main.iteration or 0, run_state.plain_values(), origin, request.starts_from_base, has_all
    )


def _takes_all(coordinator: Coordinator, request: PlainLoadRequest, own: Checkpoint) -> bool:
    """Tell whether the call has a place for everything in the checkpoint. Steps of all ranks."""
    if request.is_resume:
        return True  # or the load has failed, unless the user has excused what is missing
    parts = {MODEL} if request.ema is None else {MODEL, EMA}

    def has_all() -> bool:
        if not parts.issuperset(own.parts) or not isinstance(own, NativeCheckpoint):
            return False
        passed = set() if request.takes_only_weights else set(request.state or ())
        try:
            return passed.issuperset(own.training_state("user_objects").user_objects or ())
        except CheckpointError:  # a load of the weights needs none of this
            return False

    return coordinator.run_on_rank_0(has_all)


def _wants_base_alone(
    coordinator: Coordinator, request: PlainLoadRequest, own: Checkpoint, model: LocalModelState
) -> bool:
    """Tell whether the call fills a reference model, which must be the same after a restart as before.

    Raises:
        UsageError: It may as well ask for the trained weights.
    """
    if request.locate_base is None or request.has_run_state or request.iteration is not None:
        return False
    has_adapters = not coordinator.all_true(not any(is_adapter(tensor.name) for tensor in model.tensors))
    if own.has_adapters and has_adapters:
        return False
    if request.is_beside_run:
        return own.has_adapters or request.weights_only or not own.caveats.left_out
    if request.weights_only or own.has_adapters:
        remedy = "add the adapters to the model first" if own.has_adapters else "leave out weights_only=True"
        raise UsageError(
            f"This call could mean the base's weights, or the trained ones in {own.location}. Nothing was changed.",
            remedy=f"For a reference model pass base_only=True. For the trained weights, {remedy}.",
        )
    return False


def expected_buffers(
    coordinator: Coordinator,
    module: Models | None,
    model: LocalModelState,
    main: Checkpoint,
    options: LoadOptions,
    *,
    same_layout: bool,
) -> dict[str, BufferRecord]:
    """Find what the non-persistent buffers should hold: by the save, or by the config of a transformers model."""
    if coordinator.all_true(not model.unsaved_buffers):
        return {}
    if same_layout:
        recorded = coordinator.run_on_all(lambda: recorded_buffers(main, coordinator.rank))
    else:
        recorded = coordinator.run_on_rank_0(lambda: recorded_buffers(main, None))

    def complete() -> dict[str, BufferRecord]:
        if module is None or (recorded and not options.allow_change):
            return recorded
        computed = buffers_by_config(module)
        return {name: BufferRecord.of(buffer, step=1) for name, buffer in computed.items()} or recorded

    return coordinator.run_on_all(complete)


def _origin(
    coordinator: Coordinator, request: PlainLoadRequest, main: OpenedCheckpoint, bases: Sequence[OpenedCheckpoint]
) -> WeightsOrigin:
    if request.starts_from_base:
        return WeightsOrigin(main.ref)
    if bases:
        left_out = {} if request.allow_other_base else main.checkpoint.caveats.left_out
        return WeightsOrigin(bases[0].ref, left_out)
    if main.checkpoint.caveats.left_out:  # the script has supplied them
        return WeightsOrigin(None, main.checkpoint.caveats.left_out)
    if request.locate_base:
        with suppress(CheckpointError):  # this load has not needed it
            return WeightsOrigin(_find_base(coordinator, request))
    is_in_root = main.ref.root is not None and main.ref.location.parent.path == main.ref.root.path
    is_spread = isinstance(main.checkpoint, NativeCheckpoint) and main.checkpoint.files.are_on_several_disks
    return WeightsOrigin(main.ref if is_in_root and not is_spread else None)


def _options(request: PlainLoadRequest) -> LoadOptions:
    return LoadOptions(
        flags=_FLAGS_BESIDE_BASE if request.resumes_beside_base else FLAGS,
        allow_missing=request.allow_missing,
        take_first_copy=request.take_first_copy,
        allow_other_base=request.allow_other_base,
        allow_change=request.allow_change,
        allow_unexpected=request.allow_unused,
        bases_give_all=True,
        expects_new_adapters=request.takes_only_weights or request.starts_from_base,
    )


@without_garbage_collection()
def _collect(request: PlainLoadRequest) -> tuple[LocalModelState, LocalModelState | None]:
    model = collect_plain_state(request.model, request.names, request.optimizer, loading=True)
    if request.ema is None:
        return model, None
    return model, collect_plain_state(request.ema, request.names, loading=True, is_ema=True)


def _open_sources(
    coordinator: Coordinator, request: PlainLoadRequest, own: OpenedCheckpoint | None, matcher: Matcher
) -> list[OpenedCheckpoint]:
    """Return the run's own checkpoint, and the base unless that has every tensor."""
    model = None if request.names else request.model
    if own is None:
        return [
            open_base(coordinator, _find_base(coordinator, request), model, matcher, will_train=request.has_run_state)
        ]
    place = own.checkpoint.metadata.base
    if request.locate_base is None and place is None:
        return [own]
    if coordinator.all_true(matcher.count_matches(own.checkpoint) == len(matcher.model.tensors)):
        return [own]
    given = coordinator.run_on_all(request.locate_base) if request.locate_base else None
    ref = find_base_of(coordinator, own.ref.location, place, given, BASE_ITERATION)
    if ref is None and given is not None:
        raise _no_base_in(given)
    return [own] if ref is None else [own, open_base(coordinator, ref, model, matcher)]


def _no_base_in(location: Location) -> Mismatch:
    return Mismatch(f"The base {location} does not exist or holds no checkpoint.")


def _find_base(coordinator: Coordinator, request: PlainLoadRequest) -> CheckpointRef:
    assert request.locate_base
    location = coordinator.run_on_all(request.locate_base)
    ref = find_base(coordinator, location, None, BASE_ITERATION)
    if ref is None:
        raise _no_base_in(location)
    return ref
