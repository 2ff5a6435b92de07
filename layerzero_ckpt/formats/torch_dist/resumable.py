"""What stock Megatron needs besides the weights to resume a run: the optimizer, the scheduler and the RNG state.

Megatron finds the optimizer's tensors by key, but takes its groups as they are stored. So the output is for the
optimizer and the generation of Megatron that the run's own arguments name.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from layerzero_ckpt.errors import Mismatch, Unsupported, treat_as_corrupt
from layerzero_ckpt.formats.checkpoint import WEIGHT_PARTS, Checkpoint
from layerzero_ckpt.formats.export_plan import ExportOptions, unprefixed
from layerzero_ckpt.formats.megatron.model import MegatronModel
from layerzero_ckpt.formats.megatron.state import position_of
from layerzero_ckpt.formats.metadata import ParallelLayout
from layerzero_ckpt.formats.native.document import torch_optimizer_in
from layerzero_ckpt.formats.native.reader import NativeCheckpoint
from layerzero_ckpt.formats.tracker import RELEASE
from layerzero_ckpt.formats.training_state import StateDict, TrainingState
from layerzero_ckpt.formats.whole_optimizer import whole_optimizer
from layerzero_ckpt.messages import format_list, log
from layerzero_ckpt.models.megatron.arguments import PACKED_MASTERS, Arguments
from layerzero_ckpt.models.megatron.experts import is_routed
from layerzero_ckpt.models.megatron.known_arguments import IGNORE_FLAG
from layerzero_ckpt.models.megatron.names import EMBEDDING, has_weight_decay, impl_of, plain_name
from layerzero_ckpt.serialization.values import decode
from layerzero_ckpt.sharding.boxes import Shape
from layerzero_ckpt.sharding.index import EMA, MODEL
from layerzero_ckpt.tensors.lazy import LazyTensor, zeros
from optim_state.groups import SavedParam

_MOMENTS = ("exp_avg", "exp_avg_sq")
_SINCE_0_14 = "dist_ckpt_optim_fully_reshardable"  # this argument came with the present form of the optimizer's keys
_OWN_STORAGE = (PACKED_MASTERS, "swap_optimizer")  # MindSpeed's modes that keep the state in another form
_EXPERT_PARALLEL = "is_expert_parallel"
_DECAY = "wd_mult"
_DECOUPLED = "is_decoupled_lr"
_DECAY_ARGUMENT = "weight_decay"
_DECAY_SCHEDULE = ("start_wd", "end_wd")

Group = dict[str, Any]  # the options of a parameter group


@dataclass(frozen=True, kw_only=True)
class ResumableRun:
    """A run's optimizer, in the terms of the stock optimizer that is to load it.

    Attributes:
        args: The run's arguments.
        layout: The layout that the output is for.
        tensors: By part, then by `plain_name`. The part `model` has the master weights.
        groups: The parameter groups of each optimizer of the chain: the dense one, then any of parallel experts.
        chain_index: For each trained weight, by `plain_name`, which of those optimizers has it.
        step: How often the optimizer has stepped.
        state: The scheduler's and the grad scaler's.
        packs_experts: Whether the run's experts are packed, as under --moe-grouped-gemm.
    """

    args: Arguments
    layout: ParallelLayout
    tensors: Mapping[str, Mapping[str, LazyTensor]]
    groups: list[list[Group]]
    chain_index: Mapping[str, int]
    step: int
    state: TrainingState
    packs_experts: bool

    @property
    def is_flattened(self) -> bool:
        """Return whether the optimizer asks for ZeRO ranges, as the distributed one did before Megatron 0.14."""
        return self._is_distributed and not self._is_recent

    @property
    def content_metadata(self) -> dict[str, object]:
        """Return the entries that tell Megatron how the optimizer's keys are made."""
        metadata: dict[str, object] = {"chained_optim_avoid_prefix": self._is_recent}
        if self._is_distributed:
            metadata["distrib_optim_sharding_type"] = self._sharding_type
        return metadata

    @property
    def changed_arguments(self) -> dict[str, object]:
        """Return the arguments by which Megatron chooses what to load."""
        changes: dict[str, object] = {"no_save_optim": False, "ckpt_fully_parallel_save": True}
        if PACKED_MASTERS in self.args:
            changes[PACKED_MASTERS] = False
        return changes

    def states_of(self, name: str, weight: LazyTensor, chain_index: int) -> dict[str, LazyTensor]:
        """Return a weight's master and moments, by the prefix of their keys.

        Without a gradient so far, moments are zeros.
        """
        prefix = "optimizer.state"
        if len(self.groups) > 1 and not self._is_recent:
            prefix = f"chained_{chain_index}.{prefix}"
        parts = {moment: moment for moment in _MOMENTS}
        if self._is_distributed and self._is_recent:
            parts["param"] = MODEL
        elif self._has_masters:
            parts["fp32_param"] = MODEL

        states = {}
        for key, part in parts.items():
            tensor = self.tensors[part].get(plain_name(name)) or zeros(torch.float32, weight.shape)
            if tensor.shape != weight.shape:  # the vocabulary's padding
                tensor = tensor.with_rows(weight.shape[0])
            states[f"{prefix}.{key}."] = tensor.cast(torch.float32)
        return states

    def flattened_form(self, name: str, state: LazyTensor) -> tuple[LazyTensor, Shape]:
        """Return a weight's state as the ZeRO ranges have it, and the number of boxes along each of its dimensions."""
        grid = [1] * len(state.shape)
        may_be_gated = name.endswith(("linear_fc1.weight", "linear_fc1.bias")) and state.shape[0] % 2 == 0
        if may_be_gated:  # a rank cannot take its gate rows and its up rows from one box
            grid[0] = 2
        if self.packs_experts and is_routed(name):
            return state.transposed(), tuple(reversed(grid))
        return state, tuple(grid)

    def optimizer_state(self) -> object:
        """Return what the optimizer's state dict has besides tensors."""
        states = [self._state_dict(groups) for groups in self.groups]
        return states[0] if len(states) == 1 else dict(enumerate(states))

    def _state_dict(self, groups: list[Group]) -> StateDict:
        inner: StateDict = {"param_groups": groups}
        if not self._is_distributed:  # torch's own Adam counts the steps for each parameter
            inner["state"] = {"common_step": torch.tensor(float(self.step))}
        if not self._has_masters:
            return inner
        outer: StateDict = {"optimizer": inner}
        if self._is_distributed:
            outer["param_state_sharding_type"] = self._sharding_type
        if self.state.grad_scaler:
            outer["grad_scaler"] = self.state.grad_scaler
        return outer

    @property
    def _is_distributed(self) -> bool:
        return bool(self.args.get("use_distributed_optimizer"))

    @property
    def _is_recent(self) -> bool:
        return _SINCE_0_14 in self.args

    @property
    def _has_masters(self) -> bool:
        return self._is_distributed or bool(self.args.get("bf16") or self.args.get("fp16"))

    @property
    def _sharding_type(self) -> str:
        return "fully_reshardable" if self._is_recent else "fully_sharded_model_space"


