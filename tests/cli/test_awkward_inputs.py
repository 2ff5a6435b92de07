"""Odd files and values get the right result, or a refusal that names the cause."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file

from layerzero_ckpt import Checkpointer, CheckpointError
from layerzero_ckpt.messages import log
from tests.formats.support import convert, refused, sample


def test_a_name_from_a_file_reaches_an_error_as_text(tmp_path):
    model = torch.nn.Linear(2, 2)
    torch.save({**model.state_dict(), "x\x1b[2J": torch.ones(1)}, tmp_path / "base.pt")
    with Checkpointer(tmp_path / "root") as saver, pytest.raises(CheckpointError) as caught:
        saver.load(model, base=tmp_path / "base.pt", weights_only=True)
    assert r"x\x1b[2J" in str(caught.value)
    assert "\x1b" not in "".join((str(caught.value), *caught.value.problems))


def test_a_name_from_a_file_reaches_any_log_handler_as_text(caplog):
    with caplog.at_level(logging.WARNING):
        log.warning("%s has NaN", "100%\x1b[2J")
    assert caplog.messages == [r"100%\x1b[2J has NaN"]


def doubled(times):
    value = [1]
    for _ in range(times):
        value = [value, value]
    return value


@pytest.mark.parametrize("make", [lambda: doubled(28), lambda: [None] * 20_000_001], ids=["shared", "flat"])
def test_a_state_over_the_limit_is_refused_before_it_is_copied(make, tmp_path):
    with Checkpointer(tmp_path) as saver, pytest.raises(CheckpointError, match="more objects than the limit"):
        saver.save(1, torch.nn.Linear(1, 1), state={"tree": make()})


def test_the_attribute_file_that_macos_leaves_is_not_taken_for_weights(tmp_path):
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/config.json").write_text("{}")
    save_file({"weight": torch.ones(2)}, tmp_path / "hf/weights.safetensors")
    (tmp_path / "hf/._weights.safetensors").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X")
    convert(tmp_path / "hf", tmp_path / "out.safetensors")
    assert load_file(tmp_path / "out.safetensors")["weight"].tolist() == [1, 1]


@pytest.mark.parametrize("key", ["num_hidden_layers", "num_attention_heads", "hidden_size"])
def test_a_size_that_is_null_is_named(key, tmp_path):
    convert(sample("e"), tmp_path / "hf", "--to hf")
    file = tmp_path / "hf/config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), key: None, "head_dim": None}))
    message = refused(tmp_path / "hf", tmp_path / "out.pt")
    assert key in message and "is null, not a number" in message


def test_a_peft_folder_without_a_base_asks_for_one(tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text('{"peft_type": "LORA"}')
    save_file({"lora_A.weight": torch.ones(2)}, tmp_path / "adapter/adapter_model.safetensors")
    assert "--base" in refused(tmp_path / "adapter", tmp_path / "out", "--to hf")


@pytest.mark.parametrize("target", ["full", "hf", "megatron", "torch-dist", "dcp"])
def test_weights_with_nan_are_exported_only_on_request(target, tmp_path):
    convert(sample("e"), tmp_path / "hf", "--to hf")
    file = tmp_path / "hf/model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights["model.layers.1.mlp.down_proj.weight"][3, 5] = torch.nan
    save_file(weights, file)
    output = tmp_path / ("out.pt" if target == "full" else "out")
    assert "holds NaN" in refused(tmp_path / "hf", output, f"--to {target}")
    convert(tmp_path / "hf", output, f"--to {target} --allow-nan")
    convert(output, tmp_path / "back.safetensors", "--allow-nan")
    name = "model.layers.1.mlp.down_proj.weight" if target == "dcp" else "decoder.layers.1.mlp.linear_fc2.weight"
    assert load_file(tmp_path / "back.safetensors")[name][3, 5].isnan()
