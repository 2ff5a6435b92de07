"""The file that `layerzero-ckpt doctor --report` writes. It is made to be sent to others, so it holds no secret."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from layerzero_ckpt.errors import StorageError
from layerzero_ckpt.messages import log

# The only variables whose values are reported.
_SETTINGS = """
    ASCEND_LAUNCH_BLOCKING ASCEND_RT_VISIBLE_DEVICES CPU_AFFINITY_CONF CUDA_VISIBLE_DEVICES GLOO_SOCKET_IFNAME
    HCCL_SOCKET_IFNAME INF_NAN_MODE_ENABLE LAYERZERO_CKPT_PORTS PYTORCH_NPU_ALLOC_CONF TASK_QUEUE_ENABLE
"""
_SECRET_NAME = re.compile(r"KEY|SECRET|TOKEN|PASSW|CREDENTIAL|(^|_)[AS]K($|_)", re.IGNORECASE)
_SHORTEST_SECRET = 6  # a shorter value, such as that of TOKENIZERS_PARALLELISM, would match ordinary words


def settings() -> dict[str, str]:
    """Return the environment's variables that bear on a save."""
    return {name: os.environ[name] for name in _SETTINGS.split() if name in os.environ}


class _Warnings(logging.Handler):
    """Collects the package's warnings."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())


@contextmanager
def reporting(file: str | None, facts: Mapping[str, object], results: Mapping[str, object]) -> Iterator[None]:
    """Write the report as the block ends, with the warnings, the error and the results that it has had by then."""
    warnings = _Warnings()
    log.addHandler(warnings)
    failure = None
    try:
        yield
    except BaseException as error:
        failure = f"{type(error).__name__}: {error}"
        raise
    finally:
        log.removeHandler(warnings)
        if file:
            _write(file, {**facts, **results, "warnings": warnings.lines, "error": failure})


def _write(file: str, report: Mapping[str, object]) -> None:
    try:
        Path(file).write_text(json.dumps(_without_secrets(report), indent=2) + "\n")
    except OSError as error:
        raise StorageError(f"cannot write {file}: {error.strerror}.", remedy="Name another in --report.") from error


def _without_secrets(value: object) -> object:
    """Blank what a store's error may have quoted: the credentials in a URL, and the environment's secrets."""
    from layerzero_ckpt.io.locations import redact

    if isinstance(value, Mapping):
        return {key: _without_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    if not isinstance(value, str):
        return value
    text = redact(value)
    for name, secret in os.environ.items():
        if _SECRET_NAME.search(name) and len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, f"${name}")
    return text
