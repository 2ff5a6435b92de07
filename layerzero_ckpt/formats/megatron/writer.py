"""Writing weights in Megatron's `torch` format, at any TP, PP and EP."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.export_plan import (
    SEPARATE,
    TP_EXTEND_EP,
    Export,
    ExportOptions,
    Progress,
    Writer,
    as_save_root,
    expert_form,
    size_of,
    streams,
    unprefixed,
)
from layerzero_ckpt.formats.megatron import partition
from layerzero_ckpt.formats.megatron.files import LAYOUT_KEY, Document, FileRank, file_path
from layerzero_ckpt.formats.megatron.model import MegatronModel, OutputLayout, prepare_model
from layerzero_ckpt.formats.metadata import ParallelLayout
from layerzero_ckpt.formats.training_state import keys_of
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import log
from layerzero_ckpt.models.megatron import experts, packed_experts, pipeline
from layerzero_ckpt.models.megatron.arguments import PARALLEL_SIZES
from layerzero_ckpt.models.megatron.expert_layout import EXPERT_TP, TP_EXTENDS_EP, ExpertLayout
from layerzero_ckpt.models.megatron.tensor_parallel import TensorParallelSplit
from layerzero_ckpt.models.megatron.ties import UNTIE
from layerzero_ckpt.serialization.archives import write_archive
from layerzero_ckpt.tensors.lazy import LazyTensor


@dataclass(frozen=True)
class _DividedModel:
    """A model, how it is divided among the files, and the entries that each file has beside the weights."""

    model: MegatronModel
    layout: OutputLayout
    splits: Mapping[str, TensorParallelSplit]
    expert_layout: ExpertLayout
    experts_per_group: int
    packs_experts: bool
    stages: Sequence[partition.StageNames]
    common_state: Document

    def state_dict(self, stage: partition.StageNames, rank: FileRank) -> dict[str, LazyTensor]:
        """Return one rank's slices of a stage's tensors, under its own layer and expert numbers."""
        group, slice_rank = self.expert_layout.share_of(rank.tp, rank.ep)
        first_expert = group * self.experts_per_group
        own_experts = range(first_expert, first_expert + self.experts_per_group)
        state_dict = {}
        for stage_name, name in stage.items():
            expert = experts.split_expert(stage_name)
            whole = self.model.tensors[name]
            if expert is None:
                state_dict[stage_name] = self.splits[name].slice(whole, rank.tp, self.layout.tp)
            elif expert.number in own_experts:
                local_name = experts.shift_expert(stage_name, -first_expert)
                state_dict[local_name] = self.splits[name].slice(whole, slice_rank, self.expert_layout.slices)
        return packed_experts.pack(state_dict) if self.packs_experts else state_dict

    def write(self, rank: FileRank, file: Location, progress: Progress) -> None:
        """Write one rank's file."""
        document = dict(self.common_state)
        if rank != FileRank():
            document.pop(keys_of("model_files")[0], None)
        own_stages = self.stages[rank.pp :: self.layout.pp]
        for chunk, stage in enumerate(own_stages):
            state_dict = self.state_dict(stage, rank)
            empty_extra_state = dict.fromkeys(self.model.extra_state_names(state_dict))
            key = f"model{chunk}" if self.layout.vp > 1 else "model"
            document[key] = {**streams(state_dict, progress), **empty_extra_state}
        write_archive(file, document)


def export_megatron(checkpoint: Checkpoint, options: ExportOptions) -> Export:
    """Plan a save root in Megatron's `torch` format, on the layout of the options, or else of the source.

    Raises:
        Mismatch: The model cannot be divided in that way.
        Unsupported: The source cannot be given Megatron's names.
    """
    divided = _divide(checkpoint, options)
    tp, pp, ep, *_ = divided.layout
    files: dict[str, Writer] = {}
    for pp_rank, tp_rank, ep_rank in itertools.product(range(pp), range(tp), range(ep)):
        rank = FileRank(tp_rank, pp_rank, ep_rank)
        files[file_path(rank, pp=pp, ep=ep)] = functools.partial(divided.write, rank)
    bytes_per_pipeline = sum(size_of(divided.state_dict(stage, FileRank())) for stage in divided.stages)
    return as_save_root(divided.model.tag, files, len(divided.model.tensors), tp * ep * bytes_per_pipeline)


