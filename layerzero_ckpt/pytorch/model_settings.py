"""Stops a plain job whose model has other settings than the checkpoint that it loads was trained with."""

from __future__ import annotations

import json
from collections.abc import Collection

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.errors import treat_as_corrupt
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.models.settings.changes import Change, require_allowed
from layerzero_ckpt.state import hf_model
from layerzero_ckpt.state.plain import Models


def require_same_settings(
    coordinator: Coordinator, model: Models, checkpoint: Checkpoint, allow_change: Collection[str]
) -> None:
    """Compare the config of a model of transformers or Diffusers with the checkpoint's. A step of all ranks.

    Raises:
        Mismatch: A setting differs that changes what the model computes, and `allow_change` does not name it.
    """

    def check() -> None:
        changes = _changes(model, checkpoint)
        require_allowed(checkpoint.location, changes, allow_change, lambda names: f"allow_change={names}")

    coordinator.run_on_rank_0(check)


def _changes(model: Models, checkpoint: Checkpoint) -> list[Change]:
    saved = checkpoint.training_state("hf_config", "adapter_configs")
    if not saved.hf_config and not saved.adapter_configs:
        return []
    from layerzero_ckpt.models.settings.configs import adapter_changes, config_changes

    changes = []
    with treat_as_corrupt(checkpoint.location):
        if saved.hf_config:
            configs = hf_model.comparable_configs(model, json.loads(saved.hf_config))
            if configs:
                changes += config_changes(*configs)
        if saved.adapter_configs:
            changes += adapter_changes(json.loads(saved.adapter_configs), hf_model.scaled_adapter_configs(model))
    return changes
