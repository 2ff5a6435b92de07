"""How a run's router chose and weighted its experts. None of it leaves a trace in the tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

from layerzero_ckpt.models.mapping.run import Run
from layerzero_ckpt.models.megatron import known_arguments

SOFTMAX = "softmax"
SIGMOID = "sigmoid"

BALANCING = "moe_router_load_balancing_type"
SCORE = "moe_router_score_function"
_SCALE = "moe_router_topk_scaling_factor"
_GROUPS = "moe_router_num_groups"
_CHOSEN_GROUPS = "moe_router_group_topk"
_PRE_SOFTMAX = "moe_router_pre_softmax"
_NORMALISE = "norm_topk_prob"  # MindSpeed-LLM's, which only some kinds of balancing read
ARGUMENTS = ("moe_router_topk", BALANCING, SCORE, _SCALE, _GROUPS, _CHOSEN_GROUPS, _PRE_SOFTMAX, _NORMALISE)
# Under these, balancing only adds a loss. The other kinds choose experts by rules of their own.
_PLAIN_BALANCING = ("none", "aux_loss", "seq_aux_loss", "global_aux_loss")


class Routing(NamedTuple):
    """A router's arithmetic.

    Attributes:
        experts_per_token: How many experts it chooses.
        score: The function that turns logits into scores.
        normalises: Whether the chosen scores are made to add up to 1.
        scale: The factor on them after that.
        groups: Into how many groups the experts are divided. 1 if a token may choose from all.
        chosen_groups: From how many of those a token chooses.
        summed_in_group: A group counts as the sum of this many of its best scores.
    """

    experts_per_token: int
    score: str = SOFTMAX
    normalises: bool = True
    scale: float = 1.0
    groups: int = 1
    chosen_groups: int = 1
    summed_in_group: int = 1

    def to_arguments(self) -> dict[str, Any]:
        """Return Megatron's arguments. They cannot say whether sigmoids are normalised, nor how a group is scored."""
        has_groups = self.chosen_groups < self.groups
        return {
            "moe_router_topk": self.experts_per_token,
            BALANCING: "aux_loss" if self.score == SOFTMAX else "none",
            SCORE: self.score,
            _PRE_SOFTMAX: self.score == SOFTMAX and not self.normalises,
            _SCALE: None if self.scale == 1 else self.scale,
            _GROUPS: self.groups if has_groups else None,
            _CHOSEN_GROUPS: self.chosen_groups if has_groups else None,
        }


def routing_of(run: Run, score: str, *, may_scale: bool = False, summed_in_group: int | None = None) -> Routing:
    """Return the run's routing.

    Args:
        run: The run.
        score: The only score function that the family has.
        may_scale: Whether the family has a setting for the scale.
        summed_in_group: How the family scores a group of experts. None if it has no groups.

    Raises:
        Mismatch: The family cannot express it.
    """
    known_arguments.require_off(run.architecture, run.args, known_arguments.ROUTER_SWITCHES)
    routing = as_trained(run)
    if routing.score != score:
        raise run.inexpressible(SCORE, BALANCING)
    if routing.scale != 1 and not may_scale:
        raise run.inexpressible(_SCALE)
    if routing.groups > 1 and routing.summed_in_group != summed_in_group:
        raise run.inexpressible("moe_router_topk", _GROUPS, _CHOSEN_GROUPS)
    return routing


def require_normalising(run: Run, routing: Routing, *, normalises: bool) -> None:
    """Raise `Mismatch` unless the routing is as in a family that has no setting for that."""
    if routing.normalises != normalises:
        raise run.inexpressible(_PRE_SOFTMAX, BALANCING)


def as_trained(run: Run) -> Routing:
    """Work out a run's routing. Raises `Mismatch` for a kind of balancing that chooses experts by its own rules."""
    args = run.args
    given = args.get(BALANCING) or "aux_loss"
    kinds = [given] if isinstance(given, str) else list(given)
    chosen = args.get("moe_router_topk") or 2
    scale = float(args.get(_SCALE) or 1)
    is_asked_to_normalise = bool(args.get(_NORMALISE))
    if kinds == ["pai_megatron_aux_loss"]:
        return Routing(chosen, normalises=False)
    if kinds == ["softmax_topk"]:
        return Routing(chosen, normalises=is_asked_to_normalise, scale=scale)
    if kinds == ["group_limited_greedy"]:
        normalises = is_asked_to_normalise and chosen > 1
        routing = Routing(chosen, normalises=normalises, scale=1.0 if normalises else scale)
        return _in_groups(routing, args.get(_GROUPS) or args["expert_model_parallel_size"], args[_CHOSEN_GROUPS], 1)
    if any(kind not in _PLAIN_BALANCING for kind in kinds):
        raise run.inexpressible(BALANCING)

    score = args.get(SCORE) or SOFTMAX
    routing = Routing(chosen, score, not args.get(_PRE_SOFTMAX) if score == SOFTMAX else chosen > 1, scale)
    if kinds == ["aux_loss"] and is_asked_to_normalise:  # after the scale, which that undoes
        routing = routing._replace(normalises=True, scale=1.0)
    if not args.get(_CHOSEN_GROUPS):
        return routing
    return _in_groups(routing, args.get(_GROUPS) or 1, args[_CHOSEN_GROUPS], chosen // args[_CHOSEN_GROUPS])


def _in_groups(routing: Routing, groups: int, chosen_groups: int, summed_in_group: int) -> Routing:
    if chosen_groups >= groups:
        return routing
    return routing._replace(groups=groups, chosen_groups=chosen_groups, summed_in_group=summed_in_group)
