"""A family is data: rules alone describe layers that differ and experts, and serve both directions."""

import dataclasses

import pytest
import torch
from safetensors.torch import save_file

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.models.families import llama
from layerzero_ckpt.models.mapping.language import MLP
from layerzero_ckpt.models.mapping.operations import Concatenate
from layerzero_ckpt.models.mapping.rules import Rule
from layerzero_ckpt.serialization.safetensors_file import read_safetensors
from layerzero_ckpt.tensors import reader

CONFIG = {"num_hidden_layers": 2, "num_experts": 2, "first_sparse_layer": 1}
HF_EXPERT = llama.HF_MLP + "experts.{expert}."


def is_dense(config, indices):
    return indices["layer"] < config["first_sparse_layer"]


def is_sparse(config, indices):
    return not is_dense(config, indices)


MIXTURE = dataclasses.replace(
    llama.FAMILY,
    name="mixture",
    counts={"layer": "num_hidden_layers", "expert": "num_experts"},
    rules=(
        Rule(MLP + "linear_fc2", llama.HF_MLP + "down_proj", when=is_dense),
        Rule(
            MLP + "experts.local_experts.{expert}.linear_fc1",
            (HF_EXPERT + "gate_proj", HF_EXPERT + "up_proj"),
            (Concatenate(),),
            when=is_sparse,
        ),
    ),
)


def values(lazy_tensors):
    return {name: reader.read(name, tensor).tolist() for name, tensor in lazy_tensors.items()}


@pytest.fixture
def hf_tensors(tmp_path):
    modules = ["0.mlp.down_proj"]
    modules += [f"1.mlp.experts.{expert}.{kind}_proj" for expert in (0, 1) for kind in ("gate", "up")]
    tensors = {f"model.layers.{module}.weight": torch.tensor([[number]]) for number, module in enumerate(modules)}
    save_file(tensors, tmp_path / "model.safetensors")
    return read_safetensors(locate(tmp_path / "model.safetensors"))


def test_rules_follow_each_layer_and_each_expert_in_both_directions(hf_tensors):
    model = MIXTURE.to_megatron(CONFIG, hf_tensors)
    assert values(model.tensors) == {
        "decoder.layers.0.mlp.linear_fc2.weight": [[0]],
        "decoder.layers.1.mlp.experts.local_experts.0.linear_fc1.weight": [[1], [2]],
        "decoder.layers.1.mlp.experts.local_experts.1.linear_fc1.weight": [[3], [4]],
    }
    assert values(MIXTURE.to_hf(CONFIG, model.tensors)) == values(hf_tensors)


def test_an_expert_that_the_config_does_not_count_is_refused_by_name(hf_tensors):
    with pytest.raises(Mismatch, match=r"no rule of the mixture family covers model\.layers\.1\.mlp\.experts\.1\."):
        MIXTURE.to_megatron({**CONFIG, "num_experts": 1}, hf_tensors)
