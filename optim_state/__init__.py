"""Optimizer state by parameter name. Needs only torch.

protocols      what may be passed as an optimizer
wrappers       from that to the torch optimizers inside, and the masters that they train
names          parameter names without wrapper pieces, and `key_to_fqn`
adapter        where masters and state are between steps: the seam for a new optimizer mode
modes          the list of modes; packed, swapped, virtual, offloaded and scaled are one each
state_spec     which state an optimizer keeps, before it has taken a step
groups         the groups' options at a load
extras         what an optimizer keeps apart from any parameter
torch_private  every use of a name that torch keeps private
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from optim_state.names import key_to_fqn
    from optim_state.protocols import OptimizerChain, OptimizerLike, OptimizerWrapper

__all__ = ["OptimizerChain", "OptimizerLike", "OptimizerWrapper", "key_to_fqn"]


def __getattr__(name: str) -> object:
    """Imports an export when it is first used, so that importing the errors does not import torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "names" if name == "key_to_fqn" else "protocols"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
