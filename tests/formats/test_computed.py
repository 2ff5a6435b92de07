"""Weights that a conversion computes: FP8 times its scales, and LoRA merged into its base."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import layerzero_ckpt
from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.models import lora_merge
from layerzero_ckpt.tensors import reader
from tests.formats.hf_models import tiny_model
from tests.formats.support import assert_same, convert, flip, refused

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
BLOCK = [16, 20]  # which divides no side of some weights


@pytest.fixture
def in_fp8(tmp_path):
    """A folder, and its weights as each block of them times its scale."""
    folder = tmp_path / "fp8"
    tiny_model(transformers, "qwen3_moe", folder)
    stored = load_file(folder / "model.safetensors")
    expected = {name: tensor.clone() for name, tensor in stored.items()}
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        weight = stored[name] = stored[name].to(torch.float8_e4m3fn)
        blocks = [rows.split(BLOCK[1], dim=1) for rows in weight.float().split(BLOCK[0])]
        scales = stored[f"{name}_scale_inv"] = torch.rand(len(blocks), len(blocks[0])) + 0.5
        scaled = [torch.cat([block * scale for block, scale in zip(*row)], dim=1) for row in zip(blocks, scales)]
        expected[name] = torch.cat(scaled).bfloat16()
    save_file({name: tensor.clone() for name, tensor in stored.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": BLOCK}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, expected


def test_fp8_is_imported_with_its_scales(in_fp8, tmp_path):
    folder, expected = in_fp8
    convert(folder, tmp_path / "megatron", "--to megatron --tp 2 --ep 2 --experts packed")
    convert(tmp_path / "megatron", tmp_path / "hf", "--to hf")
    assert_same(load_file(tmp_path / "hf/model.safetensors"), expected)
    assert "quantization_config" not in json.loads((tmp_path / "hf/config.json").read_text())


def test_fp8_without_its_scales_is_never_cast(in_fp8, tmp_path):
    file = in_fp8[0] / "model.safetensors"
    name = "model.layers.0.mlp.up_proj.weight"
    save_file({key: tensor.clone() for key, tensor in load_file(file).items() if key != f"{name}_scale_inv"}, file)
    assert f"{name} is in FP8" in refused(in_fp8[0], tmp_path / "out", "--to megatron --dtype bf16")


def lora_checkpoint(folder, **settings):
    """A layer of several reads' size, and what peft merges it to."""
    torch.manual_seed(0)
    layers = torch.nn.ModuleDict({"wide": torch.nn.Linear(1030, 2500), "head": torch.nn.Linear(3, 2)})
    config = peft.LoraConfig(
        r=4, lora_alpha=6, target_modules=["wide"], modules_to_save=["head"], init_lora_weights=False, **settings
    )
    model = peft.get_peft_model(layers, config)
    model.head.modules_to_save.default.weight.data += 1
    torch.save(model.base_model.model.state_dict(), folder / "lora.pt")
    return layerzero_ckpt.open(folder / "lora.pt"), model.merge_and_unload().state_dict()


def test_adapters_merge_as_in_peft(tmp_path):
    checkpoint, expected = lora_checkpoint(tmp_path)
    merged = lora_merge.merge(checkpoint.state_dict(), alpha=6, dtype=None)
    torch.testing.assert_close({name: reader.read(name, tensor) for name, tensor in merged.items()}, dict(expected))
    columns = reader.read("columns", merged["wide.weight"].narrow(1, 515, 515))
    torch.testing.assert_close(columns, expected["wide.weight"][:, 515:])


def test_damage_under_a_merged_weight_is_found(tmp_path):
    checkpoint, _ = lora_checkpoint(tmp_path)
    flip(tmp_path / "lora.pt", checkpoint.read("wide.lora_B.default.weight")[7].numpy().tobytes())
    merged = lora_merge.merge(layerzero_ckpt.open(tmp_path / "lora.pt").state_dict(), alpha=6, dtype=None)
    with pytest.raises(layerzero_ckpt.CorruptCheckpoint):
        reader.read("wide", merged["wide.weight"])


def test_dora_merges_as_in_peft(tmp_path):
    checkpoint, expected = lora_checkpoint(tmp_path, use_dora=True)
    merged = lora_merge.merge(checkpoint.state_dict(), alpha=6, dtype=None)
    torch.testing.assert_close(reader.read("wide", merged["wide.weight"]), expected["wide.weight"])


def test_another_kind_of_adapter_is_refused(tmp_path):
    model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(4, 4)), peft.LoHaConfig(target_modules=["0"]))
    torch.save(model.state_dict(), tmp_path / "loha.pt")
    with pytest.raises(Mismatch, match="hada_"):
        lora_merge.merge(layerzero_ckpt.open(tmp_path / "loha.pt").state_dict(), alpha=6, dtype=None)
