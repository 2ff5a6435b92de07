"""Packed experts without a training program: format 1's, the conversions, and tensors that only have such names."""

import itertools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn

import layerzero_ckpt
from layerzero_ckpt.sharding.boxes import Box
from layerzero_ckpt.tensors import lazy, reader
from tests.formats.old_saves import OLD_EXPERTS
from tests.formats.support import assert_same, convert, full, load, refused, sample

EXPERTS = "decoder.layers.0.mlp.experts."


def old_experts():
    return load_file(OLD_EXPERTS / "expected.safetensors")


def packed(layer, experts):
    """As the grouped GEMM keeps them: each weight transposed, one after another."""
    weights = old_experts()
    return torch.cat([weights[f"{EXPERTS}local_experts.{n}.{layer}.weight"].T.flatten() for n in experts])


def experts_of(tensors):
    return {name: tensor.bfloat16() for name, tensor in tensors.items() if name.startswith(EXPERTS)}


def test_version_1_opens_with_a_weight_for_each_expert():
    checkpoint = layerzero_ckpt.open(OLD_EXPERTS)
    assert_same(experts_of({name: checkpoint.read(name) for name in checkpoint.names()}), old_experts())
    assert checkpoint.names("exp_avg") == checkpoint.names()


def test_a_packed_matrix_is_still_read_and_exported_under_its_own_name(tmp_path):
    expected = {
        f"{EXPERTS}weight1": packed("linear_fc1", range(4)).view(8, 48),
        f"{EXPERTS}weight2": packed("linear_fc2", range(4)).view(24, 8),
    }
    checkpoint = layerzero_ckpt.open(OLD_EXPERTS)
    assert_same(experts_of({name: checkpoint.read(name) for name in expected}), expected)
    assert_same(experts_of(full(OLD_EXPERTS, tmp_path)), expected)
    assert_same(experts_of(full(OLD_EXPERTS, tmp_path, "--experts separate")), old_experts())


def test_each_file_of_a_conversion_has_its_ranks_experts(tmp_path):
    convert(OLD_EXPERTS, tmp_path / "out", "--to megatron --dtype bf16 --tp 2 --ep 2 --experts tp-extend-ep")
    for ep_rank, tp_rank in itertools.product(range(2), range(2)):
        stored = load(tmp_path / f"out/iter_0000002/mp_rank_0{tp_rank}_00{ep_rank}/model_optim_rng.pt")["model"]
        assert torch.equal(stored[f"{EXPERTS}weight1"], packed("linear_fc1", [2 * ep_rank + tp_rank]).view(8, 12))


@pytest.mark.parametrize("flags", ["--to torch-dist", "--to layerzero", "--to megatron --tp 2 --ep 1"])
def test_every_format_keeps_the_experts(tmp_path, flags):
    convert(OLD_EXPERTS, tmp_path / "out", flags)
    assert_same(experts_of(full(tmp_path / "out", tmp_path, "--experts separate")), old_experts())


@pytest.mark.parametrize(("form", "name"), [("packed", "weight2"), ("separate", "local_experts.3.linear_fc2.weight")])
def test_dcp_gets_the_optimizer_in_either_form(tmp_path, form, name):
    convert(OLD_EXPERTS, tmp_path / "out", f"--to dcp --experts {form}")
    expected = layerzero_ckpt.open(OLD_EXPERTS).read(EXPERTS + name, "exp_avg")
    state = {"exp_avg": torch.zeros_like(expected), "step": torch.zeros(())}
    dcp.load({"optimizer": {"state": {EXPERTS + name: state}}}, checkpoint_id=tmp_path / "out", no_dist=True)
    assert expected.any()
    assert torch.equal(state["exp_avg"], expected)
    assert state["step"] == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tp 2 --ep 4 --experts tp-extend-ep", "--tp 2 does not divide the 1 experts of an expert-parallel rank"),
        ("--tp 1 --expert-tp 2", "--expert-tp 2 does not divide the TP size"),
        ("--tp 2 --expert-tp 1 --experts tp-extend-ep", "no expert is cut"),
    ],
)
def test_an_impossible_division_is_refused(tmp_path, flags, message):
    assert message in refused(OLD_EXPERTS, tmp_path / "out", f"--to megatron {flags}")


def test_a_model_without_experts_takes_no_form_for_them(tmp_path):
    assert "leave out --experts" in refused(sample("a"), tmp_path / "out.pt", "--experts packed")


@pytest.mark.parametrize("shapes", [((4, 8, 12), (4, 6, 8)), ((8, 48), (24, 8))])
def test_another_models_tensors_of_these_names_stay_as_they_are(tmp_path, shapes):
    def model():
        experts = nn.ParameterDict({"weight1": torch.randn(shapes[0]), "weight2": torch.randn(shapes[1])})
        return nn.ModuleDict({"mlp": nn.ModuleDict({"experts": experts})})

    saved, loaded = model(), model()
    with layerzero_ckpt.Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save(1, saved)
        checkpointer.load(loaded)
    assert_same(loaded.state_dict(), saved.state_dict())
    assert_same(full(tmp_path / "run", tmp_path), saved.state_dict())


@pytest.mark.parametrize("shape", [(24,), (4, 6), (2, 3, 4), (3, 1, 2, 4)])
def test_any_box_of_a_reshaped_view_is_torchs(tmp_path, shape):
    parts = {"a": torch.randn(3, 4), "b": torch.randn(4, 3)}
    save_file(parts, tmp_path / "parts.safetensors")
    stored = layerzero_ckpt.open(tmp_path / "parts.safetensors")
    view = lazy.stack([stored.lazy_tensor("a"), stored.lazy_tensor("b").transposed()], dim=1).reshaped(shape)
    expected = torch.stack([parts["a"], parts["b"].T], dim=1).reshape(shape)
    for ranges in itertools.product(*(itertools.combinations(range(size + 1), 2) for size in shape)):
        box = Box(tuple(start for start, _ in ranges), tuple(stop - start for start, stop in ranges))
        assert torch.equal(reader.read("view", view.part(box)), expected[tuple(slice(*each) for each in ranges)])
