"""A LoRA run leaves as an adapter that peft or Diffusers loads, or merged. Both compute what was trained."""

import shutil

import pytest
import torch

from layerzero_ckpt import Checkpointer
from tests.formats.support import convert, full, refused
from tests.rigs.library_models import new_model

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

TOKENS = torch.arange(12)[None]
GPT2 = {"n_embd": 16, "n_layer": 1, "n_head": 2}
TIED = {"tie_word_embeddings": True, "head_dim": 8, "num_key_value_heads": 1}
WITH_EMBEDDING = {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}
RUNS = {
    "half of a tie": ("LlamaForCausalLM", TIED, WITH_EMBEDDING),
    "half of a tie, in a class without rules": ("Gemma3ForCausalLM", TIED, WITH_EMBEDDING),
    "plain": ("LlamaForCausalLM", {}, {"target_modules": ["q_proj", "down_proj"]}),
    "rank-stabilised": ("LlamaForCausalLM", {}, {"target_modules": "all-linear", "use_rslora": True}),
    "transposed": ("GPT2LMHeadModel", GPT2, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "fused experts": ("MixtralForCausalLM", {}, {"target_modules": ["v_proj"]}),
    "a head and biases": ("BertForSequenceClassification", {}, {"task_type": "SEQ_CLS", "bias": "all"}),
}


def trained(tmp_path, class_name, settings, lora, *, only_trainable=True, also=None):
    """The logits of a model with random adapters, which is saved in `run`, and whose base is in `base`."""
    new_model(class_name, **settings).save_pretrained(tmp_path / "base")
    base = getattr(transformers, class_name).from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, **lora)).eval()
    if also:
        model.get_parameter(also).requires_grad_()
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=0.1)
    for _ in range(2):
        model(TOKENS).logits.square().mean().backward()
        optimizer.step()
    with Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save(1, model, optimizer, only_trainable=only_trainable)
    return model(TOKENS).logits


def logits(class_name, folder, adapter=None):
    model = getattr(transformers, class_name).from_pretrained(folder)
    return (peft.PeftModel.from_pretrained(model, adapter) if adapter else model)(TOKENS).logits


@pytest.mark.parametrize("only_trainable", [False, True])
@pytest.mark.parametrize("kind", RUNS)
def test_a_plain_job_leaves_as_an_adapter_or_merged(kind, only_trainable, tmp_path):
    class_name = RUNS[kind][0]
    expected = trained(tmp_path, *RUNS[kind], only_trainable=only_trainable)
    assert not torch.allclose(logits(class_name, tmp_path / "base"), expected, atol=1e-2)
    convert(tmp_path / "run", tmp_path / "adapter", "--to peft")
    assert torch.equal(logits(class_name, tmp_path / "base", tmp_path / "adapter"), expected)
    convert(tmp_path / "run", tmp_path / "merged", "--to hf")
    torch.testing.assert_close(logits(class_name, tmp_path / "merged"), expected, rtol=1e-4, atol=1e-4)


def test_what_cannot_be_merged_is_refused_and_leaves_as_an_adapter(tmp_path):
    lora = {"target_modules": ["q_proj", "v_proj"], "layer_replication": [[0, 1]]}
    expected = trained(tmp_path, "LlamaForCausalLM", {}, lora)
    for target in ("hf", "megatron", "torch-dist"):
        assert "--to peft" in refused(tmp_path / "run", tmp_path / "merged", f"--to {target}")
    convert(tmp_path / "run", tmp_path / "adapter", "--to peft")
    assert torch.equal(logits("LlamaForCausalLM", tmp_path / "base", tmp_path / "adapter"), expected)


def adapted(tmp_path, class_name="LlamaForCausalLM", *, tokens=None, **lora):
    new_model("LlamaForCausalLM", pad_token_id=0).save_pretrained(tmp_path / "base")
    base = getattr(transformers, class_name).from_pretrained(tmp_path / "base")
    if tokens:
        base.resize_token_embeddings(tokens, mean_resizing=False)
    return peft.get_peft_model(
        base, peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, **lora)
    )


