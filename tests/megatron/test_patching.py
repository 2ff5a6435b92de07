"""Switching the adapter on."""

import importlib
import os
import subprocess
import sys

import pytest

from tests.megatron.support import assert_exact_resume
from tests.rigs.megatron import BOOT_WHEEL, ROOT, wheel_server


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


@pytest.mark.parametrize("words", [(), ("missing.py",)])
def test_python_m_patches_without_a_script_says_so(words):
    done = python("-m", "patches", *words)
    assert done.returncode == 2
    assert "script" in done.stderr.lower() and "Traceback" not in done.stderr


def test_patches_before_megatron(unbroken, tmp_path):
    server = wheel_server(boot=("patches", BOOT_WHEEL))
    try:
        flags = f"--load {unbroken().halfway} --save {tmp_path} --save-interval 3 --layerzero-keep-last 1"
        assert_exact_resume(server.pretrain(flags, patches=False), unbroken().run)
    finally:
        server.close()
    assert (tmp_path / "iter_0000006/model_1.pt").exists()


def patch_again(job):
    from layerzero_ckpt.megatron import install

    importlib.reload(sys.modules["patches"])
    install()


def test_patching_three_times_is_patching_once(megatron, unbroken, tmp_path):
    run = megatron.pretrain(f"--load {unbroken().halfway} --save {tmp_path} --save-interval 3", hook=patch_again)
    assert_exact_resume(run, unbroken().run)
    assert [run.log.count(word) for word in ("Patched", "Loaded", "Saved")] == [1, 1, 1]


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
