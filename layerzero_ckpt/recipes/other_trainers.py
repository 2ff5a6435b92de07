"""Recognises a command that trains with something else than Megatron's loop."""

from __future__ import annotations

import re
from typing import NamedTuple

from layerzero_ckpt.recipes.limits import unknown_line

FSDP2_TRAINERS = ("LLM's FSDP2 trainer", "MM's FSDP2 trainer")
# By a pattern for the program's path or module, the trainers that are known to save without Megatron.
_OWN_SAVES = {
    r"(^|/)train_fsdp2\.py$": FSDP2_TRAINERS[0],
    r"mindspeed_mm/fsdp/.*train\w*\.py$": FSDP2_TRAINERS[1],
    r"(^|/)posttrain_\w*dancegrpo\.py$": "DanceGRPO",
    r"^verl\.trainer\.": "verl",
}
_TRAINS = re.compile(r"train|tune|sft|rlhf|ppo\b|grpo|dpo")
_DOES_NOT_TRAIN = re.compile(
    r"infer|eval|convert|process|prepar|download|tokeniz|generat|feature|extract|sampl|chat|serve|layerzero_ckpt"
)


class OtherTrainer(NamedTuple):
    """A training program that does not take Megatron's flags.

    Attributes:
        name: The trainer, if it is known to save without Megatron, and otherwise None.
    """

    program: str
    name: str | None


def saves_by_itself(program: str) -> str | None:
    """Return the name of the trainer at this path or module, if that is known never to call Megatron's save."""
    return next((name for pattern, name in _OWN_SAVES.items() if re.search(pattern, program)), None)


def other_trainer(program: str, *, is_distributed: bool) -> OtherTrainer | None:
    """Describe a program that is none of Megatron's, or return None if it does not seem to train.

    A program that is started on several ranks counts as training unless its name says otherwise.
    """
    file = program.rpartition("/")[2]
    name = saves_by_itself(program)
    may_train = is_distributed or _TRAINS.search(file)
    if name or (may_train and not _DOES_NOT_TRAIN.search(file)):
        return OtherTrainer("a program that only a run can name" if unknown_line(file) else file, name)
    return None
