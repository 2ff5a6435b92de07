"""What the tests of MindSpeed-LLM's model families share."""

import subprocess
from pathlib import Path

import pytest
import torch

from layerzero_ckpt.recipes.gpt_model import gpt_shapes
from tests.rigs.llm_recipes import DEEPSEEK, without

# At this rate, two steps give the biases a say in the choice of experts.
GROUPED_SIGMOID = """
    --num-experts 8 --moe-router-topk 4 --moe-router-num-groups 4 --moe-router-group-topk 2
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-bias-update-rate 0.1
    --moe-router-load-balancing-type none --moe-router-topk-scaling-factor 2.5
"""
DEEPSEEK3 = f"{without(DEEPSEEK, '--bf16')} {GROUPED_SIGMOID} --rope-scaling-mscale-all-dim 1"
LONG_ROPE = """
    --rope-scaling-type longrope --rope-scaling-original-max-position-embeddings 16 --longrope-freqs-type outer
    --long-factor 1,2,3,4 --short-factor 1,1,1.5,2
"""
INDEXER = "--enable-dsa-indexer --index-topk 8 --index-n-heads 16 --index-head-dim 8"
PROJECT = Path(__file__).resolve().parents[2]
NEWEST_PYTHON = PROJECT / ".venv/bin/python"


def newest_logits(folder, tokens):
    """By the transformers that scripts/test installs."""
    if not NEWEST_PYTHON.exists():
        pytest.skip("needs the transformers that scripts/test installs")
    file = folder.with_suffix(".pt")
    torch.save(tokens, file)
    code = "import sys, torch; from tests.rigs.llm_inputs import logits; _, folder, file = sys.argv; "
    code += "torch.save(logits(folder, torch.load(file)), file)"
    subprocess.run([NEWEST_PYTHON, "-c", code, folder, file], check=True, timeout=300, cwd=PROJECT)
    return torch.load(file)


def assert_shapes_are_foreseen(checkpoint, args):
    saved = vars(checkpoint.args)
    shapes = {name: checkpoint.info(name).shape for name in checkpoint.names()}
    assert gpt_shapes({**args, "vocab_size": saved["padded_vocab_size"]}) == shapes
