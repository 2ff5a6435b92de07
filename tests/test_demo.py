import subprocess
import sys

import pytest

from tests.rigs.server import EXAMPLE


@pytest.mark.slow
@pytest.mark.usefixtures("megatron")  # for its skip
def test_the_demo_resumes_exactly_under_torchrun_and_converts():
    done = subprocess.run([sys.executable, EXAMPLE / "demo.py"], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "The losses are equal, bit for bit." in done.stdout
    assert "full.safetensors" in done.stdout.splitlines()[-1]
