"""Each group of MindSpeed-LLM's recipes trains, resumes bit for bit, and resumes on another layout."""

import pytest

from tests.rigs.exhaustive import cases
from tests.rigs.llm_groups import GROUPS
from tests.rigs.program_state import assert_same_logits, assert_same_state
from tests.rigs.runs import assert_exact_resume

# Each of these cuts its tensors as one of the other groups does, or has tests of its own.
FURTHER = (
    "gemma2", "plm", "qwen3-moe", "qwen3-moe-lora", "ling", "minimax", "deepseek3-lora", "longcat", "gated-deltanet",
    "deepseek3", "glm45", "phi35",
)  # fmt: skip


@pytest.mark.parametrize("name", cases(GROUPS, exhaustive=FURTHER))
def test_a_group_of_recipes(llm, name):
    group = GROUPS[name]
    flags = f"{group.model} {group.layout}"
    base = llm.trained(flags, group.ranks)
    assert_exact_resume(llm.run(f"{flags} --load {base.halfway}", group.ranks), base.run)
    moved = llm.run(f"{group.model} {group.other_layout} --load {base.halfway}", group.other_ranks)
    assert_same_state(moved, base.run)
    assert moved.steps == [3, 4]
    assert_same_logits(moved, base.run)
    if group.repeats_every_token:
        assert moved.losses[3] == pytest.approx(base.run.losses[3], abs=0.01)
