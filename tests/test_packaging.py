"""Installed away from the checkout, from a wheel, an sdist and a git URL."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

ROOT = Path(__file__).parents[1]
SAMPLE = ROOT / "tests/data/mindspeed/a_dp2"
pytestmark = pytest.mark.slow


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=250, **options).stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    pytest.importorskip("build")
    clone = tmp_path_factory.mktemp("clone")
    for name in ("layerzero_ckpt", "optim_state", "patches"):
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        run("git", *command.split(), cwd=clone)
    run(sys.executable, "-m", "build", cwd=clone)
    return {
        "wheel": next(clone.glob("dist/*.whl")),
        "sdist": next(clone.glob("dist/*.gz")),
        "git": f"git+{clone.as_uri()}",
    }


@pytest.mark.parametrize("kind", ["wheel", pytest.param("sdist", marks=pytest.mark.exhaustive), "git"])
def test_the_patches_and_the_conversion_work(kind, sources, tmp_path):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", sources[kind])
    away = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(tmp_path / "site")}}
    script = (
        "import patches, layerzero_ckpt, optim_state as o; print(*(m.__file__ for m in (patches, layerzero_ckpt, o)))"
    )
    assert [Path(file).parents[1] for file in run(sys.executable, "-c", script, **away).split()] == [
        tmp_path / "site"
    ] * 3
    assert (tmp_path / "site/layerzero_ckpt/models/megatron/harmless_arguments.txt").is_file()
    run(tmp_path / "site/bin/layerzero-ckpt", "convert", SAMPLE, "out.safetensors", **away)
    name = "decoder.final_layernorm.weight"
    assert load_file(tmp_path / "out.safetensors")[name].equal(
        load_file(SAMPLE / "expected.safetensors")[f"model.{name}"]
    )


def test_a_plain_job_loads_no_model_family_and_nothing_of_megatrons(tmp_path):
    script = f"""
import sys, torch
from layerzero_ckpt import Checkpointer
with Checkpointer({str(tmp_path)!r}) as checkpointer:
    checkpointer.save(1, torch.nn.Linear(2, 2))
    checkpointer.load(torch.nn.Linear(2, 2))
print(*(name for name in sys.modules if name.startswith("layerzero_ckpt.")))
"""
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "layerzero_ckpt.engine.save.commit" in modules
    assert not [name for name in modules if {"families", "mapping", "megatron", "mindspeed"} & set(name.split("."))]
