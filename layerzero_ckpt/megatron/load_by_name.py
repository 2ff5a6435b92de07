"""Loading any checkpoint into a Megatron job with our own reader, which matches tensors by name."""

from __future__ import annotations

import argparse
import dataclasses
import functools
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import torch
from torch import nn

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.engine.load.experts import with_experts_of_job
from layerzero_ckpt.engine.load.loaded_base import prove_loaded_base
from layerzero_ckpt.engine.load.loader import Load, LoadTarget, OptimizerScope
from layerzero_ckpt.engine.load.matcher import Matcher
from layerzero_ckpt.engine.load.opening import open_together, with_recovery_hint
from layerzero_ckpt.engine.load.options import LoadOptions, matches_any
from layerzero_ckpt.engine.load.unsaved_buffers import recorded_buffers
from layerzero_ckpt.errors import CheckpointError, Mismatch, Unsupported
from layerzero_ckpt.formats import discovery, projections
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.formats.hf.reader import as_megatrons_base
from layerzero_ckpt.formats.registry import OpenedCheckpoint
from layerzero_ckpt.io.locations import redact
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.megatron import mindspeed_mm, versions
from layerzero_ckpt.megatron.flags import FLAG_NAMES, STEP_FLAG
from layerzero_ckpt.megatron.job import Job
from layerzero_ckpt.megatron.objects import Progress, Scheduler, TrainingObjects
from layerzero_ckpt.megatron.request import LoadRequest, Provides
from layerzero_ckpt.megatron.run_state import MegatronStateLoad
from layerzero_ckpt.megatron.versions import CheckpointFlags
from layerzero_ckpt.messages import format_list, log
from layerzero_ckpt.models.megatron.names import spellings
from layerzero_ckpt.models.megatron.vocabulary import RECORDED_SIZE, real_vocabulary
from layerzero_ckpt.models.wrapper_names import bare_name, is_adapter
from layerzero_ckpt.run.finder import find_base, find_recorded
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.state.local_tensor import LocalModelState, LocalTensor

# The scheduler sets lr and weight decay. These are what else Megatron's own load takes from a saved group.
_GROUP_OPTIONS = ("betas", "eps", "momentum")
_LR_LIMITS = ("max_lr", "min_lr")


def load_by_name(job: Job, request: LoadRequest, objects: TrainingObjects) -> Progress:
    """Load the weights, and as much of the training state as the request asks. All ranks must call this.

    Returns:
        The iteration and the FLOP count. Only the run's own resume also sets them.

    Raises:
        Mismatch: The checkpoint does not fit the job. Nothing has been changed.
        CorruptCheckpoint: A file is missing or damaged.
    """
    with job.coordinator.call("A load"):
        source, same_layout = _open(job, request)
        if source.checkpoint.iteration is None:  # an exported model has no run to resume
            request = request.as_finetune()
        with with_recovery_hint(job.coordinator, source.ref, STEP_FLAG):
            run_state = MegatronStateLoad(job, request, source, objects, same_layout=same_layout)
        _load_tensors(job, request, source, objects, run_state.saved.args, same_layout=same_layout)
        return run_state.restore()


def load_weights_by_name(job: Job, request: LoadRequest, chunks: Sequence[nn.Module]) -> None:
    """Load the weights alone, for a request whose training state Megatron's loader restores."""
    with job.coordinator.call("A load"):
        source, same_layout = _open(job, request)
        saved_args = job.coordinator.run_on_rank_0(lambda: source.checkpoint.args)
        _load_tensors(job, request, source, TrainingObjects.of(chunks), saved_args, same_layout=same_layout)


def _open(job: Job, request: LoadRequest) -> tuple[OpenedCheckpoint, bool]:
    """Open the checkpoint as this rank is to see it, and tell whether the job has the layout of the save."""
    coordinator = job.coordinator
    will_train = request.is_resume and not getattr(versions.get_args(), "skip_train", False)
    checkpoint, ref = open_together(coordinator, request.ref, request.flags.ckpt_step, STEP_FLAG, will_train=will_train)
    checkpoint.require_plain_weights()  # all ranks have opened the same
    checkpoint = mindspeed_mm.with_sections_of_job(as_megatrons_base(checkpoint))
    same_layout = job.layout().has_same_ranks_as(checkpoint.metadata.layout)
    if same_layout:
        checkpoint = checkpoint.for_rank(coordinator.rank)
    return OpenedCheckpoint(checkpoint, ref), same_layout


