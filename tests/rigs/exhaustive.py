"""Cases that run only with ALL_GROUPS=1, since they cost much and others test the same feature."""

import pytest


def cases(every, *, exhaustive):
    """Return the values for a `parametrize` of one argument, with those in `exhaustive` marked so."""
    assert set(exhaustive) < set(every), "some must be left to run in CI"
    return [pytest.param(case, marks=[pytest.mark.exhaustive] if case in exhaustive else []) for case in every]
