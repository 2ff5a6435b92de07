"""Makes torch on a CPU look enough like torch_npu for MindSpeed, MindSpeed-MM and MindSpeed-LLM to run.

Only the device, the communication backend and NPU kernels are replaced: no model, optimizer, save or load code.
"""

import collections
import contextlib
import functools
import importlib
import importlib.abc
import importlib.machinery
import math
import sys
import types

import cpu_stand_in
import numpy
import torch
import torch.distributed as dist
import torch.utils.cpp_extension  # inspects torch.cuda when imported, and must see the real one
import wrapt

from tests.rigs import mm_stand_in, npu_kernels

_ABSENT = ("torch_npu", "torchair", "acl")
_SHARED_WITH_CUDA = """
    is_available device_count current_device set_device synchronize empty_cache is_bf16_supported Stream Event
    current_stream default_stream stream device get_rng_state set_rng_state manual_seed manual_seed_all
    default_generators _lazy_call is_current_stream_capturing get_device_name get_device_capability
    get_device_properties FloatTensor LongTensor IntTensor DoubleTensor amp memory_stats memory_allocated
    max_memory_allocated memory_reserved max_memory_reserved reset_peak_memory_stats set_stream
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
            used_bare = args and isinstance(args[0], types.FunctionType)
            return args[0] if used_bare else lambda function: function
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
    """Call once: before MindSpeed or Megatron is imported, and after the libraries that look for a real device."""
    _quick_patch_search()
    sys.meta_path.insert(0, _AbsentFinder())
    torch_npu = importlib.import_module("torch_npu")
    for name in ("contrib", "npu", "profiler", "utils.collect_env"):
        importlib.import_module(f"torch_npu.{name}")
    cpu_stand_in.device()
    cpu_stand_in.generator()
    cpu_stand_in.collectives()
    cpu_stand_in.tensor_type_names()
    _device(torch_npu)
    _tools(torch_npu)
    _backend(torch_npu)
    _meshes()
    _dataset_helpers()
    npu_kernels.install(torch_npu)
    mm_stand_in.install(torch_npu)


def skip_compiling():
    """Call after MindSpeed is imported. Megatron's fused kernels are not needed."""
    importlib.import_module("megatron.training.initialize")._compile_dependencies = cpu_stand_in.nothing


class _SearchedModules(collections.UserDict):
    """`sys.modules` for MindSpeed's patcher, which asks every module in a `copy()` for the name of each patch.

    The libraries' refusals would take half of a job's time, so the copy has only those of them that have the name.
    """

    # Half of all modules are theirs, and they import nothing that is patched.
    _WITHOUT_TORCH = ("beartype", "mpmath", "numpy", "pandas", "pyarrow", "scipy", "sklearn", "sqlalchemy", "sympy")

    def __init__(self):
        self.data = sys.modules
        self._libraries = {key for key, each in sys.modules.items() if isinstance(each, types.ModuleType)}
        self._namespaces = {
            key: vars(each)
            for key, each in sys.modules.items()
            if key in self._libraries and key.partition(".")[0] not in self._WITHOUT_TORCH
        }

    def copy(self):
        name = sys._getframe(1).f_locals["self"].orig_func_name
        keys = [key for key, namespace in self._namespaces.items() if name in namespace]
        keys += sorted(sys.modules.keys() - self._libraries)
        return {key: sys.modules[key] for key in keys if key in sys.modules}


def _quick_patch_search():
    modules = _SearchedModules()

    @wrapt.when_imported("mindspeed.patch_utils")
    def with_quick_search(module):
        module.sys = types.SimpleNamespace(modules=modules)


def _device(torch_npu):
    cuda = torch.cuda
    cuda.is_available = cuda.is_bf16_supported = lambda *args: True
    cuda.device_count = lambda: 8
    cuda.current_device = lambda: cpu_stand_in.CPU
    cuda.get_device_name = lambda *args: "Ascend910B"
    cuda.device = type("Device", (contextlib.nullcontext,), {})
    cuda.set_stream = cuda.reset_peak_memory_stats = cpu_stand_in.nothing
    for name in ("FloatTensor", "LongTensor", "IntTensor", "DoubleTensor"):
        setattr(cuda, name, getattr(torch, name))
    for owner in (torch.Tensor, torch.nn.Module):
        owner.cuda = owner.npu = lambda self, *args, **kwargs: self
    torch.Tensor.is_npu = True
    torch.npu = torch_npu.npu
    for name in _SHARED_WITH_CUDA.split():
        setattr(torch.npu, name, getattr(cuda, name))
    for name in ("_MultiDeviceReplicator", "OptState"):  # LayerZero looks for these where torch 2.1 kept them
        setattr(cuda.amp.grad_scaler, name, getattr(torch.amp.grad_scaler, name))
    # As on an NPU, diffusion noise comes from the device's generator, and timesteps from the host's.
    torch.randn_like = cpu_stand_in.drawing_on_device(torch.randn_like)
    torch.backends.mkldnn.enabled = False  # it compiles a kernel for each new shape

    move, make_loader = torch.nn.Module.to, torch.utils.data.DataLoader.__init__

    def move_on_host(self, *args, **kwargs):
        if "device" in kwargs:
            kwargs["device"] = cpu_stand_in.host(kwargs["device"])
        return move(self, *map(cpu_stand_in.host, args), **kwargs)

    def make_unpinned_loader(self, *args, **kwargs):
        make_loader(self, *args, **{**kwargs, "pin_memory": False})

    torch.nn.Module.to = move_on_host
    torch.utils.data.DataLoader.__init__ = make_unpinned_loader


