"""One rank's share is never taken for a model, and a sound file of another format is not called corrupt."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from typer.testing import CliRunner

from layerzero_ckpt.cli import build
from tests.formats.support import assert_same, convert, full, refused, sample
from tests.rigs.ranks import run_ranks


def assert_named(source, words, tmp_path, status=1):
    verified = CliRunner().invoke(build(), ["verify", str(source)], catch_exceptions=False)
    assert verified.exit_code == status
    for message in (refused(source, tmp_path / "out.safetensors", status=status), verified.output):
        assert words in message
        assert "Corrupt" not in message
        assert "Restore" not in message


def layers():
    torch.manual_seed(1)
    return torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Linear(8, 4))


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    """What three ranks save of one model: through torch's writer of safetensors, and each by torch.save."""
    if not hasattr(dcp, "HuggingFaceStorageWriter"):
        pytest.skip("this torch lacks the writer")
    root = tmp_path_factory.mktemp("ranks")
    (root / "actor").mkdir()

    def job():
        from torch.distributed.fsdp import fully_shard

        state = fully_shard(layers(), mesh=dist.init_device_mesh("cpu", (3,))).state_dict()
        dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(root / "shards"), save_distributed=True))
        torch.save(state, root / f"actor/model_world_size_3_rank_{dist.get_rank()}.pt")
        torch.save({**state, "whole": torch.ones(2)}, root / f"rank{dist.get_rank()}.pt")

    run_ranks(3, job)
    return root


def test_torchs_safetensors_shards_are_joined(by_rank, tmp_path):
    first, second, _ = sorted(by_rank.glob("shards/**/*.safetensors"))
    assert_same(full(first.parent, tmp_path), layers().state_dict())
    for file in (first, second):
        assert_named(file, "one rank's share", tmp_path, status=2)
    second.rename(tmp_path / second.name)
    assert "a file is missing" in refused(first.parent, tmp_path / "out.pt")
    assert_named(tmp_path / second.name, "one rank's share", tmp_path, status=2)


def test_lost_last_shards_show_against_the_config_beside_them(tmp_path):
    if not hasattr(dcp, "HuggingFaceStorageWriter"):
        pytest.skip("this torch lacks the writer")
    transformers = pytest.importorskip("transformers")
    sizes = {
        "vocab_size": 8,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.LlamaConfig(**sizes, architectures=["LlamaForCausalLM"])

    def job():
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(transformers.LlamaForCausalLM(config), mesh=dist.init_device_mesh("cpu", (2,)))
        writer = dcp.HuggingFaceStorageWriter(str(tmp_path / "shards"), save_distributed=True)
        dcp.save(model.state_dict(), storage_writer=writer)

    run_ranks(2, job)
    _, last = sorted(tmp_path.glob("shards/**/*.safetensors"))
    config.save_pretrained(last.parent)
    convert(last.parent, tmp_path / "whole.pt")
    last.unlink()
    assert "last ranks' files are missing" in refused(last.parent, tmp_path / "out.pt")


def test_a_ranks_dtensors_are_named(by_rank, tmp_path):
    assert_named(by_rank / "rank0.pt", "one rank's share of 0.weight", tmp_path)
    assert_named(by_rank / "actor/model_world_size_3_rank_0.pt", "Pass its folder", tmp_path, status=2)


def test_zero_3_placeholders_are_named(tmp_path):
    placeholders = {name: torch.empty(0) for name in layers().state_dict()}
    torch.save(placeholders, tmp_path / "pytorch_model.bin")
    assert_named(tmp_path / "pytorch_model.bin", "DeepSpeed's files of all ranks", tmp_path)


@pytest.mark.parametrize("name", ["mp_rank_{:02d}_model_states.pt", "consolidated.{:02d}.pth"])
def test_a_first_rank_is_the_model_only_if_it_is_alone(name, tmp_path):
    torch.save(layers().state_dict(), tmp_path / name.format(0))
    assert_same(full(tmp_path / name.format(0), tmp_path), layers().state_dict())
    torch.save(layers().state_dict(), tmp_path / name.format(1))
    assert_named(tmp_path / name.format(0), "one rank's share", tmp_path)


def test_a_megatron_rank_without_arguments_is_named(tmp_path):
    full(sample("e"), tmp_path)
    convert(tmp_path / "full.safetensors", tmp_path / "megatron", "--to megatron --pp 2")
    assert_named(tmp_path / "megatron/release/mp_rank_00_000/model_optim_rng.pt", "Pass its folder", tmp_path, status=2)


def test_other_formats_are_named(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF\3\0\0\0" + bytes(64))
    assert_named(tmp_path / "model.gguf", "GGUF format", tmp_path)
    torch.save(torch.optim.SGD(layers().parameters()).state_dict(), tmp_path / "optimizer.pt")
    assert_named(tmp_path / "optimizer.pt", "holds no state dict", tmp_path)
