"""Lets unmodified MindSpeed, and its LayerZeRO3, run on the simulated NPU."""

import functools
import importlib
import sys

import cpu_stand_in
import torch
import torch_npu

from tests.rigs import npu_kernels, npu_stand_in
from tests.rigs.npu import megatron_stand_in


def install():
    """Call before MindSpeed is imported. What the simulated torch_npu lacks can be imported, and not called."""
    npu_stand_in._quick_patch_search()
    sys.meta_path.append(npu_stand_in._AbsentFinder())
    for module in (torch_npu, torch_npu.utils):
        module.__getattr__ = functools.partial(getattr, npu_stand_in._Absent(module.__name__))
    torch_npu.utils.__path__ = []
    for name in ("contrib", "profiler", "utils.collect_env"):
        importlib.import_module(f"torch_npu.{name}")
    megatron_stand_in.point_at_device()
    cpu_stand_in.device()
    cpu_stand_in.generator()
    cpu_stand_in.collectives()
    cpu_stand_in.tensor_type_names()
    cuda = torch.cuda
    cuda.is_available = cuda.is_bf16_supported = lambda *args: True
    cuda.device_count = torch.npu.device_count
    cuda.get_device_name = lambda *args: "Ascend910B"
    for name in npu_stand_in._SHARED_WITH_CUDA.split():
        if not hasattr(torch.npu, name):
            setattr(torch.npu, name, getattr(cuda, name))
    for name in ("_MultiDeviceReplicator", "OptState"):
        setattr(cuda.amp.grad_scaler, name, getattr(torch.amp.grad_scaler, name))
    npu_stand_in._tools(torch_npu)
    npu_stand_in._backend(torch_npu)
    npu_kernels.install(torch_npu)
