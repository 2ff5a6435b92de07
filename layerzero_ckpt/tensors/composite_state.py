"""Optimizer state that is more than its elements: tensor subclasses, other strides, and attributes on a tensor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.tensors import dtensor
from optim_state import torch_private

_SUBCLASS = "tensor_subclass"  # the key that marks a packed composite tensor

# How an elementwise state is unlike its parameter: the `order` of its strides, its `subclass`, its `attributes`.
# It is `plain` if it is only the rank's shard, where the parameter is a DTensor.
Form = Mapping[str, Any]


def is_composite(tensor: object) -> bool:
    """Return whether a tensor is a subclass that keeps its values in inner tensors, as torchao's low-bit state does."""
    return torch_private.is_flattenable(tensor)


def pack(value: Any, param: torch.Tensor) -> Any:
    """Return the value with each DTensor and composite tensor in it taken apart into plain values."""
    if type(value) in (list, tuple):
        return type(value)(pack(item, param) for item in value)
    if type(value) is dict:
        return {key: pack(item, param) for key, item in value.items()}
    if dtensor.is_dtensor(value) and dtensor.is_dtensor(param):
        return pack(dtensor.pack(value, param), param)
    if is_composite(value) and not dtensor.is_dtensor(value):
        inner, context = torch_private.flatten_subclass(value)
        return {
            _SUBCLASS: _class_name(type(value)),
            "tensors": {name: pack(tensor, param) for name, tensor in inner.items()},
            "context": context,
            "shape": value.shape,
            "stride": value.stride(),
        }
    return value


def is_packed(value: object) -> bool:
    """Return whether `pack` has taken anything in this value apart."""
    if isinstance(value, dict):
        return is_packed_composite(value) or dtensor.is_packed(value) or any(map(is_packed, value.values()))
    return isinstance(value, list | tuple) and any(map(is_packed, value))


def is_packed_composite(value: object) -> bool:
    """Return whether a value is what `pack` makes of a composite tensor."""
    return isinstance(value, dict) and _SUBCLASS in value


def unpack(value: Any, param: torch.Tensor) -> Any:
    """Return the value as it was before `pack`, on the parameter's device.

    Raises:
        Unsupported: It cannot be made again in this job.
    """
    if isinstance(value, torch.Tensor):
        return value.to(param.device)
    if type(value) in (list, tuple):
        return type(value)(unpack(item, param) for item in value)
    if not isinstance(value, dict):
        return value
    fields = value.copy()
    for key, item in value.items():
        fields[key] = unpack(item, param)
    if dtensor.is_packed(fields):
        if not dtensor.is_dtensor(param):
            raise Unsupported("it was saved as a DTensor, and the parameter is none now")
        return dtensor.unpack(fields, param)
    if _SUBCLASS in fields:
        kind = _imported_subclass(fields[_SUBCLASS])
        return torch_private.unflatten_subclass(
            kind, fields["tensors"], fields["context"], fields["shape"], fields["stride"]
        )
    return fields


def form_of(state: torch.Tensor, param: torch.Tensor) -> Form:
    """Return how an elementwise state differs from `torch.empty_like(param)`, apart from its dtype.

    Mostly not at all.
    """
    if dtensor.is_dtensor(param) and not dtensor.is_dtensor(state):
        return {"plain": True}
    form: dict[str, object] = {}
    is_usual = type(state) is torch.Tensor and not vars(state) and state.stride() == param.stride()
    if is_usual or dtensor.is_dtensor(state):
        return form
    if state.stride() != param.stride() and state.shape == param.shape:
        form["order"] = sorted(range(state.ndim), key=state.stride, reverse=True)
    if type(state) not in (torch.Tensor, torch.nn.Parameter):
        form["subclass"] = _class_name(type(state))
    attributes = {name: value for name, value in vars(state).items() if not name.startswith("_")}
    if attributes:
        form["attributes"] = attributes
    return form


def check_form(form: Form) -> None:
    """Raise `Unsupported` if this job could not make a tensor in this form."""
    if "subclass" in form:
        _imported_subclass(form["subclass"])


def empty_in_form(form: Form, param: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor for a parameter's elementwise state, in the form that `form_of` noted."""
    if form.get("plain"):
        param = torch_private.local_tensor(param)
    if dtensor.is_dtensor(param):
        if is_composite(param.to_local()):
            return torch.zeros_like(param.detach(), dtype=dtype)  # empty_like would keep the shard's subclass
        return torch.empty_like(param.detach(), dtype=dtype)
    if param.ndim and len(form.get("order", ())) == param.ndim:
        tensor = torch.empty_permuted(param.shape, form["order"], dtype=dtype, device=param.device)
    else:
        tensor = torch.empty_like(param.detach(), dtype=dtype)
    if "subclass" in form:
        tensor = tensor.as_subclass(_imported_subclass(form["subclass"]))
    vars(tensor).update(unpack(form.get("attributes", {}), param))
    return tensor


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _imported_subclass(name: str) -> Any:
    """Return the tensor class of this name, among those already imported. A file never causes an import."""
    pending = torch.Tensor.__subclasses__()
    while pending:
        kind = pending.pop()
        if _class_name(kind) == name:
            return kind
        pending += kind.__subclasses__()
    raise Unsupported(f"it is a {name}, a class that this job has not imported")
