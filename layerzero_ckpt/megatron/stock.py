"""What Megatron's own loader does with a stock checkpoint on the layout of its save.

Our reader fills the weights wherever it can. Megatron's loader then restores the rest of a run, since it alone reads
optimizer state that has no names. We verify the checksums first, and keep the files' pickles from running code.
"""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from torch import nn

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.engine.load.opening import with_recovery_hint
from layerzero_ckpt.errors import CorruptCheckpoint, Mismatch, Unsupported
from layerzero_ckpt.formats import discovery, registry, tracker
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.formats.metadata import ParallelLayout
from layerzero_ckpt.formats.training_state import StoredState
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.megatron import hooks, mindspeed_llm, mindspeed_mm, safe_pickles, spread_files, stock_fit, versions
from layerzero_ckpt.megatron.flags import STEP_FLAG
from layerzero_ckpt.megatron.job import Job
from layerzero_ckpt.megatron.load_watch import loads_in_its_own_way
from layerzero_ckpt.megatron.model_settings import SavedModel, require_same_settings
from layerzero_ckpt.megatron.objects import Progress, TrainingObjects
from layerzero_ckpt.megatron.request import LoadRequest
from layerzero_ckpt.megatron.resolver import is_flattened
from layerzero_ckpt.models.megatron import experts
from layerzero_ckpt.models.megatron.arguments import SAMPLE_COUNTERS, Arguments, has_trained, is_from_training
from layerzero_ckpt.serialization.archives import Archive
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.trainers import overriding

Loader = Callable[..., tuple[int, float]]  # Megatron's load_checkpoint, with whatever MindSpeed has wrapped around it

_TRACKER_BYTES = 4096
_delegating = False


class MegatronReads(enum.Enum):
    """How much of a checkpoint goes through Megatron's loader."""

    NOTHING = enum.auto()
    TRAINING_STATE = enum.auto()  # after our reader has filled the weights
    EVERYTHING = enum.auto()  # our reader cannot open the files, or the model has a loader of its own


def is_delegating() -> bool:
    """Return whether MindSpeed's own load or save is running on our behalf."""
    return _delegating


@contextmanager
def delegating() -> Iterator[None]:
    """Make our hooks pass a load or a save on to the function that they have replaced, within the block."""
    global _delegating
    _delegating = True
    try:
        yield
    finally:
        _delegating = False


def megatron_reads(
    job: Job, request: LoadRequest, chunks: Sequence[nn.Module], *, too_early: bool = False
) -> MegatronReads:
    """Decide what Megatron's loader reads of a checkpoint, and verify that beforehand. All ranks must call this.

    `too_early` is for a job that has no optimizer yet, so that only a load of ours, deferred, could restore it.

    Raises:
        CorruptCheckpoint: A file is damaged.
        Mismatch: Megatron's loader would misread it and we cannot read it either, or its model has other settings.
    """
    ref = request.ref
    coordinator = job.coordinator
    is_stock = ref.format in (discovery.MEGATRON, discovery.TORCH_DIST)
    if not is_stock or ref.root is None or not ref.root.renames or any(map(is_flattened, chunks)):
        return MegatronReads.NOTHING
    root = ref.root
    layout = job.layout()
    would_lose_optimizer = too_early and request.flags.load_optim and not request.is_fresh
    has_own_loader = not coordinator.all_true(not any(map(loads_in_its_own_way, chunks)))

    def decide() -> MegatronReads:
        if not _has_tidy_tracker(root):
            return MegatronReads.NOTHING
        try:
            checkpoint = registry.open_ref(ref)
        except (Unsupported, Mismatch) as reason:
            _check_unreadable(job, request, chunks, reason)
            return MegatronReads.EVERYTHING
        if not _suits_megatron(checkpoint, layout) or (would_lose_optimizer and checkpoint.metadata.has_optimizer):
            return MegatronReads.NOTHING
        # Where the ranks' copies differ, only Megatron's loader gives each rank its own.
        needs_megatron = has_own_loader or bool(checkpoint.caveats.diverged)
        if not needs_megatron and not request.wants_training_state:
            return MegatronReads.NOTHING
        if request.wants_optimizer and checkpoint.args:
            stock_fit.require_same_packing(ref.location, vars(checkpoint.args))
        if coordinator.is_rank_0:
            require_same_settings(SavedModel.of(checkpoint), request, chunks)
        _verify(coordinator, ref, checkpoint)
        if needs_megatron:
            return MegatronReads.EVERYTHING
        return MegatronReads.TRAINING_STATE

    def combine(by_rank: list[MegatronReads]) -> MegatronReads:
        if MegatronReads.NOTHING in by_rank:
            return MegatronReads.NOTHING
        return by_rank[0]

    with with_recovery_hint(coordinator, ref, STEP_FLAG):
        if spread_files.is_spread(coordinator, ref):  # only Megatron's loader makes do with one file for each rank
            files = spread_files.own_files(coordinator, ref, layout, with_optimizer=request.wants_optimizer)
            coordinator.run_on_all(lambda: _verify_files(files))
            coordinator.run_on_rank_0(
                lambda: require_same_settings(_saved_model(ref, _arguments_in_first_file(ref)), request, chunks)
            )
            share = MegatronReads.EVERYTHING
        else:
            share = coordinator.all_reduce(decide, combine)
    if share is not MegatronReads.NOTHING and would_lose_optimizer:
        coordinator.run_on_rank_0(lambda: _refuse_to_lose_optimizer(ref))
    return share


