"""The kinds of LoRA merge as peft merges them: from a run's save, from peft's folder, and from our own."""

import copy

import pytest
import torch
from safetensors.torch import save_file

from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.models import lora_start
from layerzero_ckpt.serialization.safetensors_file import read_safetensors
from layerzero_ckpt.tensors import reader
from tests.formats.folders import EXPERTS, loaded, logits, moved, needs_transformers_5, saved, small, tensors_in
from tests.formats.support import assert_same, convert, full, refused

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.slow

PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
STACKS = {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
BLOCKS = {"target_modules_bd_a": ["o_proj", "down_proj"], "target_modules_bd_b": ["q_proj", "up_proj"]}
BLOCKS |= {"nblocks": 2, "match_strict": False}
KINDS = {
    "patterns": ("llama", {}, {"rank_pattern": {"v_proj": 8}, "alpha_pattern": {"^model.layers.1.*": 3, "v_proj": 40}}),
    "dora": ("qwen2", {}, {"use_dora": True, "use_rslora": True}),
    "dora, stored both ways round": ("gpt2", {}, {"use_dora": True, "target_modules": ["c_attn", "c_proj", "wpe"]}),
    "bias": ("qwen2", {}, {"lora_bias": True, "target_modules": ["q_proj", "v_proj"]}),
    "embedding and head": ("granite", {}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "fused experts": ("qwen3_moe", EXPERTS, {"target_modules": PROJECTIONS}),
    "square experts": ("qwen3_moe", {**EXPERTS, "moe_intermediate_size": 16}, STACKS),
    "transposed experts": ("gpt_oss", {"num_local_experts": 4, "intermediate_size": 32}, STACKS),
    "pissa": ("llama", {}, {"init_lora_weights": "pissa", "rank_pattern": {"v_proj": 16}}),
    "pissa, transposed": ("gpt2", {}, {"init_lora_weights": "pissa", "use_rslora": True}),
    "olora": ("llama", {}, {"init_lora_weights": "olora", "alpha_pattern": {"v_proj": 2}}),
    "olora, transposed": ("gpt2", {}, {"init_lora_weights": "olora"}),
    "mica": ("llama", {}, {"init_lora_weights": "mica"}),
    "nora": ("llama", {}, {"init_lora_weights": "nora"}),
    "velora": ("llama", {}, {"velora_config": {"num_groups": 4}}),
    "monteclora": ("llama", {}, {"monteclora_config": {}}),
    "block-diagonal": ("llama", {}, {"use_bdlora": BLOCKS}),
}


def adapted(tmp_path, kind, sizes, lora):
    small(kind, **sizes).save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **lora})
    return moved(peft.get_peft_model(loaded(tmp_path / "base"), config)).eval()


@needs_transformers_5
@pytest.mark.parametrize("kind", KINDS)
def test_the_merged_weights_are_pefts(kind, tmp_path):
    model = adapted(tmp_path, *KINDS[kind])
    expected = copy.deepcopy(model).merge_and_unload().state_dict()
    model.save_pretrained(tmp_path / "pefts")
    convert(saved(model, tmp_path / "run", only_trainable=True), tmp_path / "ours", "--to peft")
    assert torch.equal(
        logits(peft.PeftModel.from_pretrained(loaded(tmp_path / "base"), tmp_path / "ours")), logits(model)
    )
    for source in ("run", "pefts", "ours"):
        convert(tmp_path / source, tmp_path / f"{source}.merged", "--to hf")
        torch.testing.assert_close(loaded(tmp_path / f"{source}.merged").state_dict(), expected)


@pytest.mark.parametrize(("is_tied", "tokens"), [(False, [3, 90]), (True, [3, 90]), (True, {"embed_tokens": [5]})])
def test_trainable_tokens_replace_their_rows(is_tied, tokens, tmp_path):
    lora = {"target_modules": ["q_proj"], "trainable_token_indices": tokens}
    model = adapted(tmp_path, "llama", {"tie_word_embeddings": is_tied}, lora)
    model.save_pretrained(tmp_path / "pefts")
    sources = saved(model, tmp_path / "whole"), saved(model, tmp_path / "run", only_trainable=True), tmp_path / "pefts"
    expected = model.merge_and_unload().state_dict()
    for source in sources:
        convert(source, tmp_path / "merged", "--to hf --force")
        torch.testing.assert_close(loaded(tmp_path / "merged").state_dict(), expected)