def resumable_run(checkpoint: Checkpoint, options: ExportOptions, model: MegatronModel) -> ResumableRun | None:
    """Return the run that the output can carry, or None. Warns if the source has an optimizer that must stay behind."""
    has_states = any(part not in WEIGHT_PARTS for part in checkpoint.tensors)
    if options.part or model.tag == RELEASE or not has_states:
        return None
    try:
        run = _resumable_run(checkpoint, options, model.args)
    except Unsupported as error:
        log.warning("The output has the weights alone, so load it with --no-load-optim. %s", error.summary)
        return None
    if EMA in checkpoint.tensors:
        log.warning("Megatron's optimizers have no place for the EMA weights. --part ema converts those.")
    modes = ["--" + name.replace("_", "-") for name in _OWN_STORAGE if model.args.get(name)]
    if modes:
        log.warning("Resume from the output without %s, under which this format does not work.", " and ".join(modes))
    is_by_position = _SINCE_0_14 not in run.args and run.layout.pp > 1
    if is_by_position and _DECAY_ARGUMENT not in options.ignore_argument and _swaps_groups(checkpoint, run, model):
        raise Mismatch(
            "Megatron 0.12 gives each pipeline stage the first one's parameter groups by position, also from its own "
            "torch_dist files. This run's later stages have them in another order, so their weights would get each "
            "other's decay or learning rate. No file can prevent that.",
            remedy="Pass --pp 1, and resume without pipeline stages. Or pass --part model for the weights alone.",
        )
    return run


