"""The checks that the tests on MindSpeed's programs share fail when the product is broken."""

import pytest

import layerzero_ckpt
from tests.rigs import breakages
from tests.rigs.llm_recipes import QWEN3, TP2
from tests.rigs.program_state import assert_same_logits, assert_same_state, assert_stores_the_state_of
from tests.rigs.runs import assert_exact_resume, assert_same_training


def test_moments_in_the_wrong_places_are_found_on_another_layout(llm):
    base = llm.trained(QWEN3)
    moved = llm.run(f"{QWEN3} {TP2} --load {base.halfway}", hook=breakages.load_moments_reversed)
    assert_same_logits(moved, base.run)  # they come before any moment is used
    with pytest.raises(AssertionError, match=r"linear_fc1.weight \(exp_avg\)"):
        assert_same_state(moved, base.run)


def test_moments_in_the_wrong_places_are_no_exact_resume(llm):
    base = llm.trained(QWEN3)
    resumed = llm.run(f"{QWEN3} --load {base.halfway}", hook=breakages.load_moments_reversed)
    with pytest.raises(AssertionError):
        assert_exact_resume(resumed, base.run)


def test_a_model_that_outputs_zeros_is_found(llm):
    base = llm.trained(QWEN3)
    resumed = llm.run(f"{QWEN3} --load {base.halfway}", hook=breakages.load_weights_as_zeros)
    assert not resumed.ranks[0].logits[3].any()
    for check in (assert_same_logits, assert_same_state, assert_same_training, assert_exact_resume):
        with pytest.raises(AssertionError):
            check(resumed, base.run)


def test_a_save_with_values_in_the_wrong_places_is_found(llm):
    base = llm.trained(QWEN3, hook=breakages.save_tensors_reversed)
    with pytest.raises(AssertionError, match=r"linear_fc1.weight \(exp_avg_sq\)"):
        assert_stores_the_state_of(base.run, layerzero_ckpt.open(base.halfway))
