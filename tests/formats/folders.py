"""Tiny models of transformers, their folders, and runs of them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from layerzero_ckpt import Checkpointer

transformers = pytest.importorskip("transformers")

needs_transformers_5 = pytest.mark.skipif(transformers.__version__.startswith("4."), reason="needs transformers 5")

SMALL = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
SMALL |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
TOKENS = torch.arange(3, 27).reshape(2, 12)


def small(kind, **settings):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the class")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**SMALL, **settings})
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def loaded(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=TOKENS).logits.float()


@torch.no_grad()
def moved(model):
    """The model with other values in what is trainable, as after some steps."""
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(torch.randn_like(weight), alpha=0.05)
    return model


def saved(model, root, **options):
    with Checkpointer(root) as checkpointer:
        checkpointer.save(1, model, **options)
    return root


def tensors_in(folder):
    return {name: value.clone() for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


def config_in(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def rewrite(folder, tensors, **settings):
    save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    (folder / "config.json").write_text(json.dumps({**config_in(folder), **settings}))
