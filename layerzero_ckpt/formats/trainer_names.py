"""The names that verl, DeepSpeed, transformers' Trainer and ms-swift give their files and folders."""

from __future__ import annotations

import re
from collections.abc import Collection

from layerzero_ckpt.formats import tracker
from layerzero_ckpt.io.locations import Location

VERL_ACTOR = "actor"  # a step's folder has one for each role
VERL_RANK_FILE = re.compile(r"(?P<kind>model|optim|extra_state)_world_size_(?P<ranks>[0-9]{1,6})_rank_[0-9]+\.pt")
VERL_CONTENTS = "ckpt_contents.json"  # the Megatron engine writes it last
VERL_DIST = "dist_ckpt"

DEEPSPEED_FILE = re.compile(r"((bf16_)?zero_pp_rank_[0-9]+_)?mp_rank_[0-9]+_(model|optim)_states\.pt")
DEEPSPEED_LATEST = "latest"  # names the current checkpoint's folder

TRAINER_PREFIX = "checkpoint-"
TRAINER_STATE = "trainer_state.json"  # Trainer writes it last
TRAINER_ARGUMENTS = "training_args.bin"
OURS_FOR_TRAINER = ".layerzero"  # our first file in a `checkpoint-N`, where Trainer's own come before our manifest
TRAINER_FSDP_MODEL = "pytorch_model_fsdp_0"

SWIFT_ARGUMENTS = "args.json"

_STEP_FOLDER = re.compile(rf"(?:{TRAINER_PREFIX}|global_step)([0-9]{{1,18}})")
_TRAINER_FILES = (TRAINER_STATE, TRAINER_ARGUMENTS, TRAINER_FSDP_MODEL)
_ONLY_IN_TRAINERS_CHECKPOINTS = (TRAINER_FSDP_MODEL, "scheduler.pt", "rng_state.pth", "rng_state_0.pth")
_MOST_LATEST_BYTES = 4096


def step_of(name: str) -> int | None:
    """Return the step in the name of a folder of Trainer, ms-swift or DeepSpeed."""
    match = _STEP_FOLDER.fullmatch(name)
    return int(match[1]) if match else None


def is_checkpoint_name(name: str) -> bool:
    """Tell whether a folder's name has the form `checkpoint-N`."""
    return name.startswith(TRAINER_PREFIX) and step_of(name) is not None


def is_of_verl(folder: Location, names: Collection[str]) -> bool:
    """Tell whether a folder is a step of verl's, or one role in it."""
    if VERL_ACTOR in names:
        actor = folder / VERL_ACTOR
        return folder.name.startswith(tracker.STEP_PREFIX) or is_of_verl(actor, actor.names())
    if VERL_CONTENTS in names or VERL_DIST in names:
        return True
    if any(map(VERL_RANK_FILE.fullmatch, names)):
        return True
    return any(name in names and (folder / name / VERL_DIST).stat() for name in ("model", "optimizer", "extra"))


def is_of_trainer(folder: Location, names: Collection[str]) -> bool:
    """Tell whether Trainer has written, or begun to write, a checkpoint in a folder. Its final model is none."""
    if is_checkpoint_name(folder.name):
        return any(name in names for name in _TRAINER_FILES)
    return TRAINER_STATE in names and any(name in names for name in _ONLY_IN_TRAINERS_CHECKPOINTS)


def is_of_swift(names: Collection[str]) -> bool:
    """Tell whether a folder is one save of ms-swift's Megatron trainer, which has a tracker of its own."""
    iterations = [name for name in names if tracker.tag_of(name) is not None]
    return SWIFT_ARGUMENTS in names and tracker.NAME in names and len(iterations) == 1


def latest_of_deepspeed(root: Location, names: Collection[str]) -> Location | None:
    """Return the folder that DeepSpeed's file `latest` names, or None if a folder has no such file."""
    entry = (root / DEEPSPEED_LATEST).stat() if DEEPSPEED_LATEST in names else None
    if entry is None or entry.is_folder or entry.size > _MOST_LATEST_BYTES:
        return None
    tag = (root / DEEPSPEED_LATEST).read_all(_MOST_LATEST_BYTES).decode(errors="replace").strip()
    if step_of(tag) is not None or (tag in names and any(map(DEEPSPEED_FILE.fullmatch, (root / tag).names()))):
        return root / tag
    return None
