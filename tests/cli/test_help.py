"""--help, --version, and what a bug looks like from the command line."""

import re
import shlex
import subprocess
import sys
from importlib import metadata

import pytest

from layerzero_ckpt.cli import build
from layerzero_ckpt.convert.targets import TARGETS
from layerzero_ckpt.errors import InternalError
from layerzero_ckpt.formats import verification
from tests.formats.support import sample
from tests.rigs.manual import ROOT
from tests.rigs.plain import cli

COMMANDS = [command.name for command in build().registered_commands]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_a_switch_without_a_type(command):
    status, text, _ = cli(command, "--help")
    assert status == 0
    assert "--json" in text
    assert "bool" not in text.lower()


def test_the_main_help_lists_every_command_with_a_whole_sentence():
    status, text, _ = cli("--help")
    assert status == 0
    assert "--version" in text
    assert "bool" not in text.lower()
    listing = text.partition("Commands:")[2]
    assert set(COMMANDS) <= set(listing.split())
    assert "..." not in listing


def test_the_main_help_shows_how_to_train():
    _, text, _ = cli("--help")
    assert re.search(r"^ +torchrun .* -m patches pretrain_gpt.py", text, re.MULTILINE)


def test_the_help_of_convert_explains_each_format():
    _, text, _ = cli("convert", "--help")
    formats = text.partition("The formats of --to:")[2].partition("Examples:")[0]
    assert {line.split()[0] for line in formats.strip().splitlines()} == set(TARGETS)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_examples_in_a_commands_help_run(command, tmp_path, monkeypatch):
    for name in ("ckpt", "other_ckpt"):
        (tmp_path / name).symlink_to(ROOT / "tests/data/programs/llm_tp2")
    (tmp_path / "pretrain_qwen3.sh").symlink_to(ROOT / "examples/recipes/pretrain_qwen3.sh")
    monkeypatch.chdir(tmp_path)
    _, text, _ = cli(command, "--help")
    examples = re.findall(rf"^ +layerzero-ckpt ({command} .*)", text, re.MULTILINE)
    assert examples
    for example in examples:
        status, _, errors = cli(*shlex.split(example))
        assert status == 0, errors


def test_version_is_that_of_the_installed_package():
    assert cli("--version") == (0, f"layerzero-ckpt {metadata.version('layerzero-ckpt')}\n", "")


def test_no_help_and_no_version_imports_torch():
    script = f"""
import contextlib, sys
from layerzero_ckpt import cli, convert_to_megatron
for arguments in [["--version"], ["--help"], *([command, "--help"] for command in {COMMANDS})]:
    with contextlib.suppress(SystemExit):
        cli.build()(arguments)
with contextlib.suppress(SystemExit):
    convert_to_megatron.main(["--help"])
print(sorted({{"torch", "numpy", "megatron"}} & set(sys.modules)))
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60, check=True)
    assert process.stdout.splitlines()[-1] == "[]"


@pytest.mark.parametrize("bug", [InternalError("a bug"), KeyError("a bug")], ids=["InternalError", "KeyError"])
def test_a_bug_keeps_its_traceback(bug, monkeypatch):
    def fail(*_):
        raise bug

    monkeypatch.setattr(verification, "all_problems", fail)
    with pytest.raises(type(bug)) as caught:
        cli("verify", sample("a"))
    assert caught.traceback[-1].name == "fail"
