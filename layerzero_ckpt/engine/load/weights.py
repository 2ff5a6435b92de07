"""The plan for a model's parameters and buffers: what fills each, and whether its shape, dtype and ties fit."""

from __future__ import annotations

import re
from collections.abc import Sequence

from layerzero_ckpt.engine.load.base_check import BaseCheck
from layerzero_ckpt.engine.load.matcher import Match, Matcher, PlannedRead, stored_aliases
from layerzero_ckpt.engine.load.options import LoadOptions
from layerzero_ckpt.engine.load.report import LoadReport
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.wrapper_names import is_adapter, is_video_encoder
from layerzero_ckpt.sharding.index import EMA, MODEL
from layerzero_ckpt.state.local_tensor import LocalModelState, LocalTensor
from layerzero_ckpt.tensors import devices, reader
from layerzero_ckpt.tensors.lazy import LazyTensor
from layerzero_ckpt.tensors.memory import why_unwritable

_LORA = re.compile(r"(?P<layer>.*)\.(lora_B|lora_magnitude_vector)(\..*)?")
_LORA_A = re.compile(r".*\.lora_A(\.[^.]+)?\.weight")
_UNSET = "new adapters that are all zero or not finite, and could never learn (after to_empty(), initialise them)"
_CAUSE = "new adapters that were made for other weights than the stored ones; load the base before adding them"


class WeightsPlanner:
    """The planner of the reads into one model. It reports each tensor that gets no read or does not fit."""

    def __init__(
        self,
        matcher: Matcher,
        checkpoints: Sequence[Checkpoint],
        base_check: BaseCheck,
        options: LoadOptions,
        report: LoadReport,
    ) -> None:
        """Take the main checkpoint first in `checkpoints`, and then its bases."""
        self._matcher = matcher
        self._checkpoints = checkpoints
        self._main_only = checkpoints[:1]
        self._base_check = base_check
        self._options = options
        self._report = report

    def plan_model(self) -> list[PlannedRead]:
        """Plan the reads into the trained model."""
        reads = []
        for tensor in self._matcher.model.tensors:
            may_come_from_base = self._options.bases_give_all or tensor.ignored
            match = self._plan(tensor, self._checkpoints if may_come_from_base else self._main_only, MODEL)
            if match:
                reads.append(PlannedRead(tensor, match, MODEL))
        return reads

    def plan_ema(self, model: LocalModelState, *, from_weights: bool) -> list[PlannedRead]:
        """Plan the reads into an average of `model`. Where none is stored or needed, read the stored weight."""
        trained = {tensor.name for tensor in model.tensors if tensor.trainable}
        reads = []
        for tensor in self._matcher.model.tensors:
            needs_average = tensor.name in trained and not self._options.excuses(tensor.name)
            if not from_weights and (needs_average or self._matcher.find(tensor, self._main_only, EMA)):
                part = EMA
                match = self._plan(tensor, self._main_only, EMA)
            else:
                part = MODEL
                match = self._plan(tensor, self._checkpoints, MODEL)
            if match:
                reads.append(PlannedRead(tensor, match, part))
        return reads

    def _plan(self, tensor: LocalTensor, checkpoints: Sequence[Checkpoint], part: str) -> Match | None:
        """Return a tensor's match, or None if the tensor stays as it is or the load is going to fail."""
        match = None
        is_wrong_in_base = part == MODEL and tensor.name in self._base_check.wrong_in_base
        if part != MODEL or tensor.name not in self._base_check.right_in_model:
            match = self._find_fitting(tensor, checkpoints, part)
        elif is_wrong_in_base:
            heading = "The base has other values than the run had; the model has the run's, and keeps them"
            self._report.warning(heading, tensor.name)
        if match is None:
            self._report_unfilled(tensor)
            return None
        if is_wrong_in_base:
            self._report_other_base(tensor)
        reason = why_unwritable(tensor.data)
        if reason:
            self._report.problem(f"impossible to fill, since {reason}", tensor.name)
        return match

    def _find_fitting(self, tensor: LocalTensor, checkpoints: Sequence[Checkpoint], part: str) -> Match | None:
        label = tensor.name if part == MODEL else f"{tensor.name} ({part})"
        match = self._matcher.find(tensor, checkpoints, part)
        if match is None:
            self._report_absent(tensor, checkpoints, part, label)
            return None
        stored = match.checkpoint.tensors[part][match.name]
        if stored.shape != tensor.spec.shape and not self._check_padding(tensor, stored, label):
            return None
        if stored.dtype != tensor.data.dtype:
            self._check_cast(tensor, stored, label)
        if tensor.aliases or tensor.spec.tied_to:
            self._check_ties(tensor, match, part)
        return match

    def _check_padding(self, tensor: LocalTensor, stored: LazyTensor, label: str) -> bool:
        """Report a difference in shape, and return whether it is only in a vocabulary's padding."""
        shape = tensor.spec.shape
        differs_in_rows = tensor.spec.padded and len(shape) == len(stored.shape) and shape[1:] == stored.shape[1:]
        if not differs_in_rows or shape[0] < self._rows_in_use(stored):
            self._report.problem(
                "of another shape", f"{label}: {list(stored.shape)} stored, {list(shape)} in the model"
            )
            return False
        if shape[0] > stored.shape[0]:
            change = "new padding rows are zero"
        else:
            change = "padding rows are dropped"
        self._report.warning(
            f"The vocabulary is padded to another size: {change}. "
            "The loss shifts, since padding takes part in the softmax",
            f"{label} from {stored.shape[0]} to {shape[0]} rows",
        )
        return True

    def _rows_in_use(self, stored: LazyTensor) -> int:
        stored_rows = stored.shape[0]
        return min(self._options.vocabulary or stored_rows, stored_rows)

    def _check_cast(self, tensor: LocalTensor, stored: LazyTensor, label: str) -> None:
        dtype = tensor.data.dtype
        if not (stored.dtype.is_floating_point and dtype.is_floating_point):
            self._report.problem("of another kind of dtype", f"{label}: {stored.dtype} stored, {dtype} in the model")
        elif dtype.itemsize <= stored.dtype.itemsize:
            self._report.warning(f"Values are rounded from {stored.dtype} to {dtype}", label)

    def _check_ties(self, tensor: LocalTensor, match: Match, part: str) -> None:
        stored = match.checkpoint.tensors[part]
        other_names = stored_aliases(tensor, match.checkpoint)
        # A copy that the checkpoint knows as one may have drifted, and is loaded as it is.
        if tensor.spec.tied_to and match.name not in match.checkpoint.ties:
            other_names.append(tensor.spec.tied_to)
        for name in other_names:
            if name in stored and not reader.equal(name, stored[match.name], stored[name]):
                heading = "one tensor in the model, but different ones in the checkpoint"
                self._report.problem(heading, f"{match.name} and {name}")

    def _report_absent(self, tensor: LocalTensor, checkpoints: Sequence[Checkpoint], part: str, label: str) -> None:
        options = self._options
        report = self._report
        is_excused = options.excuses(tensor.name)
        rivals = []
        for checkpoint in checkpoints:
            rivals += self._matcher.under_other_wrappers(tensor, checkpoint)
        may_be_new_adapter = options.expects_new_adapters and is_adapter(tensor.name)
        if len(rivals) > 1 and not is_excused:
            report.problem("in the checkpoint under several wrappers' names", f"{label}: {format_list(rivals)}")
        elif tensor.param is None and not tensor.name.startswith(checkpoints[0].metadata.saved_buffer_prefix):
            report.warning("The program that wrote the checkpoint left out these buffers; they stay as they are", label)
        elif may_be_new_adapter and not any(checkpoint.has_adapters for checkpoint in checkpoints):
            report.note("New adapter tensors, which start as the script set them", tensor.name)
        elif tensor.ignored or is_excused:
            return
        elif tensor.name in self._base_check.wrong_in_model and not options.flags.base:
            remedy = "start from the same pretrained weights as at the run's first start"
            report.problem(f"frozen, and with other values than the run was trained with ({remedy})", label)
        else:
            remedy = f"to go on without them: {options.flags.allow_missing}"
            if options.flags.base and part == MODEL:
                remedy = f"to take them from another: {options.flags.base}; {remedy}"
            report.problem(f"missing from the checkpoint ({remedy})", label)

    def _report_unfilled(self, tensor: LocalTensor) -> None:
        """Report a tensor that keeps the script's values. `_report_absent` has refused those that nothing excuses."""
        options = self._options
        if tensor.name in self._base_check.right_in_model:
            return
        if tensor.name in self._base_check.wrong_in_model and (tensor.ignored or options.excuses(tensor.name)):
            if options.allow_other_base:
                self._report.warning("The job has other values than the run was trained with", tensor.name)
                return
            remedy = f"load them as at its first start, or to go on with these: {options.flags.allow_other_base}"
            self._report.problem(f"not stored, and unlike those that the run was trained with ({remedy})", tensor.name)
        elif tensor.ignored and is_video_encoder(tensor.name):  # the model has read its own files for those
            self._report.note("These frozen encoders stay as the model has loaded them", tensor.name)
        elif tensor.ignored and not options.excuses(tensor.name):
            remedy = f"name a base that has them, or if the script sets them: {options.flags.allow_missing}"
            self._report.problem(f"frozen, and in no checkpoint that the job reads ({remedy})", tensor.name)

    def _report_other_base(self, tensor: LocalTensor) -> None:
        if self._options.allow_other_base:
            self._report.warning("The base has other values than the run was trained with", tensor.name)
            return
        flag = self._options.flags.allow_other_base
        remedy = f"name the base that it started from, or to go on with this one: {flag}"
        self._report.problem(f"in the base with other values than the run was trained with ({remedy})", tensor.name)


