"""What one Megatron process keeps between saves and loads: its coordinator, its runs, and how it was started."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch import nn

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.engine.background import PendingSave
from layerzero_ckpt.engine.save.staging import Staging
from layerzero_ckpt.formats.metadata import ParallelLayout
from layerzero_ckpt.formats.training_state import RngState
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.megatron import mindspeed_mm, parallelism, versions
from layerzero_ckpt.megatron.chunks import make_resolvers
from layerzero_ckpt.megatron.flags import REQUEUE, local_tier_of, replication_of, retention_policies
from layerzero_ckpt.megatron.left_out import LoadedBase
from layerzero_ckpt.megatron.local_experts import widen_router_biases
from layerzero_ckpt.megatron.objects import TrainingObjects
from layerzero_ckpt.megatron.request import LoadRequest
from layerzero_ckpt.megatron.start import Start, is_in, metadata_in, own_roots
from layerzero_ckpt.run.finder import Finder
from layerzero_ckpt.run.retention import KeepLast
from layerzero_ckpt.run.run import Run
from layerzero_ckpt.state.local_tensor import LocalModelState, SpecResolver
from layerzero_ckpt.state.model_walk import collect_local_state

_GRACE_SECONDS = 10  # a durable save that takes longer no longer holds up the training for a local one
_WAYS_TO_GO_ON = (
    f"To continue that run, add {REQUEUE}, or name its folder in --load and drop --finetune. "
    "For a new run, name another --save, or move this one away."
)
_job: Job | None = None


def current_job() -> Job:
    """Return this process's job.

    All ranks make it together, on first use. A restart within the process makes a new one.
    """
    global _job
    world = dist.group.WORLD if dist.is_initialized() else None
    if _job is None or _job.world is not world:
        versions.require_supported()
        _job = Job(world)
    return _job


def existing_job() -> Job | None:
    """Return this process's job, or None if none has been made. One rank may call this alone."""
    return _job


def _timeout() -> float | None:
    return getattr(versions.get_args(), "layerzero_timeout", None)


class SaveInFlight(NamedTuple):
    """A background save, and what Megatron wants done once it is durable."""

    pending: PendingSave
    on_durable: Callable[[], None]
    is_local: bool
    started: float  # by time.monotonic


class LocalOnlySave(NamedTuple):
    """A call for a local save that no durable one has followed."""

    samples: int  # consumed by then
    save_durably: Callable[[], None]


class ResumedRng(NamedTuple):
    """The RNG state that a resume restored, and the number of samples that had then been consumed."""

    samples: int
    rng_state: RngState


