"""This rank's place among the job's ranks, as Megatron's process groups tell it."""

from __future__ import annotations

import torch.distributed as dist
from megatron.core import mpu

from layerzero_ckpt.formats.metadata import TP_PP_DP, ParallelLayout
from layerzero_ckpt.megatron import versions
from layerzero_ckpt.megatron.regions import ParallelPosition


def global_rank() -> int:
    """Return this rank's number in the whole job."""
    return dist.get_rank() if dist.is_initialized() else 0


def position() -> ParallelPosition:
    """Return which part of each tensor, and which experts, this rank has."""
    return ParallelPosition(
        (mpu.get_tensor_model_parallel_rank(), mpu.get_tensor_model_parallel_world_size()),
        (mpu.get_expert_tensor_parallel_rank(), mpu.get_expert_tensor_parallel_world_size()),
        (mpu.get_expert_model_parallel_rank(), mpu.get_expert_model_parallel_world_size()),
    )


def layout(world_size: int) -> ParallelLayout:
    """Return how the job divides its ranks."""
    is_reordered = getattr(versions.get_args(), "use_tp_pp_dp_mapping", False)
    return ParallelLayout(
        world_size,
        tp=mpu.get_tensor_model_parallel_world_size(),
        pp=mpu.get_pipeline_model_parallel_world_size(),
        dp=mpu.get_data_parallel_world_size(),
        cp=mpu.get_context_parallel_world_size(),
        ep=mpu.get_expert_model_parallel_world_size(),
        vp=_virtual_stages(),
        order=TP_PP_DP if is_reordered else None,
    )


def parallel_state() -> dict[str, int | list[int]]:
    """Return the record of this rank's place that MindSpeed's tools read from a rank file."""
    return {
        "global_rank": global_rank(),
        "tp_rank": mpu.get_tensor_model_parallel_rank(),
        "tp_degree": mpu.get_tensor_model_parallel_world_size(),
        "pp_rank": mpu.get_pipeline_model_parallel_rank(),
        "pp_degree": mpu.get_pipeline_model_parallel_world_size(),
        "dp_rank": mpu.get_data_parallel_rank(),
        "dp_degree": mpu.get_data_parallel_world_size(),
        "cp_rank": mpu.get_context_parallel_rank(),
        "cp_degree": mpu.get_context_parallel_world_size(),
        "ep_rank": mpu.get_expert_model_parallel_rank(),
        "ep_degree": mpu.get_expert_model_parallel_world_size(),
        "vp_degree": _virtual_stages(),
        "vp_stages": list(range(_virtual_stages())),
    }


def _virtual_stages() -> int:
    return mpu.get_virtual_pipeline_model_parallel_world_size() or 1
