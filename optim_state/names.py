"""Names without wrapper pieces, and the optimizer's keys under those names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import nn

from layerzero_ckpt.errors import Unsupported
from optim_state import torch_private
from optim_state.protocols import OptimizerLike, is_a
from optim_state.torch_private import flat_handle
from optim_state.wrappers import inner_optimizers, main_params_of

WRAPPER_PIECES = frozenset(("_fsdp_wrapped_module", "_zero3_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"))
# These keep the model in an attribute called `module`, a name that models also use for themselves.
_MODULE_WRAPPERS = ("DistributedDataParallel", "DataParallel", "Float16Module", "_BaseDataParallel")


def clean(name: str) -> str:
    """Strip from a dotted name the pieces that FSDP1, LayerZeRO3, activation checkpointing and torch.compile add."""
    return ".".join(piece for piece in name.split(".") if piece not in WRAPPER_PIECES)


def is_wrapper_child(parent: nn.Module, child: str, also: Sequence[str] = ()) -> bool:
    """Return whether `child` is the attribute in which a wrapper keeps what it wraps. `also` is as for `walk`."""
    return child in WRAPPER_PIECES or (child == "module" and is_a(parent, *_MODULE_WRAPPERS, *also))


def walk(
    module: nn.Module, raw_prefix: str = "", prefix: str = "", also: Sequence[str] = ()
) -> Iterator[tuple[nn.Module, str, str]]:
    """Yield a module and all modules below it, parents first. A shared module comes once for each path.

    Args:
        module: Where to start.
        raw_prefix: The module's prefix with the wrappers' pieces.
        prefix: Its prefix without them.
        also: The names of further classes that wrap a model in an attribute called `module`.

    Yields:
        Each module, its `raw_prefix` and its `prefix`. One that is not empty ends in a dot.
    """
    yield module, raw_prefix, prefix
    for name, child in torch_private.child_modules(module).items():
        if child is not None:
            if is_wrapper_child(module, name, also):
                child_prefix = prefix
            else:
                child_prefix = f"{prefix}{name}."
            yield from walk(child, f"{raw_prefix}{name}.", child_prefix, also)


def key_to_fqn(model: nn.Module | Sequence[nn.Module], optimizer: OptimizerLike) -> dict[int, list[str]]:
    """Return the names of the parameters behind the keys of `optimizer.state_dict()["state"]`.

    Args:
        model: The model, wrapped or not, or a list of the modules that the optimizer trains.
        optimizer: The optimizer. If there are several, the keys of each run on from those of the one before.

    Returns:
        For each key, the names without wrapper pieces. There is one, except for an FSDP1 flat parameter.

    Raises:
        UsageError: `optimizer` is no optimizer.
        Unsupported: The optimizer trains a tensor that is not in the model, or is of a kind that is not known.
    """
    names = _names_by_id([model] if isinstance(model, nn.Module) else model)
    for param_id, main_param in main_params_of(optimizer).items():
        if param_id in names:
            names[id(main_param.tensor)] = names[param_id]
    params = []
    for inner in inner_optimizers(optimizer):
        for group in inner.param_groups:
            params.extend(group["params"])
    unknown_keys = [key for key, param in enumerate(params) if id(param) not in names]
    if unknown_keys:
        raise Unsupported(
            f"The optimizer's parameters {unknown_keys} are not in the model.", remedy="Pass every module it trains."
        )
    return {key: list(names[id(param)]) for key, param in enumerate(params)}


def _names_by_id(models: Sequence[nn.Module]) -> dict[int, list[str]]:
    names: dict[int, list[str]] = {}
    for model in models:
        for module, _, prefix in walk(model):
            handle = flat_handle(module)
            if handle:
                flat = handle.flat_param
                joined_names = [prefix + clean(name) for name in torch_private.flat_parameter_names(flat)]
                names[id(flat)] = joined_names
                for original, name in zip(torch_private.flat_parameter_originals(flat), joined_names):
                    names[id(original)] = [name]
            for name, param in torch_private.own_parameters(module).items():
                names.setdefault(id(param), [prefix + name])
    return names
