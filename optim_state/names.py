"""Names without wrapper pieces, and the optimizer's keys under those names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from layerzero_ckpt.errors import Unsupported

from .wrappers import held_tensors, inner_optimizers

WRAPPER_PIECES = frozenset(("_fsdp_wrapped_module", "_zero3_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"))
# These keep the model in an attribute called `module`, a name that models also use for themselves.
_MODULE_WRAPPERS = ("DistributedDataParallel", "DataParallel", "Float16Module", "_BaseDataParallel")


def is_a(value: object, *class_names: str) -> bool:
    """isinstance by name, for classes of packages that may be absent."""
    return any(base.__name__ in class_names for base in type(value).__mro__)


def clean(name: str) -> str:
    return ".".join(piece for piece in name.split(".") if piece not in WRAPPER_PIECES)


def is_wrapper_child(parent: nn.Module, child: str, also: Sequence[str] = ()) -> bool:
    return child in WRAPPER_PIECES or (child == "module" and is_a(parent, *_MODULE_WRAPPERS, *also))


def walk(
    module: nn.Module, raw: str = "", prefix: str = "", also: Sequence[str] = ()
) -> Iterator[tuple[nn.Module, str, str]]:
    """Each module with its prefix as wrapped and as unwrapped. A shared module comes once for each path.

    `also` names further classes that count as wrappers.
    """
    yield module, raw, prefix
    for name, child in module._modules.items():
        if child is not None:
            inner = prefix if is_wrapper_child(module, name, also) else f"{prefix}{name}."
            yield from walk(child, f"{raw}{name}.", inner, also)


def flat_handle(module: nn.Module) -> Any:
    """The flat-parameter handle of an FSDP1 or LayerZeRO3 unit, or None."""
    handle = vars(module).get("_handle")
    return handle if hasattr(handle, "flat_param") else None


def key_to_fqn(model: nn.Module | Sequence[nn.Module], optimizer: Any) -> dict[int, list[str]]:
    """For each key of `optimizer.state_dict()["state"]`, the names of the parameters behind it.

    A list has one name, except for an FSDP1 flat parameter. The keys of several optimizers run on from each other.
    """
    names: dict[int, list[str]] = {}
    for chunk in [model] if isinstance(model, nn.Module) else model:
        for module, _, prefix in walk(chunk):
            if handle := flat_handle(module):
                flat = handle.flat_param
                fqns = [prefix + clean(fqn) for fqn in flat._fqns]
                names[id(flat)] = fqns
                names.update((id(param), [fqn]) for param, fqn in zip(flat._params or (), fqns))
            for name, param in module._parameters.items():
                names.setdefault(id(param), [prefix + name])
    for identity, held in held_tensors(optimizer).items():
        if identity in names:
            names[id(held.tensor)] = names[identity]
    params = [p for inner in inner_optimizers(optimizer) for group in inner.param_groups for p in group["params"]]
    if strangers := [key for key, param in enumerate(params) if id(param) not in names]:
        raise Unsupported(f"The optimizer's parameters {strangers} are not in the model. Pass every module it trains.")
    return {key: list(names[id(param)]) for key, param in enumerate(params)}
