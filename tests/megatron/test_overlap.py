"""--layerzero-overlap-copy, with a copy that is slower than a step."""

import pytest

from tests.megatron.support import DISTOPT, TP2, TRACKER, assert_exact_resume
from tests.rigs import slow_copy

OVERLAP = "--async-save --layerzero-overlap-copy"


@pytest.mark.parametrize(
    "flags", [f"{TP2} --bf16", f"{DISTOPT} --overlap-grad-reduce --overlap-param-gather", "--fsdp 1"]
)
def test_a_resume_is_exact(megatron, flags, tmp_path):
    run = megatron.pretrain(f"{flags} {OVERLAP} --save {tmp_path} --save-interval 3", hook=slow_copy.in_megatron)
    assert len(run.ranks[0].notes["late copies"]) == 2
    (tmp_path / TRACKER).write_text("3")
    assert_exact_resume(megatron.pretrain(f"{flags} --load {tmp_path}"), run)
