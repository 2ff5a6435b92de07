"""The checks that the Megatron tests share fail when the product is broken."""

import pytest

from tests.megatron.support import NO_DROPOUT, TP2, loss_gap
from tests.rigs import breakages
from tests.rigs.runs import PARTS, assert_exact_resume, assert_same_parts


@pytest.mark.parametrize("hook", [breakages.load_moments_reversed, breakages.load_weights_as_zeros])
def test_a_wrong_load_is_found_on_the_same_layout_and_on_another(megatron, unbroken, hook):
    base = unbroken(NO_DROPOUT)
    resumed = megatron.run(f"{NO_DROPOUT} --load {base.halfway}", hook=hook)
    with pytest.raises(AssertionError, match="not equal"):
        assert_exact_resume(resumed, base.run)
    moved = megatron.run(f"{NO_DROPOUT} {TP2} --load {base.halfway}", hook=hook)
    with pytest.raises(AssertionError, match="not equal"):
        assert_same_parts(moved.state(3), base.run.state(3), PARTS)
    assert loss_gap(moved, base.run) > 1e-4  # the widest that a test allows
