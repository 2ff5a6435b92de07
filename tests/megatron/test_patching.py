"""Switching the adapter on."""

import importlib
import os
import subprocess
import sys
import weakref

import pytest

from tests.rigs.megatron import BOOT_WHEEL, wheel_server
from tests.rigs.runs import assert_exact_resume
from tests.rigs.server import ROOT


def python(*words, cwd=None):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [sys.executable, *words], cwd=cwd, env=environment, capture_output=True, text=True, timeout=120
    )


def test_importing_patches_does_not_import_megatron():
    done = python(
        "-c", "import patches, sys; print([m for m in sys.modules if m.startswith(('megatron', 'mindspeed'))])"
    )
    assert (done.returncode, done.stdout) == (0, "[]\n"), done.stderr


def test_python_m_patches_runs_a_script_as_python_would(tmp_path):
    (tmp_path / "neighbour.py").write_text("STATUS = 7")
    (tmp_path / "script.py").write_text("import sys, neighbour; print(__name__, sys.argv); sys.exit(neighbour.STATUS)")
    words = (f"{tmp_path.name}/script.py", "--save", "a b", "-h")
    plain, patched = python(*words, cwd=tmp_path.parent), python("-m", "patches", *words, cwd=tmp_path.parent)
    assert (patched.returncode, patched.stdout) == (7, plain.stdout), patched.stderr


TRAINING = """
import sys, torch
optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
for step in range(2):
    optimizer.step()
    print("step", step, file=sys.stderr)
"""


@pytest.mark.parametrize(("script", "after"), [(TRAINING, ["step 0", "step 1"]), ("print('no training')", [])])
def test_a_job_that_never_calls_megatron_is_told_so_once_and_early(script, after, tmp_path):
    (tmp_path / "script.py").write_text(script)
    done = python("-m", "patches", tmp_path / "script.py")
    lines = [line for line in done.stderr.splitlines() if line.startswith(("[layerzero-ckpt]", "step"))]
    assert done.returncode == 0
    assert "WARNING: The patches ha" in lines[0] and "no part in this job" in lines[0]
    assert lines[1:] == after


def start_loaders_after_a_resume():
    from torch.utils.data import DataLoader

    from layerzero_ckpt.megatron.setup import _keep_rng_as_loaders_start

    class OldJob:
        def rng_if_just_resumed(self):
            return None

    original = DataLoader.__iter__
    job = OldJob()
    _keep_rng_as_loaders_start(job)
    job = weakref.ref(job)
    batches = len(list(DataLoader([1, 2])))
    return job() is None, DataLoader.__iter__ is original, batches


def test_the_patch_of_data_loaders_keeps_no_job_alive_and_is_undone(megatron):
    assert megatron.call(1, start_loaders_after_a_resume)[0] == [(True, True, 2)]


@pytest.mark.parametrize("words", [(), ("missing.py",)])
def test_python_m_patches_without_a_script_says_so(words):
    done = python("-m", "patches", *words)
    assert done.returncode == 2
    assert "script" in done.stderr.lower() and "Traceback" not in done.stderr


def test_patches_before_megatron(unbroken, tmp_path):
    server = wheel_server(boot=("patches", BOOT_WHEEL))
    try:
        flags = f"--load {unbroken().halfway} --save {tmp_path} --save-interval 3 --layerzero-keep-last 1"
        assert_exact_resume(server.run(flags, patches=False), unbroken().run)
    finally:
        server.close()
    assert (tmp_path / "iter_0000006/model_1.pt").exists()


def patch_again(job):
    from layerzero_ckpt.megatron import install

    importlib.reload(sys.modules["patches"])
    install()


def test_patching_three_times_is_patching_once(megatron, unbroken, tmp_path):
    run = megatron.run(f"--load {unbroken().halfway} --save {tmp_path} --save-interval 3", hook=patch_again)
    assert_exact_resume(run, unbroken().run)
    assert [run.log.count(word) for word in ("Patched", "Loaded", "Saved", "no part")] == [1, 1, 1, 0]


def bindings_left_unpatched():
    from megatron.training import checkpointing

    script = sys.modules["__main__"]
    script.save, script.load_checkpoint = originals = checkpointing.save_checkpoint, checkpointing.load_checkpoint

    def bindings():
        modules = {name: m for name, m in sys.modules.items() if not name.startswith("layerzero_ckpt")}
        values = ((f"{name}.{key}", v) for name, m in modules.items() for key, v in getattr(m, "__dict__", {}).items())
        return sorted(name for name, value in values if any(value is original for original in originals))

    before = bindings()
    importlib.import_module("patches")
    return before, bindings()


def test_every_binding_is_replaced_even_under_another_name(megatron):
    ((before, after),), _ = megatron.call(1, bindings_left_unpatched)
    assert {"megatron.training.training.save_checkpoint", "__main__.save"} <= set(before)
    assert after == []
