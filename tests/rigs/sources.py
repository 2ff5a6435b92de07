"""Where the sources of the Ascend stack are. scripts/ascend sets these variables; without them the tests skip."""

import os
from pathlib import Path

import pytest

# Compiling would be half of each job's time. The source folders are never written to, so the bytecode goes here.
BYTECODE_CACHE = {
    "PYTHONPYCACHEPREFIX": str(Path(__file__).resolve().parents[2] / ".cache/ascend/bytecode"),
    "PYTHONDONTWRITEBYTECODE": None,
}


def environment(workspace):
    """Return the variables that every program's server has. They keep Hugging Face's libraries off the network."""
    return {
        **BYTECODE_CACHE,
        "HF_HOME": str(workspace / "huggingface"),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def folders(*variables):
    missing = [name for name in variables if not os.environ.get(name)]
    if missing:
        pytest.skip(f"needs {' and '.join(missing)}: run scripts/ascend")
    return [Path(os.environ[name]).resolve() for name in variables]
