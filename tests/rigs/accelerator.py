"""Servers whose ranks have a real GPU or NPU. Ranks share a device where there are too few."""

import functools
import importlib
import importlib.util
import os
import subprocess
import sys

import pytest
import torch
import wrapt

from tests.rigs.megatron import TinyGpt, wheel_server


def _environment():
    hidden = os.environ["HIDDEN_GPUS"]
    return {
        "CUDA_VISIBLE_DEVICES": None if hidden == "all" else hidden,
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # the usual check starts the driver
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # for repeatable results
    }


@functools.cache
def real_kind():
    if torch.version.cuda is None and not importlib.util.find_spec("torch_npu"):
        return None
    ask = "import torch; print(torch.accelerator.is_available() and torch.accelerator.current_accelerator().type)"
    environment = {key: value for key, value in {**os.environ, **_environment()}.items() if value is not None}
    done = subprocess.run([sys.executable, "-c", ask], env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return next((kind for kind in ("cuda", "npu") if kind in done.stdout.split()), None)


class Accelerator(TinyGpt):
    has_driver = True

    def __init__(self, version="0.0", boot=("tests.rigs.plain",), path=()):
        if real_kind() is None:
            pytest.skip("needs a GPU or an NPU")
        self.device = real_kind()
        super().__init__(version, boot, path, environment=_environment())

    def run(self, flags="", world=2, **options):
        return super().run(f"--distributed-backend nccl --deterministic-mode {flags}", world, **options)


def megatron_server():
    if real_kind() != "cuda":
        pytest.skip("needs a GPU")
    return wheel_server(boot=(f"{__name__}:boot_megatron",), make=Accelerator)


def boot_megatron():
    """Each rank imports Megatron itself, since that may start the driver."""
    stand_in = importlib.import_module("cpu_stand_in")
    stand_in.missing_modules()

    @wrapt.when_imported("megatron.core.datasets.utils")
    def without_make(module):
        module.compile_helpers = stand_in.nothing
