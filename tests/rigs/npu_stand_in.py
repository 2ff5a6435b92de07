"""Makes a CPU-only torch look enough like torch_npu for MindSpeed to run.

Only the device, the communication backend and NPU kernels are replaced: no sharding, optimizer, save or load code.
"""

import contextlib
import functools
import importlib
import importlib.abc
import importlib.machinery
import sys
import types

import cpu_stand_in
import torch
import torch.distributed as dist
import torch.utils.cpp_extension  # inspects torch.cuda when imported, and must see the real one

_ABSENT = ("torch_npu", "torchair", "acl")
_SHARED_WITH_CUDA = """
    is_available device_count current_device set_device synchronize empty_cache is_bf16_supported Stream Event
    current_stream default_stream stream device get_rng_state set_rng_state manual_seed manual_seed_all
    default_generators _lazy_call is_current_stream_capturing get_device_name get_device_capability
    get_device_properties FloatTensor LongTensor DoubleTensor amp
"""


class _Absent(types.ModuleType):
    """An importable placeholder. Calling anything that was not provided is an error."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        child = _Absent(f"{self.__name__}.{name}")
        setattr(self, name, child)
        return child

    def __call__(self, *args, **kwargs):
        if self.__name__.startswith("torchair"):  # decorators that register graph-mode converters
            return lambda function: function
        raise NotImplementedError(f"no stand-in for {self.__name__}")


class _AbsentFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        if name.split(".")[0] in _ABSENT:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Absent(spec.name)

    def exec_module(self, module):
        module.__file__ = __file__


def install():
    """Call once, before MindSpeed or Megatron is imported."""
    sys.meta_path.insert(0, _AbsentFinder())
    cpu_stand_in.device()
    cpu_stand_in.generator()
    cpu_stand_in.collectives()
    _device()
    _backend()
    _kernels()


def skip_compiling():
    """Call after MindSpeed is imported. The dataset helpers are not needed."""
    importlib.import_module("megatron.training.initialize")._compile_dependencies = cpu_stand_in.nothing


def _device():
    import torch_npu.contrib
    import torch_npu.npu

    cuda = torch.cuda
    cuda.is_available = cuda.is_bf16_supported = lambda *args: True
    cuda.device_count = lambda: 8
    cuda.current_device = lambda: cpu_stand_in.CPU
    cuda.get_device_name = lambda *args: "Ascend910B"
    cuda.device = type("Device", (contextlib.nullcontext,), {})
    cuda.FloatTensor, cuda.LongTensor, cuda.DoubleTensor = torch.FloatTensor, torch.LongTensor, torch.DoubleTensor
    for owner in (torch.Tensor, torch.nn.Module):
        owner.cuda = owner.npu = lambda self, *args, **kwargs: self
    torch.Tensor.is_npu = True
    torch_npu.contrib.transfer_to_npu = None
    torch.npu = torch_npu.npu
    for name in _SHARED_WITH_CUDA.split():
        setattr(torch.npu, name, getattr(cuda, name))
    for name in ("_MultiDeviceReplicator", "OptState"):  # LayerZero looks for these where torch 2.1 kept them
        setattr(cuda.amp.grad_scaler, name, getattr(torch.amp.grad_scaler, name))


def _backend():
    import torch_npu

    real = dist.new_group

    @functools.wraps(real)
    def new_group(ranks=None, timeout=None, backend=None, pg_options=None, **kwargs):
        return real(ranks, timeout=timeout, backend="gloo", **kwargs)

    dist.new_group = new_group
    torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options = lambda: types.SimpleNamespace(hccl_config={})


def _rms_norm(x, weight, epsilon=1e-6):
    scale = torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + epsilon)
    return (x.float() * scale).to(x.dtype) * weight, scale


def _swiglu(x, dim=-1):
    gate, up = x.chunk(2, dim)
    return torch.nn.functional.silu(gate) * up


def _ema_adamw(grad, weight, mean, square, ema, step, lr, ema_decay, beta1, beta2, eps, mode, correct, weight_decay):
    mean.lerp_(grad, 1 - beta1)
    square.lerp_(grad * grad, 1 - beta2)
    update = (mean / (1 - beta1 ** int(step))) / ((square / (1 - beta2 ** int(step))).sqrt() + eps)
    weight.sub_(update + weight_decay * weight, alpha=lr)
    ema.lerp_(weight, 1 - ema_decay)
    return weight, mean, square, ema


def _kernels():
    import torch_npu

    torch_npu.npu_rms_norm, torch_npu.npu_swiglu, torch_npu.unsupported_dtype = _rms_norm, _swiglu, []
    fused = torch._fused_adamw_  # the CPU kernel wants a float step, the NPU one takes int64
    torch._fused_adamw_ = lambda p, g, m, v, top, steps, **k: fused(p, g, m, v, top, [s.float() for s in steps], **k)
    module = types.ModuleType("mindspeed.ops.npu_apply_fused_ema_adamw")
    module.npu_apply_fused_ema_adamw = _ema_adamw
    sys.modules[module.__name__] = module
