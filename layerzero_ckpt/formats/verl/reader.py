"""Opening the folder of one of verl's roles, such as global_step_10/actor."""

from __future__ import annotations

from layerzero_ckpt.formats import tracker
from layerzero_ckpt.formats.foreign import ForeignCheckpoint
from layerzero_ckpt.formats.trainer_names import VERL_RANK_FILE
from layerzero_ckpt.formats.verl.fsdp import open_rank_files
from layerzero_ckpt.formats.verl.megatron import open_megatron_folders
from layerzero_ckpt.io.locations import Location


def open_verl(folder: Location) -> ForeignCheckpoint:
    """Open a role's checkpoint, of any engine.

    Raises:
        CorruptCheckpoint: Files are missing or damaged.
        Unsupported: The files do not tell how the ranks' tensors belong together.
    """
    names = folder.names()
    if any(map(VERL_RANK_FILE.fullmatch, names)):
        checkpoint = open_rank_files(folder, names)
    else:
        checkpoint = open_megatron_folders(folder, names)
    for step_folder in (folder, folder.parent):  # the trainer for supervised fine-tuning has no roles
        step = tracker.tag_of(step_folder.name)
        if isinstance(step, int):
            return checkpoint.at_iteration(step)
    return checkpoint
