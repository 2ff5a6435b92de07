"""Exports know every argument of the Ascend stack. A name that fails here belongs on a list of known_arguments.py."""

import re

import pytest

import layerzero_ckpt
from layerzero_ckpt.models.megatron.known_arguments import NEUTRAL, is_known
from tests.formats.argument_scan import names_in
from tests.rigs import sources
from tests.rigs.llm_recipes import QWEN3_FP32

PACKAGES = {
    "MEGATRON": "megatron/training",
    "MINDSPEED": "mindspeed",
    "MINDSPEED_LLM": "mindspeed_llm",
    "MINDSPEED_MM": "mindspeed_mm",
}


@pytest.mark.parametrize("program", PACKAGES)
def test_every_argument_in_the_sources_is_known(program):
    (folder,) = sources.folders(program)
    scripts = [] if program == "MEGATRON" else folder.glob("p*train_*.py")
    names = names_in([folder / PACKAGES[program], *scripts])
    assert len(names) > 100
    assert {name: place for name, place in names.items() if not is_known(name)} == {}


def test_every_argument_of_a_real_run_is_known(llm):
    checkpoint = layerzero_ckpt.open(llm.trained(QWEN3_FP32, ranks=1).root)
    names = [*vars(checkpoint.args), *checkpoint.training_state("dropped_args").dropped_args]
    assert len(names) > 700
    assert [name for name in names if not is_known(name)] == []


@pytest.mark.parametrize("family", ["qwen3", "qwen25", "llama2", "seed_oss", "magistral"])
def test_no_ordinary_recipe_has_a_flag_that_stops_an_export(family):
    (folder,) = sources.folders("MINDSPEED_LLM")
    texts = [file.read_text() for file in (folder / "examples/mcore" / family).glob("*.sh")]
    recipes = [text for text in texts if re.search(r"(pre|post)train_gpt\.py", text) and "--num-experts" not in text]
    assert recipes
    for text in recipes:
        names = {flag.replace("-", "_") for flag in re.findall(r"--([a-z0-9-]+)", text)}
        assert names & NEUTRAL.keys() <= {"spec"}
        assert all(spec.split() in NEUTRAL["spec"] for spec in re.findall(r"--spec +(\S+ +\w+)", text))
