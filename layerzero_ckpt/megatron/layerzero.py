"""What is particular to MindSpeed's LayerZero, as a job's flags tell it."""

from __future__ import annotations

from layerzero_ckpt.megatron import versions


def is_enabled() -> bool:
    """Return whether the job has --layerzero."""
    return bool(getattr(versions.get_args(), "layerzero", False))


def config_path() -> str:
    """Return the YAML file in --layerzero-config."""
    return str(versions.get_args().layerzero_config)


def resume_path() -> str | None:
    """Return `ckpt_load_path` of --layerzero-config. MindSpeed loads it last, so it wins over --load."""
    import yaml  # only MindSpeed's jobs have it

    with open(config_path(), encoding="utf-8") as file:
        config = yaml.safe_load(file) or {}
    path: str | None = config.get("ckpt_load_path")
    return path
