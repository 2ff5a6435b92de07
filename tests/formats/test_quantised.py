"""FP8 and MXFP4 come in as plain weights, as transformers loads them. Other quantised models are refused as such."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import layerzero_ckpt
from layerzero_ckpt import Checkpointer
from layerzero_ckpt.errors import Unsupported
from tests.formats.folders import (
    config_in,
    loaded,
    logits,
    moved,
    needs_transformers_5,
    rewrite,
    saved,
    small,
    tensors_in,
    transformers,
)
from tests.formats.support import assert_same, convert, full, refused

pytestmark = pytest.mark.slow


def in_fp8(folder, kind="qwen3", block=(16, 16), ending="_scale_inv", **settings):
    """Writes a release, and gives its weights times their scales. A side of `block` that is None is the whole."""
    small(kind).bfloat16().save_pretrained(folder)
    stored = tensors_in(folder)
    expected = dict(stored)
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        sides = [side or size for side, size in zip(block, stored[name].shape)]
        scales = 2.0 ** torch.randint(-11, -8, [size // side for size, side in zip(stored[name].shape, sides)])
        factors = torch.kron(scales, torch.ones(sides))
        stored[name] = (stored[name].float() / factors).to(torch.float8_e4m3fn)
        stored[name + ending] = scales.squeeze() if scales.numel() == 1 else scales
        expected[name] = (stored[name].float() * factors).bfloat16()
        if ending == "_scale":
            stored[name.replace(".weight", ".input_scale")] = torch.ones(1)
    settings = settings or {"quant_method": "fp8", "weight_block_size": list(block) if all(block) else None}
    rewrite(folder, stored, quantization_config=settings)
    return expected


def as_base(model, base):
    with Checkpointer(base.parent / "run") as checkpointer:
        checkpointer.load(model, base=base, weights_only=True)
    return model


FORMS = {
    "block": {},
    "block, in a class without rules": {"kind": "granite"},
    "tensor": {"kind": "mistral", "block": (None, None)},
    "channel": {"block": (1, None), "ending": "_scale", "quant_method": "compressed-tensors"},
}


@needs_transformers_5
@pytest.mark.parametrize("form", FORMS)
def test_fp8_is_multiplied_out_on_every_way_in(form, tmp_path):
    expected = in_fp8(tmp_path / "fp8", **FORMS[form])
    convert(tmp_path / "fp8", tmp_path / "out", "--to hf --dtype bf16")
    assert_same(tensors_in(tmp_path / "out"), expected)
    assert "quantization_config" not in config_in(tmp_path / "out")
    assert config_in(tmp_path / "out")["dtype"] == "bfloat16"
    model = as_base(small(FORMS[form].get("kind", "qwen3")), tmp_path / "fp8")
    assert_same(model.bfloat16().state_dict(), expected)
    if form != "channel":  # transformers needs another package for that
        assert_same(loaded(tmp_path / "fp8", dtype=torch.bfloat16).state_dict(), expected)


def test_one_file_in_fp8_needs_the_size_of_its_blocks(tmp_path):
    expected = in_fp8(tmp_path / "fp8")
    file = tmp_path / "fp8/model.safetensors"
    with pytest.raises(Unsupported, match="quantised"):
        as_base(small("qwen3"), file)
    copied = full(file, tmp_path, "--dtype bf16")
    assert {name: tensor.dtype for name, tensor in copied.items()} == {n: t.dtype for n, t in load_file(file).items()}
    convert(file, tmp_path / "out", f"--to hf --like {file.parent}")
    assert_same(tensors_in(tmp_path / "out"), expected)


def test_a_quantised_job_gets_its_base_as_stored(tmp_path):
    stored = {"weight": torch.randn(4, 4).to(torch.float8_e4m3fn), "weight_scale_inv": torch.tensor(3.0)}
    save_file(stored, tmp_path / "base.safetensors")
    model = torch.nn.Module()
    for name, tensor in stored.items():
        model.register_buffer(name, torch.zeros_like(tensor))
    as_base(model, tmp_path / "base.safetensors")
    assert torch.equal(model.weight.float(), stored["weight"].float())
    assert model.weight_scale_inv == 3


def test_mxfp4_has_the_values_that_transformers_gives_it(tmp_path):
    folder = tmp_path / "mxfp4"
    model = small("gpt_oss", num_local_experts=4, num_experts_per_tok=2).bfloat16()
    model.save_pretrained(folder)
    stored = tensors_in(folder)
    for name in [name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.randint(119, 122, (experts, outputs, inputs // 32), dtype=torch.uint8)
    rewrite(folder, stored, quantization_config={"quant_method": "mxfp4"})
    expected = loaded(folder, quantization_config=transformers.Mxfp4Config(dequantize=True)).state_dict()
    assert_same(as_base(model, folder).state_dict(), expected)
    convert(folder, tmp_path / "out", "--to hf")
    assert_same(loaded(tmp_path / "out", dtype="auto").state_dict(), expected)


@needs_transformers_5
def test_mxfp4_matrices_beside_fp8_as_deepseek_v4_has_them(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    folder = tmp_path / "mixed"
    small("qwen3").bfloat16().save_pretrained(folder)
    stored = tensors_in(folder)
    expected = dict(stored)
    for module, is_packed in (("model.layers.0.mlp.up_proj", True), ("model.layers.0.mlp.gate_proj", False)):
        rows, columns = stored[f"{module}.weight"].shape
        weight, grid = torch.randn(rows, columns).to(torch.float8_e4m3fn), (rows // 16, columns // 16)
        if is_packed:
            weight, grid = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8), (rows, columns // 32)
        scales = torch.randint(119, 124, grid, dtype=torch.uint8).view(torch.float8_e8m0fnu)
        stored |= {f"{module}.weight": weight, f"{module}.scale": scales}
        expected[f"{module}.weight"] = Fp8Dequantize(None)._dequantize_one(weight, scales)
    rewrite(folder, stored, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    convert(folder, tmp_path / "out", "--to hf")
    assert_same(tensors_in(tmp_path / "out"), expected)


@pytest.mark.parametrize("method", ["w8a8", "gptq", "unnamed"])
def test_other_methods_are_refused_as_quantised(method, tmp_path):
    folder = tmp_path / method
    small("qwen2").save_pretrained(folder)
    stored = tensors_in(folder)
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        if method == "gptq":
            stored[name.replace(".weight", ".qweight")] = stored.pop(name).int()
        else:
            stored |= {name: stored[name].to(torch.int8), f"{name}_scale": torch.ones(len(stored[name]), 1)}
    rewrite(folder, stored, quantization_config={"quant_method": "gptq"} if method == "gptq" else None)
    if method == "w8a8":
        (folder / "model.safetensors").rename(folder / "quant_model_weight_w8a8_dynamic.safetensors")
        (folder / "quant_model_description.json").write_text(json.dumps({"model_quant_type": "W8A8_DYNAMIC"}))
    for target in ("hf", "megatron", "dcp", "layerzero"):
        assert "is quantised" in refused(folder, tmp_path / "out", f"--to {target}")
    with pytest.raises(Unsupported, match="is quantised"):
        as_base(small("qwen2"), folder)
    assert set(layerzero_ckpt.open(folder).names()) == stored.keys()


@needs_transformers_5
def test_plain_weights_do_not_inherit_a_quantization_config(tmp_path):
    in_fp8(tmp_path / "release", "granite")
    model = moved(loaded(tmp_path / "release", dtype=torch.float32))
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    for source in (tmp_path / "dcp", saved(model, tmp_path / "run")):
        convert(source, tmp_path / "out", f"--to hf --force --like {tmp_path / 'release'}")
        assert "quantization_config" not in config_in(tmp_path / "out")
        assert torch.equal(logits(loaded(tmp_path / "out")), logits(model))
