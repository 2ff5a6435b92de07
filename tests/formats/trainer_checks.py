"""What the tests of other trainers' checkpoints have in common."""

import json

import torch
from typer.testing import CliRunner

import layerzero_ckpt
from layerzero_ckpt.cli import build
from tests.formats.support import assert_same, convert
from tests.rigs.trainer_jobs import logits


def command(*words, status=0):
    result = CliRunner().invoke(build(), list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def listed(root, status=0):
    """Return the current iteration, and each iteration's state."""
    listing = json.loads(command("list", root, "--json", status=status).stdout)
    return listing["current"], {row["iteration"]: row["state"] for row in listing["checkpoints"]}


def assert_holds(source, state):
    checkpoint = layerzero_ckpt.open(source)
    assert checkpoint.parts == list(state)
    for part, expected in state.items():
        assert_same({name: checkpoint.read(name, part) for name in checkpoint.names(part)}, expected)


def assert_exports(source, destination, expected, flags=""):
    """Compare the logits of the export with the live model's. A merge of adapters sums in another order."""
    import transformers

    convert(source, destination, f"--to hf {flags}")
    exported = transformers.AutoModelForCausalLM.from_pretrained(destination)
    torch.testing.assert_close(logits(exported), expected)


def assert_copies(root, destination):
    """`copy` gives the same files and no others, and `verify --all` passes them."""

    def contents(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    command("copy", root, destination)
    assert contents(destination) == contents(root)
    assert command("verify", destination, "--all").stdout.count(": OK") == len(listed(root)[1])
