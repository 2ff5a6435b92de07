"""What is particular to the models of MindSpeed-MM."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.sections import with_sections_for
from layerzero_ckpt.megatron import versions
from layerzero_ckpt.models import wrapper_names
from layerzero_ckpt.sharding.boxes import Shape
from layerzero_ckpt.sharding.shards import tensor_parallel
from layerzero_ckpt.state.local_tensor import GlobalTensorSpec, LocalModelState, LocalTensor, SpecResolver

BASE_MODEL_ARGUMENT = "load_base_model"  # under LoRA: the base, while --load names the adapters
_DPO_COPIES = ("actor", "reference")


def is_running() -> bool:
    """Return whether the job is one of MindSpeed-MM's trainers."""
    return hasattr(versions.get_args(), "mm")


def filters_adapters() -> bool:
    """Return whether MindSpeed's own save would hold only the LoRA tensors, as it does in every LoRA job."""
    return is_running() and bool(getattr(versions.get_args(), "lora_target_modules", None))


def builds_on_meta_device() -> bool:
    """Return whether MindSpeed builds the model without values, and then initialises every layer, LoRA's too."""
    return is_running() and bool(getattr(versions.get_args(), "init_model_with_meta_device", False))


def downcasts() -> bool:
    """Return whether a load rounds fp32 weights to bf16. MindSpeed heeds that flag only with a distributed format."""
    args = versions.get_args()
    return bool(getattr(args, "downcast_to_bf16", False) and args.use_dist_ckpt)


def uses_bridge() -> bool:
    """Return whether the model's JSON file has `bridge_patch`, under which `get_model` reads a Hugging Face --load."""
    model = getattr(getattr(versions.get_args(), "mm", None), "model", None)
    return bool(getattr(getattr(model, "patch", None), "bridge_patch", False))


def bridge_reads(path: str) -> bool:
    """Return whether `bridge_patch` takes this --load for a Hugging Face model."""
    patch = importlib.import_module("mindspeed_mm.patchs.bridge_patch")
    return bool(patch.contains_huggingface_weight(path))


def with_sections_of_job(checkpoint: Checkpoint) -> Checkpoint:
    """Arrange a video model's fused tensors for this job's TP size. Any other checkpoint is returned as it is."""
    if not is_running():
        return checkpoint
    return with_sections_for(checkpoint, versions.get_args().tensor_model_parallel_size)


def frozen_encoders(model: LocalModelState) -> list[LocalTensor]:
    """Return the tensors of the frozen VAE and text encoder that a video model keeps beside its predictor."""
    frozen = (tensor for tensor in model.tensors if not tensor.trainable)
    encoders = [tensor for tensor in frozen if is_video_encoder(tensor.name)]
    # Other models have modules of these names too, and keep them in their checkpoints.
    names = (tensor.name for tensor in model.tensors)
    is_video_model = encoders and any(wrapper_names.is_in_predictor(name) or name_in_predictor(name) for name in names)
    return encoders if is_video_model else []


def is_video_encoder(name: str) -> bool:
    """Return whether the tensor is in the VAE or the text encoder, which a video model loads by itself."""
    return is_running() and wrapper_names.is_video_encoder(name)


def name_in_predictor(name: str) -> str | None:
    """Return the name that a video DPO model's tensor has in the base predictor, or None for any other tensor."""
    owner, _, rest = name.partition(".")
    return rest if owner in _DPO_COPIES and is_running() else None


def with_fsdp_experts(resolve: SpecResolver) -> SpecResolver:
    """Wrap a resolver for `expert_parallel_size` of the FSDP2 file, which leaves each rank some rows of the experts.

    Only MindSpeed's own load knows of that cut: to FSDP2, those rows are the whole tensor.
    """
    state: Any = sys.modules.get("mindspeed_mm.models.transformers.global_vars")
    if state is None or state.get_ep_size() == 1:
        return resolve
    is_expert = state.get_check_moe_func()

    def resolve_experts(name: str, local_shape: Shape) -> GlobalTensorSpec:
        spec = resolve(name, local_shape)
        if not is_expert(name):
            return spec
        shape, region = tensor_parallel(local_shape, 0, state.get_ep_rank(), state.get_ep_size())
        return spec._replace(shape=shape, region=region)

    return resolve_experts