class Job:
    """The state of one Megatron process.

    Attributes:
        world: The process group that it was made for.
        finder: Finds the run's own checkpoints, also on other nodes.
        in_setup: Whether `setup_model_and_optimizer` is running.
        building_model: Whether the script's model provider is running.
        run_flags: The flags as set-up found them. Scripts change them later, to load a reference model.
        deferred_load: The resume that waits for the end of set-up, when LayerZero's optimizer exists.
        start: What the job has loaded its state from.
        is_requeued: Whether this is a restart under --layerzero-requeue.
        first_chosen: In such a restart, the --ckpt-step that an earlier start has already gone back to.
        reference: The place that the job has loaded its first second model from.
        frozen_in_saves: This rank's tensors that saves would leave out, but which the run's checkpoint held.
        finetune_is_implied: --finetune was set by a start from --pretrained-checkpoint, and not by the user.
        base: Where the run's frozen weights came from, if from a checkpoint.
        has_left_loop: Whether MindSpeed-LLM's or MindSpeed-MM's loop has ended, so that nothing waits for a save.
        stock_save: Under --enable-mg2hf-convert: repeats the last save with MindSpeed's own function.
    """

    def __init__(self, world: object) -> None:
        self.world = world
        self.coordinator = Coordinator(timeout=_timeout())
        self.finder = Finder(self.coordinator)
        self.in_setup = False
        self.building_model = False
        self.run_flags: versions.CheckpointFlags | None = None
        self.deferred_load: Callable[[TrainingObjects], object] | None = None
        self.start = Start()
        self.is_requeued = False
        self.first_chosen: int | None = None
        self.reference: str | None = None
        self.frozen_in_saves: frozenset[str] = frozenset()
        self.resumed_rng: ResumedRng | None = None
        self.finetune_is_implied = False
        self.base: LoadedBase | None = None
        self.stock_save: Callable[[], object] | None = None
        self.has_left_loop = False
        self.in_flight: SaveInFlight | None = None
        self.local_only_save: LocalOnlySave | None = None
        self.last_saved_iteration: int | None = None
        self._runs: dict[str, Run] = {}  # by root
        self._staging = Staging()  # one background save runs at a time, so all roots share its copy
        self._trained_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._resolvers: weakref.WeakKeyDictionary[nn.Module, SpecResolver] = weakref.WeakKeyDictionary()

    def layout(self) -> ParallelLayout:
        """Return how the job divides its ranks."""
        return parallelism.layout(self.coordinator.size)

    def number_layers(self, chunks: Sequence[nn.Module]) -> None:
        """Find where the chunks belong in the whole model. All ranks must call this before `local_state`."""
        if self.coordinator.all_true(all(chunk in self._resolvers for chunk in chunks)):
            return
        resolvers = make_resolvers(chunks, parallelism.position(), self.coordinator)
        self._resolvers.update(zip(chunks, resolvers))

    def local_state(self, objects: TrainingObjects, *, loading: bool = False) -> LocalModelState:
        """Return what this rank holds of the model."""
        resolvers = [mindspeed_mm.with_fsdp_experts(self._resolvers[chunk]) for chunk in objects.chunks]
        if loading:
            widen_router_biases(objects.chunks)
        return collect_local_state(objects.chunks, resolvers, objects.optimizer, loading=loading)

    def note_trained_model(self, chunks: Sequence[nn.Module]) -> None:
        """Remember the run's own model, for `is_another_model`."""
        self._trained_modules = weakref.WeakSet()
        for chunk in chunks:
            self._trained_modules.update(chunk.modules())

    def is_another_model(self, chunks: Sequence[nn.Module]) -> bool:
        """Return whether these chunks are not the model that set-up has made. Before set-up, return False."""
        if not self._trained_modules:
            return False
        return all(self._trained_modules.isdisjoint(chunk.modules()) for chunk in chunks)

    def note_start(self, request: LoadRequest, iteration: int) -> None:
        """Remember the load that gave the run its state, so that its saves follow on. All ranks must call this."""
        ref = request.ref
        if request.is_fresh or (ref.tag is None and not iteration):
            self.start = Start(ref, iteration, origin=str(ref.location))
            return
        metadata = self.coordinator.run_on_rank_0(lambda: metadata_in(ref))
        flags = versions.checkpoint_flags()
        is_own = any(is_in(ref, root) for root in own_roots(flags))
        origin = metadata.origin
        if not is_own and not origin:
            origin = str(ref.location)
        may_have_reference = is_own or (metadata.identity is not None and not metadata.is_converted)
        self.start = Start(ref, iteration, is_own, origin, metadata.reference if may_have_reference else "")
        if not is_own:
            return
        is_chosen = ref.root is None or request.flags.ckpt_step is not None
        chosen = iteration if is_chosen else self.first_chosen
        for root, run in zip(own_roots(flags), self.own_runs(flags)):
            identity = metadata.identity if is_in(ref, root) else None
            run.lineage.note_look(self.finder.seen_in(locate(root)))
            run.lineage.note_load(self.finder.ancestor(iteration, identity, chosen=chosen), is_resume=True)

    def note_resumed_rng(self, rng_state: RngState) -> None:
        """Remember the RNG state that was just restored, for `rng_if_just_resumed`."""
        self.resumed_rng = ResumedRng(versions.progress().consumed_train_samples, rng_state)

    def rng_if_just_resumed(self) -> RngState | None:
        """Return the restored RNG state, or None if there is none or a step has run since."""
        resumed = self.resumed_rng
        if resumed is None or resumed.samples != versions.progress().consumed_train_samples:
            return None
        return resumed.rng_state

    def run_in(self, path: str, flags: versions.CheckpointFlags) -> Run:
        """Return the run of this root. The first call for a root decides what it keeps, and where."""
        root = locate(path)
        key = str(root)
        if key not in self._runs:
            self._runs[key] = Run(
                root,
                self.coordinator,
                retention_policies(flags) if path == flags.save else [KeepLast(1)],
                self._staging,
                remedy=_WAYS_TO_GO_ON,
                local=local_tier_of(flags),
                replication=replication_of(flags),
            )
        return self._runs[key]

    def own_runs(self, flags: versions.CheckpointFlags) -> list[Run]:
        """List the runs of `own_roots`."""
        return [self.run_in(root, flags) for root in own_roots(flags)]

    def finish_save(self) -> None:
        """Wait for the background save, and raise its error."""
        if self.in_flight is None:
            return
        pending, on_durable, _, _ = self.in_flight
        try:
            pending.result()
        finally:
            if pending.seen:  # not after Ctrl-C
                self.in_flight = None
        on_durable()

    def finish_save_if_done(self) -> None:
        """Finish the background save if all ranks are done, so that all raise its error in the same training step."""
        if self.in_flight and self.coordinator.second_lane.all_true(self.in_flight.pending.done()):
            self.finish_save()

    def is_held_up_by_root(self) -> bool:
        """Return whether a slow durable save still needs the staged copy. All ranks must call this."""
        if self.in_flight is None or self.in_flight.is_local:
            return False
        while not self.in_flight.pending.done() and time.monotonic() < self.in_flight.started + _GRACE_SECONDS:
            time.sleep(0.01)
        self.finish_save_if_done()
        return self.in_flight is not None

    def settle(self) -> None:
        """Wait until nothing in any root is changing."""
        self.finish_save()
        for run in self._runs.values():
            run.settle()