def _suits_megatron(checkpoint: Checkpoint, layout: ParallelLayout) -> bool:
    if checkpoint.format == discovery.MEGATRON:
        return _has_same_files(checkpoint, layout)
    # Megatron would cut fused queries, keys and values as one.
    return mindspeed_mm.with_sections_of_job(checkpoint) is checkpoint


def _check_unreadable(job: Job, request: LoadRequest, chunks: Sequence[nn.Module], reason: Exception) -> None:
    """Check a checkpoint that our reader cannot open, as far as its checksums and its arguments allow."""
    ref = request.ref
    _verify(job.coordinator, ref, None)
    saved_args = _arguments_in_first_file(ref)
    if is_from_training(saved_args) and not stock_fit.has_same_layout(saved_args, job.layout()):
        raise Mismatch(
            f"{ref.location} was saved on another layout, and only Megatron's loader reads it. {reason}",
            remedy="Resume once on the layout of the save: what the patches then save loads on any.",
        ) from reason
    if request.wants_optimizer:
        stock_fit.require_same_packing(ref.location, saved_args)
    if job.coordinator.is_rank_0:
        require_same_settings(_saved_model(ref, saved_args), request, chunks)


def _refuse_to_lose_optimizer(ref: CheckpointRef) -> None:
    args = _arguments_in_first_file(ref)
    if ref.format == discovery.TORCH_DIST:
        with suppress(Unsupported, Mismatch):
            args = registry.open_ref(ref).stored_state(0).arguments()
    if not has_trained(args) or args.get("no_save_optim"):  # it has none
        return
    raise Mismatch(
        f"LayerZero cannot use the optimizer state of {ref.location}. Nothing was changed.",
        remedy="Resume once without --layerzero: what the patches then save loads under any wrapper. "
        "Or pass --no-load-optim.",
    )


def _has_tidy_tracker(root: Location) -> bool:
    """Return whether Megatron can read a root's tracker, which must be a bare number or word."""
    if tracker.read_tracker(root) is None:
        return False
    return (root / tracker.NAME).read_all(_TRACKER_BYTES).strip().isalnum()


def _has_same_files(checkpoint: Checkpoint, layout: ParallelLayout) -> bool:
    """Return whether this job would write the same mp_rank_* files, with the same names in them."""
    args = versions.get_args()
    saved = checkpoint.metadata.layout or ParallelLayout(1)
    if (saved.tp, saved.pp, saved.ep, saved.vp) != (layout.tp, layout.pp, layout.ep, layout.vp):
        return False
    saved_args = vars(checkpoint.args) if checkpoint.args else {}
    if not stock_fit.has_same_schedule(saved_args):
        return False
    has_experts = experts.count_experts(checkpoint.tensors[MODEL]) > 0
    if saved_args and has_experts and not stock_fit.has_same_experts(saved_args, layout):
        return False
    return checkpoint.metadata.transformer_impl in (None, args.transformer_impl)


def _arguments_in_first_file(ref: CheckpointRef) -> Arguments:
    """Return the arguments in the first mp_rank_* file, or an empty dict if there is no such file."""
    files = [file for file in _rank_files(ref) if file.name.startswith("model_")]
    if not files:
        return {}
    return StoredState.from_document(Archive(files[0]).document).arguments()


def _saved_model(ref: CheckpointRef, saved_args: Arguments) -> SavedModel:
    """Describe a checkpoint whose tensors we cannot list. Its arguments then tell whether it has adapters."""
    return SavedModel(ref.location, saved_args, {}, has_adapters=bool(saved_args.get("lora_target_modules")))


def _rank_files(ref: CheckpointRef) -> list[Location]:
    names = sorted(ref.location.names())
    folders = [ref.location / name for name in names if name.startswith(discovery.MEGATRON_FOLDER_PREFIX)]
    files = []
    for folder in folders:
        files += [folder / name for name in sorted(folder.names()) if name.endswith(".pt")]
    return files


