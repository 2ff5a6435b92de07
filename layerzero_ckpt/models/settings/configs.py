"""Compares two configs of one model: transformers', Diffusers', peft's, or MindSpeed-MM's model.json."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping

from layerzero_ckpt.models import lora
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.rope import SCALED_BY_LENGTH
from layerzero_ckpt.models.settings.changes import Change, is_same_value

_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")
_LENGTH = "max_position_embeddings"
# Keys that leave the logits as they are, or whose effect shows in the names and shapes of the tensors.
_NO_SETTING = re.compile(
    r"""
    _.* | .*_version | .*name_or_path | architectures | model_type | auto_map | custom_pipelines | tokenizer_.*
    | .*dtype | quantization_config | .*_implementation | .*flash_?att.* | .*cache | .*_plan | pretraining_tp
    | gradient_checkpointing | chunk_size_feed_forward | use_.*kernels? | torchscript | use_bfloat16 | return_dict.*
    | output_(attentions|hidden_states|router_logits|scores|past) | num_logits_to_keep
    | .*dropout.* | .*drop(_prob|_rate)? | .*drop_path.* | .*(jitter|noise).* | mask_(time|feature)_.*
    | apply_spec_augment | .*loss.* | seq_aux | .*initializer.* | init_.*
    | (bos|eos|pad|sep|unk|decoder_start|forced_bos|forced_eos)_token_id | .*suppress_tokens | forced_decoder_ids
    | (max|min)_length | do_sample | temperature | top_[kp] | num_beams | early_stopping | .*_penalty
    | no_repeat_ngram_size | task_specific_params | finetuning_task | problem_type | id2label | label2id | num_labels
    | vocab_size | tie_word_embeddings | (num|n)_(hidden_|decoder_|nextn_predict_)?layers? | (en|de)coder_layers | depth
    | max_window_layers
    """,
    re.VERBOSE,
)
_ADAPTER_SCALE = (lora.ALPHA, "alpha_pattern", "use_rslora")


def is_setting(key: str) -> bool:
    """Tell whether a key of a config can change what the model computes without showing in its tensors."""
    return not _NO_SETTING.fullmatch(key)


def config_changes(saved: Config, current: Config, counts: Callable[[str], bool] = is_setting) -> list[Change]:
    """List the settings that both configs have, and that differ. Both must have transformers' defaults filled in."""
    return list(_section_changes(saved, current, "", counts))


def adapter_changes(saved: Mapping[str, Config], current: Mapping[str, Config]) -> list[Change]:
    """List the changes to the scale of peft's adapters, given their configs by the adapter's name."""
    changes = []
    for name in saved:
        if name in current:
            changes += config_changes(saved[name], current[name], _ADAPTER_SCALE.__contains__)
    return changes


def _section_changes(saved: Config, current: Config, path: str, counts: Callable[[str], bool]) -> Iterator[Change]:
    for key, now in current.items():
        if key not in saved or not counts(key):
            continue
        then = saved[key]
        if key == _LENGTH and not _scales_by_length(current):
            continue
        if key in _ROPE_SECTIONS:
            yield from _rope_changes(then or {}, now or {}, f"{path}{key}.")
        elif isinstance(then, Mapping) and isinstance(now, Mapping) and not key.endswith("_pattern"):
            yield from _section_changes(then, now, f"{path}{key}.", counts)
        elif key == "layer_types" and then and now:  # a job may take only the first layers
            if any(one != other for one, other in zip(then, now)):
                yield Change(path + key, then, now)
        elif not is_same_value(then, now):
            yield Change(path + key, then, now)


def _rope_changes(saved: Config, current: Config, path: str) -> Iterator[Change]:
    """Compare RoPE's parameters, where a key that only one side has counts too."""
    then = _with_one_type(saved)
    now = _with_one_type(current)
    for key in {**then, **now}:
        if not is_same_value(then.get(key), now.get(key)):
            yield Change(path + key, then.get(key), now.get(key))


def _with_one_type(rope: Config) -> Config:
    parameters = dict(rope)
    oldest_spelling = parameters.pop("type", "default")
    return {"rope_type": oldest_spelling, **parameters}


def _scales_by_length(config: Config) -> bool:
    return any(_with_one_type(config.get(key) or {})["rope_type"] in SCALED_BY_LENGTH for key in _ROPE_SECTIONS)
