"""Checkpoints that the stock MindSpeed-LLM and MindSpeed-MM wrote: see tests/ascend/write_samples.py."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import layerzero_ckpt
from layerzero_ckpt.cli import build
from layerzero_ckpt.models.wrapper_names import bare_name
from tests.formats.support import convert

SAMPLES = Path(__file__).resolve().parents[1] / "data/programs"
TRUTHS = {
    "llm_converted_tp2_pp2": "llm",
    "llm_tp2": "llm",
    "llm_lora": "llm_lora",
    "mm_ddp": "mm",
    "mm_layerzero": "mm",
    "mm_fsdp2": "mm_fsdp2",
}


def assert_live_models_tensors(found, sample):
    expected = load_file(SAMPLES / f"{TRUTHS[sample]}.safetensors")
    found, expected = ({bare_name(name): value.float() for name, value in each.items()} for each in (found, expected))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("sample", TRUTHS)
def test_it_opens_with_the_tensors_of_the_live_model(sample):
    with layerzero_ckpt.open(SAMPLES / sample) as checkpoint:
        assert checkpoint.iteration == 1
        assert_live_models_tensors({name: checkpoint.read(name) for name in checkpoint.names()}, sample)


@pytest.mark.parametrize("sample", TRUTHS)
def test_it_verifies(sample):
    result = CliRunner().invoke(build(), ["verify", str(SAMPLES / sample)], catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("sample", [name for name in TRUTHS if "lora" not in name])
def test_it_converts(sample, tmp_path):
    convert(SAMPLES / sample, tmp_path / "model.safetensors")
    assert_live_models_tensors(load_file(tmp_path / "model.safetensors"), sample)