def _verify(coordinator: Coordinator, ref: CheckpointRef, checkpoint: Checkpoint | None) -> None:
    """Check this rank's share of the checksums: by file if there are mp_rank_* files, and otherwise by tensor."""
    own_share = slice(coordinator.rank, None, coordinator.size)
    files = _rank_files(ref)
    _verify_files(files[own_share])
    if files or checkpoint is None:
        return
    names = []
    for part in checkpoint.parts:
        names += [(part, name) for name in checkpoint.tensors[part]]
    for part, name in names[own_share]:
        for _ in reader.slabs(f"{name} ({part})", checkpoint.tensors[part][name]):
            pass  # reading verifies


def _verify_files(files: Sequence[Location]) -> None:
    for file in files:
        try:
            records = Archive(file).records
        except Unsupported as error:
            raise CorruptCheckpoint(str(error)) from error
        with reader.scratch_buffer() as scratch:
            for key, record in records.items():
                record.verify(f"record {key}", scratch)


def load(original: Loader, request: LoadRequest, objects: TrainingObjects) -> Progress:
    """Run Megatron's loader on the very checkpoint that we chose and verified. The caller accounts for the tensors.

    Raises:
        Mismatch: The loader tried to end the process.
    """
    flags, arguments = _instructions(request)
    step = flags["ckpt_step"]
    versions.checkpointing()._CHECKPOINT_VERSION = None  # or it would have to equal that of the last file read
    with ExitStack() as stack:
        stack.enter_context(overriding(versions.get_args(), **flags))
        # Up to 0.18 it reads the distributed optimizer from the tracker's iteration, whatever --ckpt-step says.
        stack.enter_context(overriding(versions.checkpointing(), read_metadata=lambda _: (step or 0, step is None)))
        # It restores the rerun state whatever the flags say.
        stack.enter_context(safe_pickles.guarding(without_keys=() if request.is_resume else ["rerun_state_machine"]))
        if not request.is_resume:
            stack.enter_context(_keeping_progress())
        stack.enter_context(delegating())
        try:
            return Progress(*original(*objects, **arguments))
        except SystemExit:  # its status would be 0
            raise Mismatch(
                f"Megatron's loader gave up on {request.ref.location}, for the reason that it printed above.",
                remedy="Check that the job's parallel sizes are the checkpoint's, or pass the flag that it names.",
            ) from None


def _instructions(request: LoadRequest) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the flags to set for Megatron's loader, and the arguments that it takes in their place from 0.21 on."""
    ref = request.ref
    wanted = request.flags
    root = str(ref.root)  # it expands neither ~ nor file://
    pretrained = wanted.pretrained_checkpoint
    is_pretrained = wanted.finetune and pretrained and str(locate(pretrained)) == root
    load_dir = None if is_pretrained else root
    choice = {
        "ckpt_step": ref.tag if isinstance(ref.tag, int) else None,
        "pretrained_checkpoint": root if is_pretrained else None,
        "non_persistent_ckpt_type": None,
        "finetune": wanted.finetune,
    }
    flags = {
        **choice,
        request.call.get("load_arg", "load"): load_dir,
        "no_load_optim": not wanted.load_optim,
        "no_load_rng": not wanted.load_rng,
        # MindSpeed would merge in this second checkpoint, which has a load of its own.
        mindspeed_llm.ADAPTERS_ARGUMENT: None,
        mindspeed_mm.BASE_MODEL_ARGUMENT: None,
    }
    offered = {**choice, "load_dir": load_dir, "load_optim": wanted.load_optim, "load_rng": wanted.load_rng}
    known = inspect.signature(hooks.unpatched("load_checkpoint")).parameters
    arguments = {name: value for name, value in offered.items() if name in known}
    # We check what is missing or left over ourselves, by the same rules in every version.
    return flags, {**request.call, **arguments, "strict": False}


@contextmanager
def _keeping_progress() -> Iterator[None]:
    """Zero the run's counters within the block, as Megatron's loader demands, and restore them afterwards."""
    from megatron.core.num_microbatches_calculator import update_num_microbatches

    progress = versions.progress()
    kept = {name: getattr(progress, name) for name in versions.PROGRESS if hasattr(progress, name)}
    loaded_iteration = versions.notify("get_loaded_iteration")
    try:
        with overriding(progress, **{**kept, **dict.fromkeys(SAMPLE_COUNTERS, 0)}):
            yield
    finally:
        update_num_microbatches(consumed_samples=progress.consumed_train_samples, consistency_check=False)
        versions.notify("set_loaded_iteration", loaded_iteration)
