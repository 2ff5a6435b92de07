"""Writing weights in Megatron's `torch` format, at any TP, PP and EP."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Container, Iterable
from typing import Any

from ...errors import Mismatch, log, some
from ...layout import stages
from ...layout.stages import EMBEDDING, OUTPUT
from ...storage.archives import write_archive
from ...storage.locations import Location
from ...storage.stored import Stored
from ..checkpoint import Checkpoint
from ..exporting import Export, Options, Progress, Writer, as_save_root, payloads, size_of, unprefixed
from .layout import Split, end_of, rank_folder, split_of
from .model import MegatronModel
from .names import is_vocabulary
from .reading import FILE


def export_megatron(checkpoint: Checkpoint, options: Options) -> Export:
    model, layout = MegatronModel(checkpoint, options), checkpoint.about.get("layout", {})
    tp, pp, ep = (getattr(options, kind) or layout.get(kind) or 1 for kind in ("tp", "pp", "ep"))
    vp = (layout.get("vp") or 1) if options.pp is None else 1
    if vp < (layout.get("vp") or 1):
        log.warning("The output has no virtual pipeline stages: load it without them, or leave out --pp to keep them.")
    uncut = unprefixed(options.prefix, dict.fromkeys(checkpoint.uncut()))
    splits = _splits(model, tp, uncut)
    experts = _experts_per_rank(model.tensors, ep)
    model.pad_vocabulary(tp)
    chunks = _stages(model, pp, vp, unprefixed(options.prefix, dict.fromkeys(checkpoint.buffers)))
    if pp > 1 and model.tied and "untie_embeddings_and_output_weights" in model.args:
        model.correct(untie_embeddings_and_output_weights=False)  # each stage has its copy, even if they drifted
    common = model.common_state("torch", tp, pp, ep, vp)

    def state_of(chunk: dict[str, str], tp_rank: int, ep_rank: int) -> dict[str, Stored]:
        state = {}
        for local, name in chunk.items():
            if (expert := stages.split_expert(local)) is None or expert[1] // experts == ep_rank:
                state[stages.shift_expert(local, -ep_rank * experts)] = splits[name].slice(
                    model.tensors[name], tp_rank, tp
                )
        return state

    def write(pp_rank: int, tp_rank: int, ep_rank: int, file: Location, progress: Progress) -> None:
        document: dict[str, Any] = dict(common)
        for number, chunk in enumerate(chunks[pp_rank::pp]):
            state = state_of(chunk, tp_rank, ep_rank)
            entries = {**payloads(state, progress), **dict.fromkeys(model.extra_state_names(list(state)))}
            document[f"model{number}" if vp > 1 else "model"] = entries
        write_archive(file, document)

    files: dict[str, Writer] = {}
    for pp_rank, tp_rank, ep_rank in itertools.product(range(pp), range(tp), range(ep)):
        folder = rank_folder(tp_rank, pp_rank if pp > 1 else None, ep_rank if ep > 1 else None)
        files[f"{folder}/{FILE}"] = functools.partial(write, pp_rank, tp_rank, ep_rank)
    nbytes = tp * ep * sum(size_of(state_of(chunk, 0, 0)) for chunk in chunks)
    return as_save_root(model.tag, files, len(model.tensors), nbytes)


def _require_divisor(flag: str, size: int, counts: dict[str, int], times: int = 1) -> None:
    if wrong := [f"the {count} {what}" for what, count in counts.items() if count % (size * times)]:
        common = math.gcd(*counts.values())
        fit = some((each for each in range(1, min(common, 4096) + 1) if common % each == 0), 20)
        raise Mismatch(f"{flag} {size} does not divide {some(wrong, 3)}. These values of {flag} would work: {fit}.")


def _splits(model: MegatronModel, tp: int, uncut: Iterable[str]) -> dict[str, Split]:
    tensors, whole = model.tensors, set(uncut)
    if tp == 1:
        return dict.fromkeys(tensors, Split(None))
    found = {name: split_of(name, tensors) or (Split(None) if name in whole else None) for name in tensors}
    if unknown := [name for name, split in found.items() if split is None]:
        raise Mismatch(f"There is no rule for cutting {some(unknown)} for tensor parallelism. Only --tp 1 would work.")
    splits = {name: split for name, split in found.items() if split}
    counts = {}
    if any("attention.linear_" in name for name in tensors):
        if not (heads := model.args.get("num_attention_heads")):
            raise Mismatch(
                "The source does not record the number of attention heads. Give it with --like and a Hugging Face "
                "folder of this model; without that only --tp 1 would work."
            )
        counts["attention heads"] = heads
        if model.args.get("group_query_attention") and model.args.get("num_query_groups"):
            counts["query groups"] = model.args["num_query_groups"]
    padded = {stored.shape[0] for name, stored in tensors.items() if name.endswith(EMBEDDING)}
    for name, (dim, sections) in splits.items():
        if dim is None or (is_vocabulary(name) and padded == {tensors[name].shape[0]}):
            continue
        if (length := tensors[name].shape[dim] // sections) not in counts.values():
            counts[f"{'columns' if dim else 'rows'} of {name}"] = length
    _require_divisor("--tp", tp, counts)
    return splits


def _experts_per_rank(tensors: Iterable[str], ep: int) -> int:
    count = max((found[1] + 1 for found in map(stages.split_expert, tensors) if found), default=0)
    if ep > 1 and not count:
        raise Mismatch("The model has no experts that can be told apart. Only --ep 1 would work.")
    _require_divisor("--ep", ep, {"experts": count})
    return max(1, count // ep)


def _stages(model: MegatronModel, pp: int, vp: int, buffers: Container[str]) -> list[dict[str, str]]:
    """For each stage, virtual ones included: its own name for a tensor -> the whole model's."""
    if pp * vp == 1:
        return [{name: name for name in model.tensors}]
    stacks = stages.count_layers(model.tensors)
    loose = [name for name in model.tensors if not stages.split_layer(name) and end_of(name) is None]
    everywhere, loose = [n for n in loose if n in buffers], [n for n in loose if n not in buffers]
    if len(stacks) != 1 or loose:
        why = (
            f"there is no rule for placing {some(loose)}"
            if len(stacks) == 1
            else f"it has {len(stacks)} stacks of them"
        )
        raise Mismatch(f"The model's layers cannot be told apart for pipeline stages: {why}. Only --pp 1 would work.")
    (count,) = stacks.values()
    if model.args.get("noop_layers"):
        count = model.args["num_layers"]
    _require_divisor("--pp", pp, {"layers": count}, vp)
    chunks: list[dict[str, str]] = [{name: name for name in everywhere} for _ in range(pp * vp)]
    for name in model.tensors:
        if layer := stages.split_layer(name):
            stage, number = divmod(layer[1], count // len(chunks))
            chunks[stage][f"{layer[0]}{number}{layer[2]}"] = name
        elif (end := end_of(name)) is not None:
            chunks[end][name] = name
    for name in model.tensors:
        if name.endswith(EMBEDDING) and model.tied:
            chunks[-1].setdefault(name.removesuffix(EMBEDDING) + OUTPUT, name)
    return chunks
