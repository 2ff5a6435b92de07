"""Each group of MindSpeed-LLM's recipes trains, resumes bit for bit, and resumes on another layout."""

import pytest

from tests.ascend.test_llm_optimizer_modes import assert_holds_the_state_of
from tests.ascend.test_mm_groups import note_state
from tests.rigs.llm_groups import GROUPS
from tests.rigs.program import assert_exact_resume


@pytest.mark.parametrize("name", GROUPS)
def test_a_group_of_recipes(llm, name):
    group = GROUPS[name]
    flags = f"{group.model} {group.layout}"
    base = llm.trained(flags, group.ranks)
    assert_exact_resume(llm.run(f"{flags} --load {base.halfway}", group.ranks), base.run)
    moved = llm.run(f"{group.model} {group.other_layout} --load {base.halfway}", group.other_ranks, hook=note_state)
    assert_holds_the_state_of(moved, base.halfway)
    assert moved.steps == [3, 4]
    assert moved.losses[3] == pytest.approx(base.run.losses[3], abs=group.loss_tolerance)
