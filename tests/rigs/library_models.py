"""Tiny models of transformers' classes, with large random weights."""

import pytest

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "MixtralForCausalLM": {**SIZES, "num_key_value_heads": 2, "num_local_experts": 12},  # 10 sorts before 2 as text
    "Qwen3MoeModel": {**SIZES, "num_key_value_heads": 2, "num_experts": 8, "moe_intermediate_size": 8},
    "GPTNeoXForCausalLM": SIZES,
    "GPT2Model": {"vocab_size": 32, "n_embd": 16, "n_layer": 1, "n_head": 2},
    "LlamaModel": SIZES,
    "LlamaForSequenceClassification": {**SIZES, "num_labels": 3},
    "BertForPreTraining": SIZES,
    "T5ForConditionalGeneration": {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1},
    "ViTModel": {**SIZES, "image_size": 8, "patch_size": 4},
    "NomicBertModel": SIZES,  # cuts a fused projection as it loads
}


def new_model(class_name, **settings):
    if not hasattr(transformers, class_name):
        pytest.skip("this transformers lacks the class")
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**{**MODELS.get(class_name, SIZES), **settings}))
    for weight in model.parameters():
        weight.data.normal_()
    return model
