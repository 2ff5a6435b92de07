"""MindSpeed-LLM's --enable-mg2hf-convert, which runs its own converter after a save.

That converter knows many more models than `--to hf`, and reads only Megatron's files. So MindSpeed's own save writes
the weights once more, into a scratch folder that is deleted after the conversion.
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable

from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.megatron import stock, versions
from layerzero_ckpt.megatron.job import current_job
from layerzero_ckpt.trainers import overriding

_SCRATCH_FOLDER = ".mg2hf"
_WEIGHTS_IN_RANK_FILES = {"ckpt_format": "torch", "use_dist_ckpt": False, "no_save_optim": True, "no_save_rng": True}


def is_enabled() -> bool:
    """Return whether --enable-mg2hf-convert is set. MindSpeed-LLM sets it if --load is a Hugging Face folder."""
    return bool(getattr(versions.get_args(), "enable_mg2hf_convert", False))


def around_completeness_check(original: Callable[..., bool], *arguments: object, **named: object) -> bool:
    """Wrap `is_distributed_ckpt_complete`, which looks for Megatron's files before a conversion."""
    return current_job().stock_save is not None or original(*arguments, **named)


def around_conversion(original: Callable[..., None], args: argparse.Namespace, iteration: int) -> None:
    """Wrap `_convert_weights_mg2hf`, and write the files that it reads. The model is unchanged since the last save."""
    job = current_job()
    if job.stock_save is None:
        original(args, iteration)
        return
    scratch = locate(args.save) / _SCRATCH_FOLDER
    # The converter writes into its arguments, and on rank 0 alone.
    converter_args = copy.copy(args)
    converter_args.hf_save_dir = args.hf_save_dir or args.save
    converter_args.save = scratch.path

    job.finish_save()  # a background save is using the coordinator
    job.coordinator.run_on_rank_0(scratch.remove)  # a job that was killed may have left one
    try:
        with (
            overriding(args, save=scratch.path, **_WEIGHTS_IN_RANK_FILES, **_key_value_heads(args)),
            stock.delegating(),
        ):
            job.stock_save()
        original(converter_args, iteration)
    finally:
        if job.coordinator.is_rank_0:
            scratch.remove()
    job.coordinator.barrier()  # or MindSpeed would set the permissions of files that are being deleted


def _key_value_heads(args: argparse.Namespace) -> dict[str, int]:
    """Return the `num_key_value_heads` argument, which no flag sets. Without it the converter cuts QKV wrongly."""
    if args.group_query_attention and not hasattr(args, "num_key_value_heads"):
        return {"num_key_value_heads": args.num_query_groups}
    return {}
