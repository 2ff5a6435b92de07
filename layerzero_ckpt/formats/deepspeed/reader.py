"""Reading one of DeepSpeed's folders, such as global_step10. The fp32 masters take the place of their weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from layerzero_ckpt.errors import CorruptCheckpoint, Unsupported, treat_as_corrupt
from layerzero_ckpt.formats import pieces
from layerzero_ckpt.formats.deepspeed.partitions import split_each, split_group
from layerzero_ckpt.formats.discovery import DEEPSPEED
from layerzero_ckpt.formats.foreign import ForeignCheckpoint, label_records
from layerzero_ckpt.formats.metadata import CheckpointMetadata, ParallelLayout
from layerzero_ckpt.formats.model_config import with_model_folder
from layerzero_ckpt.formats.named_optimizer import States, is_array, with_optimizer, without_optimizer
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.serialization.archives import Archive
from layerzero_ckpt.serialization.json_files import require
from layerzero_ckpt.serialization.values import decode
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.tensors.lazy import LazyTensor

_MODEL_FILE = "mp_rank_00_model_states.pt"
_OPTIMIZER_FILE = "mp_rank_00_optim_states.pt"
_UNIVERSAL_REMEDY = "Join the files with DeepSpeed's ds_to_universal.py."

_Split = Callable[[Sequence[LazyTensor]], dict[str, LazyTensor]]  # names what is in the ranks' tensors of one group


def open_deepspeed(folder: Location) -> ForeignCheckpoint:
    """Open a checkpoint of any stage. A config.json beside the folder, as Trainer writes it, counts as the model's.

    Raises:
        CorruptCheckpoint: Files are missing or damaged.
        Unsupported: The job had tensor, pipeline or expert parallelism, or kept its optimizer on NVMe.
    """
    names = folder.names()
    pieces.refuse_foreign_folder(folder, names)
    is_stage_3 = _MODEL_FILE not in names and any(name.endswith(_MODEL_FILE) for name in names)
    models = [Archive(folder / (f"zero_pp_rank_0_{_MODEL_FILE}" if is_stage_3 else _MODEL_FILE))]
    with treat_as_corrupt(folder):
        first = models[0].document
        label_records(first["module"])
        optimizers = _open_optimizers(folder, names) if first["param_shapes"] is not None else []
        zeros = [archive.document["optimizer_state_dict"] for archive in optimizers]
        if is_stage_3:
            models += [Archive(folder / f"zero_pp_rank_{rank}_{_MODEL_FILE}") for rank in range(1, len(optimizers))]
        splits = _splits(first, zeros[0], is_stage_3=is_stage_3) if zeros else []

        masters = {}
        for number, split in enumerate(splits):
            key = "fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"
            masters.update(split([zero[key][number] for zero in zeros]))
        weights = _weights(folder, [archive.document for archive in models], masters, is_stage_3=is_stage_3)
        metadata = CheckpointMetadata(
            iteration=first["global_steps"],
            layout=ParallelLayout(first["dp_world_size"]),
            samples=first.get("global_samples"),
            versions={"deepspeed": str(first.get("ds_version"))},
            warnings=_warnings(first, zeros),
        )
        checkpoint = ForeignCheckpoint(
            location=folder,
            format=DEEPSPEED,
            tensors={MODEL: weights},
            metadata=metadata,
            buffers=frozenset(first["buffer_names"]),
            archives=[*models, *optimizers],
        )
        checkpoint = with_model_folder(checkpoint, folder.parent)
        if zeros:
            return _with_moments(checkpoint, zeros, splits, first["param_shapes"])
    if first.get("optimizer") is None:
        return checkpoint
    return without_optimizer(checkpoint, "Without ZeRO, DeepSpeed saves the optimizer state without names.")


def _open_optimizers(folder: Location, names: Collection[str]) -> list[Archive]:
    files = [name for name in names if name.endswith(_OPTIMIZER_FILE)]
    if not files:
        raise CorruptCheckpoint(
            f"{folder} has no *{_OPTIMIZER_FILE}, which hold the fp32 weights: the save or the copy did not finish.",
            remedy=f"Below stage 3, the file {_MODEL_FILE} has the weights as the model had them, and can be named.",
        )
    prefix = "bf16_" if files[0].startswith("bf16_") else ""
    first = Archive(folder / f"{prefix}zero_pp_rank_0_{_OPTIMIZER_FILE}")
    zero = first.document["optimizer_state_dict"]
    counts = zero["partition_count"]
    counts = set(counts) if isinstance(counts, list) else {counts}
    if len(counts) > 1 or "ds_zero_partition_groups" in zero:
        raise Unsupported(f"{folder} was saved under expert parallelism, which is not read.", remedy=_UNIVERSAL_REMEDY)
    if "offloaded_tensors" in names:
        raise Unsupported(
            f"{folder} was saved with the optimizer on NVMe, whose files are not read.",
            remedy="Have DeepSpeed write the weights with save_16bit_model.",
        )
    ranks = counts.pop()
    if len(files) > ranks:
        raise CorruptCheckpoint(f"{folder} has {len(files)} optimizer files, but rank 0 was one of {ranks}.")
    return [first, *(Archive(folder / f"{prefix}zero_pp_rank_{rank}_{_OPTIMIZER_FILE}") for rank in range(1, ranks))]


def _splits(model: Any, zero: Any, *, is_stage_3: bool) -> list[_Split]:
    """Return a function for each of the optimizer's flat tensors."""
    gaps = zero.get("param_alignment_paddings")
    splits: list[_Split] = []
    for number, shapes in enumerate(model["param_shapes"]):
        if is_stage_3:
            splits.append(functools.partial(split_each, shapes=shapes))
        else:
            splits.append(functools.partial(split_group, shapes=shapes, gaps=gaps[number] if gaps else None))
    return splits


