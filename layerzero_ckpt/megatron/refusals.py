"""The flags under which a save or a load could not be right. A job that has one is stopped at its start."""

from __future__ import annotations

import argparse

from layerzero_ckpt.errors import Unsupported, UsageError
from layerzero_ckpt.io.locations import is_url
from layerzero_ckpt.megatron import mindspeed_llm, mindspeed_mm, versions
from layerzero_ckpt.megatron.flags import REQUEUE, flag_of

_MASTERS = "keeps the master weights packed, swapped out or quantised, so they cannot be read"
# Their weights can be read, so they serve a job that saves and loads those alone.
_SPECIAL_MOMENTS = ("compress_optimizer", "quant_states", "use_precision_aware_optimizer")
_WHY_NO_MOMENTS = (
    "keeps the moments in a form that cannot be saved or loaded (--no-save-optim --no-load-optim does without)"
)
_TWO_DIMENSIONS = "cuts weights along both dimensions, and its layers do not say which part a rank has"
_REFUSED = {
    "offload_optimizer_states": _MASTERS,
    "fp8_param_gather": _MASTERS,
    "fp4_param_gather": _MASTERS,
    "use_megatron_fsdp": "keeps parameters in buffers of its own",
    "use_custom_fsdp": "keeps parameters in buffers of its own",
    "use_layer_wise_distributed_optimizer": "gives each layer's master weights to one rank",
    "moe_mlp_glu_interleave_size": "reorders expert weights in memory",
    "moe_shared_expert_glu_interleave_size": "reorders expert weights in memory",
    "tp_2d": _TWO_DIMENSIONS,
    "use_nd_matmul": _TWO_DIMENSIONS,
    "qlora": "replaces each weight by a packed 4-bit one as it loads",
    "freeze_all_layers": "saves no weights",
    "ckpt_convert_format": "asks for Megatron's own writer; `layerzero-ckpt convert` does that work",
    "dist_train": "gives each part of the model a layout and files of its own",
    "enable_high_availability": "saves and repairs a failing job with code of its own",
    "layerwise_disaggregated_training": "(or that `patch` in --mm-model) loads with code of its own",
}


def refuse_flags() -> None:
    """Raise `Unsupported`, naming each flag of the running job that cannot be served."""
    _refuse_unserved(versions.get_args(), versions.checkpoint_flags())


def refuse_at_start(args: argparse.Namespace, flags: versions.CheckpointFlags) -> None:
    """Run the checks of set-up that need no model. `layerzero-ckpt recipes` runs them too, without Megatron.

    Raises:
        Unsupported: Some flags cannot be served.
        UsageError: The flags contradict each other.
    """
    _refuse_unserved(args, flags)
    _refuse_unread_lora_paths(args, flags)
    _refuse_incomplete_local_tier(flags)
    if flags.requeue and not flags.save:
        raise UsageError(f"{REQUEUE} has no folder to resume from.", remedy="Name one in --save.")


def _refuse_unserved(args: argparse.Namespace, flags: versions.CheckpointFlags) -> None:
    refused = dict(_REFUSED)
    saves_moments = flags.save and flags.save_optim
    loads_moments = flags.load and flags.load_optim and not flags.finetune
    if saves_moments or loads_moments:
        refused.update(dict.fromkeys(_SPECIAL_MOMENTS, _WHY_NO_MOMENTS))
    if getattr(args, "optimizer_cpu_offload", False):  # it demands that flag, and keeps ordinary fp32 state even so
        refused.pop("use_precision_aware_optimizer", None)
    problems = [f"{flag_of(name)} {why}" for name, why in refused.items() if getattr(args, name, None)]
    if _has_uneven_slices(args):
        problems.append(
            "--unaligned-linear gives the TP ranks unequal slices, and its layers do not say where each lies"
        )
    if flags.non_persistent_ckpt_type not in (None, "global", "local"):
        problems.append("--non-persistent-ckpt-type must be `global` or `local`, whose folder may be in /dev/shm")
    if getattr(args, "enable_mg2hf_convert", False) and is_url(flags.save or ""):
        problems.append("--enable-mg2hf-convert, which a Hugging Face folder in --load implies, needs a local --save")
    if problems:
        raise Unsupported(
            f"layerzero-ckpt cannot serve this job: {'; '.join(problems)}.",
            remedy="Drop the flag, or run without the patches.",
        )


def _refuse_incomplete_local_tier(flags: versions.CheckpointFlags) -> None:
    if flags.non_persistent_ckpt_type == "local" and not flags.local_folder:
        raise UsageError(
            "--non-persistent-ckpt-type local has no folder.",
            remedy="Name one on each node's own disk in --non-persistent-local-ckpt-dir.",
        )
    if flags.replication and flags.replication_factor < 1:
        raise UsageError("--replication-factor counts the nodes that hold each file, so it must be at least 1.")


def _has_uneven_slices(args: argparse.Namespace) -> bool:
    if not getattr(args, "unaligned_linear", False):
        return False
    tp = getattr(args, "tensor_model_parallel_size", None) or 1
    sizes = ["num_attention_heads", "ffn_hidden_size"]
    if getattr(args, "group_query_attention", False):
        sizes.append("num_query_groups")
    return any(int(getattr(args, name, None) or 0) % int(tp) for name in sizes)


def _refuse_unread_lora_paths(args: argparse.Namespace, flags: versions.CheckpointFlags) -> None:
    """Raise `UsageError` for a LoRA path that would go unread: Megatron loads only if it has a path of its own."""
    if flags.load or flags.pretrained_checkpoint or not getattr(args, "lora_target_modules", None):
        return
    if getattr(args, mindspeed_llm.ADAPTERS_ARGUMENT, None):
        raise UsageError("--lora-load is read only together with --load.", remedy="Name the base model in --load.")
    if getattr(args, mindspeed_mm.BASE_MODEL_ARGUMENT, None):
        raise UsageError(
            "--load-base-model is read only together with --load.", remedy="For new adapters, name it in --load."
        )
