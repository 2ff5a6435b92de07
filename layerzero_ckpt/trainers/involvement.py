"""Says whether the patches have a part in this job's checkpoints, which only the running job can show.

Importing Megatron proves nothing: several trainers do so, and then save with code of their own.
"""

from __future__ import annotations

import atexit
import os
import sys
from typing import Any

import wrapt

from layerzero_ckpt.messages import log

_ADVICE = (
    "Its checkpoints are written and read by its own code, without layerzero-ckpt's guarantees. The patches serve "
    "Megatron's save_checkpoint, MindSpeed's FSDP2 trainers and transformers' Trainer. Any other program can use "
    "layerzero_ckpt.Checkpointer."
)


class Involvement:
    """Tells the user once that the patches serve the job, or that they do not."""

    def __init__(self) -> None:
        self._is_confirmed = False
        self._has_warned = False
        self._process = os.getpid()
        self._step_hook: Any = None

    def watch(self) -> None:
        """Warn at the first optimizer step, or else at the exit, unless `confirm` comes first."""
        wrapt.register_post_import_hook(self._watch_steps, "torch.optim.optimizer")
        atexit.register(self._at_exit)

    def confirm(self, patched: str) -> None:
        """Note that the job has reached our code, and say which of its functions are `patched`."""
        if self._is_confirmed:
            return
        self._is_confirmed = True
        if self._step_hook is not None:
            self._step_hook.remove()
        if _is_first_rank():
            log.info("Patched %s: they serve this job.", patched)

    def stand_aside(self, reason: str) -> None:
        """Say that a trainer which the patches could serve keeps its own saves in this job."""
        if not self._has_warned:
            self._has_warned = True
            warn(f"The patches have no part in this job's saves: {reason}. They lack layerzero-ckpt's guarantees.")

    def _watch_steps(self, module: Any) -> None:
        register = getattr(module, "register_optimizer_step_pre_hook", None)  # MindSpore's stand-in may lack it
        if register and not self._is_confirmed:
            self._step_hook = register(self._at_step)

    def _at_step(self, *_: object) -> None:
        self._warn("The patches have no part in this job so far: it trains without Megatron's set-up.")

    def _at_exit(self) -> None:
        has_crashed = hasattr(sys, "last_value")  # perhaps before its set-up
        if os.getpid() == self._process and not has_crashed:
            self._warn("The patches had no part in this job: it never called Megatron's set-up, save or load.")

    def _warn(self, finding: str) -> None:
        if self._is_confirmed or self._has_warned:
            return
        self._has_warned = True
        if _is_first_rank() and not _is_worker():
            log.warning("%s %s", finding, _ADVICE)


involvement = Involvement()


def warn(message: str) -> None:
    """Log a warning on rank 0."""
    if _is_first_rank():
        log.warning("%s", message)


def _is_first_rank() -> bool:
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return bool(dist.get_rank() == 0)
    return os.environ.get("RANK", "0") == "0"


def _is_worker() -> bool:
    """Tell whether this is a spawned data worker, which imports the job's script again."""
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None