@pytest.mark.parametrize("active", [["default"], ["other"], ["default", "other"]], ids=str)
def test_of_several_adapters_the_active_ones_are_merged(active, tmp_path):
    model = adapted(tmp_path, "llama", {}, {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["lm_head"]})
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    model.base_model.set_adapter(active)
    convert(saved(model, tmp_path / "run"), tmp_path / "merged", "--to hf")
    torch.testing.assert_close(logits(loaded(tmp_path / "merged")), logits(model))
    torch.testing.assert_close(loaded(tmp_path / "merged").state_dict(), model.merge_and_unload().state_dict())


def test_the_order_of_overlapping_patterns_is_kept(tmp_path):
    model = adapted(tmp_path, "llama", {}, {"alpha_pattern": {"v_proj": 40, "^model.layers.1.*": 3}})
    convert(saved(model, tmp_path / "run"), tmp_path / "ours", "--to peft")
    served = peft.PeftModel.from_pretrained(loaded(tmp_path / "base"), tmp_path / "ours")
    assert torch.equal(logits(served), logits(model))


def test_an_adapter_on_half_of_a_tie_leaves_the_other_half(tmp_path):
    """peft's own merge changes both, and so the logits."""
    model = adapted(tmp_path, "llama", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"]})
    model.save_pretrained(tmp_path / "pefts")
    for source in (saved(model, tmp_path / "run", only_trainable=True), tmp_path / "pefts"):
        convert(source, tmp_path / "merged", "--to hf --force")
        torch.testing.assert_close(logits(loaded(tmp_path / "merged")), logits(model))


def test_pefts_folder_takes_added_tokens_and_a_base_that_has_moved(tmp_path):
    small("qwen2").save_pretrained(tmp_path / "base")
    base = loaded(tmp_path / "base")
    base.resize_token_embeddings(100, mean_resizing=False)
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    model = moved(peft.get_peft_model(base, config))
    model.save_pretrained(tmp_path / "pefts")
    (tmp_path / "base").rename(tmp_path / "moved")
    assert "--base" in refused(tmp_path / "pefts", tmp_path / "out", "--to hf")
    convert(tmp_path / "pefts", tmp_path / "out", f"--to hf --base {tmp_path / 'moved'}")
    torch.testing.assert_close(logits(loaded(tmp_path / "out")), logits(model))
    convert(tmp_path / "pefts", tmp_path / "megatron", f"--to megatron --tp 2 --base {tmp_path / 'moved'}")
    convert(tmp_path / "megatron", tmp_path / "back", "--to hf")
    torch.testing.assert_close(logits(loaded(tmp_path / "back")), logits(model))
    assert_same(full(tmp_path / "pefts", tmp_path), tensors_in(tmp_path / "pefts"))


@pytest.mark.parametrize(
    ("lora", "method"),
    [({"init_lora_weights": "pissa_niter_2"}, "pissa_niter_2"), ({"kasa_config": {"beta": 0.1}}, "kasa")],
)
def test_a_start_that_cannot_be_repeated_merges_only_from_a_save(lora, method, tmp_path):
    model = adapted(tmp_path, "llama", {}, lora)
    model.save_pretrained(tmp_path / "pefts")
    assert f"began with {method}" in refused(tmp_path / "pefts", tmp_path / "out", "--to hf")
    saved(model, tmp_path / "run", only_trainable=True)
    if method == "kasa":
        convert(tmp_path / "run", tmp_path / "ours", "--to peft")
        served = peft.PeftModel.from_pretrained(loaded(tmp_path / "base"), tmp_path / "ours")
        assert torch.equal(logits(served), logits(model))
    else:
        assert "--to hf" in refused(tmp_path / "run", tmp_path / "ours", "--to peft")
    convert(tmp_path / "run", tmp_path / "out", "--to hf")
    torch.testing.assert_close(loaded(tmp_path / "out").state_dict(), model.merge_and_unload().state_dict())


def test_an_earlier_save_without_the_weights_that_pissa_changed_merges_through_pefts_folder(tmp_path, monkeypatch):
    model = adapted(tmp_path, *KINDS["pissa"])
    monkeypatch.setattr("layerzero_ckpt.state.hf_model.has_changed_base", lambda model: False)
    saved(model, tmp_path / "run", only_trainable=True)
    assert "--to peft" in refused(tmp_path / "run", tmp_path / "out", "--to hf")
    convert(tmp_path / "run", tmp_path / "adapter", "--to peft")
    convert(tmp_path / "adapter", tmp_path / "out", "--to hf")
    torch.testing.assert_close(loaded(tmp_path / "out").state_dict(), model.merge_and_unload().state_dict())


@pytest.mark.parametrize("shape", [(700, 300), (300, 700)])
def test_pissas_start_is_found_in_a_flat_spectrum(shape, tmp_path):
    """Here the search spans a small part of the space, and the singular values are close together."""
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(weight.double(), full_matrices=False)
    expected = weight - (left[:, :8] * values[:8]) @ right[:8]
    torch.testing.assert_close(residual_of(weight, "pissa", tmp_path), expected.float())


@pytest.mark.parametrize(("method", "weight"), [("pissa", torch.eye(40)), ("olora", torch.ones(40, 40))])
def test_a_weight_that_does_not_determine_the_start_is_refused(method, weight, tmp_path):
    with pytest.raises(Unsupported, match="does not determine"):
        residual_of(weight, method, tmp_path)


def residual_of(weight, method, tmp_path):
    save_file({"weight": weight}, tmp_path / "base.safetensors")
    stored = read_safetensors(locate(tmp_path / "base.safetensors"))["weight"]
    return reader.read("weight", lora_start.residual("weight", stored, method, 8, 2.0, is_transposed=False))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("active", [["default", "plain", "second"], ["second", "default"]], ids=str)
def test_dora_beside_other_adapters_merges_in_their_order(kind, active, tmp_path):
    model = adapted(tmp_path, kind, {}, {"use_dora": True})
    for name in ("plain", "second"):
        model.add_adapter(name, peft.LoraConfig(r=2, target_modules="all-linear", use_dora=name == "second"))
    model.base_model.set_adapter(active)
    convert(saved(moved(model).eval(), tmp_path / "run"), tmp_path / "merged", "--to hf")
    torch.testing.assert_close(logits(loaded(tmp_path / "merged")), logits(model))
    torch.testing.assert_close(loaded(tmp_path / "merged").state_dict(), model.merge_and_unload().state_dict())


def test_alora_is_refused_as_peft_refuses_it(tmp_path):
    model = adapted(tmp_path, "llama", {}, {"alora_invocation_tokens": [5, 6], "task_type": "CAUSAL_LM"})
    assert "aLoRA" in refused(saved(model, tmp_path / "run"), tmp_path / "out", "--to hf")
    with pytest.raises(NotImplementedError, match="merging"):
        model.merge_and_unload()


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.trunk = torch.nn.Linear(8, 8)
        self.lora_classifier = torch.nn.Linear(8, 3)

    def forward(self, features):
        return self.lora_classifier(self.trunk(features).tanh())


def test_a_module_is_no_adapter_for_the_start_of_its_name(tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["trunk"], modules_to_save=["lora_classifier"])
    model = moved(peft.get_peft_model(Tagger(), config))
    convert(saved(model, tmp_path / "run"), tmp_path / "adapter", "--to peft")
    features = torch.randn(5, 8)
    assert torch.equal(peft.PeftModel.from_pretrained(Tagger(), tmp_path / "adapter")(features), model(features))


UNET_KINDS = {
    "dora": {"use_dora": True, "target_modules": ["to_q", "to_v", "conv1"]},
    "patterns": {
        "target_modules": ["to_q", "to_k", "conv1"],
        "rank_pattern": {"to_q": 3},
        "alpha_pattern": {"to_k": 9},
    },
    "one other rank": {"target_modules": ["conv_in", "to_q"], "rank_pattern": {"conv_in": 3}},
    "bias": {"target_modules": ["conv1", "to_out.0"], "lora_bias": True},
}


@pytest.mark.parametrize("kind", UNET_KINDS)
def test_diffusers_loads_the_adapter_and_the_merged_model(kind, tmp_path):
    unet = pytest.importorskip("diffusers").UNet2DConditionModel
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("CrossAttnUpBlock2D",)}
    model = unet(block_out_channels=(8,), layers_per_block=1, norm_num_groups=4, cross_attention_dim=8, **blocks)
    served = copy.deepcopy(model)
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=5, **UNET_KINDS[kind]))
    inputs = torch.randn(1, 4, 8, 8), 5, torch.randn(1, 3, 8)
    expected = moved(model)(*inputs).sample
    convert(saved(model, tmp_path / "run"), tmp_path / "adapter", "--to peft")
    served.load_lora_adapter(tmp_path / "adapter", prefix="unet", weight_name="pytorch_lora_weights.safetensors")
    torch.testing.assert_close(served(*inputs).sample, expected)
    convert(tmp_path / "run", tmp_path / "merged", "--to hf")
    model.fuse_lora()
    model.unload_lora()
    torch.testing.assert_close(unet.from_pretrained(tmp_path / "merged").state_dict(), model.state_dict())
