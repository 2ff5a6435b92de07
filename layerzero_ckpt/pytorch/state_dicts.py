"""From a state dict to the engine's save, and from a checkpoint back into a state dict."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.engine.load.loader import Load, LoadTarget, OptimizerScope
from layerzero_ckpt.engine.load.matcher import Matcher
from layerzero_ckpt.engine.load.opening import open_together, with_recovery_hint
from layerzero_ckpt.engine.load.options import FlagNames, LoadOptions, matches_any
from layerzero_ckpt.engine.load.report import LoadReport
from layerzero_ckpt.errors import UsageError
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.dcp.flattening import KeyPath, dotted
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.formats.metadata import ParallelLayout
from layerzero_ckpt.formats.registry import OpenedCheckpoint
from layerzero_ckpt.formats.training_state import StoredState, TrainingState
from layerzero_ckpt.pytorch.base import with_names_of_job
from layerzero_ckpt.pytorch.load import expected_buffers
from layerzero_ckpt.pytorch.model_settings import require_same_settings
from layerzero_ckpt.pytorch.save import frozen_weights, with_model_description
from layerzero_ckpt.sharding.index import EMA, MODEL
from layerzero_ckpt.state import job_files, unsaved_buffers, user_state
from layerzero_ckpt.state.optimizers import with_stepped_as_trainable
from layerzero_ckpt.state.rank_state import DcpView, RankState
from layerzero_ckpt.state.small_values import RestorePlan, SmallValues
from layerzero_ckpt.state.state_dict import NamedState, StateTree, find_model, name_tensors
from layerzero_ckpt.tensors import devices
from optim_state.state_dict import StateDictOptimizer

OPTIONS = LoadOptions(
    flags=FlagNames(
        iteration="the folder of iteration {}",
        no_optimizer="a state without the optimizer",
        allow_missing="allow_missing=[glob]",
        take_first_copy="take_first_copy=[glob]",
        allow_other_base="Checkpointer.load's allow_other_base=True",
        allow_change="allow_change=[glob]",
    )
)


def collect_state_dict(
    coordinator: Coordinator, state: Mapping[str, Any], iteration: int, *, as_dcp: bool, only_trainable: bool
) -> RankState:
    """Collect what this rank holds of a state dict."""
    devices.synchronize(devices.current())  # counters are read here, ahead of the large tensors
    tree = StateTree(state)
    named = name_tensors(tree, find_model(tree))
    values = SmallValues(tree, named.paths).take()
    entries = user_state.unwrapped(state)
    training_state = TrainingState(
        iteration=iteration,
        user_values=values,
        user_objects=[key for key in values if user_state.is_object(entries[key])],
        per_rank_keys=user_state.per_rank_keys(state),
        tensor_prefixes=named.prefixes,
    )
    if named.module is not None:
        buffers = unsaved_buffers.stored_form([named.module], named.model)
        training_state = dataclasses.replace(training_state, unsaved_buffers=buffers)
        if coordinator.is_rank_0:
            training_state = with_model_description(training_state, named.module, named.model, pretrained=None)
    model = named.model
    frozen = {}
    if only_trainable:
        if named.module is None or len(tree.modules) > 1 or as_dcp:
            raise UsageError('only_trainable needs one module in the state, under "model", and takes no as_dcp.')
        model = with_stepped_as_trainable(model, named.optimizers)
        frozen = frozen_weights(named.module, model)
        for path in tree.tensors:  # these are beside the model
            frozen.pop(dotted(path), None)
    return RankState(
        model=model,
        frozen=frozen,
        optimizer=named.optimizers or None,
        training_state=StoredState.of(training_state),
        ema=named.ema,
        dcp_view=DcpView(tree.as_for_dcp()) if as_dcp else None,
    )


def load_state_dict(
    coordinator: Coordinator, state: Mapping[str, Any], ref: CheckpointRef, options: LoadOptions
) -> None:
    """Load a checkpoint into a state dict. All that can be known beforehand is raised before anything changes."""
    flag = options.flags.iteration
    tree = coordinator.run_on_all(lambda: StateTree(state))
    will_train = not coordinator.all_true(not tree.optimizers and not tree.optimizer_dicts)
    checkpoint, _ = open_together(coordinator, ref, None, flag, will_train=will_train)
    same_layout = ParallelLayout(coordinator.size).has_same_ranks_as(checkpoint.metadata.layout)
    if same_layout:
        checkpoint = checkpoint.for_rank(coordinator.rank)

    with with_recovery_hint(coordinator, ref, flag):
        prefixes = coordinator.run_on_rank_0(lambda: checkpoint.training_state("tensor_prefixes").tensor_prefixes)
        model_path = _model_path(tree, prefixes)
        named = coordinator.run_on_all(lambda: name_tensors(tree, model_path, checkpoint.tensors[MODEL].keys()))
        is_unwanted = functools.partial(_is_unwanted, state, prefixes or [], has_model=model_path is not None)
        options = dataclasses.replace(options, also_excused=is_unwanted)
        checkpoint = with_names_of_job(coordinator, checkpoint, named.module, Matcher(named.model, options))
        models = [] if named.module is None else [named.module]  # a compiled module has no truth value
        require_same_settings(coordinator, models, checkpoint, options.allow_change)
        buffers = expected_buffers(coordinator, named.module, named.model, checkpoint, options, same_layout=same_layout)
        plan = coordinator.run_on_all(lambda: _plan_values(coordinator, tree, named, checkpoint, same_layout))
    reports = coordinator.gather(_report_on(plan, options))
    refusal = f"{checkpoint.location} does not fit this job. Nothing was changed."
    coordinator.run_on_rank_0(lambda: LoadReport.merged(reports).conclude(refusal))

    target = LoadTarget(
        model=named.model,
        optimizer=named.optimizers or None,
        optimizer_scope=OptimizerScope.ALL,
        ema=named.ema,
        unsaved_buffers=buffers,
    )
    Load(coordinator, [OpenedCheckpoint(checkpoint, ref)], target, options, same_layout=same_layout).run()
    if coordinator.is_rank_0 and named.module is not None:
        job_files.note_plain_load(named.module, checkpoint)
    coordinator.run_on_all(lambda: _restore(named, plan))


def _model_path(tree: StateTree, prefixes: Sequence[str] | None) -> KeyPath | None:
    """Find the part of a state whose tensors are stored without a prefix. `prefixes` is None in other formats."""
    path = find_model(tree)
    if prefixes is None and path is None:
        holders = {*tree.modules, *(each[:-1] for each in tree.tensors)}
        return holders.pop() if len(holders) == 1 else None
    if path and prefixes and {dotted(path), dotted(path[:1])} & set(prefixes):  # one of several models at the save
        return None
    return path


def _is_unwanted(state: Mapping[str, Any], prefixes: Sequence[str], name: str, *, has_model: bool) -> bool:
    """Tell whether a stored tensor belongs to an entry at the top of the saved state that the job has not passed."""
    if name == EMA:
        return True
    for prefix in prefixes:
        if f"{name}.".startswith(f"{prefix}."):
            return not any(f"{prefix}.".startswith(f"{key}.") for key in state)
    return not has_model and not any(f"{name}.".startswith(f"{key}.") for key in state)


def _plan_values(
    coordinator: Coordinator, tree: StateTree, named: NamedState, checkpoint: Checkpoint, same_layout: bool
) -> RestorePlan:
    def values_of(rank: int) -> dict[str, Any]:
        return checkpoint.training_state("user_values", rank=rank).user_values or {}

    small_values = SmallValues(tree, named.paths)
    if same_layout:
        return small_values.plan_restore(values_of(coordinator.rank), None)
    layout = checkpoint.metadata.layout
    saving_ranks = range(1, layout.world_size if layout else 1)
    own_share = saving_ranks[coordinator.rank :: coordinator.size]
    return small_values.plan_restore(values_of(0), [values_of(rank) for rank in own_share])


def _report_on(plan: RestorePlan, options: LoadOptions) -> LoadReport:
    report = LoadReport()
    for name in plan.missing:
        if not matches_any(name, options.allow_missing):
            report.problem(f"missing from the checkpoint (to go on without them: {options.flags.allow_missing})", name)
    for name in plan.differing:
        if not matches_any(name, options.take_first_copy):
            remedy = f"to keep the job's own, mark them PerRank; to take rank 0's: {options.flags.take_first_copy}"
            report.problem(f"stored with different values on the ranks of another layout ({remedy})", name)
    for reason in plan.unfitting:
        report.problem("impossible to restore", reason)
    for name in plan.left_as_is:
        report.warning("The checkpoint is from another layout, so this per-rank state is left as it is", name)
    return report


@torch.no_grad()
def _restore(named: NamedState, plan: RestorePlan) -> None:
    for optimizer in named.optimizers:
        if isinstance(optimizer, StateDictOptimizer):
            optimizer.write_back()
    for step in plan.steps:
        step()
