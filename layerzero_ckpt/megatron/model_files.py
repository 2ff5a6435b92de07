"""Where a Megatron job has its tokenizer and its processor, for its saves to keep."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.megatron import versions
from layerzero_ckpt.megatron.resolver import unwrapped
from layerzero_ckpt.state import job_files

# MindSpeed-MM has them in its files of settings. The first wins.
_MULTIMODAL_FOLDERS = (
    "mm.data.dataset_param.preprocess_parameters.model_name_or_path",
    "mm.model.init_from_hf_path",
)
_MOST_WRAPPERS = 3


def note_loaded(chunks: Sequence[nn.Module], checkpoint: Checkpoint) -> None:
    """Remember the tokenizer files of a checkpoint that rank 0 loads, for the job's later saves."""
    job_files.note_loaded(unwrapped(chunks[0]), checkpoint)


def files_to_save(chunks: Sequence[nn.Module]) -> dict[str, torch.Tensor] | None:
    """Return the model's small files on rank 0, which saves them for all, and None elsewhere."""
    if torch.distributed.is_initialized() and torch.distributed.get_rank() != 0:
        return None
    args = versions.get_args()
    folders = dict(vars(args))
    for path in reversed(_MULTIMODAL_FOLDERS):
        folder: object = args
        for name in path.split("."):
            folder = _setting(folder, name)
        if isinstance(folder, str):
            folders["tokenizer_name_or_path"] = folder
    return job_files.of_megatron_job(unwrapped(chunks[0]), folders, _tokenizer())


def _setting(section: object, name: str) -> object:
    if isinstance(section, dict):
        return section.get(name)
    return getattr(section, name, None)


def _tokenizer() -> object:
    """Find the transformers tokenizer inside Megatron's or MindSpeed's wrappers, or return None."""
    from megatron.training import global_vars

    tokenizer = getattr(global_vars, "_GLOBAL_TOKENIZER", None)
    for _ in range(_MOST_WRAPPERS):
        tokenizer = getattr(tokenizer, "_tokenizer", getattr(tokenizer, "tokenizer", None))
        if any(kind.__name__ == "PreTrainedTokenizerBase" for kind in type(tokenizer).__mro__):
            return tokenizer
    return None
