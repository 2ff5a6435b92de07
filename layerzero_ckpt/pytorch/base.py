"""The base of a plain job: opening it, and telling which frozen weights a save can leave to it."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.engine.load.base_check import check_bases
from layerzero_ckpt.engine.load.base_weights import as_transformers_loads, with_weights_for_job
from layerzero_ckpt.engine.load.experts import with_experts_of_job
from layerzero_ckpt.engine.load.matcher import Matcher
from layerzero_ckpt.engine.load.opening import open_together
from layerzero_ckpt.engine.load.options import FlagNames, LoadOptions
from layerzero_ckpt.errors import CheckpointError
from layerzero_ckpt.formats.caveats import Caveats, LeftOut
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.discovery import OURS, CheckpointRef
from layerzero_ckpt.formats.registry import OpenedCheckpoint
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.state.hf_model import transformers_model
from layerzero_ckpt.state.local_tensor import LocalModelState
from layerzero_ckpt.state.plain import Models

FLAGS = FlagNames(
    iteration="iteration={}",
    no_optimizer="weights_only=True, or no optimizer",
    allow_missing="allow_missing=[glob]",
    take_first_copy="take_first_copy=[glob]",
    allow_other_base="allow_other_base=True",
    allow_change="allow_change=[glob]",
    base="base=",
)
BASE_ITERATION = "base=<the folder of iteration {}>"


def open_base(
    coordinator: Coordinator, ref: CheckpointRef, model: Models | None, matcher: Matcher, *, will_train: bool = False
) -> OpenedCheckpoint:
    """Open a base under the names that the job's model has. Steps of all ranks.

    Args:
        coordinator: The ranks.
        ref: The base.
        model: The job's model, or None if the job has renamed its tensors.
        matcher: That model's.
        will_train: As for `open_together`.
    """
    checkpoint = open_together(coordinator, ref, None, BASE_ITERATION, will_train=will_train).checkpoint
    return OpenedCheckpoint(with_names_of_job(coordinator, checkpoint, model, matcher), ref)


def with_names_of_job(
    coordinator: Coordinator, checkpoint: Checkpoint, model: Models | None, matcher: Matcher
) -> Checkpoint:
    """Return a checkpoint with its weights named and stored as the job's model has them. This takes collectives."""
    checkpoint = with_weights_for_job(coordinator, checkpoint, matcher.model)
    # A Hugging Face folder has two sets of names: Megatron's, and its own.
    as_stored = checkpoint.under_own_names
    pretrained = None if model is None else transformers_model(model)
    if as_stored and coordinator.all_true(pretrained is not None):
        return as_transformers_loads(coordinator, as_stored, pretrained, matcher.model)
    if as_stored and coordinator.all_true(matcher.count_matches(as_stored) >= matcher.count_matches(checkpoint)):
        return as_stored
    return checkpoint


@dataclass(frozen=True, eq=False)
class WeightsOrigin:
    """Where a load has taken a model's weights from, as far as a later job can take them from there too.

    Attributes:
        base: The checkpoint that will still be there, if any.
        left_out: What the save that was loaded had left out itself, and this load has found again.
    """

    base: CheckpointRef | None = None
    left_out: Mapping[str, LeftOut] = field(default_factory=dict)

    def find_supplied(
        self, coordinator: Coordinator, model: Models | None, state: LocalModelState, records: Mapping[str, LeftOut]
    ) -> Set[str]:
        """Find the frozen tensors whose present values a resume can get again. Steps of all ranks, which read the base.

        Args:
            coordinator: The ranks.
            model: As for `open_base`.
            state: What this rank holds of it.
            records: The tensors in question, with their digests.
        """
        supplied = {name for name, record in records.items() if self.left_out.get(name) == record}
        others = {name: record for name, record in records.items() if name not in supplied}
        if self.base is None or not others:
            return supplied
        options = LoadOptions(flags=FLAGS, bases_give_all=True)
        matcher = Matcher(state, options)
        planned = Checkpoint(
            location=self.base.location, format=OURS, tensors={MODEL: {}}, caveats=Caveats(left_out=others)
        )
        try:
            base = open_base(coordinator, self.base, model, matcher).checkpoint
            bases = with_experts_of_job(coordinator, [base], state)
            return supplied | check_bases(coordinator, planned, bases, [matcher], options).right_in_base
        except CheckpointError:  # the base has been damaged since, and the save must do without it
            return set()


NO_ORIGIN = WeightsOrigin()  # for weights that were loaded from a place which will not last
