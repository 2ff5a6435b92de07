"""New adapters whose first values were made from the weights that a load is about to replace."""

from __future__ import annotations

import re
from collections.abc import Sequence

from layerzero_ckpt.engine.load.matcher import PlannedRead
from layerzero_ckpt.engine.load.options import LoadOptions
from layerzero_ckpt.engine.load.report import LoadReport
from layerzero_ckpt.state.local_tensor import LocalModelState, LocalTensor
from layerzero_ckpt.tensors import devices

_LORA = re.compile(r"(?P<layer>.*)\.(lora_B|lora_magnitude_vector)(\..*)?")
_LORA_A = re.compile(r".*\.lora_A(\.[^.]+)?\.weight")
_UNSET = "new adapters that are all zero or not finite, and could never learn (after to_empty(), initialise them)"
_CAUSE = "new adapters that were made for other weights than the stored ones; load the base before adding them"


def check_new_adapters(
    model: LocalModelState, reads: Sequence[PlannedRead], options: LoadOptions, report: LoadReport
) -> None:
    """Plain LoRA starts at zero and suits any base. DoRA holds its layer's norms, and PiSSA a part of its weight."""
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