def _divide(checkpoint: Checkpoint, options: ExportOptions) -> _DividedModel:
    model = prepare_model(checkpoint, options)
    form = expert_form(checkpoint, options)
    model = _with_expert_arguments(model, form)
    layout = _output_layout(checkpoint, options)
    expert_layout = _expert_layout(checkpoint, options, layout, form)
    if pipeline.is_v_shaped(model.args):
        log.warning("The output has ordinary pipeline stages: load it without --schedules-method dualpipev.")
    model = _with_noop_layers_settled(model, layout.pp * layout.vp)

    replicated = unprefixed(options.prefix, dict.fromkeys(checkpoint.whole_on_every_tp_rank()))
    splits = partition.tensor_splits(model, expert_layout, replicated)
    experts_per_group = partition.experts_per_group(model.tensors, expert_layout)
    model = model.with_padded_vocabulary(layout.tp, options.vocab_size)
    buffers = unprefixed(options.prefix, dict.fromkeys(checkpoint.buffers))
    stages = partition.pipeline_stages(model, layout.pp, layout.vp, buffers)
    if layout.pp > 1 and model.may_be_tied and UNTIE in model.args:
        model = model.with_arguments({UNTIE: False})  # each stage has its copy, even if they drifted
    common_state = model.common_state("torch", layout)
    if not model.args and experts_per_group:
        sizes = {PARALLEL_SIZES[kind]: getattr(layout, kind) for kind in FileRank._fields}
        common_state[LAYOUT_KEY] = {**sizes, EXPERT_TP: layout.expert_tp}
    return _DividedModel(
        model=model,
        layout=layout,
        splits=splits,
        expert_layout=expert_layout,
        experts_per_group=experts_per_group,
        packs_experts=form != SEPARATE,
        stages=stages,
        common_state=common_state,
    )


def _output_layout(checkpoint: Checkpoint, options: ExportOptions) -> OutputLayout:
    source = checkpoint.metadata.layout or ParallelLayout(world_size=1)
    vp = source.vp if options.pp is None else 1
    if vp < source.vp:
        log.warning("The output has no virtual pipeline stages: load it without them, or leave out --pp to keep them.")
    tp = options.tp or source.tp
    return OutputLayout(tp, options.pp or source.pp, options.ep or source.ep, vp, options.expert_tp or tp)


def _expert_layout(checkpoint: Checkpoint, options: ExportOptions, layout: OutputLayout, form: str) -> ExpertLayout:
    if layout.tp % layout.expert_tp:
        raise Mismatch(f"--expert-tp {layout.expert_tp} does not divide the TP size, {layout.tp}.")
    if form == TP_EXTEND_EP and layout.expert_tp != layout.tp:
        raise Mismatch("With --moe-tp-extend-ep no expert is cut.", remedy="Pass --experts packed with --expert-tp.")
    source = vars(checkpoint.args) if checkpoint.args else {}
    had_own_size = source.get(EXPERT_TP) not in (None, source.get(PARALLEL_SIZES["tp"]), layout.expert_tp)
    if had_own_size and source.get("num_experts") and not options.expert_tp:
        log.warning(
            "The output's experts are cut for TP %d. For --expert-tensor-parallel-size %s, pass --expert-tp.",
            layout.tp,
            source[EXPERT_TP],
        )
    return ExpertLayout.of({EXPERT_TP: layout.expert_tp, TP_EXTENDS_EP: form == TP_EXTEND_EP}, layout.tp, layout.ep)


def _with_expert_arguments(model: MegatronModel, form: str) -> MegatronModel:
    """Return the model with arguments that describe its experts.

    A reader can tell only from the arguments what a packed matrix holds.
    """
    count = experts.count_experts(model.tensors)
    if not count:
        return model
    if form == SEPARATE:
        is_grouped = any(experts.convert_expert_name(name, grouped=False) != name for name in model.tensors)
        return model.with_arguments({"moe_grouped_gemm": is_grouped, TP_EXTENDS_EP: False})
    if not model.args:
        raise Mismatch(
            "The source has no arguments of Megatron's, and packed experts cannot be read without.",
            remedy="Pass --experts separate.",
        )
    return model.with_arguments({"num_experts": count, "moe_grouped_gemm": True, TP_EXTENDS_EP: form == TP_EXTEND_EP})


def _with_noop_layers_settled(model: MegatronModel, stage_count: int) -> MegatronModel:
    """Settle whether the output keeps no-op layers.

    It is the plain model, unless only the source's no-op layers make its stages equally long.
    """
    noops = pipeline.noop_layers(model.args)
    real_layers = pipeline.count_decoder_layers(model.tensors)
    all_layers = real_layers + len(noops)
    needs_noops = real_layers % stage_count != 0 and all_layers % stage_count == 0
    if not needs_noops:
        return model.without_noop_layers()
    log.warning(
        "%d stages do not divide the %d layers, so the output keeps the source's no-op layers. Load it with "
        "--num-layers %d --noop-layers %s.",
        stage_count,
        real_layers,
        all_layers,
        ",".join(map(str, sorted(noops))),
    )
    return model