def _weights(
    folder: Location, models: Sequence[Any], masters: dict[str, LazyTensor], *, is_stage_3: bool
) -> dict[str, LazyTensor]:
    """Complete the masters with buffers, frozen parameters and the further names of tied ones."""
    first = models[0]
    require(all(model["global_steps"] == first["global_steps"] for model in models), "the step in a rank's file")
    weights = {name: value for name, value in first["module"].items() if isinstance(value, LazyTensor)}
    joined = dict(masters)
    if is_stage_3:
        for name, shape in (first.get("frozen_param_shapes") or {}).items():
            joined.update(split_each([model["frozen_param_fragments"][name] for model in models], {name: shape}))
    weights.update(joined)
    shared = first.get("shared_params") or {}
    for name, original in shared.items():
        if original in weights:
            weights[name] = weights[original]
        else:  # exclude_frozen_parameters has left out only its first name
            weights.pop(name, None)

    placeholders = []
    for name, tensor in weights.items():
        is_known = name in first["buffer_names"] or shared.get(name, name) in joined
        if is_stage_3 and tensor.shape == (0,) and not is_known:
            placeholders.append(name)
    if placeholders:
        raise Unsupported(
            f"{folder} lacks the values of {format_list(placeholders)}, which were neither frozen nor trained.",
            remedy="Have DeepSpeed write the weights with save_16bit_model.",
        )
    return weights


def _warnings(model: Any, zeros: Sequence[Any]) -> tuple[str, ...]:
    if zeros and _stage(zeros[0]) >= 2 and model.get("frozen_param_shapes") is None:
        return ("it was saved without its frozen parameters, so a base must supply any that the model has",)
    return ()


def _stage(zero: Any) -> int:
    stage = zero.get("zero_stage", 1)  # the optimizer for bf16 with fp32 gradients records none
    return stage if isinstance(stage, int) else int(stage.args[0])  # a pickled enum


def _require_one_step(folder: Location, inner: Sequence[Any]) -> None:
    """Refuse the files of two saves, which a kill leaves if the job saves under one tag again and again."""
    stored = [of_rank["state"].get(0, {}).get("step", of_rank["param_groups"][0].get("step", 0)) for of_rank in inner]
    steps = sorted({int(step) for step in decode(stored, "the optimizer's step")})
    if len(steps) > 1:
        raise CorruptCheckpoint(f"{folder} mixes the files of different saves, at steps {format_list(steps)}.")


def _with_moments(
    checkpoint: ForeignCheckpoint, zeros: Sequence[Any], splits: Sequence[_Split], shapes: Sequence[Any]
) -> ForeignCheckpoint:
    """Add the state of the inner optimizer, whose parameters are the flat tensors."""
    inner = [zero.get("base_optimizer_state", zero.get("optimizer_state_dict")) for zero in zeros]
    if not isinstance(inner[0], dict):
        return without_optimizer(checkpoint, "Its optimizer state was removed, or saved with elastic_checkpoint.")
    _require_one_step(checkpoint.location, inner)
    states: States = {}
    for number, split in enumerate(splits):
        for key, value in inner[0]["state"].get(number, {}).items():
            values = dict.fromkeys(shapes[number], value)
            if is_array(value):
                try:
                    values = split([of_rank["state"][number][key] for of_rank in inner])
                except ValueError:
                    return without_optimizer(checkpoint, f"Its optimizer's {key!r} is not cut as the weights are.")
            for name, of_weight in values.items():
                states.setdefault(name, {})[key] = of_weight
    groups = []
    for group in inner[0]["param_groups"]:
        members: list[str] = []
        for number in group["params"]:
            members += shapes[number]
        groups.append({**group, "params": members})
    return with_optimizer(checkpoint, states, groups)
