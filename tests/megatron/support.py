"""Flags and checks that the Megatron tests share."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.rigs.megatron import SAMPLES, Run, sample_flags
from tests.rigs.ranks import RanksFailed

TRACKER = "latest_checkpointed_iteration.txt"
TP2, PP2 = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
VPP = f"{PP2} --num-layers-per-virtual-pipeline-stage 1"
DISTOPT = "--use-distributed-optimizer"
UNTIED = "--untie-embeddings-and-output-weights"
MOE = "--num-layers 2 --num-experts 4 --disable-bias-linear --swiglu --moe-token-dispatcher-type alltoall"
EP2 = "--expert-model-parallel-size 2"
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"
# Megatron's clipping and weight decay see other parameters under FSDP, so they cannot be compared across wrappers.
COMPARABLE = f"{NO_DROPOUT} --clip-grad 0 --weight-decay 0"
PARTS = ("model", "exp_avg", "exp_avg_sq", "ema")
SCHEDULE = "--global-batch-size 24 --train-iters 20 --min-lr 1e-3 --weight-decay 0.1"


@dataclass
class Unbroken:
    """Six steps with saves at 3 and 6. Shared between tests: copy a folder before changing it."""

    run: Run
    root: Path
    halfway: Path  # the root as it was after step 3

    @classmethod
    def train(cls, server, flags, world, folder, **options):
        root, halfway = folder / "whole", folder / "halfway"
        run = server.pretrain(f"--save {root} --save-interval 3 {flags}", world, **options)
        assert run.steps == [1, 2, 3, 4, 5, 6]
        shutil.copytree(root / "iter_0000003", halfway / "iter_0000003")
        (halfway / TRACKER).write_text("3")
        return cls(run, root, halfway)


def assert_same_state(found, expected, parts=None):
    for part in parts or found.keys() | expected.keys():
        torch.testing.assert_close({part: found.get(part)}, {part: expected.get(part)}, rtol=0, atol=0)


def assert_exact_resume(resumed, unbroken, start=3):
    """Every later step ran again, and each rank's losses, random streams, counters and tensors are the same."""
    assert resumed.steps == list(range(start + 1, 7))
    assert_same_state(resumed.state(start), unbroken.state(start), PARTS)
    for found, expected in zip(resumed.ranks, unbroken.ranks, strict=True):
        assert found.losses == {step: expected.losses[step] for step in resumed.steps}
        for step in resumed.steps:
            assert found.draws[step] == expected.draws[step]
            assert found.facts[step] == expected.facts[step]
    assert_same_state(resumed.state(6), unbroken.state(6))


def loss_gap(resumed, unbroken):
    assert resumed.steps == [4, 5, 6]
    return max(abs(resumed.losses[step] - unbroken.losses[step]) for step in resumed.steps)


def refusal(server, flags, world=2, **options):
    """The message of the CheckpointError with which every rank stops before the first step."""
    with pytest.raises(RanksFailed) as caught:
        server.pretrain(flags, world, **options)
    errors = caught.value.errors
    assert len(errors) == world, caught.value
    assert all("\nlayerzero_ckpt.errors." in text for text in errors.values()), caught.value
    assert "consumed samples:" not in caught.value.log
    return errors[0].rpartition("\nlayerzero_ckpt.errors.")[2]


def iterations(root):
    return sorted(int(folder.name[5:]) for folder in root.glob("iter_" + "[0-9]" * 7))


def under_local_names(state):
    """Transformer Engine keeps a layer's norms inside the linear layers that follow them."""

    def local(name):
        name = name.replace("self_attention.linear_qkv.layer_norm_", "input_layernorm.")
        return name.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")

    return {part: {local(name): tensor for name, tensor in found.items()} for part, found in state.items()}


def flags_for(sample, root=None):
    return f"{sample_flags(sample)} {SCHEDULE} --load {root or SAMPLES / sample}"


def truth(sample):
    tensors = load_file(SAMPLES / sample / "expected.safetensors")
    parts = {p: {k.partition(".")[2]: t for k, t in tensors.items() if k.startswith(f"{p}.")} for p in PARTS}
    return {part: found for part, found in parts.items() if found}


def stock_weights(root, weights, **more):
    (root / "release/mp_rank_00").mkdir(parents=True)
    (root / TRACKER).write_text("release")
    file = root / "release/mp_rank_00/model_optim_rng.pt"
    torch.save({"model": weights, "checkpoint_version": 3.0, **more}, file)
    return file
