"""Only the run's own resume touches its iteration, counters, RNG streams and retention."""

import functools
import shutil

import pytest
import torch

from tests.megatron.support import assert_exact_resume, iterations, refusal
from tests.rigs.megatron import wheel_server


@pytest.fixture(scope="module", params=["default", "0.18.2"])
def server(request, megatron):
    """Up to 0.19, Megatron takes every load for a resume."""
    if request.param == "default":
        yield megatron
    else:
        older = wheel_server(request.param)
        yield older
        older.close()


def load_a_reference(job, root):
    """As the DPO trainers do, after set-up."""

    def load():
        from megatron.training import get_args, global_vars, training

        model = training.get_model(job.build_model, wrap_with_ddp=False)
        get_args().load = str(root)
        if hasattr(global_vars, "get_run_config"):
            global_vars.get_run_config().checkpoint.load = str(root)
        training.load_checkpoint(model, None, None)
        job.record.notes["reference"] = {name: value.detach().clone() for name, value in model[0].named_parameters()}

    job.after_setup = load


@pytest.mark.parametrize("patches", [True, False], ids=["ours", "stock"])
def test_a_reference_model_leaves_a_resume_exact(server, unbroken_on, tmp_path, patches):
    base = unbroken_on(server, "", 2)
    flags = f"--ckpt-format torch --seed 5 --save {tmp_path} --save-interval 5 --exit-interval 5"
    other = server.pretrain(flags, patches=patches)
    hook = functools.partial(load_a_reference, root=tmp_path)
    resumed = server.pretrain(f"--ckpt-format torch --load {base.root} --ckpt-step 3", hook=hook)
    assert_exact_resume(resumed, base.run)
    torch.testing.assert_close(resumed.ranks[0].notes["reference"], other.state(5)["model"], rtol=0, atol=0)


def test_a_reference_from_the_runs_own_folder_does_not_rewind_retention(server, tmp_path):
    flags = f"--load {tmp_path} --save {tmp_path} --save-interval 1"
    server.pretrain(f"{flags} --exit-interval 5", 1)
    hook = functools.partial(load_a_reference, root=tmp_path / "iter_0000001")
    assert server.pretrain(f"{flags} --layerzero-keep-last 3", 1, hook=hook).steps == [6]
    assert iterations(tmp_path) == [4, 5, 6]


def test_a_reference_that_follows_the_run_is_pointed_out(server, unbroken_on, tmp_path):
    root = shutil.copytree(unbroken_on(server, "", 2).halfway, tmp_path / "root")
    run = server.pretrain(f"--load {root} --exit-interval 4", hook=functools.partial(load_a_reference, root=root))
    assert "which the run resumed from" in run.log


def test_a_reference_from_an_empty_folder_is_an_error(server, tmp_path):
    message = refusal(server, "", 1, hook=functools.partial(load_a_reference, root=tmp_path))
    assert f"{tmp_path} holds no checkpoint" in message
