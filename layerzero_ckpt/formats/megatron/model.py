"""The whole model and its arguments, made ready for either of Megatron's formats."""

from __future__ import annotations

import argparse
import dataclasses
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from layerzero_ckpt.errors import Mismatch, Unsupported, treat_as_corrupt
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.export_plan import ExportOptions, require_megatron_names, select, warn_of_extra_state
from layerzero_ckpt.formats.model_config import CONFIG, read_config, why_no_family
from layerzero_ckpt.formats.model_files import ModelFiles, files_of, read_files
from layerzero_ckpt.formats.tracker import RELEASE, Tag
from layerzero_ckpt.formats.training_state import CHECKPOINT_VERSION, StoredState, TrainingState
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.models.extra_state import EXTRA_STATE
from layerzero_ckpt.models.families.registry import detect_family, family_of, family_with_cuts
from layerzero_ckpt.models.mapping.cuts import name_in_rules
from layerzero_ckpt.models.mapping.family import Tensors
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.vision import VisionLanguageFamily
from layerzero_ckpt.models.megatron import experts, pipeline, ties, vocabulary
from layerzero_ckpt.models.megatron.arguments import SAMPLE_COUNTERS, Arguments
from layerzero_ckpt.models.megatron.expert_layout import EXPERT_TP
from layerzero_ckpt.models.megatron.names import EMBEDDING, TE, convert_name, impl_of, modules_with_extra_state
from layerzero_ckpt.models.wrapper_names import is_adapter
from layerzero_ckpt.serialization.values import plain_args
from layerzero_ckpt.tensors.lazy import LazyTensor

# How the source divided its pipeline. The output's stages are equally long.
_PIPELINE_ARGUMENTS = (
    "virtual_pipeline_model_parallel_size",
    "num_layers_per_virtual_pipeline_stage",
    "num_virtual_stages_per_pipeline_rank",
    "pipeline_model_parallel_layout",
    "schedules_method",
    *pipeline.END_STAGE_SIZES,
    *pipeline.LAYER_LISTS,
)
_COUNTERS = ("iteration", "curr_iteration", *SAMPLE_COUNTERS)


class OutputLayout(NamedTuple):
    """The sizes of tensor, pipeline and expert parallelism of an output, and its virtual stages on each rank."""

    tp: int = 1
    pp: int = 1
    ep: int = 1
    vp: int = 1
    expert_tp: int = 1


