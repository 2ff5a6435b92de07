"""The whole model and its arguments, made ready for either of Megatron's formats."""

from __future__ import annotations

import argparse
from typing import Any

from ...errors import Mismatch, Unsupported, UsageError, log
from ...layout.stages import EMBEDDING, OUTPUT
from ...storage import reader
from ...storage.stored import Stored
from ...storage.tracker import RELEASE, Tag
from ...storage.values import plain_args
from ..checkpoint import Checkpoint
from ..exporting import Options, select
from ..hf.reading import as_described, require_family
from ..plain import EXTRA_STATE
from .names import (
    LOCAL,
    TE,
    impl_of,
    is_vocabulary,
    real_vocabulary,
    respell,
    respell_expert,
)
from .state import HF_CONFIG

_UNSET = (
    *(
        "virtual_pipeline_model_parallel_size",
        "num_layers_per_virtual_pipeline_stage",
        "pipeline_model_parallel_layout",
    ),
    *("num_virtual_stages_per_pipeline_rank", "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"),
    "num_layer_list",
)
_OFF = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
_COUNTERS = ("iteration", "curr_iteration", "consumed_train_samples", "consumed_valid_samples", "skipped_train_samples")


def untie(tensors: dict[str, Stored], args: dict[str, Any]) -> None:
    """Leaves an output layer only where it has values of its own, and makes `args` say so."""
    for name in [name for name in tensors if name.endswith(OUTPUT)]:
        original = tensors.get(name.removesuffix(OUTPUT) + EMBEDDING)
        if original and args.get("untie_embeddings_and_output_weights") is False:
            if reader.equal(name, tensors[name], original):
                del tensors[name]
            else:
                args["untie_embeddings_and_output_weights"] = True


def vocabulary(args: dict[str, Any], options: Options, rows: int) -> int | None:
    recorded = real_vocabulary(argparse.Namespace(**args))
    if options.vocab_size and options.vocab_size > rows:
        raise UsageError(f"--vocab-size {options.vocab_size} is more than the {rows} rows that the embedding has.")
    return options.vocab_size or (recorded if recorded and recorded <= rows else None)


class MegatronModel:
    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        require_family(checkpoint)
        self.options, self.tensors = options, select(checkpoint, options)
        self.args = dict(vars(plain_args(vars(checkpoint.args))[0])) if checkpoint.args else {}
        self._carried = checkpoint.values(HF_CONFIG, "num_floating_point_operations_so_far")
        self._like: dict[str, Any] = {}
        if options.like:
            self._like, self.tensors = as_described(options.like, self.tensors)
        self.args = self.args or dict(self._like)
        self.tag: Tag = RELEASE if options.release or not checkpoint.iteration else checkpoint.iteration
        self._saved_tp = self.args.get("tensor_model_parallel_size") or 1

        own = impl_of(self.tensors)
        if own is None and options.transformer_impl:
            raise Mismatch(f"{checkpoint.location} has no Megatron transformer layers: leave out --transformer-impl.")
        self.impl = options.transformer_impl or own
        if own is None and (checkpoint.native or not checkpoint.args):
            self.args = {}  # MindSpeed-MM would compare them with the placeholders on its command line
        if self.impl and self.impl != own:
            grouped = self.impl == TE and bool(self.args.get("moe_grouped_gemm"))
            self.tensors = {
                respell_expert(respell(name, self.impl, self.tensors), grouped=grouped): stored
                for name, stored in self.tensors.items()
            }
            self.correct(moe_grouped_gemm=grouped)
        self.tied = self.args.get("untie_embeddings_and_output_weights") is not True
        untie(self.tensors, self.args)

    def correct(self, **values: Any) -> None:
        if self.args:
            self.args.update(values)

    def pad_vocabulary(self, tp: int) -> None:
        """To the size that Megatron works out from the tokenizer at this TP."""
        names = [name for name in self.tensors if is_vocabulary(name)]
        sizes = {self.tensors[name].shape[0] for name in names if name.endswith(EMBEDDING)}
        if len(sizes) != 1:
            return
        rows, unit = sizes.pop(), self.args.get("make_vocab_size_divisible_by") or 1
        real = vocabulary(self.args, self.options, rows) or vocabulary(self._like, self.options, rows)
        if real is not None:
            self.correct(layerzero_vocab_size=real)
        by_hand = real is not None and rows > _round_up(real, unit * self._saved_tp)  # as with --padded-vocab-size
        if by_hand or self.args.get("pad_vocab_size") is False:
            padded = _round_up(rows, tp)
        else:
            padded = _round_up(real or rows, unit * tp)
        if real is None and self.args and _round_up(rows - unit * self._saved_tp + 1, unit * tp) != padded:
            log.warning(
                "The source does not record its tokenizer's size, so the vocabulary has %d rows, and Megatron may "
                "expect fewer. Pass --vocab-size or --like to get its number.",
                padded,
            )
        self.tensors.update((n, self.tensors[n].with_rows(padded)) for n in names if self.tensors[n].shape[0] == rows)
        self.correct(padded_vocab_size=padded)

    def common_state(self, format: str, tp: int = 1, pp: int = 1, ep: int = 1, vp: int = 1) -> dict[str, Any]:
        """What Megatron stores beside the weights."""
        self.correct(**{name: None for name in _UNSET if name in self.args}, **dict.fromkeys(_OFF, False))
        self.correct(tensor_model_parallel_size=tp, expert_tensor_parallel_size=tp, expert_model_parallel_size=ep)
        self.correct(pipeline_model_parallel_size=pp, transformer_pipeline_model_parallel_size=pp)
        self.correct(context_parallel_size=1, data_parallel_size=ep, world_size=tp * pp * ep, rank=0)
        self.correct(ckpt_format=format, use_dist_ckpt=format != "torch", no_save_optim=True, no_save_rng=True)
        self.correct(sequence_parallel=tp > 1 and bool(self.args.get("sequence_parallel")))
        if vp > 1:
            layers = self.args.get("num_layers", 0) // (pp * vp)
            self.correct(virtual_pipeline_model_parallel_size=vp, num_layers_per_virtual_pipeline_stage=layers)
        if self.impl:
            self.correct(transformer_impl=self.impl)
        state = {"checkpoint_version": 3.0, "iteration": self.tag, **self._carried}
        if self.tag == RELEASE:
            self.correct(**dict.fromkeys(_COUNTERS, 0))
            state.update(iteration=0, num_floating_point_operations_so_far=0)
        state["num_floating_point_operations_so_far"] = state.get("num_floating_point_operations_so_far") or 0
        return {"args": argparse.Namespace(**self.args), **state} if self.args else state

    def extra_state_names(self, names: list[str]) -> list[str]:
        """The empty `_extra_state` entries that a strict load of these tensors asks for."""
        if any(".experts.weight" in name for name in names) and self.impl == LOCAL:
            raise Unsupported("The experts are packed into weight1 and weight2, as --moe-use-legacy-grouped-gemm does.")
        modules = []
        for module in dict.fromkeys(name.rpartition(".")[0] for name in names) if self.impl else ():
            parent, _, kind = module.rpartition(".")
            if kind.startswith("linear_") and parent.endswith(("attention", "mlp", "experts", *"0123456789")):
                modules.append(module)
            if self.impl == TE and kind.endswith("layernorm"):
                modules.append(module)
            if self.impl == TE and kind == "linear_proj":
                modules.append(f"{parent}.core_attention")
        return [f"{module}.{EXTRA_STATE}" for module in modules]


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
