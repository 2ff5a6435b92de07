"""Lets unmodified Megatron run on a CPU with gloo. It patches torch globally: never use it in a real job."""

import collections
import contextlib
import functools
import importlib.util
import os
import sys
import types
import typing
from unittest import mock

os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # Megatron's fusions go through torch.compile
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")

import torch
import torch._dynamo  # builds a table of torch's functions, and must see the originals
import torch.distributed.fsdp

CPU = torch.device("cpu")
# Apart from the CPU's generator, so that restoring that one cannot hide a lost device state.
DEVICE_GENERATOR = torch.Generator()
_FACTORIES = """
    tensor as_tensor empty zeros ones full arange eye rand randn randint empty_like zeros_like ones_like full_like
"""


def install():
    """Call once, before anything imports Megatron."""
    missing_modules()
    _tell_megatron(torch.cuda, "device_count", 1)
    tensor_type_names()
    device()
    generator()
    collectives()
    # Imported first: Megatron loads GPU kernels if a device is available during its import.
    import megatron.core.datasets.utils
    import megatron.core.transformer.moe.moe_utils
    import megatron.training

    _tell_megatron(torch.cuda, "is_available", True)
    megatron.core.datasets.utils.compile_helpers = nothing  # runs make, and wheels have no Makefile
    if "megatron.legacy.fused_kernels" in sys.modules:  # older releases compile them for a GPU
        sys.modules["megatron.legacy.fused_kernels"].load = nothing
    # Without Transformer Engine, older releases use this name and never define it.
    vars(megatron.core.transformer.moe.moe_utils).setdefault("te_general_gemm", None)


def nothing(*args, **kwargs):
    return None


class Idle:
    """A stream or an event. On a CPU all work is done by the time a call returns."""

    __init__ = wait = record = synchronize = wait_stream = wait_event = nothing

    def record_event(self, *args):
        return Idle()

    def query(self):
        return True

    def elapsed_time(self, other):
        return 0.0


def device():
    """Whatever is made on the device, or moved there, stays on the host."""
    for name in _FACTORIES.split():
        setattr(torch, name, _on_host(getattr(torch, name)))
    torch.Tensor.new_empty = _on_host(torch.Tensor.new_empty)
    real_to = _on_host(torch.Tensor.to)
    torch.Tensor.to = lambda self, *args, **kwargs: real_to(self, *map(host, args), **kwargs)
    torch.Tensor.cuda = torch.Tensor.pin_memory = lambda self, *args, **kwargs: self
    torch.Tensor.record_stream = nothing

    cuda = torch.cuda
    cuda.current_device = lambda: 0
    cuda.set_device = cuda.synchronize = cuda.empty_cache = cuda.nvtx.range_push = cuda.nvtx.range_pop = nothing
    properties = types.SimpleNamespace(name="cpu", major=8, minor=0, total_memory=1 << 34, multi_processor_count=1)
    cuda.get_device_properties = lambda *args, **kwargs: properties
    cuda.get_device_capability = lambda *args, **kwargs: (8, 0)
    cuda.Stream = cuda.Event = cuda.current_stream = cuda.default_stream = Idle
    cuda.stream = lambda stream: contextlib.nullcontext()
    cuda.is_current_stream_capturing = lambda: False
    cuda.memory_stats = lambda *args, **kwargs: collections.defaultdict(int)
    cuda.memory_allocated = cuda.max_memory_allocated = cuda.device_memory_used = lambda *args, **kwargs: 0
    cuda.memory_reserved = cuda.max_memory_reserved = cuda.memory_allocated
    torch._C._accelerator_emptyHostCache = nothing


def generator():
    """Dropout and weight initialisation draw from the device's generator, so Megatron's RNG trackers work."""
    for module in (torch.cuda, torch.cuda.random):
        module.get_rng_state = lambda *args, **kwargs: DEVICE_GENERATOR.get_state()
        module.set_rng_state = lambda state, *args, **kwargs: DEVICE_GENERATOR.set_state(state)
        module.manual_seed = module.manual_seed_all = lambda seed: DEVICE_GENERATOR.manual_seed(int(seed))
    torch.cuda.default_generators = collections.defaultdict(lambda: DEVICE_GENERATOR)
    torch.cuda._lazy_call = lambda function, **kwargs: function()
    torch.nn.functional.dropout = drawing_on_device(torch.nn.functional.dropout)
    torch.nn.init.normal_ = drawing_on_device(torch.nn.init.normal_)


def drawing_on_device(real):
    @functools.wraps(real)
    def draw(*args, **kwargs):
        host_state = torch.get_rng_state()
        torch.set_rng_state(DEVICE_GENERATOR.get_state())
        try:
            return real(*args, **kwargs)
        finally:
            DEVICE_GENERATOR.set_state(torch.get_rng_state())
            torch.set_rng_state(host_state)

    return draw


def collectives():
    dist = torch.distributed
    real_exchange = dist.all_to_all_single
    real_send = dist.isend
    sent = []

    def all_to_all_single(output, input, output_split_sizes=None, input_split_sizes=None, **kwargs):
        return real_exchange(output, input, _as_ints(output_split_sizes), _as_ints(input_split_sizes), **kwargs)

    def isend(tensor, *args, **kwargs):
        # gloo reads the buffer late and forgets a send whose handle is dropped; NCCL's streams hide both.
        if not _megatron_is_calling():
            return real_send(tensor, *args, **kwargs)
        copy = tensor.detach().clone()
        handle = real_send(copy, *args, **kwargs)
        sent.append((copy, handle))
        return handle

    dist.all_to_all_single = all_to_all_single
    dist.isend = dist.distributed_c10d.isend = isend


def _as_ints(sizes):
    return None if sizes is None else [int(size) for size in sizes]


def missing_modules():
    if not hasattr(typing, "override"):  # the one Python 3.12 feature that Megatron uses
        typing.override = lambda function: function
    if importlib.util.find_spec("triton") is None:  # imported by Megatron, but none of its kernels run here
        importlib.import_module("torch._inductor.async_compile")  # lets torch find out first that there is none
        triton = mock.MagicMock(__version__="0.0.0", __spec__=None)
        triton.jit = lambda function=None, **kwargs: function or (lambda inner: inner)
        sys.modules.update({"triton": triton, "triton.language": triton.language})


def tensor_type_names():
    """Megatron's optimizers compare Tensor.type() with the names of CUDA types."""
    real = torch.Tensor.type

    def type_name(self, *args, **kwargs):
        result = real(self, *args, **kwargs)
        if isinstance(result, str) and _megatron_is_calling():
            return result.replace("torch.", "torch.cuda.", 1)
        return result

    torch.Tensor.type = type_name


def _megatron_is_calling():
    return sys._getframe(2).f_globals.get("__name__", "").startswith(("megatron.", "mindspeed"))


def _tell_megatron(owner, name, answer):
    """torch itself and the code under test still get the true answer."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def ask(*args, **kwargs):
        return answer if _megatron_is_calling() else real(*args, **kwargs)

    setattr(owner, name, ask)


def host(device):
    named = isinstance(device, str | torch.device) and str(device).startswith(("cuda", "npu"))
    return CPU if named or type(device) is int else device


def _on_host(real):
    @functools.wraps(real)
    def make(*args, **kwargs):
        if "device" in kwargs:
            kwargs["device"] = host(kwargs["device"])
        kwargs.pop("pin_memory", None)
        return real(*args, **kwargs)

    return make
