"""Every operator, by the CPU's kernel on the bytes behind the device's tensors."""

from __future__ import annotations

import functools
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch_npu import streams
from torch_npu.streams import counts

PLAIN = 2
backing = torch.ops.npu_sim.backing.default
get_format = torch.ops.npu_sim.get_format.default
set_format = torch.ops.npu_sim.set_format.default
default_generators: list[torch.Generator] = []
_libraries = {name: torch.library.Library(name, "IMPL") for name in ("aten", "c10d")}
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These wait for the device, since the host gets a value, or a shape that follows from values.
_TELLING = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


def _is_npu(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "npu"


def _run(op, *args, **kwargs):
    """An operator in place is queued. Any other runs now, after the queued work that it depends on."""
    schema = op._schema
    given = dict(zip((argument.name for argument in schema.arguments), args), **kwargs)
    tensors = [leaf for leaf in tree_leaves(given) if isinstance(leaf, torch.Tensor)]
    device = next((tensor.device for tensor in tensors if _is_npu(tensor)), None) or _indexed(given["device"])
    for tensor in tensors:
        if tensor.device != device and tensor.ndim and tensor.is_floating_point():
            raise RuntimeError(f"{op}: expected all tensors on {device}, but one is on {tensor.device}")

    originals = {}

    def to_host(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        if not _is_npu(value):
            return value.clone()  # a scalar is read at the call
        twin = backing(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype, device="cpu")
        originals[id(twin)] = twin, value
        return twin

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        twin, result = originals.get(id(value), (None, None))
        if twin is None:
            result = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
        elif result.shape != twin.shape:  # an `out` that the kernel has resized
            result.resize_(twin.shape)
        else:
            return result
        backing(result).copy_(value)
        return result

    on_host = tree_map(to_host, given)
    memory = [twin for twin, _ in originals.values()]
    is_random = any(argument.name == "generator" for argument in schema.arguments)
    with streams.lock, torch.autocast("cpu", enabled=False):
        stream = streams.current(device)
        counts["kernels"] += 1
        if is_random:
            generator = given.get("generator") or default_generators[device.index]
            on_host["generator"] = torch.Generator().set_state(generator.get_state())
        elif schema.name.endswith("_") and len(schema.returns) <= 1:
            stream.submit(lambda: op(**on_host), memory)
            return args[0] if schema.returns else None
        if any(tag in op.tags for tag in _TELLING) and op is not torch.ops.aten.index.Tensor:
            counts["blocking copies to host"] += 1
            streams.reach(stream.clock)
        stream.catch_up(memory)
        result = op(**on_host)
        if is_random:
            generator.set_state(on_host["generator"].get_state())
        return tree_map(to_device, result)


def _indexed(device: torch.device) -> torch.device:
    return device if device.index is not None else torch.device("npu", torch.accelerator.current_device_index())


def _copy(target, source, non_blocking=False):
    if not target.numel():
        return target
    with streams.lock:
        if _is_npu(target) and _is_npu(source):
            _copy_on_device(target, source)
        elif _is_npu(target):
            _copy_to_device(target, source, non_blocking)
        else:
            _copy_to_host(target, source, non_blocking)
    return target


def _copy_on_device(target, source):
    counts["kernels"] += 1
    to, origin, stream = backing(target), backing(source), streams.current(source.device)
    stream.submit(lambda: to.copy_(origin), [to, origin])
    if target.device != source.device:
        streams.reach(streams.current(target.device).clock)
        streams.reach(stream.clock)


def _copy_to_device(target, source, non_blocking):
    """Only one stretch of bytes can travel. The host casts and gathers, and the device scatters from a temporary."""
    is_tiled = get_format(target) != PLAIN
    if is_tiled and target.nbytes != target.untyped_storage().nbytes():
        raise RuntimeError("A part of a tiled tensor cannot be written from the host.")
    is_direct = target.is_contiguous() and not is_tiled
    landing = target if is_direct else torch.empty(target.shape, dtype=target.dtype, device=target.device)
    source = source.to(target.dtype).expand_as(target).contiguous()
    _transfer(backing(landing), source, source, target.device, "to device", non_blocking)
    if not is_direct:
        _copy_on_device(target, landing)


def _copy_to_host(target, source, non_blocking):
    if get_format(source) != PLAIN:  # all of it is made plain, however small the view
        whole = source.new_empty(0).set_(source.untyped_storage()).clone()
        source = whole.as_strided(source.shape, source.stride(), source.storage_offset())
    source = source.expand_as(target).contiguous()
    is_direct = target.is_contiguous() and target.dtype == source.dtype
    _transfer(target, backing(source), target, source.device, "to host", non_blocking and is_direct)


def _transfer(to, origin, host_side, device, direction, non_blocking):
    stream = streams.current(device)
    is_pinned = host_side.is_pinned()
    is_queued = non_blocking and is_pinned
    counts[f"{'queued' if is_queued else 'blocking'} copies {direction}"] += 1
    counts[f"{'pinned' if is_pinned else 'pageable'} bytes {direction}"] += to.nbytes
    to, origin = to.data, origin.data  # a late write is not one that autograd counts
    stream.submit(lambda: to.copy_(origin), [to, origin])
    if not is_queued:
        streams.reach(stream.clock)


def _resize(tensor, size, *, memory_format=None):
    needed = (tensor.storage_offset() + torch.Size(size).numel()) * tensor.element_size()
    if needed > tensor.untyped_storage().nbytes():
        tensor.untyped_storage().resize_(needed)
    return torch.ops.aten.resize_.default.redispatch(_CPU_KEYS, tensor, size, memory_format=memory_format)


def _empty_like(tensor, **options):
    """What is made like a tiled tensor is tiled too, as an optimizer's moments are."""
    result = torch.ops.aten.empty_like.default.redispatch(_CPU_KEYS, tensor, **options)
    keeps_form = options.get("memory_format") in (None, torch.preserve_format)
    if keeps_form and _is_npu(tensor) and _is_npu(result):
        set_format(result, get_format(tensor))
    return result


def _dropout(tensor, p, train):
    mask = torch.empty_like(tensor).bernoulli_(1 - p)
    return tensor * mask / (1 - p), mask.bool()


def _can_take_data_of(tensor, other):
    """As torch_npu has it, so that `module.to("npu")` keeps its parameters, and the ties between them."""
    return all(type(each) in (torch.Tensor, torch.nn.Parameter) and not each.is_meta for each in (tensor, other))


def _collective(op, *args, **kwargs):
    """Through gloo. It has ended when it returns."""
    with streams.lock:
        streams.reach(streams.current(next(filter(_is_npu, tree_leaves(args))).device).clock)
    result = op(*tree_map(lambda value: backing(value) if _is_npu(value) else value, args), **kwargs)
    work = result[-1] if isinstance(result, tuple) else result
    if work is not None:
        torch.distributed.Work.unbox(work).wait()
    return (args[0], work) if isinstance(result, tuple) else work


def _overload(name: str):
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def register() -> None:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    own = {"copy_": _copy, "resize_": _resize, "empty_like": _empty_like, "native_dropout": _dropout}
    own["_has_compatible_shallow_copy_type"] = _can_take_data_of
    for name, kernel in own.items():
        _libraries["aten"].impl(name, kernel, "PrivateUse1")
    if torch.__version__ < "2.8":  # later ones pass an operator without a derivative on by themselves
        _libraries["_"] = torch.library.Library("_", "IMPL")
        _libraries["_"].fallback(torch.library.fallthrough_kernel, "AutogradPrivateUse1")
    for name in torch._C._dispatch_get_all_op_names():
        is_needed = has_kernel(name, "CPU") or name in ("aten::convolution", "aten::convolution_backward")
        if name.startswith("aten::") and is_needed and not has_kernel(name, "PrivateUse1"):
            _libraries["aten"].impl(name, functools.partial(_run, _overload(name)), "PrivateUse1")
        elif name.startswith("c10d::") and is_needed and "barrier" not in name:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that this replaces torch's own
                _libraries["c10d"].impl(name, functools.partial(_collective, _overload(name)), "PrivateUse1")
