"""The samples with their truth, and the command run in this process."""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from layerzero_ckpt.cli import build

SAMPLES = Path(__file__).resolve().parents[1] / "data/mindspeed"
WEIGHTS_ONLY = "--no-load-optim --no-load-rng"
LETTERS = [folder.name[0] for folder in sorted(SAMPLES.iterdir()) if folder.name[0] != "s"]


def sample(letter):
    (folder,) = SAMPLES.glob(f"{letter}_*")
    return folder


def case(letter):
    return json.loads((sample(letter) / "case.json").read_text())


def truth(letter, part="model"):
    everything = load_file(sample(letter) / "expected.safetensors")
    return {name.removeprefix(f"{part}."): t for name, t in everything.items() if name.startswith(f"{part}.")}


def convert(source, destination, flags="", status=0):
    """Gives the result, whose `stderr` has the warnings and errors."""
    result = CliRunner().invoke(
        build(), ["convert", str(source), str(destination), *flags.split()], catch_exceptions=False
    )
    assert result.exit_code == status, result.stderr
    return result


def refused(source, destination, flags="", status=1):
    """Gives the message, once it is clear that nothing was written."""
    before = set(destination.parent.iterdir())
    message = convert(source, destination, flags, status).stderr
    assert set(destination.parent.iterdir()) == before
    return message


def full(source, folder, flags=""):
    """The source's tensors, as the safetensors library reads them from a full checkpoint."""
    convert(source, folder / "full.safetensors", f"--force {flags}")
    return {name: tensor.clone() for name, tensor in load_file(folder / "full.safetensors").items()}


def load(file):
    with torch.serialization.safe_globals([argparse.Namespace]):
        return torch.load(file, weights_only=True)


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    assert expected
    for name, tensor in expected.items():
        torch.testing.assert_close(found[name], tensor, rtol=0, atol=0, msg=lambda text, name=name: f"{name}: {text}")


def flip(file, data):
    """Flip one bit where the file holds these bytes."""
    content = bytearray(file.read_bytes())
    content[content.index(data) + 1] ^= 1
    file.write_bytes(content)
