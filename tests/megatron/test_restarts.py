"""A restart with the flags of the first start."""

import shutil

import pytest

from tests.formats.support import convert
from tests.rigs.job import only_setup

RUN, OPTIMIZER = "THIS RUN STARTS OVER", "THE OPTIMIZER STARTS OVER"
RESTARTS = {
    "--load {save} --finetune": RUN,
    "--load {base} --finetune --no-load-optim": RUN,
    "": RUN,
    "--load {save} --no-load-optim": OPTIMIZER,
    "--load {save} --pretrained-checkpoint {base}": None,
    "--load {save} --finetune --save {save}/next": None,
}


@pytest.mark.parametrize("flags", RESTARTS)
def test_progress_is_not_thrown_away_without_a_warning(megatron, unbroken, flags, tmp_path):
    base = unbroken("", 1).halfway
    save = shutil.copytree(base, tmp_path / "run")
    run = megatron.pretrain(f"--save {save} --save-interval 3 {flags.format(save=save, base=base)}", 1, hook=only_setup)
    for warning in (RUN, OPTIMIZER):
        assert run.log.count(warning) == (1 if warning == RESTARTS[flags] else 0)
    assert (run.start == 0) == (RESTARTS[flags] == RUN or "/next" in flags)


@pytest.mark.parametrize("target", ["hf", "full"])
def test_a_restart_from_an_exported_model_starts_over_too(megatron, unbroken, target, tmp_path):
    save = shutil.copytree(unbroken("", 1).halfway, tmp_path / "run")
    exported = tmp_path / ("model.safetensors" if target == "full" else "model")
    convert(save, exported, f"--to {target}")
    run = megatron.pretrain(f"--save {save} --save-interval 3 --load {exported}", 1, hook=only_setup)
    assert run.start == 0
    assert run.log.count(RUN) == 1