def saved(model, tmp_path, **options):
    with Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save(1, model, **options)
    return tmp_path / "run"


def test_a_scale_that_was_set_on_the_layers_counts(tmp_path):
    model = adapted(tmp_path)
    layers = [module for module in model.modules() if hasattr(module, "set_scale")]
    for layer in layers:
        layer.set_scale("default", 0.5)
    convert(saved(model, tmp_path), tmp_path / "adapter", "--to peft")
    assert torch.equal(logits("LlamaForCausalLM", tmp_path / "base", tmp_path / "adapter"), model(TOKENS).logits)
    layers[0].set_scale("default", 0.25)
    assert "unevenly" in refused(saved(model, tmp_path), tmp_path / "uneven", "--to peft")
    model.disable_adapter_layers()
    assert "not merged" in refused(saved(model, tmp_path), tmp_path / "off", "--to hf")


def test_frozen_tensors_of_an_adapter_are_saved(tmp_path):
    model = adapted(tmp_path, modules_to_save=["lm_head"])
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            weight.data.normal_()
        weight.requires_grad_("lora_B" in name)
    convert(saved(model, tmp_path, only_trainable=True), tmp_path / "adapter", "--to peft")
    assert torch.equal(logits("LlamaForCausalLM", tmp_path / "base", tmp_path / "adapter"), model(TOKENS).logits)


def test_a_save_that_left_some_of_its_adapter_out_is_refused(tmp_path):
    model = adapted(tmp_path).requires_grad_(False)
    model.get_parameter("base_model.model.model.layers.0.self_attn.q_proj.lora_B.default.weight").requires_grad_()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("layerzero_ckpt.models.lora.is_of_peft", lambda name: False)
        saved(model, tmp_path, only_trainable=True)
    assert "lacks frozen tensors" in refused(tmp_path / "run", tmp_path / "adapter", "--to peft")


@pytest.mark.parametrize("only_trainable", [False, True])
def test_an_adapter_names_the_base_that_was_loaded_last(only_trainable, tmp_path):
    for folder in ("base", "tuned"):
        new_model("LlamaForCausalLM").save_pretrained(tmp_path / folder)
    model = peft.get_peft_model(transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base"), peft.LoraConfig())
    with Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.load(model, base=tmp_path / "tuned", weights_only=True)
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data.normal_(std=0.1)
        checkpointer.save(1, model, only_trainable=only_trainable)
    expected = model(TOKENS).logits
    convert(tmp_path / "run", tmp_path / "adapter", "--to peft")
    assert torch.equal(peft.AutoPeftModel.from_pretrained(tmp_path / "adapter")(TOKENS).logits, expected)
    convert(tmp_path / "run", tmp_path / "merged", "--to hf")
    torch.testing.assert_close(logits("LlamaForCausalLM", tmp_path / "merged"), expected, rtol=1e-4, atol=1e-4)
    assert "run had other values" in refused(tmp_path / "run", tmp_path / "wrong", f"--to peft --like {tmp_path}/base")


def test_added_tokens_go_along(tmp_path):
    model = adapted(tmp_path, tokens=40)
    convert(saved(model, tmp_path), tmp_path / "adapter", "--to peft")
    base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(40, mean_resizing=False)
    assert torch.equal(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(TOKENS).logits, model(TOKENS).logits)
    assert "40 tokens" in refused(saved(model, tmp_path, only_trainable=True), tmp_path / "lacking", "--to peft")


def test_added_tokens_go_along_when_the_base_is_gone(tmp_path):
    saved(adapted(tmp_path / "same"), tmp_path / "same")
    saved(adapted(tmp_path / "added", tokens=40), tmp_path / "added")
    for run, has_embedding in (("same", False), ("added", True)):
        shutil.rmtree(tmp_path / run / "base")
        convert(tmp_path / run / "run", tmp_path / run / "adapter", "--to peft")
        assert any("embed_tokens" in name for name in full(tmp_path / run / "adapter", tmp_path)) == has_embedding


def test_an_unknown_base_is_not_taken_to_have_the_runs_vocabulary(tmp_path):
    model = peft.get_peft_model(new_model("LlamaForCausalLM"), peft.LoraConfig())
    convert(saved(model, tmp_path), tmp_path / "adapter", "--to peft")
    assert any("embed_tokens" in name for name in full(tmp_path / "adapter", tmp_path))
    assert "--like" in refused(saved(model, tmp_path, only_trainable=True), tmp_path / "out", "--to peft")
    new_model("LlamaForCausalLM").config.save_pretrained(tmp_path / "like")
    convert(tmp_path / "run", tmp_path / "out", f"--to peft --like {tmp_path / 'like'}")


@pytest.mark.parametrize("only_trainable", [False, True])
def test_an_adapter_does_not_lose_batch_norm_statistics(only_trainable, tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    transformers.ResNetModel(config).save_pretrained(tmp_path / "base")
    base = transformers.ResNetModel.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["convolution"]))
    convert(saved(model, tmp_path, only_trainable=only_trainable), tmp_path / "unmoved", "--to peft")
    model.train()(torch.randn(2, 3, 8, 8))
    run = saved(model, tmp_path, only_trainable=only_trainable)
    assert "The run moved" in refused(run, tmp_path / "out", "--to peft")
    (tmp_path / "base").rename(tmp_path / "elsewhere")
    assert "may have moved" in refused(run, tmp_path / "out", "--to peft")
    assert "The run moved" in refused(run, tmp_path / "out", f"--to peft --like {tmp_path / 'elsewhere'}")
    convert(run, tmp_path / "out", "--to peft --ignore-argument track_running_stats")