@dataclass(frozen=True, kw_only=True)
class MegatronModel:
    """A model on its way into one of Megatron's formats. The `with` methods give another.

    Attributes:
        tensors: The whole tensors.
        args: The arguments to store. Empty if none describe the model, and then they stay so.
        impl: The implementation that the names are spelt for. None if the model has none of Megatron's layers.
        may_be_tied: Whether the source's arguments allow that the output layer shares the embedding's weight.
        tag: The iteration to store it as.
        flops: The floating-point operations of its training so far.
        hf_config: The text of the config.json that it came from, if any.
        files: Its tokenizer and its other small files.
        source_args: The source's own arguments. They may tell the tokenizer's size.
        like_vocab_size: The size of the vocabulary in the folder of --like.
        head_counts: The heads that tensor parallelism must divide, by what they count, if the family tells them.
    """

    tensors: Mapping[str, LazyTensor]
    args: Arguments
    impl: str | None
    may_be_tied: bool
    tag: Tag
    flops: float
    hf_config: str | None
    files: ModelFiles
    source_args: Arguments
    like_vocab_size: int | None
    head_counts: Mapping[str, int]

    def with_arguments(self, changes: Arguments) -> MegatronModel:
        """Return the model with these arguments changed, if it has any."""
        if not self.args:
            return self
        return dataclasses.replace(self, args={**self.args, **changes})

    def with_impl(self, impl: str) -> MegatronModel:
        """Return the model with its norms and experts named as in another implementation."""
        grouped = impl == TE and bool(self.args.get("moe_grouped_gemm"))
        tensors = {}
        for name, tensor in self.tensors.items():
            converted = convert_name(name, impl, self.tensors)
            tensors[experts.convert_expert_name(converted, grouped=grouped)] = tensor
        return dataclasses.replace(self, tensors=tensors, impl=impl).with_arguments({"moe_grouped_gemm": grouped})

    def without_tied_copies(self) -> MegatronModel:
        """Return the model with an output layer only where that has values of its own."""
        tensors, has_drifted = ties.drop_tied_copies(self.tensors, self.args)
        model = dataclasses.replace(self, tensors=tensors)
        return model.with_arguments({ties.UNTIE: True}) if has_drifted else model

    def without_noop_layers(self) -> MegatronModel:
        """Return the model with the arguments of the plain model, whose names the tensors have already."""
        return self.with_arguments(pipeline.arguments_without_noop_layers(self.args, self.tensors))

    def with_padded_vocabulary(self, tp: int, given_size: int | None) -> MegatronModel:
        """Return the model with the rows that Megatron works out at this TP.

        `given_size` is the value of --vocab-size.
        """
        names = [name for name in self.tensors if vocabulary.is_vocabulary(name)]
        embedding_rows = {self.tensors[name].shape[0] for name in names if name.endswith(EMBEDDING)}
        if len(embedding_rows) != 1:
            return self
        (rows,) = embedding_rows
        tokens = vocabulary.tokenizer_size(self.source_args, rows, given_size, self.like_vocab_size)
        padded_rows = vocabulary.padded_size(self.args, rows, tokens, tp)

        tensors = dict(self.tensors)
        for name in names:
            if tensors[name].shape[0] == rows:
                tensors[name] = tensors[name].with_rows(padded_rows)
        model = dataclasses.replace(self, tensors=tensors)
        if tokens is not None:
            model = model.with_arguments({vocabulary.RECORDED_SIZE: tokens})
        return model.with_arguments({"padded_vocab_size": padded_rows})

    def common_state(self, ckpt_format: str, layout: OutputLayout) -> dict[str, Any]:
        """Return the entries that Megatron stores beside the weights, for this --ckpt-format and this layout."""
        args = self.with_arguments(self._output_arguments(ckpt_format, layout)).args
        state = TrainingState(
            args=argparse.Namespace(**args) if args else None,
            checkpoint_version=CHECKPOINT_VERSION,
            iteration=self.tag if isinstance(self.tag, int) else 0,
            flops=0 if self.tag == RELEASE else self.flops,
            hf_config=self.hf_config,
            model_files=self.files.pack() if self.files.files else None,
        )
        document: dict[str, Any] = {}
        StoredState.of(state).put_into(document)
        return document

    def extra_state_names(self, names: Collection[str]) -> list[str]:
        """Return the empty `_extra_state` entries that a strict load of these tensors asks for."""
        if self.impl is None:
            return []
        return [f"{module}.{EXTRA_STATE}" for module in modules_with_extra_state(names, self.impl)]

    def _output_arguments(self, ckpt_format: str, layout: OutputLayout) -> dict[str, object]:
        tp, pp, ep, vp, expert_tp = layout
        changes: dict[str, object] = {name: None for name in _PIPELINE_ARGUMENTS if name in self.args}
        changes |= dict.fromkeys(pipeline.END_STAGE_SWITCHES, False)
        changes |= {
            "tensor_model_parallel_size": tp,
            EXPERT_TP: expert_tp,
            "expert_model_parallel_size": ep,
            "pipeline_model_parallel_size": pp,
            "transformer_pipeline_model_parallel_size": pp,
            "context_parallel_size": 1,
            "data_parallel_size": ep,
            "world_size": tp * pp * ep,
            "rank": 0,
            "ckpt_format": ckpt_format,
            "use_dist_ckpt": ckpt_format != "torch",
            "no_save_optim": True,
            "no_save_rng": True,
            "sequence_parallel": tp > 1 and bool(self.args.get("sequence_parallel")),
        }
        if vp > 1:
            changes["virtual_pipeline_model_parallel_size"] = vp
            changes["num_layers_per_virtual_pipeline_stage"] = self.args.get("num_layers", 0) // (pp * vp)
        if self.impl:
            changes["transformer_impl"] = self.impl
        if self.tag == RELEASE:
            changes |= dict.fromkeys(_COUNTERS, 0)
        return changes


