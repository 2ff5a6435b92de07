"""Only the run's own resume touches its iteration, counters, RNG streams and retention."""

import functools
import shutil

import pytest
import torch

from tests.megatron.support import iterations
from tests.rigs.megatron import wheel_server
from tests.rigs.runs import assert_exact_resume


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
def test_a_reference_model_leaves_a_resume_exact(server, tmp_path, patches):
    base = server.trained()
    flags = f"--ckpt-format torch --seed 5 --save {tmp_path} --save-interval 5 --exit-interval 5"
    other = server.run(flags, patches=patches)
    hook = functools.partial(load_a_reference, root=tmp_path)
    resumed = server.run(f"--ckpt-format torch --load {base.root} --ckpt-step 3", hook=hook)
    assert_exact_resume(resumed, base.run)
    torch.testing.assert_close(resumed.ranks[0].notes["reference"], other.state(5)["model"], rtol=0, atol=0)


def test_a_reference_from_the_runs_own_folder_does_not_rewind_retention(server, tmp_path):
    flags = f"--load {tmp_path} --save {tmp_path} --save-interval 1"
    server.run(f"{flags} --exit-interval 5", 1)
    hook = functools.partial(load_a_reference, root=tmp_path / "iter_0000001")
    assert server.run(f"{flags} --layerzero-keep-last 3", 1, hook=hook).steps == [6]
    assert iterations(tmp_path) == [1, 4, 5, 6]  # a restart needs the reference again


def load_a_reference_from_load(job):
    def load():
        from megatron.training import training

        model = training.get_model(job.build_model, wrap_with_ddp=False)
        training.load_checkpoint(model, None, None)
        job.record.notes["reference"] = {name: value.detach().clone() for name, value in model[0].named_parameters()}

    job.after_setup = load


@pytest.mark.parametrize("restart", ["--layerzero-requeue --finetune --load {base}", "--load {root}"])
def test_a_reference_stays_what_it_was_at_the_first_start(server, restart, tmp_path):
    trained = server.trained()
    base, root = shutil.copytree(trained.halfway, tmp_path / "base"), tmp_path / "root"
    flags = f"--save {root} --save-interval 2"
    server.run(f"{flags} --finetune --load {base} --exit-interval 2", 1, hook=load_a_reference_from_load)
    shutil.copytree(trained.root, base, dirs_exist_ok=True)  # that run has gone on meanwhile
    flags = f"{flags} {restart.format(base=base, root=root)} --exit-interval 4"
    run = server.run(flags, 1, hook=load_a_reference_from_load)
    assert run.steps == [3, 4]
    torch.testing.assert_close(run.ranks[0].notes["reference"], trained.run.state(3)["model"], rtol=0, atol=0)
    shutil.rmtree(base / "iter_0000003")
    assert "iter_0000003, which is gone" in server.refusal(flags, 1, hook=load_a_reference_from_load)


def test_a_reference_that_would_follow_a_run_of_the_stock_program_is_refused(server, tmp_path):
    flags = f"--ckpt-format torch --load {tmp_path} --save {tmp_path} --save-interval 2"
    server.run(f"{flags} --exit-interval 2", 1, patches=False)
    assert "would get the trained weights" in server.refusal(flags, 1, hook=load_a_reference_from_load)


def test_a_reference_from_an_empty_folder_is_an_error(server, tmp_path):
    message = server.refusal("", 1, hook=functools.partial(load_a_reference, root=tmp_path))
    assert f"{tmp_path} holds no checkpoint" in message


def test_a_reference_with_other_settings_is_refused(megatron, unbroken):
    hook = functools.partial(load_a_reference, root=unbroken("", 2).root)
    assert "--norm-epsilon" in megatron.refusal("--norm-epsilon 1e-2", 1, hook=hook)
