"""Lets unmodified Megatron run on the simulated NPU. `torch.cuda` points there, as under transfer_to_npu."""

import functools
import importlib

import cpu_stand_in
import torch
import torch_npu

_CPU_DEVICE = cpu_stand_in.device
_DEVICE_API = ("current_device", "set_device", "synchronize", "Stream", "Event", "current_stream", "stream")


def install():
    point_at_device()
    cpu_stand_in.install()
    importlib.import_module("fsdp_wrapping")


def point_at_device():
    """Put these functions in place of those of the example's stand-in, which keep tensors on the host."""
    torch_npu.refuse_float64(False)  # Megatron's timers use it
    cpu_stand_in.CPU = torch.device("npu")
    cpu_stand_in._on_host = _on_device
    cpu_stand_in.device = _device
    cpu_stand_in.generator = _generator
    cpu_stand_in.tensor_type_names = _tensor_type_names


def _on_device(real):
    @functools.wraps(real)
    def make(*args, **kwargs):
        if "device" in kwargs:
            kwargs["device"] = cpu_stand_in.host(kwargs["device"])
        return real(*args, **kwargs)

    return make


def _device():
    tensor = torch.Tensor
    kept = tensor.pin_memory, tensor.record_stream
    _CPU_DEVICE()
    tensor.pin_memory, tensor.record_stream = kept
    tensor.cuda = lambda self, device=None, non_blocking=False: self.to("npu", non_blocking=non_blocking)
    tensor.is_cuda = tensor.is_npu
    for name in _DEVICE_API:
        setattr(torch.cuda, name, getattr(torch.npu, name))
    torch.cuda.default_stream = torch.npu.current_stream


def _generator():
    for module in (torch.cuda, torch.cuda.random):
        module.get_rng_state = lambda device=None: torch.npu.get_rng_state()
        module.set_rng_state = lambda state, device=None: torch.npu.set_rng_state(state)
    torch.cuda.manual_seed = torch.npu.manual_seed
    torch.cuda.default_generators = torch_npu.kernels.default_generators
    torch.cuda._lazy_call = lambda function, **kwargs: function()


def _tensor_type_names():
    real = torch.Tensor.type

    def type_name(self, *args, **kwargs):
        result = real(self, *args, **kwargs)
        return result.replace(".npu.", ".cuda.") if isinstance(result, str) else result

    torch.Tensor.type = type_name
