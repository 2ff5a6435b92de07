"""What a release stored opens in every later one. Never write the files under tests/data/format_* again."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import layerzero_ckpt
from layerzero_ckpt import Checkpointer, CheckpointError, KeepLast, PerRank
from layerzero_ckpt.formats.native.manifest import Manifest
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.models.wrapper_names import bare_name
from layerzero_ckpt.tensors import reader
from tests.rigs.optimizers import Lookahead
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
    stored = layerzero_ckpt.open(DATA / "format_1/blocks").lazy_tensor("ramp")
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


def version_2_job(seed):
    """With all that version 2 adds: an optimizer wrapper's state, a transposed moment, and a frozen tensor."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    model[0].requires_grad_(False)
    model.register_buffer("table", torch.arange(4.0) + seed, persistent=False)
    return nn.parallel.DistributedDataParallel(model), Lookahead(model[1].parameters())


def test_version_2_resumes_each_ranks_own_state_on_its_base():
    folder = DATA / "format_2"

    def run():
        (model, wrapper), truth = version_2_job(1), torch.load(folder / f"rank{dist.get_rank()}.pt")
        with Checkpointer(folder / "pytorch") as saver:
            with pytest.raises(CheckpointError, match=r"Non-persistent buffers .*\n  table"):
                saver.load(model, wrapper, base=folder / "base.safetensors")
            state = saver.load(model, wrapper, base=folder / "base.safetensors", allow_change="table").state
        assert_same(model.module.state_dict(), truth["model"])
        torch.testing.assert_close(
            wrapper.optimizer.state_dict()["state"], truth["state"], rtol=0, atol=0, check_stride=True
        )
        assert_same((wrapper.count, wrapper.slow, state["sparse"].to_dense()), (3, truth["slow"], torch.eye(2)))

    run_ranks(2, run)
    checkpoint = layerzero_ckpt.open(folder / "pytorch")
    assert checkpoint.caveats.diverged == {"exp_avg": {"1.bias": "differs on ranks 0, 1"}}
    assert list(checkpoint.caveats.left_out) == ["0.weight", "0.bias"]
    assert cli("verify", checkpoint.location)[0] == 0


def test_version_2_has_the_experts_that_mindspeed_llm_packed_at_tp_2():
    """The truth is the live model of a stock job with separate experts, from which that job started."""
    with layerzero_ckpt.open(DATA / "format_2/experts") as checkpoint:
        found = {name: checkpoint.read(name).bfloat16() for name in checkpoint.names()}
        assert checkpoint.names("exp_avg") == checkpoint.names()
    assert_same(found, load_file(DATA / "format_2/experts.safetensors"))


def test_version_2_has_the_adapters_of_a_lora_run_and_knows_its_base(tmp_path):
    source, output = DATA / "format_2/adapters", tmp_path / "whole.safetensors"
    assert cli("convert", source, output, "--base", DATA / "programs/llm_tp2", "--dtype", "bf16")[0] == 0
    expected = load_file(DATA / "programs/llm.safetensors") | load_file(DATA / "format_2/adapters.safetensors")
    found = {bare_name(name): tensor for name, tensor in load_file(output).items()}
    assert_same(found, {bare_name(name): tensor.bfloat16() for name, tensor in expected.items()})


def test_copies_that_differ_are_found_in_a_manifest_of_version_1(tmp_path):
    folder = shutil.copytree(DATA / "format_2/pytorch/iter_0000003", tmp_path / "iter_0000003")
    manifest = dataclasses.replace(Manifest.read(locate(folder)), version=1, caveats={})
    (folder / "manifest.json").write_bytes(manifest.dumps())
    status, _, error = cli("convert", folder, tmp_path / "out.pt", "--part", "exp_avg")
    assert status and "1.bias (exp_avg) differs on ranks 0, 1" in error


def test_a_local_save_of_version_2_resumes_and_its_run_goes_on(tmp_path):
    folder = shutil.copytree(DATA / "format_2/local_tier", tmp_path / "copy")
    for iteration in (2, 3):
        model = torch.nn.Linear(2, 2, bias=False)
        with Checkpointer(folder / "root", keep=KeepLast(1), local=folder / "node", replicas=0) as saver:
            assert saver.load(model).iteration == iteration and (model.weight == iteration).all()
            model.weight.data += 1
            saver.save(iteration + 1, model, tier="local" if iteration == 2 else "durable")
    assert [path.name for path in folder.glob("root/iter_*")] == ["iter_0000004"]
