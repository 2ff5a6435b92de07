"""What one load of one checkpoint is for, and so what it may change and what the checkpoint may lack."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence
from dataclasses import dataclass

from layerzero_ckpt.engine.load.options import matches_any
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.formats.tracker import RELEASE
from layerzero_ckpt.megatron import mindspeed_llm, versions
from layerzero_ckpt.megatron.versions import Call, CheckpointFlags
from layerzero_ckpt.models.wrapper_names import bare_name, is_adapter


class Provides(enum.Enum):
    """Which of the model's tensors the checkpoint must supply. Under LoRA two checkpoints may share that duty."""

    ALL = enum.auto()
    BASE = enum.auto()
    ADAPTERS = enum.auto()


@dataclass(frozen=True)
class LoadRequest:
    """One checkpoint to load.

    Attributes:
        call: The further arguments of the call of `load_checkpoint`.
        is_resume: Only the run's own resume sets its iteration, counters, RNG state and retention.
        with_adapters: For the base: the bare names in the adapters' checkpoint.
        keep_frozen: Frozen weights stay the base's, even if the adapters' checkpoint has them.
        base: For the adapters: the checkpoint that is loaded before them.
    """

    ref: CheckpointRef
    flags: CheckpointFlags
    call: Call
    is_resume: bool
    provides: Provides = Provides.ALL
    with_adapters: frozenset[str] = frozenset()
    keep_frozen: bool = False
    base: CheckpointRef | None = None

    @classmethod
    def for_weights(cls, ref: CheckpointRef, *, strict: bool) -> LoadRequest:
        """Return a request for the weights alone, whatever the job's flags say."""
        flags = CheckpointFlags(finetune=True, load_optim=False, load_rng=False)
        return cls(ref, flags, {"strict": strict}, is_resume=False)

    def as_finetune(self) -> LoadRequest:
        """Return this request as if the job had --finetune."""
        return dataclasses.replace(self, flags=dataclasses.replace(self.flags, finetune=True))

    @property
    def is_fresh(self) -> bool:
        """Return whether only the weights count, and a run would start at iteration 0."""
        return self.flags.finetune or self.ref.tag == RELEASE

    @property
    def wants_training_state(self) -> bool:
        """Return whether anything besides weights and RNG state is to be restored."""
        return versions.restores_training_state(self.call) and not self.is_fresh

    @property
    def wants_optimizer(self) -> bool:
        """Return whether the optimizer, its loss scale and the scheduler are to be restored."""
        return self.wants_training_state and self.flags.load_optim

    @property
    def wants_rng(self) -> bool:
        """Return whether the RNG state are to be restored."""
        return self.flags.load_rng and not self.is_fresh

    @property
    def is_lenient(self) -> bool:
        """Return whether stored tensors may have no place in the model. No leniency lets a weight stay random."""
        return self.call.get("strict") is False or mindspeed_llm.loads_loosely()

    @property
    def allow_missing(self) -> Sequence[str]:
        """Return the globs of --layerzero-allow-missing."""
        return getattr(versions.get_args(), "layerzero_allow_missing", ())

    def excuses(self, name: str, *, trainable: bool = False) -> bool:
        """Return whether a tensor may be missing: the user has allowed that, or the other checkpoint provides it."""
        if matches_any(name, self.allow_missing):
            return True
        if self.provides is Provides.BASE:
            may_be_replaced = trainable or not self.keep_frozen
            return is_adapter(name) or (may_be_replaced and bare_name(name) in self.with_adapters)
        # A resume that took a trained tensor from the base would undo its training.
        was_trained = trainable and self.is_resume and not self.is_fresh
        return self.provides is Provides.ADAPTERS and not is_adapter(name) and not was_trained
