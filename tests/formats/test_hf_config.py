"""An export's config.json tells the truth about the files beside it, and those hold what transformers would load."""

import pytest
import torch

from layerzero_ckpt.models.families.registry import FAMILIES
from tests.formats.folders import (
    SMALL,
    TOKENS,
    config_in,
    loaded,
    logits,
    moved,
    rewrite,
    saved,
    small,
    tensors_in,
    transformers,
)
from tests.formats.support import assert_same, convert

pytestmark = pytest.mark.slow


def test_the_bases_mtp_layer_is_carried_over_or_not_counted(tmp_path):
    base = tmp_path / "base"
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    small("glm4_moe", **sizes, n_group=1, topk_group=1, first_k_dense_replace=1).save_pretrained(base)
    weights = tensors_in(base)
    mtp = {name.replace("s.1.", "s.2.", 1): torch.randn_like(t) for name, t in weights.items() if "layers.1." in name}
    mtp |= {f"model.layers.2.{name}.weight": torch.rand(32) for name in ("enorm", "hnorm", "shared_head.norm")}
    mtp["model.layers.2.eh_proj.weight"] = torch.randn(32, 64)
    head = "model.layers.2.shared_head.head.weight"
    rewrite(base, weights | mtp | {head: weights["lm_head.weight"].clone()}, num_nextn_predict_layers=1)
    model = moved(loaded(base))
    convert(saved(model, tmp_path / "run"), tmp_path / "out", f"--to hf --like {base}")
    found = tensors_in(tmp_path / "out")
    assert_same({name: found[name] for name in found.keys() - weights.keys()}, mtp | {head: model.lm_head.weight})
    assert loaded(tmp_path / "out").config.num_nextn_predict_layers == 1
    assert torch.equal(logits(loaded(tmp_path / "out")), logits(model))

    base.rename(tmp_path / "gone")
    convert(tmp_path / "run", tmp_path / "alone", "--to hf")
    assert tensors_in(tmp_path / "alone").keys() == weights.keys()
    assert loaded(tmp_path / "alone").config.num_nextn_predict_layers == 0


def test_a_towers_mtp_module_and_dtype_follow_the_files(tmp_path):
    if not hasattr(transformers, "Qwen3_5Config"):
        pytest.skip("this transformers lacks the class")
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    text = {**SMALL, "head_dim": 16, "layer_types": ["linear_attention", "full_attention"], "rope_parameters": rope}
    text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "mtp_num_hidden_layers": 1, "dtype": "float32"}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    model = transformers.Qwen3_5ForConditionalGeneration(
        transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    )
    model.save_pretrained(tmp_path / "base")
    weights = tensors_in(tmp_path / "base") | {"mtp.fc.weight": torch.randn(32, 64)}
    rewrite(tmp_path / "base", weights)
    convert(saved(model, tmp_path / "run"), tmp_path / "out", f"--to hf --dtype bf16 --like {tmp_path / 'base'}")
    assert_same(tensors_in(tmp_path / "out"), {name: tensor.bfloat16() for name, tensor in weights.items()})
    stated = config_in(tmp_path / "out")["text_config"]
    assert (stated["mtp_num_hidden_layers"], stated["dtype"]) == (1, "bfloat16")


def test_what_a_class_keeps_in_fp32_is_not_rounded(tmp_path):
    model = moved(small("ernie4_5_moe", moe_num_experts=8, moe_k=2, moe_intermediate_size=16, moe_layer_start_index=0))
    model.save_pretrained(tmp_path / "fp32")
    expected = loaded(tmp_path / "fp32", dtype=torch.bfloat16).state_dict()
    for source in (saved(model, tmp_path / "run"), tmp_path / "fp32"):
        convert(source, tmp_path / "out", "--to hf --dtype bf16 --force")
        assert_same(loaded(tmp_path / "out", dtype="auto").state_dict(), expected)


def test_what_diffusers_keeps_in_fp32_is_not_rounded(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16}
    wan = diffusers.WanTransformer3DModel
    moved(wan(**sizes, num_layers=1)).save_pretrained(tmp_path / "fp32")
    convert(tmp_path / "fp32", tmp_path / "out", "--to hf --dtype bf16")
    assert_same(
        tensors_in(tmp_path / "out"), wan.from_pretrained(tmp_path / "fp32", torch_dtype=torch.bfloat16).state_dict()
    )


def test_only_language_families_with_routers_keep_anything_in_fp32():
    """So an export of another need not import transformers to ask."""
    for family in FAMILIES:
        model_class = getattr(transformers, family.architecture, None)
        if model_class and (model_class._keep_in_fp32_modules_strict or model_class._keep_in_fp32_modules):
            assert "expert" in family.counts


def test_an_encoder_decoder_keeps_a_head_of_its_own(tmp_path):
    """As flan-t5 has. transformers 5 calls every T5 tied, and unties it when it loads two matrices."""
    config = transformers.T5Config(vocab_size=96, d_model=16, d_kv=8, d_ff=16, num_layers=1, tie_word_embeddings=False)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    weights = tensors_in(tmp_path / "base") | {"lm_head.weight": torch.randn(96, 16)}
    rewrite(tmp_path / "base", weights, tie_word_embeddings=False)
    load = transformers.T5ForConditionalGeneration.from_pretrained
    model = moved(load(tmp_path / "base"))
    convert(saved(model, tmp_path / "run"), tmp_path / "out", "--to hf")
    assert config_in(tmp_path / "out")["tie_word_embeddings"] is False
    inputs = {"input_ids": TOKENS, "decoder_input_ids": TOKENS}
    assert torch.equal(load(tmp_path / "out")(**inputs).logits, model(**inputs).logits)
