"""The names of a checkpoint's parts: `model`, `ema`, and one for each elementwise state of the optimizer."""

from layerzero_ckpt.sharding.index import EMA, MODEL
from optim_state.state_spec import EMA_KEY

WEIGHT_PARTS = (MODEL, EMA)
_OPTIMIZER_PREFIX = "optimizer."


def part_of(state_key: str) -> str:
    """Return the part that holds the optimizer's elementwise state of this key, such as `exp_avg`."""
    if state_key == EMA_KEY:
        return EMA
    if state_key in WEIGHT_PARTS:
        return _OPTIMIZER_PREFIX + state_key
    return str(state_key)


def state_key_of(part: str) -> str:
    """Return the key under which an optimizer keeps this part. The inverse of `part_of`."""
    if part == EMA:
        return EMA_KEY
    return part.removeprefix(_OPTIMIZER_PREFIX)
