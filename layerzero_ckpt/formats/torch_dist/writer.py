"""Writing weights in Megatron's distributed format, which loads on any layout."""

from __future__ import annotations

import json
from collections.abc import Mapping

import torch

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.dcp.file_writer import DcpWriter
from layerzero_ckpt.formats.export_plan import Export, ExportOptions, Writer, as_save_root, constant
from layerzero_ckpt.formats.megatron.model import OutputLayout, prepare_model
from layerzero_ckpt.formats.torch_dist.keys import COMMON, CONFIG, KeyScheme, object_key
from layerzero_ckpt.models.megatron.experts import convert_expert_name
from layerzero_ckpt.serialization.archives import write_archive
from layerzero_ckpt.sharding.boxes import Shape
from layerzero_ckpt.tensors.lazy import LazyTensor

_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


def export_torch_dist(checkpoint: Checkpoint, options: ExportOptions) -> Export:
    """Plan a save root in Megatron's `torch_dist` format.

    Raises:
        Mismatch: Tensors that Megatron stacks differ in dtype or shape.
        Unsupported: The source cannot be given Megatron's names.
    """
    model = prepare_model(checkpoint, options).without_noop_layers()
    model = model.with_padded_vocabulary(1, options.vocab_size)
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
    files: dict[str, Writer] = {
        COMMON: lambda file, _: write_archive(file, common),
        CONFIG: constant(json.dumps(_BACKENDS).encode()),
    }
    return as_save_root(model.tag, files | writer.files(), len(tensors), writer.nbytes)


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
