"""Set-up warns of just those jobs whose checkpoints `--to hf` then refuses."""

import pytest

from tests.formats.support import convert, refused
from tests.megatron.support import MOE, PP2, TP2

POST_NORM = "--apply-residual-connection-post-layernorm"


def warnings_of(megatron, flags, root):
    run = megatron.run(f"{flags} --save {root} --save-interval 6", 2)
    before_first_step = run.log.partition("consumed samples:")[0]
    return [line for line in before_first_step.splitlines() if "--to hf" in line]


@pytest.mark.parametrize("layout", [TP2, PP2])
def test_a_job_that_exports_is_told_nothing(megatron, layout, tmp_path):
    assert warnings_of(megatron, layout, tmp_path / "run") == []
    convert(tmp_path / "run", tmp_path / "hf", "--to hf")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (MOE, "MixtralForCausalLM cannot express"),
        (POST_NORM, "apply_residual_connection_post_layernorm=True"),
    ],
)
def test_a_job_that_will_not_export_is_told_why_in_one_line(megatron, flags, reason, tmp_path):
    (warning,) = warnings_of(megatron, flags, tmp_path / "run")
    assert reason in warning
    assert reason in refused(tmp_path / "run", tmp_path / "hf", "--to hf")