def check_new_adapters(
    model: LocalModelState, reads: Sequence[PlannedRead], options: LoadOptions, report: LoadReport
) -> None:
    """Report new adapters that are not initialised, or were made from weights that the load replaces.

    Plain LoRA starts at zero and suits any base. DoRA holds its layer's norms, and PiSSA a part of its weight.
    """
    read_by_name = {read.tensor.name: read for read in reads}
    for tensor in model.tensors:
        if tensor.name in read_by_name:
            continue
        if _LORA_A.fullmatch(tensor.name) and _is_unset(tensor) and not options.excuses(tensor.name):
            report.problem(_UNSET, tensor.name)
        lora = _LORA.fullmatch(tensor.name)
        if lora is None:
            continue
        weight = read_by_name.get(f"{lora['layer']}.base_layer.weight")
        if weight is None or _is_zero(tensor) or weight.match.is_already_in(weight.tensor):
            continue
        if options.excuses(tensor.name):
            report.warning(f"These are {_CAUSE}", tensor.name)
        else:
            report.problem(f"{_CAUSE} (to go on all the same: {options.flags.allow_missing})", tensor.name)


def _is_unset(tensor: LocalTensor) -> bool:
    if not tensor.shard.numel or tensor.data.is_meta:
        return False
    slices = devices.slices_of(tensor.true_values(), elements=1 << 20)
    return _is_zero(tensor) or not all(bool(values.isfinite().all()) for values in slices)


def _is_zero(tensor: LocalTensor) -> bool:
    return not any(bool(values.any()) for values in devices.slices_of(tensor.true_values(), elements=1 << 20))