def _load_tensors(
    job: Job,
    request: LoadRequest,
    source: OpenedCheckpoint,
    objects: TrainingObjects,
    saved_args: argparse.Namespace | None,
    *,
    same_layout: bool,
) -> None:
    coordinator = job.coordinator
    checkpoint, ref = source
    job.number_layers(objects.chunks)
    model = coordinator.run_on_all(lambda: _without_video_encoders(job.local_state(objects, loading=True)))
    checkpoint = _with_projections_of_job(coordinator, checkpoint, model)
    options = _options(request, model, saved_args, objects.scheduler)
    matcher = Matcher(model, options)
    if request.base and checkpoint.metadata.base:
        open_base = functools.partial(_open_base, coordinator, request.base, model)
        checkpoint = prove_loaded_base(coordinator, checkpoint, open_base, matcher, options)
    if request.keep_frozen and request.provides is Provides.ADAPTERS:
        checkpoint = _without_frozen_weights(coordinator, checkpoint, request, matcher)
    main = OpenedCheckpoint(checkpoint, ref)
    sources = [main, *_bases_of_ignored(coordinator, main, request.flags, matcher)]
    if mindspeed_mm.downcasts() and not request.wants_optimizer:  # it would spoil an exact resume
        model = _with_downcast(matcher, checkpoint)
    target = LoadTarget(model=model, optimizer=objects.optimizer, optimizer_scope=_optimizer_scope(request))
    resumes = request.is_resume and not request.is_fresh
    if resumes and same_layout and not options.allow_change:  # those follow from the layout and the settings
        with with_recovery_hint(coordinator, ref, STEP_FLAG):
            buffers = coordinator.run_on_all(lambda: recorded_buffers(checkpoint, coordinator.rank))
        target = dataclasses.replace(target, unsaved_buffers=buffers)
    Load(coordinator, sources, target, options, same_layout=same_layout).run()
    if resumes:
        ignored = (tensor for tensor in model.tensors if tensor.ignored)
        job.frozen_in_saves = frozenset(tensor.name for tensor in ignored if matcher.find(tensor, [checkpoint]))


def _without_video_encoders(model: LocalModelState) -> LocalModelState:
    """Return the model with its frozen encoders marked as ignored, so that a checkpoint need not have them."""
    return model.with_tensors(tensor._replace(ignored=True) for tensor in mindspeed_mm.frozen_encoders(model))


def _open_base(coordinator: Coordinator, ref: CheckpointRef, model: LocalModelState) -> list[Checkpoint]:
    try:
        base, _ = open_together(coordinator, ref, None, STEP_FLAG)
    except CheckpointError:  # it has been loaded, so Megatron can read what we cannot
        return []
    base = as_megatrons_base(base)
    return with_experts_of_job(coordinator, [_with_projections_of_job(coordinator, base, model)], model)


def _with_projections_of_job(coordinator: Coordinator, checkpoint: Checkpoint, model: LocalModelState) -> Checkpoint:
    """Cut whole projections for --mla-mm-split. All ranks must call this, since each sees only its own stage."""
    args = versions.get_args()
    if not getattr(args, "mla_mm_split", False):
        return checkpoint
    shapes = {bare_name(tensor.name): tensor.spec.shape for tensor in model.tensors}
    heads = args.num_attention_heads

    def merge(by_rank: list[dict[str, projections.Half]]) -> dict[str, projections.Half]:
        return dict(ChainMap(*by_rank))

    halves = coordinator.all_reduce(lambda: projections.halves_in(shapes, heads), merge)
    return projections.with_halves(checkpoint, halves, heads)


def _with_downcast(matcher: Matcher, checkpoint: Checkpoint) -> LocalModelState:
    """Return the model with --downcast-to-bf16 as its first step after the load."""
    model = matcher.model
    tensors = [tensor for tensor in model.tensors if tensor.data.dtype == torch.float32 and not tensor.ignored]
    if checkpoint.format == discovery.MEGATRON:  # from any other format, MindSpeed rounds new adapters too
        tensors = [tensor for tensor in tensors if matcher.find(tensor, [checkpoint])]

    def downcast() -> None:
        for tensor in tensors:
            tensor.data.detach().copy_(tensor.data.bfloat16())

    return dataclasses.replace(model, after_load=(downcast, *model.after_load))


def _options(
    request: LoadRequest, model: LocalModelState, saved_args: argparse.Namespace | None, scheduler: Scheduler | None
) -> LoadOptions:
    args = versions.get_args()
    trainable = {tensor.name for tensor in model.tensors if tensor.trainable}
    takes_lr_limits = getattr(scheduler, "use_checkpoint_opt_param_scheduler", False)
    return LoadOptions(
        flags=FLAG_NAMES,
        allow_missing=request.allow_missing,
        also_excused=lambda name: request.excuses(name, trainable=name in trainable),
        allow_unexpected=request.is_lenient,
        take_first_copy=getattr(args, "layerzero_take_first_copy", ()),
        allow_other_base=getattr(args, "layerzero_allow_other_base", False),
        allow_change=getattr(args, "layerzero_allow_change", ()),
        expects_new_adapters=request.provides is Provides.ALL,
        strict_extra_state=False,
        spellings=_spellings,
        vocabulary=_rows_in_use(saved_args),
        group_options=(*_GROUP_OPTIONS, *_LR_LIMITS) if takes_lr_limits else _GROUP_OPTIONS,
    )


