"""Optimizer state by parameter name. It imports only torch and the exceptions in `layerzero_ckpt.errors`.

protocols      what may be passed as an optimizer
wrappers       from that to the torch optimizers inside, and the masters that they train
names          parameter names without wrapper pieces, and `key_to_fqn`
mode           where masters and state are between steps: the seam for a new optimizer mode
modes          the list of modes; packed, swapped, virtual, offloaded, scaled and state_dict are one each
state_spec     which state an optimizer keeps, before it has taken a step
groups         the groups' options at a load
extras         what an optimizer keeps apart from any parameter
torch_private  every use of a name that torch keeps private
"""

from optim_state.names import key_to_fqn

__all__ = ["key_to_fqn"]
