"""The index and the metadata of a MindSpeed checkpoint, worked out from its files' summaries."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from layerzero_ckpt.errors import CorruptCheckpoint, Mismatch
from layerzero_ckpt.formats.metadata import CheckpointMetadata, ParallelLayout
from layerzero_ckpt.formats.mindspeed.copies import SecondCopy
from layerzero_ckpt.formats.mindspeed.placement import ShardLocator, StageFiles
from layerzero_ckpt.formats.mindspeed.summary import RankSummary
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.megatron.pipeline import number_stored_stages
from layerzero_ckpt.models.megatron.ties import UNTIE, find_ties
from layerzero_ckpt.sharding.assignment import LocalPlan, assign
from layerzero_ckpt.sharding.index import MODEL, TensorIndex

_GATHERED = (
    "saved whole in the compute dtype after an evaluation pass, so their fp32 masters are lost; the weights are "
    "taken as stored, and moments are matched by position"
)
_MIXED = (
    "cut across tensor- or expert-parallel ranks when the model was wrapped, so the run trained with equal "
    "slices of them, and that is what is read"
)
_LOST = "left out of the files by the model's own state_dict()"


@dataclass(frozen=True, kw_only=True)
class RecoveredLayout:
    """What a manifest would say of a MindSpeed checkpoint.

    Attributes:
        tensor_index: Where each shard is, under the whole model's names.
        metadata: The iteration, the layout, and the harm that the writer did.
        stage_of: Each rank's pipeline stage.
        local_names: For each stage, its own name for each name of the whole model.
        strided: The buffers that are not contiguous.
        second_copies: The shards that the index takes from another rank's file.
    """

    tensor_index: TensorIndex
    metadata: CheckpointMetadata
    stage_of: Sequence[int]
    local_names: Sequence[Mapping[str, str]]
    strided: Collection[str]
    second_copies: Sequence[SecondCopy]


def layout_of(files: Sequence[RankSummary]) -> RecoveredLayout:
    """Work out where all shards belong.

    Args:
        files: The summary of every rank's file, in the order of the ranks.

    Raises:
        CorruptCheckpoint: The files are not one save's, or do not form whole tensors.
        Unsupported: They do not tell where some tensor belongs.
    """
    _require_one_save(files)
    first = files[0]
    stages = _stages(files)
    locator = ShardLocator(len(files), first.args, first.parallel["tp_degree"])
    local_names = [locator.place_stage(stage) for stage in stages]
    tensor_index = _index_of(locator, first)
    for file in reversed(files):  # so that the index has the lowest rank
        for local_name in file.extra_state:
            name = stages[file.stage].layers.global_name(local_name)
            tensor_index.extra_state[name] = file.rank
            local_names[file.stage][name] = local_name
    if len(stages) > 1 and not first.args[UNTIE]:
        tensor_index.ties.update(find_ties(local_names[-1], local_names[0]))

    metadata = _metadata(files, stages, locator.mixed)
    if metadata.optimizer_unavailable_reason:
        tensor_index.tensors = {part: tensors for part, tensors in tensor_index.tensors.items() if part == MODEL}
    return RecoveredLayout(
        tensor_index=tensor_index,
        metadata=metadata,
        stage_of=[file.stage for file in files],
        local_names=local_names,
        strided={stage.layers.global_name(name) for stage in stages for name in stage.files[0].strided},
        second_copies=list(locator.second_copies.values()),
    )


def _require_one_save(files: Sequence[RankSummary]) -> None:
    """Raise unless all files are of one save. The majority tells which files are foreign."""
    marks = [{**file.save_marks, "iteration number": str(file.iteration)} for file in files]
    votes = Counter(tuple(own.items()) for own in marks)
    ((most_common, _),) = votes.most_common(1)
    usual = dict(most_common)
    reference = files[marks.index(usual)]
    problems = []
    for rank, (file, own) in enumerate(zip(files, marks)):
        differences = [f"{key} is {value}, not {usual[key]}" for key, value in own.items() if value != usual[key]]
        if differences:
            listed = format_list(differences, 2)
            problems.append(f"{file.path}: a foreign file, not of the same save as {reference.path}: {listed}.")
        elif file.rank != rank:
            problems.append(f"{file.path}: a duplicate of model_{file.rank}.pt, not rank {rank}'s file.")
    if problems:
        raise CorruptCheckpoint(problems=problems)


def _stages(files: Sequence[RankSummary]) -> list[StageFiles]:
    first = files[0]
    pp = first.parallel["pp_degree"]
    numbers = range(min(pp, len(files)))  # a damaged file may claim any size
    members = []
    for number in numbers:
        members.append([file for file in files if file.stage == number])
    if not members or any(len(own) * pp != len(files) for own in members):
        raise CorruptCheckpoint(f"{first.path}: {len(files)} files cannot form {pp} pipeline stages.")
    parameters = []
    for own in members:
        parameters.append([name for name, local in own[0].tensors.items() if not local.is_buffer])
    layers = number_stored_stages(parameters, first.args, first.path)
    return [StageFiles(number, members[number], layers[number]) for number in numbers]


def _index_of(locator: ShardLocator, first: RankSummary) -> TensorIndex:
    plans = [LocalPlan.of(items) for items in locator.write_items]
    try:
        tensor_index, _ = assign(plans, disks=[0] * len(plans))
    except Mismatch as error:
        summary = f"{first.path} and the files beside it do not fit together:"
        raise CorruptCheckpoint(summary, problems=error.problems) from None
    tensor_index.aliases = locator.aliases
    return tensor_index


def _metadata(files: Sequence[RankSummary], stages: Sequence[StageFiles], mixed: Iterable[str]) -> CheckpointMetadata:
    def listed(local_names_in: Callable[[RankSummary], list[str]]) -> str:
        names = (stages[file.stage].layers.global_name(name) for file in files for name in local_names_in(file))
        return ", ".join(dict.fromkeys(names))

    harmed = {
        _GATHERED: listed(lambda file: file.gathered),
        _MIXED: ", ".join(mixed),
        _LOST: listed(lambda file: file.lost),
    }
    unmatched = listed(lambda file: file.unmatched)
    reason = f"Its moments have no names, and cannot be matched by position, for: {unmatched}." if unmatched else None
    first = files[0]
    return CheckpointMetadata(
        iteration=first.iteration,
        layout=_parallel_layout(first, len(files)),
        samples=first.args["consumed_train_samples"],
        has_optimizer=first.has_optimizer and not unmatched,
        optimizer_unavailable_reason=reason,
        saved_buffer_prefix=first.saved_buffer_prefix,
        warnings=tuple(f"these tensors were {harm}: {names}" for harm, names in harmed.items() if names),
    )


def _parallel_layout(file: RankSummary, world_size: int) -> ParallelLayout:
    tp = file.parallel["tp_degree"]
    pp = file.parallel["pp_degree"]
    dp = file.parallel["dp_degree"]
    cp = world_size // (tp * pp * dp)
    ep = file.args["expert_model_parallel_size"] or 1
    return ParallelLayout(world_size, tp=tp, pp=pp, dp=dp, cp=cp, ep=ep)
