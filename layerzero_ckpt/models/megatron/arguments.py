"""The arguments that a Megatron checkpoint stores: which program made them, and which describe the run's layout."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

Arguments = Mapping[str, Any]  # by name, as in Megatron's `args`

SAMPLE_COUNTERS = ("consumed_train_samples", "consumed_valid_samples", "skipped_train_samples")
PARALLEL_SIZES = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "vp": "virtual_pipeline_model_parallel_size",
}
PACKED_MASTERS = "reuse_fp32_param"


def parallel_sizes(args: Arguments) -> dict[str, int]:
    """Return the size of each kind of parallelism in `PARALLEL_SIZES`. It is 1 where the arguments do not tell."""
    return {kind: max(1, int(args.get(name) or 1)) for kind, name in PARALLEL_SIZES.items()}


def is_from_training(args: Arguments) -> bool:
    """Return whether a training program's parser made these arguments, and not a converter."""
    return "micro_batch_size" in args


def has_trained(args: Arguments) -> bool:
    """Tell whether these are a real run's arguments. Megatron's converters use the training parser too."""
    return is_from_training(args) and bool(args.get("train_iters") or args.get("train_samples"))


def is_from_mindspeed_llm_converter(args: Arguments) -> bool:
    """Return whether MindSpeed-LLM's converter made these arguments, from the plain values of a config.json."""
    return "hf_path" in args and not is_from_training(args)


def is_multimodal(args: Arguments) -> bool:
    """Return whether the run was MindSpeed-MM's.

    It builds its model from a file, so the sizes here are placeholders.
    """
    return bool(args.get("mm_model"))
