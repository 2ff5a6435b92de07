import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.rigs.stamped import iterations


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.8", reason="on a CPU, its FSDP2 sums gradients instead of averaging them")
def test_the_fsdp2_example_goes_on_with_another_number_of_ranks(tmp_path):
    def losses(ranks, root, steps):
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        launcher += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
        command = [*launcher, Path(__file__).parents[1] / "examples/fsdp2.py", tmp_path / root, str(steps)]
        printed = subprocess.run(command, capture_output=True, text=True, timeout=200, check=True).stdout
        return [float(line.split()[-1]) for line in printed.splitlines()]

    unbroken = losses(1, "unbroken", 40)
    assert losses(2, "run", 20) + losses(3, "run", 40) == pytest.approx(unbroken, rel=1e-3)
    assert len(unbroken) == 4 and iterations(tmp_path / "run") == [30, 40]
