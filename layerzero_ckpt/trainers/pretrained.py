"""Whether a LoRA run can get its frozen weights from its pretrained model again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from layerzero_ckpt.formats.hf.by_class import installed_config, vocabulary_of

_DEFAULT_LABELS = 2  # a config with this many does not list them


def may_have_new_weights(model: Any) -> bool:
    """Tell whether a peft model differs from its pretrained folder in its class, its vocabulary or its labels.

    transformers then draws some weights at random, such as a classifier's pooler, and a restart draws others.
    """
    name = getattr(model, "name_or_path", None)
    stored = installed_config(name) if name else {}
    if not stored:
        return False
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    classes = {kind.__name__ for kind in type(base).__mro__}
    live = base.config.to_dict()
    return (
        classes.isdisjoint(stored.get("architectures") or ())
        or vocabulary_of(stored) != vocabulary_of(live)
        or _labels_of(stored) != _labels_of(live)
    )


def _labels_of(config: Mapping[str, Any]) -> int:
    return len(config.get("id2label") or ()) or _DEFAULT_LABELS
