"""What a release stored opens in every later one. Never write the files under tests/data/format_* again."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import layerzero_ckpt
from layerzero_ckpt import Checkpointer, PerRank
from layerzero_ckpt.storage import reader
from tests.rigs.plain import assert_same, cli, job, whole
from tests.rigs.ranks import run_ranks

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize(
    ("name", "truth"),
    [("pytorch", "format_1/pytorch.safetensors"), ("megatron", "mindspeed/g_ema/expected.safetensors")],
)
def test_version_1_reads_whole(name, truth):
    checkpoint = layerzero_ckpt.open(DATA / "format_1" / name)
    found = {
        f"{part}.{name}": checkpoint.read(name, part) for part in checkpoint.parts for name in checkpoint.names(part)
    }
    assert_same(found, {key: value for key, value in load_file(DATA / truth).items() if not key.startswith("probe")})
    assert cli("verify", checkpoint.location)[0] == 0


def test_version_1_block_checksums_serve_a_partial_read():
    stored = layerzero_ckpt.open(DATA / "format_1/blocks").stored("ramp")
    assert_same(reader.read("ramp", stored.narrow(0, 20_000, 100)), torch.arange(20_000.0, 20_100.0))


def test_version_1_resumes():
    def run():
        (model, optimizer), noise = job("fsdp2", seed=1), torch.Generator()
        with Checkpointer(DATA / "format_1/pytorch") as saver:
            state = saver.load(model, optimizer, state={"noise": PerRank(noise)}).state
        assert (state["epoch"], state["weights"].tolist(), state["seen"]) == (2, [0, 1, 2], 10 + dist.get_rank())
        assert noise.initial_seed() == dist.get_rank() and optimizer.state[model.gain]["step"] == 3
        return {f"{part}.{name}": t for part, each in whole(model, optimizer).items() for name, t in each.items()}

    assert_same(run_ranks(2, run)[0], load_file(DATA / "format_1/pytorch.safetensors"))
