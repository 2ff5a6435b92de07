"""Cases that run only with ALL_GROUPS=1 or `-m exhaustive`, since they cost much and others test the same feature."""

import os

import pytest


def cases(every, *, exhaustive):
    """Return the values for a `parametrize` of one argument, with those in `exhaustive` marked so."""
    assert set(exhaustive) < set(every), "some must be left to run in CI"
    return [pytest.param(case, marks=[pytest.mark.exhaustive] if case in exhaustive else []) for case in every]


def seeds(*, in_ci, exhaustive):
    """Return the seeds of a test that draws its cases. PROPERTY_SEEDS gives another number, of which all run."""
    if "PROPERTY_SEEDS" in os.environ:
        return range(int(os.environ["PROPERTY_SEEDS"]))
    return cases(range(exhaustive), exhaustive=range(in_ci, exhaustive))
