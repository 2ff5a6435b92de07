"""Writing Megatron's distributed format, which loads on any layout."""

from __future__ import annotations

import argparse
import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import torch

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.dcp.file_writer import DcpWriter
from layerzero_ckpt.formats.discovery import CONVERTED_MARK
from layerzero_ckpt.formats.export_plan import Export, ExportOptions, Writer, as_save_root, constant
from layerzero_ckpt.formats.megatron.model import OutputLayout, prepare_model
from layerzero_ckpt.formats.torch_dist.keys import COMMON, CONFIG, KeyScheme, object_key
from layerzero_ckpt.formats.torch_dist.resumable import ResumableRun, resumable_run
from layerzero_ckpt.formats.torch_dist.rng_states import rng_objects
from layerzero_ckpt.formats.training_state import StoredState
from layerzero_ckpt.messages import log
from layerzero_ckpt.models.mapping import core_forms, latent
from layerzero_ckpt.models.megatron.arguments import PARALLEL_SIZES
from layerzero_ckpt.models.megatron.experts import convert_expert_name
from layerzero_ckpt.models.megatron.names import plain_name
from layerzero_ckpt.serialization.archives import write_archive
from layerzero_ckpt.sharding.boxes import Shape
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.tensors.lazy import LazyTensor

_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


def export_torch_dist(checkpoint: Checkpoint, options: ExportOptions) -> Export:
    """Plan a save root in Megatron's `torch_dist` format, with the optimizer unless --part or --release is given.

    Raises:
        Mismatch: Tensors that Megatron stacks differ in dtype or shape.
        Unsupported: The source cannot be given Megatron's names.
    """
    if options.megatron_core:
        checkpoint = _in_core_form(checkpoint, options.part or MODEL)
    model = prepare_model(checkpoint, options).without_noop_layers()
    run = resumable_run(checkpoint, options, model)
    model = model.with_padded_vocabulary(run.layout.tp if run else options.tp or 1, options.vocab_size)
    tensors = {convert_expert_name(name, grouped=False): tensor for name, tensor in model.tensors.items()}
    scheme = KeyScheme.of(tensors, model.args, model.impl)

    writer = DcpWriter()
    _add_tensors(writer, scheme, tensors)
    for name in model.extra_state_names(tensors):
        writer.add_object(object_key(*scheme.key_of(name)), [None])

    common = model.common_state("torch_dist", OutputLayout())
    common["content_metadata"] = {
        "singleton_local_shards": False,
        "chained_optim_avoid_prefix": True,
        "non_homogeneous_layers": not scheme.stacks_layers,
    }
    if run:
        _add_optimizer_tensors(writer, scheme, tensors, run)
        rng_states = rng_objects(checkpoint, run.layout)
        for key, value in rng_states.items():
            writer.add_object(key, value)
        _add_run(common, run, has_rng_states=bool(rng_states))
    files: dict[str, Writer] = {
        COMMON: lambda file, _: write_archive(file, common),
        CONFIG: constant(json.dumps(_BACKENDS).encode()),
        CONVERTED_MARK: constant(b""),
    }
    return as_save_root(model.tag, files | writer.files(), len(tensors), writer.nbytes)


def _in_core_form(checkpoint: Checkpoint, part: str) -> Checkpoint:
    """Return the weights alone in Megatron Core's form, since an optimizer's state is for the trainer that made it."""
    rotated_size = getattr(checkpoint.args, "qk_pos_emb_head_dim", 0)
    heads = getattr(checkpoint.args, "num_attention_heads", 1)
    weights = latent.with_whole_projections(checkpoint.state_dict(part), heads)
    weights = core_forms.to_core(weights, rotated_size)
    return dataclasses.replace(checkpoint, tensors={MODEL: weights, part: weights})


def _add_tensors(writer: DcpWriter, scheme: KeyScheme, tensors: Mapping[str, LazyTensor]) -> None:
    form_of_key: dict[str, tuple[torch.dtype, Shape]] = {}
    for name, tensor in tensors.items():
        key, index, stack_shape = scheme.key_of(name)
        form = (tensor.dtype, tensor.shape)
        if form_of_key.setdefault(key, form) != form:
            raise Mismatch(
                f"{name} differs in dtype or shape from the rest of {key}.",
                remedy="Pass --dtype, or use --to megatron.",
            )
        writer.add_tensor(key, tensor, index, stack_shape)


def _add_optimizer_tensors(
    writer: DcpWriter, scheme: KeyScheme, tensors: Mapping[str, LazyTensor], run: ResumableRun
) -> None:
    """Add the optimizer's tensors to the output. A stack has state for all its entries, if one of them was trained."""
    keys = {name: scheme.key_of(name) for name in tensors}
    trained = [name for name in tensors if plain_name(name) in run.chain_index]
    chain_index = {keys[name].key: run.chain_index[plain_name(name)] for name in trained}
    for name, (key, index, stack_shape) in keys.items():
        if key not in chain_index:
            continue
        for prefix, state in run.states_of(name, tensors[name], chain_index[key]).items():
            if run.is_flattened:
                stored, grid = run.flattened_form(name, state)
                writer.add_flattened(prefix + key, stored, index, stack_shape, grid)
            else:
                writer.add_tensor(prefix + key, state, index, stack_shape)


def _add_run(common: dict[str, Any], run: ResumableRun, *, has_rng_states: bool) -> None:
    stored = StoredState.from_document(common)
    args = stored.arguments() | run.changed_arguments
    if has_rng_states:  # Megatron takes them only if the arguments have its own layout
        layout = run.layout
        args |= {argument: getattr(layout, kind) for kind, argument in PARALLEL_SIZES.items() if kind != "vp"}
        args |= {"world_size": layout.world_size, "data_parallel_size": layout.dp, "no_save_rng": False}
    else:
        log.warning("The output has no RNG state for this layout: load it with --no-load-rng.")
    stored.with_fields(args=argparse.Namespace(**args), scheduler=run.state.scheduler).put_into(common)
    common["optimizer"] = run.optimizer_state()
    common["content_metadata"] |= run.content_metadata