class _Described(NamedTuple):
    """A model as a Hugging Face folder describes it: Megatron's arguments and tensors, and the text of the config."""

    args: Arguments
    tensors: Mapping[str, LazyTensor]
    config_text: str


def prepare_model(checkpoint: Checkpoint, options: ExportOptions) -> MegatronModel:
    """Take from a checkpoint the model that the options ask for.

    Raises:
        Mismatch: The options do not fit the model.
        Unsupported: The source, or the folder of --like, is of no known family.
    """
    require_megatron_names(checkpoint)
    tensors: Mapping[str, LazyTensor] = select(checkpoint, options)
    source_args = _plain_arguments(checkpoint)
    carried = checkpoint.training_state("hf_config", "flops")
    args = source_args
    hf_config = carried.hf_config
    config_text = hf_config
    like_vocab_size = None
    if options.like:
        like = _described_by(options.like, tensors)
        tensors = like.tensors
        config_text = like.config_text
        like_vocab_size = like.args.get("vocab_size")
        if not source_args:  # the folder is all that describes the model, so its config goes along
            args = like.args
            hf_config = hf_config or like.config_text
    warn_of_extra_state(checkpoint, options)

    with treat_as_corrupt(options.like or checkpoint.location):
        stored_config = dict(json.loads(config_text or "{}"))
        family = family_of(stored_config)
        config = family.complete(stored_config) if family and family.mm_model_id else {}
        is_from_run = bool(checkpoint.args) and not checkpoint.under_own_names
        if config and (options.transformer_impl or not is_from_run):
            tensors = _on_megatron_layers(config, tensors)

    impl = impl_of(tensors)
    if impl is None and options.transformer_impl:
        raise Mismatch(f"{checkpoint.location} has no Megatron transformer layers: leave out --transformer-impl.")
    if (impl is None or config) and not is_from_run:
        args = {}  # MindSpeed-MM would compare them with the placeholders on its command line
    model = MegatronModel(
        tensors=tensors,
        args=args,
        impl=impl,
        may_be_tied=args.get(ties.UNTIE) is not True,
        tag=RELEASE if options.release or not checkpoint.iteration else checkpoint.iteration,
        flops=carried.flops or 0,
        hf_config=hf_config,
        files=files_of(checkpoint).overlaid(read_files(options.like) if options.like else {}),
        source_args=source_args,
        like_vocab_size=like_vocab_size,
        head_counts=_head_counts(tensors, config),
    )
    if options.transformer_impl and options.transformer_impl != impl:
        model = model.with_impl(options.transformer_impl)
    return model.without_tied_copies()


def _on_megatron_layers(config: Config, tensors: Tensors) -> Tensors:
    """Convert a model of transformers' own modules to its variant on Megatron's layers, if it has one."""
    family = detect_family(tensors, {})
    if isinstance(family, VisionLanguageFamily) and family.variants and impl_of(tensors) is None:
        return family.on_megatron_layers(config, tensors)
    return tensors


def _head_counts(tensors: Tensors, config: Config) -> Mapping[str, int]:
    weights = {name_in_rules(name): tensor for name, tensor in tensors.items() if not is_adapter(name)}
    family = family_with_cuts(weights)
    if family is None or family.count_heads is None:
        return {}
    try:
        return family.count_heads(weights, config)
    except KeyError:  # a part of a model
        return {}


def _plain_arguments(checkpoint: Checkpoint) -> Arguments:
    if not checkpoint.args:
        return {}
    plain, _ = plain_args(vars(checkpoint.args))
    return vars(plain)


def _described_by(like: Location, tensors: Mapping[str, LazyTensor]) -> _Described:
    """Return the model as a config describes it. Tensors that have Hugging Face names are given Megatron's."""
    folder, stored_config = read_config(like)
    family = family_of(stored_config)
    if family is None:
        raise Unsupported(f"{folder}: {why_no_family(stored_config)}")
    with treat_as_corrupt(folder / CONFIG):
        config = family.complete(stored_config)
        if detect_family(tensors, {}) is None and impl_of(tensors) is None:
            config, tensors = family.to_megatron(config, tensors)
        return _Described(family.to_arguments(config).values, tensors, json.dumps(stored_config))