def _tools(torch_npu):
    torch_npu.contrib.transfer_to_npu = None
    torch_npu.unsupported_dtype = []
    torch_npu.npu.set_compile_mode = torch_npu.utils.reset_thread_affinity = cpu_stand_in.nothing
    torch_npu.utils.collect_env.get_cann_version = lambda: "8.5.0"
    for name in ("_ExperimentalConfig", "profile", "schedule", "tensorboard_trace_handler"):  # built even when off
        setattr(torch_npu.profiler, name, cpu_stand_in.nothing)


def _backend(torch_npu):
    real_new_group, real_all_gather = dist.new_group, dist.all_gather_into_tensor
    real_all_reduce, real_all_to_all = dist.all_reduce, dist.all_to_all_single

    @functools.wraps(real_new_group)
    def new_group(ranks=None, timeout=None, backend=None, pg_options=None, **kwargs):
        return real_new_group(ranks, timeout=timeout, backend="gloo", **kwargs)

    def all_gather_into_tensor(output_tensor, input_tensor, group=None, async_op=False):
        # gloo compares shapes, where HCCL counts elements.
        real_all_gather(output_tensor.detach().view(-1), input_tensor.detach().reshape(-1), group)
        return cpu_stand_in.Idle() if async_op else None

    def all_reduce(tensor, op=dist.ReduceOp.SUM, group=None, async_op=False):
        if op == dist.ReduceOp.AVG:  # gloo cannot average
            tensor.detach().div_(dist.get_world_size(group))
            op = dist.ReduceOp.SUM
        return real_all_reduce(tensor, op=op, group=group, async_op=async_op)

    def reduce_scatter_tensor(output, input, op=dist.ReduceOp.SUM, group=None, async_op=False):
        size = dist.get_world_size(group)
        total = input.detach().clone().reshape(size, -1)
        all_reduce(total, op=op, group=group)
        output.detach().copy_(total[dist.get_rank(group)].view(output.shape))
        return cpu_stand_in.Idle() if async_op else None

    def all_to_all_single(*args, async_op=False, **kwargs):
        # MindSpeed frees the input at once, which only a device's streams allow.
        real_all_to_all(*args, **kwargs)
        return cpu_stand_in.Idle() if async_op else None

    dist.all_to_all_single = all_to_all_single
    dist.new_group = new_group
    dist.all_reduce = all_reduce
    dist.all_gather_into_tensor = all_gather_into_tensor
    dist.reduce_scatter_tensor = reduce_scatter_tensor
    torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options = lambda: types.SimpleNamespace(hccl_config={})


def _meshes():
    """FSDP2's meshes are on the host too."""
    mesh = dist.device_mesh.DeviceMesh
    make, from_group = mesh.__init__, mesh.from_group

    def from_group_on_host(group, device_type, *args, **kwargs):
        return from_group(group, "cpu", *args, **kwargs)

    mesh.__init__ = lambda self, device_type, *args, **kwargs: make(self, "cpu", *args, **kwargs)
    mesh.from_group = staticmethod(from_group_on_host)


def _dataset_helpers():
    """Megatron would run `make` in its source folder to build these."""
    helpers = types.ModuleType("megatron.core.datasets.helpers_cpp")
    helpers.build_sample_idx_int32 = helpers.build_sample_idx_int64 = _sample_starts
    sys.modules[helpers.__name__] = helpers

    @wrapt.when_imported("megatron.core.datasets.utils")
    def without_make(module):
        module.compile_helpers = cpu_stand_in.nothing


def _sample_starts(sizes, documents, length, epochs, tokens_per_epoch, drop_last, extra):
    """For each sample of `length` tokens in the joined documents: the document and the offset where it starts."""
    tokens = epochs * tokens_per_epoch - extra
    samples = tokens // length if drop_last else math.ceil(tokens / length)
    ends = numpy.cumsum(sizes[documents], dtype=numpy.int64)
    starts = numpy.minimum(numpy.arange(samples + 1) * length, ends[-1] - extra)
    document = numpy.minimum(numpy.searchsorted(ends, starts, side="right"), len(ends) - 1)
    offset = starts - (ends - sizes[documents])[document]
    return numpy.stack([document, offset], axis=1).astype(numpy.int32)