def _swaps_groups(checkpoint: Checkpoint, run: ResumableRun, model: MegatronModel) -> bool:
    """Tell whether a stage that takes the output's groups by position would train otherwise than the run did."""
    decays = _decays(run.state)
    written = _effects(run.groups[0], decays=decays)
    if len(set(written)) == 1:
        return False
    by_stage = [_effects(groups, decays=decays) for groups in _recorded_groups(checkpoint, run, model)]
    if by_stage and by_stage[0] == written:
        return any(effects != written for effects in by_stage)
    if any(group.get(_DECOUPLED) for group in run.groups[0]):  # the embedding's group is first, and the head's last
        return True
    # A stage begins with a norm, unless that is inside a later module, as in Transformer Engine's layers.
    return model.impl is None or any(name.endswith("input_layernorm.weight") for name in model.tensors)


def _effects(groups: list[Group], *, decays: bool) -> list[tuple[object, ...]]:
    """List what each group does to its weights that another might not."""
    return [(decays and group.get(_DECAY), group.get("lr_mult"), group.get(_DECOUPLED)) for group in groups]


def _recorded_groups(checkpoint: Checkpoint, run: ResumableRun, model: MegatronModel) -> list[list[Group]]:
    """Read each stage's groups of dense weights, in order. There are none unless the output has the run's stages."""
    layout = checkpoint.metadata.layout
    if not isinstance(checkpoint, NativeCheckpoint) or layout is None or layout.pp != run.layout.pp:
        return []
    if run.args.get("layerzero") or model.impl != impl_of(checkpoint.tensors[MODEL]):
        return []
    first_ranks: dict[int, int] = {}
    for rank in range(len(checkpoint.files)):
        first_ranks.setdefault(position_of(layout, rank).pp, rank)
    by_stage = []
    for rank in first_ranks.values():
        file = checkpoint.files[rank]
        with treat_as_corrupt(file.file):
            groups = decode(torch_optimizer_in(file.state_document)["param_groups"], "the optimizer's groups")
            by_stage.append([group for group in groups if not group.get(_EXPERT_PARALLEL)])
    return by_stage


def _decays(state: TrainingState) -> bool:
    return any((state.scheduler or {}).get(key) for key in _DECAY_SCHEDULE)


def _as_decayed(
    state: TrainingState, trained: Mapping[str, SavedParam], group_of: Mapping[str, Group]
) -> TrainingState:
    """Return a scheduler's state that gives Megatron's groups the decay which the run's weights had.

    Raises:
        Mismatch: The run decayed weights that Megatron does not.
    """
    changed = [name for name, saved in trained.items() if saved.group[_DECAY] != group_of[name][_DECAY]]
    if not changed or not _decays(state):
        return state
    if any(saved.group[_DECAY] for saved in trained.values()):
        raise Mismatch(
            f"The run decayed all its weights, and Megatron would not decay {format_list(changed)}.",
            remedy=f"To resume like that, pass {IGNORE_FLAG} {_DECAY_ARGUMENT}. --part model gives the weights alone.",
        )
    # Megatron compares these with its flags, so a job cannot begin to decay unnoticed.
    log.warning("Under its wrapper the run decayed no weight, so resume from the output with --weight-decay 0.")
    for group in group_of.values():
        group[_DECAY_ARGUMENT] = 0.0
    return dataclasses.replace(state, scheduler={**(state.scheduler or {}), **dict.fromkeys(_DECAY_SCHEDULE, 0.0)})