def test_a_new_head_is_merged_with_a_base_that_never_had_one(tmp_path):
    model = adapted(tmp_path, "LlamaForSequenceClassification", task_type="SEQ_CLS")
    convert(saved(model, tmp_path, only_trainable=True), tmp_path / "merged", "--to hf")
    found = logits("LlamaForSequenceClassification", tmp_path / "merged")
    torch.testing.assert_close(found, model(TOKENS).logits, rtol=1e-4, atol=1e-4)


def test_a_trainable_weight_is_not_lost_with_a_save_that_has_no_optimizer(tmp_path):
    model = adapted(tmp_path)
    model.get_parameter("base_model.model.model.norm.weight").requires_grad_()
    assert "model.norm.weight" in refused(saved(model, tmp_path), tmp_path / "adapter", "--to peft")


def test_an_adapter_that_would_lose_a_trained_weight_is_refused(tmp_path):
    trained(tmp_path, *RUNS["plain"], also="base_model.model.model.norm.weight")
    assert "model.norm.weight" in refused(tmp_path / "run", tmp_path / "adapter", "--to peft")


def test_a_model_without_adapters_is_refused(tmp_path):
    new_model("LlamaForCausalLM").save_pretrained(tmp_path / "base")
    assert "no LoRA adapters" in refused(tmp_path / "base", tmp_path / "adapter", "--to peft")


def test_a_video_models_adapter_loads_into_its_pipeline(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16}
    diffusers.WanTransformer3DModel(**sizes, num_layers=1).save_pretrained(tmp_path / "base")
    inputs = (torch.randn(1, 16, 1, 4, 4), torch.tensor([3]), torch.randn(1, 5, 8))
    model, base = (diffusers.WanTransformer3DModel.from_pretrained(tmp_path / "base") for _ in range(2))
    model.add_adapter(peft.LoraConfig(r=4, lora_alpha=6, target_modules=["to_q", "to_out.0"], init_lora_weights=False))
    with Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save(1, model)
    expected = model(*inputs).sample
    assert not torch.allclose(base(*inputs).sample, expected, atol=1e-2)

    convert(tmp_path / "run", tmp_path / "adapter", "--to peft")
    parts = dict.fromkeys(("tokenizer", "text_encoder", "vae", "scheduler"))
    diffusers.WanPipeline(transformer=base, **parts).load_lora_weights(tmp_path / "adapter")
    torch.testing.assert_close(base(*inputs).sample, expected)
    convert(tmp_path / "run", tmp_path / "merged", "--to hf")
    torch.testing.assert_close(type(model).from_pretrained(tmp_path / "merged")(*inputs).sample, expected)
