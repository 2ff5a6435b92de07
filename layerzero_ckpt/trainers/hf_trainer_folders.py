"""The `checkpoint-N` folders of transformers' `Trainer`: which are whole, and how one save gives way to another."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path

from layerzero_ckpt.errors import RootInUse
from layerzero_ckpt.formats.native import manifest
from layerzero_ckpt.formats.trainer_names import OURS_FOR_TRAINER, TRAINER_PREFIX, TRAINER_STATE, step_of
from layerzero_ckpt.io.stores import locate

# The Trainer's state comes first, since without it the rest counts as half-written.
_STOCK_FILES = (
    TRAINER_STATE,
    "model.safetensors*",
    "model-[0-9]*-of-[0-9]*.safetensors",
    "adapter_model.*",
    "pytorch_model.bin*",
    "pytorch_model-[0-9]*-of-[0-9]*.bin",
    "pytorch_model_fsdp*",
    "optimizer.pt",
    "optimizer.bin",
    "optimizer_[0-9]*",
    "scheduler.pt",
    "scaler.pt",
    "rng_state*.pth",
    "global_step[0-9]*",
    "latest",
)


def begin(folder: Path) -> None:
    """Make a folder ready for a save of ours. What a callback has put there stays."""
    folder.mkdir(parents=True, exist_ok=True)
    if not is_ours(folder):  # a checkpoint in it is half-written, or the user allows overwriting
        for pattern in _STOCK_FILES:
            for path in list(folder.glob(pattern)):
                locate(path).remove()
    elif (folder / TRAINER_STATE).exists() and not _state_set_aside(folder).exists():
        (folder / TRAINER_STATE).rename(_state_set_aside(folder))
    (folder / OURS_FOR_TRAINER).touch()


def stock_step(folder: Path) -> int | None:
    """Return the step that the Trainer resumes at from a checkpoint of its own. None for any other folder."""
    if is_ours(folder) or not (folder / TRAINER_STATE).exists():
        return None
    step: int = json.loads((folder / TRAINER_STATE).read_bytes())["global_step"]
    return step


def put_state_back(folder: Path) -> None:
    """Give a save its own `trainer_state.json` back, if another save began to replace both and failed."""
    if _state_set_aside(folder).exists():
        _state_set_aside(folder).replace(folder / TRAINER_STATE)


def remove_replaced_state(folder: Path) -> None:
    """Remove the `trainer_state.json` of the save that a finished one has replaced."""
    for replaced in list(folder.glob(f".*.{TRAINER_STATE}")):
        replaced.unlink()


def remove_our_save(folder: Path) -> None:
    """Make way for the Trainer's own files, which a save of ours in their folder would hide."""
    if (folder / OURS_FOR_TRAINER).exists() or is_ours(folder):
        shutil.rmtree(folder)


def is_ours(folder: str | Path) -> bool:
    """Tell whether a folder holds a finished save of ours."""
    is_marked = Path(folder, OURS_FOR_TRAINER).exists()  # a copy may lack hidden files
    return Path(folder, manifest.NAME).exists() and (is_marked or manifest.save_id_in(locate(folder)) is not None)


def _state_set_aside(folder: Path) -> Path:
    """Return where the `trainer_state.json` of a folder's present save waits while another save replaces both."""
    return folder / f".{manifest.save_id_in(locate(folder))}.{TRAINER_STATE}"


def _is_whole(folder: Path) -> bool:
    return (folder / (manifest.NAME if (folder / OURS_FOR_TRAINER).exists() else TRAINER_STATE)).exists()


def _whole_checkpoints(output: Path) -> dict[int, Path]:
    found = {}
    for folder in output.iterdir() if output.is_dir() else ():
        step = step_of(folder.name)
        if step is not None and folder.name.startswith(TRAINER_PREFIX) and _is_whole(folder):
            found[step] = folder
    return found


def remove_cut_off_saves(output: Path, step: int) -> None:
    """Remove our unfinished saves of other steps. The Trainer's limit would keep one in place of a whole save."""
    for mark in list(output.glob(f"{TRAINER_PREFIX}*/{OURS_FOR_TRAINER}")):
        if step_of(mark.parent.name) not in (None, step) and not _is_whole(mark.parent):
            shutil.rmtree(mark.parent, ignore_errors=True)


def last_checkpoint(output: str) -> str | None:
    """Return the newest checkpoint that is whole. The stock function also takes one whose save was cut off."""
    found = _whole_checkpoints(Path(output))
    return str(found[max(found)]) if found else None


def require_own_folder(output: Path, source: str | None) -> None:
    """Stop a job, before it trains, whose saves would replace checkpoints that it does not continue."""
    found = _whole_checkpoints(output)
    resumed = [step for step, folder in found.items() if source and os.path.exists(source) and folder.samefile(source)]
    if found and not resumed:
        raise RootInUse(
            f"{output} holds {found[max(found)].name} of a run that this job does not continue. Nothing was changed.",
            remedy="To continue it, pass resume_from_checkpoint=True. For a new run, choose another output_dir, "
            "or set LAYERZERO_OVERWRITE=1.",
        )
    in_the_way = [folder.name for step, folder in found.items() if step > resumed[0] and not is_ours(folder)]
    if in_the_way:
        raise RootInUse(
            f"{output} holds the later {in_the_way[0]}, which another writer made. Nothing was changed.",
            remedy="Resume from that one, move it away, or choose another output_dir.",
        )
