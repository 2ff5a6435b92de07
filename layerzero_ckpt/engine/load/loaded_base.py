"""The proof that a base, which is already in the model, is the one that a save of adapters left its weights to."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.engine.load.base_check import check_bases, left_out_tensors
from layerzero_ckpt.engine.load.matcher import Matcher
from layerzero_ckpt.engine.load.options import LoadOptions
from layerzero_ckpt.engine.load.report import LoadReport
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.models.wrapper_names import is_video_encoder


def prove_loaded_base(
    coordinator: Coordinator,
    adapters: Checkpoint,
    open_base: Callable[[], Sequence[Checkpoint]],
    matcher: Matcher,
    options: LoadOptions,
) -> Checkpoint:
    """Compare the recorded digests with the model, and where that is cut otherwise with the base's files.

    Args:
        coordinator: The ranks, which all call this.
        adapters: The save.
        open_base: All ranks must call this. Gives the base, or nothing if only Megatron can read it.
        matcher: The model's.
        options: The policy of the load.

    Returns:
        The save, without the records that are dealt with.

    Raises:
        Mismatch: The base has other values.
    """

    def own_records() -> dict[str, str]:
        return {tensor.name: saved for tensor, saved in left_out_tensors(adapters, matcher) if not tensor.ignored}

    saved_names = coordinator.all_reduce(own_records, _merged)
    in_model = check_bases(coordinator, _with_records(adapters, saved_names.values()), [], [matcher], options)
    unproven = saved_names.keys() - in_model.right_in_model
    wrong = in_model.wrong_in_model
    if unproven:
        rest = _with_records(adapters, [saved_names[name] for name in unproven])
        from_base = dataclasses.replace(options, bases_give_all=True)
        in_base = check_bases(coordinator, rest, open_base(), [matcher], from_base)
        unproven -= in_base.right_in_base
        wrong = (wrong | in_base.wrong_in_base) - in_base.right_in_base
    others = adapters.caveats.left_out.keys() - saved_names.values()
    unproven.update(name for name in others if not is_video_encoder(name))  # such as experts in another form
    coordinator.run_on_rank_0(lambda: _conclude(adapters, unproven, wrong, options))
    return _with_records(adapters, others)


def _merged(by_rank: list[dict[str, str]]) -> dict[str, str]:
    merged = {}
    for saved_names in by_rank:
        merged.update(saved_names)
    return merged


def _with_records(checkpoint: Checkpoint, names: Collection[str]) -> Checkpoint:
    records = {name: checkpoint.caveats.left_out[name] for name in sorted(names)}
    return dataclasses.replace(checkpoint, caveats=dataclasses.replace(checkpoint.caveats, left_out=records))


def _conclude(adapters: Checkpoint, unproven: Collection[str], wrong: Collection[str], options: LoadOptions) -> None:
    report = LoadReport()
    remedy = f"name that base, or to go on with this one: {options.flags.allow_other_base}"
    for name in sorted(unproven):
        if options.allow_other_base:
            finding = "has" if name in wrong else "may have"
            report.warning(f"The base {finding} other values than the run was trained with", name)
        elif name not in wrong:
            way_on = f"resume as it was saved, or to trust this base: {options.flags.allow_other_base}"
            report.problem(f"impossible to compare with the values that the run had ({way_on})", name)
        else:
            report.problem(f"in the base with other values than the run was trained with ({remedy})", name)
    report.conclude(f"{adapters.location} needs the base that was in {adapters.metadata.base}.")
