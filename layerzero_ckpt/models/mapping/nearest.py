"""For a model of no family, the family that it comes closest to, and what differs."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.mapping.cuts import name_in_rules
from layerzero_ckpt.models.mapping.family import Family
from layerzero_ckpt.models.mapping.rules import always

_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.)")
_LISTED = 4


def describe_nearest(names: Collection[str], families: Iterable[Family]) -> str | None:
    """Name, in a sentence, the family whose rules cover the most kinds of these tensors.

    Return None if no rule covers any.
    """
    kinds: dict[str, str] = {}
    for name in map(name_in_rules, names):
        kinds.setdefault(_NUMBER.sub("", name), name)  # one layer and one expert stand for all
    examples = list(kinds.values())
    nearest = max(families, key=lambda family: sum(1 for name in examples if family.rule_for(name)))
    surplus = [name for name in examples if nearest.rule_for(name) is None]
    if len(surplus) == len(examples):
        return None

    used = {id(nearest.rule_for(name_in_rules(name))) for name in names}
    missing = [rule.megatron for rule in nearest.rules if rule.when is always and id(rule) not in used]
    clauses = []
    if surplus:
        clauses.append(f"has no rule for {format_list(surplus, _LISTED)}")
    if missing:
        clauses.append(f"needs {format_list(missing, _LISTED)}")
    difference = " and ".join(clauses) or "has these names without a wrapper's pieces"
    return f"The nearest is {nearest.name}, which {difference}."
