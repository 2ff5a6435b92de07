"""Plain torch.distributed.checkpoint, with torch's own save and load on the other side."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import layerzero_ckpt
from layerzero_ckpt.formats.dcp import file_writer
from layerzero_ckpt.serialization.builders import OpaqueObject
from tests.formats.support import assert_same, convert, flip, full, load, refused, sample, truth
from tests.rigs.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def sharded(tensors):
    """An FSDP2 model with parameters of these names and shapes, and its optimizer."""
    model = torch.nn.Module()
    for name, tensor in tensors.items():
        *path, leaf = name.split(".")
        module = model
        for step in path:
            if not hasattr(module, step):
                module.add_module(step, torch.nn.Module())
            module = getattr(module, step)
        module.register_parameter(leaf, torch.nn.Parameter(torch.zeros_like(tensor)))
    fully_shard(model, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    return model, torch.optim.AdamW(model.parameters())


def gathered(model, optimizer):
    named = dict(model.named_parameters())
    parts = {
        key: {n: optimizer.state[p][key].full_tensor() for n, p in named.items()} for key in ("exp_avg", "exp_avg_sq")
    }
    steps = {float(optimizer.state[parameter]["step"]) for parameter in named.values()}
    return {"model": {name: p.detach().full_tensor() for name, p in named.items()}, **parts}, steps


def load_into_fsdp2(folder, tensors, options):
    model, optimizer = sharded(tensors)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=options)))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"], options=options
    )
    return gathered(model, optimizer)


@pytest.mark.slow
def test_dcp_load_fills_an_fsdp2_model_and_its_optimizer_from_a_mindspeed_run(tmp_path, monkeypatch):
    monkeypatch.setattr(file_writer, "_CHUNK_BYTES", 1000)
    monkeypatch.setattr(file_writer, "_FILE_BYTES", 50_000)
    convert(sample("e"), tmp_path, "--to dcp")
    options = StateDictOptions(flatten_optimizer_state_dict=True)  # the run had two groups, and this job has one
    parts, steps = run_ranks(3, lambda: load_into_fsdp2(tmp_path, truth("e"), options))[0]
    assert steps == {3}
    for part, tensors in parts.items():
        assert_same(tensors, truth("e", part))


@pytest.mark.slow
@pytest.mark.parametrize("flat", [False, True])
def test_an_fsdp2_save_is_read_by_name_and_written_back(flat, tmp_path):
    shapes = {
        "model.embed.weight": torch.ones(7, 3),
        "model.norm.bias": torch.ones(1),
        "head.weight": torch.ones(2, 2, 3),
    }
    options = StateDictOptions(flatten_optimizer_state_dict=flat)

    def train():
        model, optimizer = sharded(shapes)
        torch.manual_seed(torch.distributed.get_rank())
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
            parameter.grad.to_local().normal_()
        optimizer.step()
        weights, moments = get_state_dict(model, optimizer, options=options)
        state = {**weights, "optimizer": moments} if flat else {"app": {"model": weights, "optim": moments}}
        dcp.save({**state, "progress": {"epoch": 4, "losses": [1.5]}}, checkpoint_id=tmp_path / "run")
        return gathered(model, optimizer)

    parts, steps = run_ranks(2, train)[0]
    for part, tensors in parts.items():
        assert_same(full(tmp_path / "run", tmp_path, f"--part {part}"), tensors)
    with layerzero_ckpt.open(tmp_path / "run") as checkpoint:
        assert checkpoint.state == {"progress": {"epoch": 4, "losses": [1.5]}}
    convert(tmp_path / "run", tmp_path / "ours", "--to layerzero")
    convert(tmp_path / "ours", tmp_path / "back", "--to dcp")
    loaded, loaded_steps = run_ranks(2, lambda: load_into_fsdp2(tmp_path / "back", shapes, options))[0]
    assert loaded_steps == steps == {1}
    for part, tensors in parts.items():
        assert_same(loaded[part], tensors)


def test_ema_is_stored_beside_the_model_or_in_its_place(tmp_path):
    averaged = {**truth("g"), **truth("g", "ema")}
    convert(sample("g"), tmp_path / "all", "--to dcp")
    dcp_to_torch_save(tmp_path / "all", tmp_path / "all.pt")
    assert_same(load(tmp_path / "all.pt")["ema"], averaged)
    convert(tmp_path / "all", tmp_path / "ema", "--to dcp --part ema")
    dcp_to_torch_save(tmp_path / "ema", tmp_path / "ema.pt")
    assert load(tmp_path / "ema.pt").keys() == {"model", "iteration"}
    assert_same(load(tmp_path / "ema.pt")["model"], averaged)


def test_scalars_empty_tensors_and_other_memory_orders_are_read(tmp_path):
    tensors = {"conv": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), "count": torch.tensor(7)}
    tensors |= {"nothing": torch.ones(0, 2), "transposed": torch.randn(3, 4).t()}
    dcp.save(tensors, checkpoint_id=tmp_path / "run")
    assert_same(full(tmp_path / "run", tmp_path), tensors)


def test_optimizer_state_by_position_is_refused_with_the_remedy(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    dcp.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint_id=tmp_path / "run")
    assert_same(full(tmp_path / "run", tmp_path), model.state_dict())
    assert "get_state_dict" in refused(tmp_path / "run", tmp_path / "out.pt", "--part exp_avg")


def test_damage_is_reported_with_file_and_tensor(tmp_path):
    tensors = {"first": torch.randn(8), "second": torch.randn(8)}
    dcp.save({"model": tensors}, checkpoint_id=tmp_path / "run")
    (file,) = (tmp_path / "run").glob("*.distcp")
    for tensor in tensors.values():
        flip(file, tensor.numpy().tobytes())
    with layerzero_ckpt.open(tmp_path / "run") as checkpoint:
        assert list(checkpoint.problems()) == [f"{file}: checksum mismatch in model.{name}." for name in tensors]
    assert f"{file}: checksum mismatch in first" in refused(tmp_path / "run", tmp_path / "out.pt")
    file.write_bytes(file.read_bytes()[:-1])
    assert f"{file}: the file is cut short" in refused(tmp_path / "run", tmp_path / "out.pt")
    (tmp_path / "run/.metadata").write_bytes(b"\x80\x04K\x01.")
    assert ".metadata: the metadata is damaged" in refused(tmp_path / "run", tmp_path / "out.pt")


def test_opening_compares_no_chunks_key_with_every_other(tmp_path, monkeypatch):
    dcp.save({"model": {f"w{number}": torch.zeros(1) for number in range(200)}}, checkpoint_id=tmp_path, no_dist=True)
    comparisons = []
    is_equal = OpaqueObject.__eq__
    monkeypatch.setattr(OpaqueObject, "__eq__", lambda *pair: comparisons.append(pair) or is_equal(*pair))
    assert len(layerzero_ckpt.open(tmp_path).names()) == 200
    assert len(comparisons) <= 200
