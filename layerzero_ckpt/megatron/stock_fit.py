"""Checks for what Megatron's loader overlooks: tensors with the job's names and shapes, but other contents."""

from __future__ import annotations

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.formats.metadata import ParallelLayout
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.megatron import versions
from layerzero_ckpt.models.megatron import pipeline
from layerzero_ckpt.models.megatron.arguments import PACKED_MASTERS, Arguments, is_from_training, parallel_sizes
from layerzero_ckpt.models.megatron.expert_layout import ExpertLayout


def has_same_schedule(saved: Arguments) -> bool:
    """Return whether the save and the job agree on dualpipev, which gives a rank's chunks other layers."""
    return pipeline.is_v_shaped(saved) == pipeline.is_v_shaped(vars(versions.get_args()))


def has_same_experts(saved: Arguments, layout: ParallelLayout) -> bool:
    """Return whether the save and the job divide the experts alike. Packed matrices' shapes do not show that."""
    args = vars(versions.get_args())
    if ExpertLayout.of(saved, layout.tp, layout.ep) != ExpertLayout.of(args, layout.tp, layout.ep):
        return False
    return bool(saved.get("moe_grouped_gemm")) == bool(args.get("moe_grouped_gemm"))


def has_same_layout(saved: Arguments, layout: ParallelLayout) -> bool:
    """Return whether each mp_rank file holds what this job's rank does, as far as the saved arguments tell."""
    if not saved:
        return True
    sizes = parallel_sizes(saved)
    if (sizes["tp"], sizes["pp"], sizes["ep"]) != (layout.tp, layout.pp, layout.ep):
        return False
    if not is_from_training(saved):  # a converter need not record the rest
        return True
    if saved.get("num_experts") and not has_same_experts(saved, layout):
        return False
    return has_same_schedule(saved)


def require_same_packing(location: Location, saved: Arguments) -> None:
    """Check that the job packs its masters as the save did. Under --reuse-fp32-param, MindSpeed saves them packed.

    Raises:
        Mismatch: This job would take those bytes for other numbers.
    """
    if not is_from_training(saved):
        return
    theirs = _packing(saved)
    ours = _packing(vars(versions.get_args()))
    if theirs != ours:
        raise Mismatch(
            f"{location} has its master weights {theirs}, and this job has them {ours}.",
            remedy="Resume once with the flags of the save: what the patches then save loads in any mode. "
            "Or pass --no-load-optim.",
        )


def _packing(args: Arguments) -> str:
    """Describe the settings that decide where a master's bytes lie."""
    if not args.get(PACKED_MASTERS):
        return "in plain fp32"
    rounding = "with" if args.get("npu_deterministic") else "without"
    sizes = parallel_sizes(args)
    kinds = ["tp", "pp", "ep"]
    if args.get("use_distributed_optimizer"):
        sizes["dp"] = int(args.get("data_parallel_size") or 1) * int(args.get("context_parallel_size") or 1)
        kinds.append("dp")
    layout = ", ".join(f"{kind.upper()} {sizes[kind]}" for kind in kinds)
    return f"packed by --reuse-fp32-param, {rounding} --npu-deterministic, for {layout}"
