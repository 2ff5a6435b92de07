"""The manual's training commands, on the real programs, with a tiny model's flags for `$ARGS`."""

import pytest

import layerzero_ckpt
from tests.rigs import manual
from tests.rigs.llm_recipes import QWEN3
from tests.rigs.plain import cli
from tests.rigs.tiny_wan import LAYERZERO


def train(program, recipe, flags, folders):
    words = [str(folders.get(word, word)) for word in flags]
    return program.run(f"{recipe} {' '.join(words)}")


def follow_readme(program, script, recipe, root):
    """Starts a run, resumes it with the same command, and exports it."""
    (flags,) = manual.training_flags("README.md", script)
    folders = {root.name: root}
    assert train(program, f"{recipe} --exit-interval 2", flags, folders).steps == [1, 2]
    assert train(program, recipe, flags, folders).steps == [3, 4]
    (export,) = [words for words in manual.commands("README.md") if words[1:3] == ["convert", root.name]]
    status, _, errors = cli(*export[1:])
    assert status == 0, errors


def test_the_readme_trains_and_exports_wan(mm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow_readme(mm, "pretrain_sora.py", LAYERZERO, tmp_path / "wan_ckpt")


def test_the_readme_trains_and_exports_qwen3(llm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow_readme(llm, "pretrain_gpt.py", QWEN3, tmp_path / "qwen_ckpt")


@pytest.mark.parametrize("flags", manual.training_flags("docs/megatron.md", "pretrain_gpt.py"), ids=" ".join)
def test_the_commands_for_megatron_train_and_save(llm, flags, tmp_path):
    folders = {"ckpt": tmp_path / "ckpt", "qwen_hf": llm.hugging_face("qwen3")}
    assert train(llm, QWEN3, flags, folders).steps == [1, 2, 3, 4]
    assert layerzero_ckpt.open(folders["ckpt"]).iteration == 4
