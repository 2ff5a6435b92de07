import itertools
import runpy
import signal
import subprocess
import sys

import pytest
import torch

import layerzero_ckpt
from tests.rigs import manual
from tests.rigs.ranks import run_ranks
from tests.rigs.stamped import iterations


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.8", reason="on a CPU, its FSDP2 sums gradients instead of averaging them")
def test_the_fsdp2_example_goes_on_with_another_number_of_ranks(tmp_path):
    (tmp_path / "examples").symlink_to(manual.ROOT / "examples")

    def losses(words):
        command = [sys.executable, *manual.on_loopback(words)]
        printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200, check=True).stdout
        return [float(line.split()[-1]) for line in printed.splitlines()]

    on_two_ranks, on_three_ranks = manual.commands("docs/pytorch.md")
    unbroken = losses(["torchrun", "--nproc-per-node=1", "examples/fsdp2.py", "unbroken", "40"])
    assert losses(on_two_ranks) + losses(on_three_ranks) == pytest.approx(unbroken, rel=1e-3)
    assert len(unbroken) == 4 and iterations(tmp_path / "ckpt") == [30, 40]


@pytest.mark.slow
def test_the_example_saves_once_and_exits_when_one_rank_is_preempted(tmp_path):
    def run():
        real = torch.optim.AdamW.step
        steps = itertools.count(1)

        def step(self):
            if next(steps) == 13 and torch.distributed.get_rank():
                signal.raise_signal(signal.SIGTERM)
            return real(self)

        torch.optim.AdamW.step = step
        torch.distributed.init_process_group = lambda backend: None
        sys.argv = ["fsdp2.py", str(tmp_path), "40"]
        runpy.run_path(str(manual.ROOT / "examples/fsdp2.py"))

    run_ranks(2, run)
    assert iterations(tmp_path) == [10, 13]
    assert layerzero_ckpt.open(tmp_path).read("0.bias", "exp_avg").any()
