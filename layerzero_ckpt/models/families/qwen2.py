"""Qwen2 and Qwen2.5: a Llama with a bias on queries, keys and values, and a window that is set layer by layer."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.models.families import llama
from layerzero_ckpt.models.mapping import attention
from layerzero_ckpt.models.mapping.family import Detection
from layerzero_ckpt.models.mapping.language import FIRST_ATTENTION
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.run import Run
from layerzero_ckpt.models.megatron.names import EMBEDDING

_FULL = "full_attention"
_SLIDING = "sliding_attention"


def _window_settings(run: Run) -> Config:
    window = attention.window_of(run)
    if window is None:
        return {"use_sliding_window": False, "layer_types": [_FULL] * run.layers}
    return {
        "sliding_window": window.size,
        "use_sliding_window": True,
        "max_window_layers": 0,
        "layer_types": [_SLIDING if is_windowed else _FULL for is_windowed in attention.windowed_layers(run)],
    }


FAMILY = dataclasses.replace(
    llama.FAMILY,
    name="qwen2",
    architecture="Qwen2ForCausalLM",
    detection=Detection(
        has=(EMBEDDING, FIRST_ATTENTION + "linear_qkv.bias"),
        lacks=(FIRST_ATTENTION + "linear_proj.bias",),
    ),
    rules=llama.rules(qkv_bias=True, proj_bias=False, mlp_bias=False),
    defaults={**llama.FAMILY.defaults, "max_position_embeddings": 32768, "num_key_value_heads": 32},
    window_settings=_window_settings,
)
