"""MindSpeed's --reuse-fp32-param: between steps, a master is split into the bf16 weight and a 16-bit residual.

Packing adds 0x8000 to the master's bits, so that the high half is the rounded weight. Under --npu-deterministic a tie
rounds to even: packing then takes 1 off again, and notes that in the sign of `exp_avg_sq`: positive for a tie.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from layerzero_ckpt.errors import Unsupported
from optim_state.mode import DerivedTensor, OptimizerMode, SavedTensor

_ROUNDING = 0x8000
_REMEDY = "Drop --reuse-fp32-param."
_KNOWN_WRAPPERS = ("DistributedOptimizer", "Float16OptimizerWithFloat16Params")


class _Halves(NamedTuple):
    """The low and the high 16 bits of each element of a master."""

    residual: torch.Tensor
    weight: torch.Tensor


class PackedMode(OptimizerMode):
    """The mode of --reuse-fp32-param.

    A save computes the masters from their halves. A load has MindSpeed unpack them in place, and pack them again.
    """

    @staticmethod
    def serves(wrapper: object) -> bool:
        return "fp16_tensor_convert_to_fp32_tensor" in vars(wrapper)

    def __init__(self, wrapper: Any, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(wrapper, optimizer)
        if type(wrapper).__name__ not in _KNOWN_WRAPPERS:
            raise Unsupported(f"How {type(wrapper).__name__} packs its masters is not known.", remedy=_REMEDY)
        self._is_distributed = hasattr(wrapper, "model_param_gbuf_map")
        unpack_name = wrapper.fp16_tensor_convert_to_fp32_tensor.__name__
        self._is_deterministic = getattr(wrapper, "npu_deterministic", unpack_name.endswith("_deterministic"))
        # Until its first step, the distributed optimizer has the weights as they came, and residuals of zero.
        self._was_packed = not getattr(wrapper, "first_sub_flag", False)
        if self._is_distributed:
            pairs = self._distributed_halves()
        else:
            pairs = self._plain_halves()
        self._halves = {id(master): halves for master, halves in pairs}

    def true_values(self, param: torch.Tensor, key: str | None, tensor: torch.Tensor) -> SavedTensor:
        halves = self._halves.get(id(param))
        if halves is None:  # an fp32 parameter
            return tensor
        if key is not None:
            has_signs = key == "exp_avg_sq" and self._is_deterministic
            if has_signs:
                return DerivedTensor(tensor, [tensor], torch.abs)
            return tensor
        signs = self._signs(param)
        if not self._was_packed or self._skips_rounding(param):
            return DerivedTensor(tensor, halves, functools.partial(_join_halves, 0))
        sources = halves if signs is None else (*halves, signs)
        return DerivedTensor(tensor, sources, functools.partial(_join_halves, _ROUNDING))

    def before_load(self) -> None:
        self.wrapper.fp16_tensor_convert_to_fp32_tensor()

    def after_load(self) -> None:
        for group in self.optimizer.param_groups:
            for master in group["params"]:
                if id(master) in self._halves and self._skips_rounding(master):
                    master.copy_(master.bfloat16())  # or packing would cut the weight off rather than round it
        self.wrapper.fp32_tensor_convert_to_fp16_tensor()

    def _signs(self, param: torch.Tensor) -> torch.Tensor | None:
        """Return the tensor whose signs say which elements of the master were ties, if the optimizer notes that."""
        if not self._is_deterministic:
            return None
        signs: torch.Tensor | None = self.state(param).get("exp_avg_sq")
        if signs is not None and getattr(signs, "dtype", None) != torch.float32:
            raise Unsupported(
                "Under --npu-deterministic, --reuse-fp32-param keeps a bit of each master in exp_avg_sq, which this "
                "job does not have in fp32.",
                remedy="Drop one of the flags.",
            )
        return signs

    def _skips_rounding(self, param: torch.Tensor) -> bool:
        """Return whether packing truncates this master instead of rounding it.

        The distributed optimizer rounds deterministically only where it has a moment to note the ties in.
        """
        return bool(self._is_distributed and self._is_deterministic and "exp_avg_sq" not in self.state(param))

    def _plain_halves(self) -> Iterator[tuple[torch.Tensor, _Halves]]:
        wrapper = self.wrapper
        for group in zip(wrapper.fp32_from_float16_groups, wrapper.res_float16_groups, wrapper.float16_groups):
            for master, residual, weight in zip(*group, strict=True):
                yield master, _checked_halves(master, _Halves(residual, weight))

    def _distributed_halves(self) -> Iterator[tuple[torch.Tensor, _Halves]]:
        wrapper = self.wrapper
        for masters, params in zip(wrapper.shard_fp32_from_float16_groups, wrapper.model_float16_groups):
            for master, param in zip(masters, params, strict=True):
                yield master, self._halves_of_shard(master, param)

    def _halves_of_shard(self, master: torch.Tensor, param: torch.Tensor) -> _Halves:
        """Return the halves of `master`, which is this rank's range of the model's parameter `param`."""
        wrapper = self.wrapper
        ranges = wrapper._get_model_param_range_map(param)
        weight = param.detach().view(-1)[ranges["param"].start : ranges["param"].end]
        buffer_number, _, bucket_number = wrapper.model_param_gbuf_map[param]
        buffer = wrapper.buffers[buffer_number]
        if wrapper.model_param_bucket_and_res_map:  # several data-parallel ranks
            residuals = wrapper.model_param_bucket_and_res_map[buffer.buckets[bucket_number].param_data]
            return _Halves(residuals[ranges["gbuf_local"].start : ranges["gbuf_local"].end], weight)
        # One buffer of twice the size has each parameter's residuals, and then its weights.
        start, end, _ = buffer.param_index_map[param]
        residual_start = 2 * start
        residual_stop = residual_start + (end - start)
        residual = wrapper.shard_main_param_res_buffers[buffer_number][residual_start:residual_stop]
        return _checked_halves(master, _Halves(residual, weight))


def _checked_halves(master: torch.Tensor, halves: _Halves) -> _Halves:
    """Return `halves`, after checking by their addresses that they make up the master's memory."""
    middle = master.data_ptr() + master.nbytes // 2
    are_in_place = halves.residual.data_ptr() == master.data_ptr() and halves.weight.data_ptr() == middle
    if master.numel() and not are_in_place:
        raise Unsupported("This MindSpeed packs its masters in a way that is not known.", remedy=_REMEDY)
    return halves


def _join_halves(
    rounding: int, residual: torch.Tensor, weight: torch.Tensor, signs: torch.Tensor | None = None
) -> torch.Tensor:
    """Return the fp32 values that were packed into these halves."""
    bits = torch.stack((residual, weight), dim=1).view(torch.int32).view(-1)
    bits -= rounding
    if signs is not None:
        tie_corrections = (signs > 0).to(torch.int32)  # the 1 that packing took off each tie
        bits += tie_corrections
    return bits.view(torch.float32)
