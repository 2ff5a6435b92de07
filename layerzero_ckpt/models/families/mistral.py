"""Mistral: a Llama without biases, whose layers may all have one sliding window."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.models.families import llama
from layerzero_ckpt.models.mapping import attention
from layerzero_ckpt.models.mapping.family import Detection, MegatronArguments
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.run import Run
from layerzero_ckpt.models.megatron.names import EMBEDDING


def _further_arguments(config: Config) -> MegatronArguments:
    values, inexpressible = llama.FAMILY.further_arguments(config)
    if config["sliding_window"]:
        earlier_tokens = config["sliding_window"] - 1
        values = {"window_size": (earlier_tokens, 0), **values}
    return MegatronArguments(values, inexpressible)


def _window_settings(run: Run) -> Config:
    window = attention.window_of(run)
    if window is None:
        return {"sliding_window": None}
    if not all(attention.windowed_layers(run)):
        raise run.inexpressible(attention.WINDOW_PATTERN)
    return {"sliding_window": window.size}


FAMILY = dataclasses.replace(
    llama.FAMILY,
    name="mistral",
    architecture="MistralForCausalLM",
    detection=Detection(has=(EMBEDDING,), arguments=attention.has_window),
    rules=llama.rules(qkv_bias=False, proj_bias=False, mlp_bias=False),
    defaults={
        **llama.FAMILY.defaults,
        "sliding_window": 4096,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    },
    further_arguments=_further_arguments,
    window_settings=_window_settings,
)