def _resumable_run(checkpoint: Checkpoint, options: ExportOptions, args: Arguments) -> ResumableRun:
    states = sorted(part for part in checkpoint.tensors if part not in WEIGHT_PARTS)
    if tuple(states) != _MOMENTS or args.get("optimizer") not in ("adam", "adamw"):
        raise Unsupported(f"The optimizer is not Megatron's Adam: its states are {format_list(states)}.")
    if args.get("overlap_param_gather_with_optimizer_step"):
        raise Unsupported("--overlap-param-gather-with-optimizer-step divides the optimizer by virtual stages.")
    state = checkpoint.training_state("scheduler", "grad_scaler")
    layout = checkpoint.metadata.layout
    trained = unprefixed(options.prefix, whole_optimizer(checkpoint))
    if state.scheduler is None or layout is None or not all(_DECAY in saved.group for saved in trained.values()):
        raise Unsupported("The source lacks Megatron's scheduler or parameter groups.")
    steps = {int(saved.step) for saved in trained.values() if saved.step is not None}
    if len(steps) != 1:
        raise Unsupported(f"Megatron has one count of steps, and the source has {len(steps)}.")
    (step,) = steps

    tensors = {}
    for part in (MODEL, *_MOMENTS):
        named = unprefixed(options.prefix, checkpoint.state_dict(part))
        tensors[part] = {plain_name(name): tensor for name, tensor in named.items()}
    trained = {plain_name(name): saved for name, saved in trained.items()}
    group_of = _stock_groups(trained, tensors[MODEL], step, options.ep)
    if _DECAY_ARGUMENT not in options.ignore_argument:
        state = _as_decayed(state, trained, group_of)
    return ResumableRun(
        args=args,
        layout=dataclasses.replace(
            layout, tp=options.tp or layout.tp, pp=options.pp or layout.pp, ep=options.ep or layout.ep
        ),
        tensors=tensors,
        groups=_by_optimizer(group_of),
        chain_index={name: int(group[_EXPERT_PARALLEL]) for name, group in group_of.items()},
        step=step,
        state=state,
        packs_experts=checkpoint.was_packed,
    )


def _stock_groups(
    trained: Mapping[str, SavedParam], weights: Mapping[str, LazyTensor], step: int, ep: int | None
) -> dict[str, Group]:
    """Return the options of each weight's group.

    Megatron 0.12 takes groups by position, so those come first that it meets.
    """
    # Under a flat-parameter wrapper, Megatron takes every weight for a vector, and decays none.
    saw_shapes = len({saved.group[_DECAY] for saved in trained.values()}) > 1
    group_of = {}
    for name in sorted(trained, key=lambda name: name != EMBEDDING):
        saved = trained[name].group
        group = {key: value for key, value in saved.items() if key not in ("params", "param_names")}
        group.setdefault("step", step)
        group.setdefault(_EXPERT_PARALLEL, False)
        if not saw_shapes:
            group[_DECAY] = float(has_weight_decay(name, weights[name].shape))
        if ep:
            group[_EXPERT_PARALLEL] = ep > 1 and is_routed(name)
        group_of[name] = group
    return group_of


def _by_optimizer(group_of: Mapping[str, Group]) -> list[list[Group]]:
    distinct: dict[bool, dict[str, Group]] = defaultdict(dict)
    for group in group_of.values():
        settings = sorted((key, value) for key, value in group.items() if isinstance(value, float | int | str))
        distinct[group[_EXPERT_PARALLEL]].setdefault(repr(settings), group)
    return [list(distinct[is_parallel].values()) for is_parallel in sorted(distinct)]
