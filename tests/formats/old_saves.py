"""Saves of earlier releases, with the tensors that they hold."""

from pathlib import Path

from safetensors.torch import load_file

OLD_LAYERS = Path(__file__).resolve().parents[1] / "data/format_1_layers"
OLD_EXPERTS = Path(__file__).resolve().parents[1] / "data/format_1_experts"


def old_truth(case, part="model"):
    everything = load_file(OLD_LAYERS / case / "expected.safetensors")
    return {name.removeprefix(f"{part}."): t for name, t in everything.items() if name.startswith(f"{part}.")}