def _spellings(name: str) -> list[str]:
    in_predictor = mindspeed_mm.name_in_predictor(name)
    if in_predictor is None:
        return spellings(name)
    return [*spellings(name), in_predictor, *spellings(in_predictor)]


def _rows_in_use(saved_args: argparse.Namespace | None) -> int | None:
    """Return the size of the saved tokenizer or, if that is not known, of this job's."""
    saved_size: int | None = real_vocabulary(saved_args) if saved_args else None
    return saved_size or versions.tokenizer_size() or getattr(versions.get_args(), RECORDED_SIZE, None)


def _optimizer_scope(request: LoadRequest) -> OptimizerScope:
    if request.wants_optimizer:
        return OptimizerScope.ALL
    if request.wants_training_state:
        return OptimizerScope.EMA
    return OptimizerScope.NONE


def _without_frozen_weights(
    coordinator: Coordinator, checkpoint: Checkpoint, request: LoadRequest, matcher: Matcher
) -> Checkpoint:
    """Return a LoRA run's save without its frozen weights, which must not replace those of --load-base-model.

    That base is already loaded.

    Raises:
        Mismatch: The two differ, and the user has not allowed another base.
    """
    frozen = [tensor for tensor in matcher.model.tensors if _is_given_by_base(tensor, request)]

    def differing() -> list[str]:
        names = []
        for tensor in frozen:
            match = matcher.find(tensor, [checkpoint])
            if match and not match.is_already_in(tensor):
                names.append(tensor.name)
        return names

    def conclude(by_rank: list[list[str]]) -> None:
        names = dict.fromkeys(chain.from_iterable(by_rank))
        finding = f"--load-base-model has other values than the run was trained with: {format_list(names)}."
        if names and not getattr(versions.get_args(), "layerzero_allow_other_base", False):
            remedy = f"Drop that flag to take the run's own, or to go on with this base: {FLAG_NAMES.allow_other_base}."
            raise Mismatch(finding, remedy=remedy)
        if names:
            log.warning("%s", finding)

    coordinator.all_reduce(differing, conclude)
    while True:  # a weight may be stored under several names
        matches = (matcher.find(tensor, [checkpoint]) for tensor in frozen)
        hidden = {match.name for match in matches if match}
        if not hidden:
            return checkpoint
        kept = {name: stored for name, stored in checkpoint.tensors[MODEL].items() if name not in hidden}
        checkpoint = checkpoint.with_weights(kept)


def _is_given_by_base(tensor: LocalTensor, request: LoadRequest) -> bool:
    is_frozen_base = tensor.param is not None and not tensor.trainable and not is_adapter(tensor.name)
    base_may_lack_it = tensor.ignored or matches_any(tensor.name, request.allow_missing)
    return is_frozen_base and not base_may_lack_it


def _bases_of_ignored(
    coordinator: Coordinator, main: OpenedCheckpoint, flags: CheckpointFlags, matcher: Matcher
) -> Iterator[OpenedCheckpoint]:
    """Yield the checkpoints that may hold LayerZero's frozen `ignored_modules`, which saves leave out."""
    ignored = [tensor for tensor in matcher.model.tensors if tensor.ignored]
    main_has_all = all(matcher.find(tensor, [main.checkpoint]) for tensor in ignored)
    if coordinator.all_true(main_has_all):
        return
    opened = {str(main.ref.location)}
    place = main.checkpoint.metadata.origin
    for path in (flags.load, flags.pretrained_checkpoint):
        with _unless_unreadable(coordinator, path):
            ref = None
            if path:
                ref = find_base(coordinator, locate(path), None, STEP_FLAG, warn=False)
            if ref and not _is_same_run(ref, main.ref):
                opened.add(str(ref.location))
                yield open_together(coordinator, ref, None, STEP_FLAG)
    while place and place not in opened:  # the first start's checkpoint may have left them to its own origin
        opened.add(place)
        origin = None
        with _unless_unreadable(coordinator, place):
            ref = find_recorded(coordinator, place, main.ref.location)
            origin = open_together(coordinator, ref, None, STEP_FLAG) if ref else None
        if origin is None:
            return
        yield origin
        place = origin.checkpoint.metadata.origin


@contextmanager
def _unless_unreadable(coordinator: Coordinator, path: str | None) -> Iterator[None]:
    """Pass over a source that only Megatron can read. The load then stops for any tensor that needed it."""
    try:
        yield
    except (Unsupported, Mismatch) as error:
        if coordinator.is_rank_0:
            log.info("The ignored parameters cannot be taken from %s: %s", redact(path or ""), error)


def _is_same_run(one: CheckpointRef, other: CheckpointRef) -> bool:
    return str(one.root or one.location) in (str(other.location), str(other.location.parent))
