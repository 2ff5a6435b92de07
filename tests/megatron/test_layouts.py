"""Saved on one layout or under one wrapper, resumed on another."""

import pytest
import torch

from tests.megatron.support import COMPARABLE, DISTOPT, EP2, MOE, NO_DROPOUT, PP2, TP2, UNTIED, VPP, loss_gap
from tests.rigs.exhaustive import cases
from tests.rigs.job import only_setup
from tests.rigs.runs import PARTS, assert_same_parts

GQA = f"{NO_DROPOUT} --swiglu --num-attention-heads 8 --group-query-attention --num-query-groups 4"
UNEVEN = "--pipeline-model-parallel-size 3 --decoder-first-pipeline-num-layers 1 --decoder-last-pipeline-num-layers 1"
# name: the model, then the flags and the ranks before and after
MOVES = {
    "tp2-to-pp2": (GQA, (TP2, 2), (PP2, 2)),
    "virtual-pipeline-to-dp4": (NO_DROPOUT, (VPP, 2), ("", 4)),
    "fsdp1-to-tp2": (f"{COMPARABLE} --ema", ("--fsdp 1", 2), (TP2, 2)),
    "distributed-optimizer-to-fsdp2": (COMPARABLE, (DISTOPT, 2), ("--fsdp 2", 2)),
    "ep2-to-ep1": (f"{NO_DROPOUT} {MOE}", (EP2, 2), ("", 2)),
}
MORE_MOVES = {
    "tp2-to-tp4": (GQA, (TP2, 2), ("--tensor-model-parallel-size 4", 4)),
    "tp2-to-tp1": (GQA, (TP2, 2), ("", 1)),
    "tp2-to-uneven-stages": (GQA, (TP2, 2), (UNEVEN, 3)),
    "fsdp1-to-virtual-pipeline": (f"{COMPARABLE} --ema", ("--fsdp 1", 2), (f"{VPP} {DISTOPT}", 2)),
    "ep2-to-ep4": (f"{NO_DROPOUT} {MOE}", (EP2, 2), (f"{DISTOPT} --expert-model-parallel-size 4", 4)),
    "dp2-to-dp3": (f"{COMPARABLE} --global-batch-size 12 {UNTIED}", ("--fsdp 2", 2), (DISTOPT, 3)),
}


@pytest.mark.parametrize(
    "move",
    cases(MOVES | MORE_MOVES, exhaustive=["tp2-to-tp4", "tp2-to-tp1", "ep2-to-ep4", "fsdp1-to-virtual-pipeline"]),
)
def test_training_goes_on_as_in_the_unbroken_run(megatron, unbroken, move):
    model, (before, saved_world), (after, world) = (MOVES | MORE_MOVES)[move]
    base = unbroken(f"{model} {before}", saved_world)
    resumed = megatron.run(f"{model} {after} --load {base.halfway}", world)
    assert_same_parts(resumed.state(3), base.run.state(3), PARTS)
    assert loss_gap(resumed, base.run) < 1e-5
    for fact in ("train_samples", "adam_step", "lr"):
        assert resumed.ranks[-1].facts[4][fact] == base.run.ranks[-1].facts[4][fact]


@pytest.mark.parametrize("move", cases(MOVES, exhaustive=MOVES.keys() - {"tp2-to-pp2"}))
def test_without_the_optimizer_it_does_not(megatron, unbroken, move):
    model, (before, saved_world), (after, world) = MOVES[move]
    base = unbroken(f"{model} {before}", saved_world)
    resumed = megatron.run(f"{model} {after} --load {base.halfway} --no-load-optim", world)
    assert_same_parts(resumed.state(3), base.run.state(3), ["model"])
    assert loss_gap(resumed, base.run) > 1e-3


def test_experts_are_cut_for_tp(megatron, unbroken):
    """Such a job cannot train on a CPU, since it needs sequence parallelism."""
    base = unbroken(f"{NO_DROPOUT} {MOE} {EP2}")
    resumed = megatron.run(f"{MOE} {TP2} --load {base.halfway}", hook=only_setup)
    assert_same_parts(resumed.state(3), base.run.state(3))


def test_fp32_masters_and_the_scaler_move_to_another_wrapper(megatron, unbroken):
    flags = "--fp16 --initial-loss-scale 128 --loss-scale-window 2"
    base = unbroken(flags)
    resumed = megatron.run(f"{flags} {DISTOPT} {TP2} --load {base.halfway}", 4, hook=only_setup)
    assert_same_parts(resumed.state(3), base.run.state(3))
    assert {rank.facts[3]["loss_scale"] for rank in resumed.ranks} == {256}


def test_new_padding_rows_are_zero_and_a_warning_says_that_the_loss_shifts(megatron, unbroken):
    base = unbroken()
    flags = f"{TP2} --make-vocab-size-divisible-by 64 --load {base.halfway}"
    resumed = megatron.run(flags, hook=only_setup)
    for part in ("model", "exp_avg", "exp_avg_sq"):
        found, saved = (run.state(3)[part]["embedding.word_embeddings.weight"] for run in (resumed, base.run))
        assert torch.equal(found, torch.cat([saved, torch.zeros(32, 32)]))
    assert resumed.log.count("The loss shifts") == 1


def test_on_another_layout_the_random_streams_are_new_distinct_and_repeatable(megatron, unbroken):
    def draws(flags):
        run = megatron.run(f"{TP2} {flags}", 4, hook=only_setup)
        return [rank.draws[run.start] for rank in run.ranks], run.log

    base = unbroken()
    (resumed, log), (again, _) = draws(f"--load {base.halfway}"), draws(f"--load {base.halfway}")
    (later, _), (fresh, _) = draws(f"--load {base.root}"), draws("")
    assert resumed == again
    assert log.count("RNG") == 1
    for others in (later, fresh, [rank.draws[0] for rank in base.run.ranks]):
        assert not {x for rank in resumed for x in rank.values()} & {x for rank in others for x in rank.values()}
    assert len({rank["model-parallel-rng"] for rank in resumed}) == 4
    # Dropout outside the parallel regions must agree within a TP group, or its replicas drift apart.
    device = [rank["device"] for rank in resumed]
    assert device[0] == device[1] != device[2] == device[3]
