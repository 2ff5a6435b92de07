"""No file imports a test file: what tests share is in tests/rigs, or in a module of their folder."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imports_a_test_file(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names += [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            names.append(node.module or "")
    return any(name.rpartition(".")[2].startswith("test_") for name in names)


def test_no_file_imports_a_test_file():
    files = [*ROOT.glob("tests/**/*.py"), *ROOT.glob("benchmarks/**/*.py")]
    assert Path(__file__) in files
    assert [file for file in files if imports_a_test_file(file.read_text())] == []


@pytest.mark.parametrize("line", ["import tests.test_a", "from tests import test_a", "from .test_a import b"])
def test_each_form_of_import_is_found(line):
    assert imports_a_test_file(line)
