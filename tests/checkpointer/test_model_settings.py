"""A load stops if the model's config would make it compute something else than the checkpoint did."""

import json

import pytest
import torch

from layerzero_ckpt import Checkpointer
from layerzero_ckpt.errors import Mismatch

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4}
TOKENS = torch.arange(24).view(1, 24)


def mistral(**settings):
    config = transformers.MistralConfig(**{**SIZES, **HEADS, "initializer_range": 0.3, **settings})
    return transformers.MistralForCausalLM(config).eval()


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits


def stored(model, kind, folder):
    """Store the model, and return the root and the further arguments that load it."""
    if kind == "base":
        model.save_pretrained(folder / "base")
        return folder / "run", {"base": folder / "base", "weights_only": True}
    with Checkpointer(folder / "run") as checkpointer:
        checkpointer.save(1, model)
    return folder / "run", {}


@pytest.mark.parametrize("kind", ["save", "base"])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("rope_theta", {"rope_theta": 500.0}),
        ("factor", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
        ("rms_norm_eps", {"rms_norm_eps": 1e-2}),
        ("hidden_act", {"hidden_act": "gelu"}),
        ("sliding_window", {"sliding_window": 4}),
        ("num_attention_heads", {"num_attention_heads": 2, "num_key_value_heads": 2}),
    ],
)
def test_a_setting_that_changes_the_logits_stops_the_load_by_name(kind, name, change, tmp_path):
    trained = mistral()
    root, arguments = stored(trained, kind, tmp_path)
    model = mistral(**change)
    before = logits(model)
    with Checkpointer(root) as checkpointer:
        with pytest.raises(Mismatch, match=f"{name} is .* in the checkpoint") as refusal:
            checkpointer.load(model, **arguments)
        assert torch.equal(logits(model), before)

        names = json.loads(refusal.value.remedy.partition("allow_change=")[2].rstrip(".").replace("'", '"'))
        with pytest.raises(Mismatch):
            checkpointer.load(model, allow_change=["another_key"], **arguments)
        checkpointer.load(model, allow_change=names, **arguments)
    assert torch.equal(model.lm_head.weight, trained.lm_head.weight)
    assert not torch.allclose(logits(model), logits(trained), atol=1e-4)


@pytest.mark.parametrize("kind", ["save", "base"])
def test_what_fine_tuning_scripts_set_is_no_change(kind, tmp_path):
    trained = mistral()
    root, arguments = stored(trained, kind, tmp_path)
    model = mistral(use_cache=False, attention_dropout=0.1, eos_token_id=5, max_position_embeddings=99, my_note="x")
    with Checkpointer(root) as checkpointer:
        checkpointer.load(model, **arguments)
    torch.testing.assert_close(logits(model), logits(trained))


def test_a_key_that_the_base_leaves_to_the_default_is_compared_too(tmp_path):
    root, arguments = stored(mistral(), "base", tmp_path)
    file = tmp_path / "base" / "config.json"
    config = json.loads(file.read_text())
    del config["rms_norm_eps"]
    file.write_text(json.dumps(config))
    with Checkpointer(root) as checkpointer:
        checkpointer.load(mistral(), **arguments)
        with pytest.raises(Mismatch, match=r"rms_norm_eps is 1e-06 in the checkpoint, and 0\.01 in this job"):
            checkpointer.load(mistral(rms_norm_eps=1e-2), **arguments)


def test_another_scale_of_the_adapters_stops_a_resume(tmp_path):
    peft = pytest.importorskip("peft")

    def adapted(alpha):
        return peft.get_peft_model(mistral(), peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["q_proj"]))

    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, adapted(4))
        assert checkpointer.load(adapted(4)).iteration == 1
        with pytest.raises(Mismatch, match="lora_alpha is 4 in the checkpoint, and 8 in this job"):
            checkpointer.load(adapted(8))


def test_a_model_of_diffusers_is_compared_too(tmp_path):
    diffusers = pytest.importorskip("diffusers")

    def wan(**settings):
        sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "ffn_dim": 8, "num_layers": 1}
        return diffusers.WanTransformer3DModel(**{**sizes, **settings})

    root, arguments = stored(wan(), "base", tmp_path)
    with Checkpointer(root) as checkpointer:
        checkpointer.load(wan(), **arguments)
        with pytest.raises(Mismatch, match="attention_head_dim is 12 in the checkpoint, and 24 in this job"):
            checkpointer.load(wan(num_attention_heads=1, attention_head_dim=24), **arguments)
