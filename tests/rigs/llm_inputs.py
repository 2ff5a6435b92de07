"""A tokenizer, text and tiny Hugging Face models, all made here. These run with MindSpeed-LLM's transformers."""

import json
import random

import torch

# With the four special tokens there are fewer words than the model's 128 rows, as in Qwen3.
_WORDS = [f"w{number}" for number in range(116)]
_SIZES = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-6,
    "initializer_range": 0.2,
    "rope_theta": 1000000.0,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True}
# Each with its model type and its own settings.
MODELS = {
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3_untied": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS),
    "qwen2_moe": ("qwen2_moe", {**_EXPERTS, "shared_expert_intermediate_size": 48}),
}


def write_tokenizer(folder):
    import tokenizers
    import transformers

    vocabulary = [*_WORDS, "<unk>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(vocabulary)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        unk_token="<unk>",
        pad_token="<|endoftext|>",
        eos_token="<|im_end|>",
        extra_special_tokens=["<|im_start|>"],
    ).save_pretrained(folder)


def write_text(file, kind):
    """`kind` is "corpus", "chats" or "pairs"."""
    draw = random.Random(0)

    def sentence(length):
        first, stride = draw.randrange(len(_WORDS)), draw.choice((1, 3))
        return " ".join(_WORDS[(first + i * stride) % len(_WORDS)] for i in range(length))

    def row():
        if kind == "corpus":
            return {"text": sentence(40)}
        if kind == "chats":
            return {"instruction": sentence(4), "input": "", "output": sentence(12)}
        return {"instruction": sentence(4), "input": "", "chosen": sentence(12), "rejected": sentence(12)}

    file.write_text("".join(json.dumps(row()) + "\n" for _ in range(200)))


def write_model(folder, name, tokenizer):
    """Random, and stored as the published ones are: in bf16, with one tensor for each expert."""
    import transformers

    torch.manual_seed(0)
    model_type, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **_SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data.uniform_(0.5, 1.5)
    model.bfloat16().save_pretrained(folder)
    file = folder / "config.json"
    # The published files have the older name, which the converter reads.
    file.write_text(file.read_text().replace("num_local_experts", "num_experts"))
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)


def logits(folder, tokens):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(tokens).logits.detach()


def logits_with_adapter(adapter, folder, tokens):
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return peft.PeftModel.from_pretrained(base, adapter)(tokens).logits.detach()
