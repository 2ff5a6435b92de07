"""The recipes that MindSpeed-LLM and MindSpeed-MM ship. .ci/run names their sources; without those the tests skip."""

import re
from collections import Counter

import pytest
import torch

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.models.families.registry import detect_family
from layerzero_ckpt.models.mapping.latent import with_whole_projections
from layerzero_ckpt.models.settings.converted import changes_from_config
from layerzero_ckpt.recipes.arguments import MINDSPEED_LLM_DEFAULTS, parse_flags
from layerzero_ckpt.recipes.gpt_model import gpt_shapes
from layerzero_ckpt.recipes.launches import launches_in
from layerzero_ckpt.recipes.limits import unknown_line
from layerzero_ckpt.recipes.report import examine
from layerzero_ckpt.tensors.lazy import zeros
from tests.rigs import manual, sources
from tests.rigs.bash import arguments_under_bash

COUNTS = {"MINDSPEED_LLM": (193, 121), "MINDSPEED_MM": (100, 64)}  # all that train, and those that are accepted


@pytest.fixture(scope="module", params=COUNTS)
def program(request):
    return request.param


@pytest.fixture(scope="module")
def findings(program):
    (checkout,) = sources.folders(program)
    return examine(checkout / "examples", {})


def test_every_recipe_is_counted_and_those_of_served_programs_are_accepted(program, findings):
    accepted = [finding for finding in findings if finding.accepted.answer]
    assert (len({finding.script for finding in findings}), len(accepted)) == COUNTS[program]
    assert all("no part" in finding.accepted.reason for finding in findings if finding.accepted.answer is False)


def test_the_manual_has_each_group_with_its_counts(findings):
    recipes = Counter(finding.group for finding in findings if finding.group)
    accepted = Counter(finding.group for finding in findings if finding.accepted.answer)
    exporting = Counter(finding.group for finding in findings if finding.exports.answer)
    rows = [f"| {group} | {count} | {exporting[group]} |" for group, count in accepted.items()]
    rows += [f"| {group} | {count} |" for group, count in recipes.items() if group not in accepted]
    assert [row for row in rows if row not in manual.text_of("docs/recipes.md")] == []


def test_the_flags_are_those_that_bash_passes(program, findings, tmp_path):
    (checkout,) = sources.folders(program)
    compared = 0
    findings = [finding for finding in findings if finding.accepted.answer or finding.group == "MindSpore"]
    for number, finding in enumerate(findings):
        script = checkout / finding.script
        (launch,) = launches_in(script, {})
        text = re.sub(r"=<\w+>", "=filled_in", script.read_text())
        if re.search(r"^\s*exit|config_path=", text, re.MULTILINE):  # it looks for files, or has its flags in one
            continue
        if any(map(unknown_line, launch.words)):  # its batch size follows from a file of hosts
            continue
        (expected,) = arguments_under_bash(
            re.sub(r"(?m)^\s*source ", "# ", text), launch.program, tmp_path / str(number)
        )
        assert launch.words == expected, script
        compared += 1
    assert compared >= 0.8 * len([finding for finding in findings if "FSDP2 trainer" not in finding.group])


def test_no_recipe_is_stopped_by_a_base_with_the_config_of_its_own_export():
    (checkout,) = sources.folders("MINDSPEED_LLM")
    compared = 0
    for script in (checkout / "examples/mcore").rglob("*.sh"):
        for launch in launches_in(script, {}):
            args = {**MINDSPEED_LLM_DEFAULTS, "norm_epsilon": 1e-5, **parse_flags(launch.words), "num_layers": 8}
            args |= {"num_experts": args.get("num_experts") and 16, "lora_target_modules": None, "vocab_size": 8}
            tensors = {name: zeros(torch.float32, shape) for name, shape in gpt_shapes(args).items()}
            tensors = with_whole_projections(tensors, args["num_attention_heads"])
            family = detect_family(tensors, args)
            try:
                family.require_expressible(args)
                shape, behaviour = family.to_settings(tensors, args)
            except Mismatch:  # it has no export
                continue
            config = family.complete({**shape, **behaviour, "vocab_size": 8})
            assert changes_from_config(family, config, args) == [], script
            compared += 1
    assert compared >= 97
