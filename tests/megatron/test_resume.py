"""On the same layout, with dropout on: 3 steps, a resume and 3 steps are 6 steps, bit for bit."""

import argparse
import functools
import random

import numpy
import pytest
import torch

import layerzero_ckpt
from tests.megatron.hooks import evaluate_then_load
from tests.megatron.support import DISTOPT, EP2, MOE, PP2, TP2, TRACKER, VPP, loss_gap
from tests.rigs import job
from tests.rigs.exhaustive import cases
from tests.rigs.runs import PARTS, assert_exact_resume, assert_same_parts

CASES = {
    "dp2": ("", 2),
    "bf16-distributed-optimizer": (f"--bf16 {DISTOPT}", 2),
    "tp2-pp2": (f"{TP2} {PP2}", 4),
    "fsdp1": ("--fsdp 1", 2),
    "ema": ("--fsdp 1 --ema", 2),
}
MORE_CASES = {
    "fsdp2": ("--fsdp 2", 2),
    "virtual-pipeline": (VPP, 2),
    "moe-ep2-chained-optimizers": (f"--bf16 {DISTOPT} {MOE} {EP2}", 2),
    "fp16": ("--fp16 --initial-loss-scale 128 --loss-scale-window 2", 2),
    "bf16-ema-overlapped-gather": (f"--bf16 {DISTOPT} --ema --overlap-grad-reduce --overlap-param-gather", 2),
    "fsdp1-tp2-after-evaluation": (f"--fsdp 1 {TP2} --num-layers 2 --eval-iters 1 --eval-interval 3", 4),
    "fsdp1-pp2": (f"--fsdp 1 {PP2} --global-batch-size 4 --untie-embeddings-and-output-weights", 4),
    "weight-decay-schedule": ("--start-weight-decay 0.1 --end-weight-decay 0.5 --weight-decay-incr-style linear", 1),
}


@pytest.mark.parametrize("case", cases(CASES | MORE_CASES, exhaustive=["fsdp1-pp2"]))
def test_resume_is_bit_exact(megatron, unbroken, case):
    flags, world = (CASES | MORE_CASES)[case]
    base = unbroken(flags, world)
    assert_exact_resume(megatron.run(f"{flags} --load {base.halfway}", world), base.run)


@pytest.mark.parametrize("case", cases(CASES, exhaustive=["tp2-pp2", "fsdp1", "ema"]))
def test_resume_is_bit_exact_on_megatron_0_18(older_megatron, case):
    flags, world = CASES[case]
    base = older_megatron.trained(flags, world)
    assert_exact_resume(older_megatron.run(f"{flags} --load {base.halfway}", world), base.run)


def test_without_the_rng_state_the_losses_differ_on_megatron_0_18(older_megatron):
    base = older_megatron.trained()
    assert loss_gap(older_megatron.run(f"--load {base.halfway} --no-load-rng"), base.run) > 1e-4


def test_without_the_rng_state_the_losses_differ(megatron, unbroken):
    resumed = megatron.run(f"--load {unbroken().halfway} --no-load-rng")
    assert_same_parts(resumed.state(3), unbroken().run.state(3))
    assert loss_gap(resumed, unbroken().run) > 1e-4


def test_patching_and_saving_do_not_change_training(megatron, unbroken):
    stock = megatron.run("--fsdp 1 --ema", patches=False)
    patched = unbroken("--fsdp 1 --ema").run
    assert patched.losses == stock.losses
    assert_same_parts(patched.state(6), stock.state(6))


def draw_by_rank(job):
    def draw(step):
        from megatron.core.tensor_parallel import get_cuda_rng_tracker

        for _ in range(1 + torch.distributed.get_rank()):
            random.random(), numpy.random.rand(), torch.rand(1), torch.nn.functional.dropout(torch.ones(1).cuda())
            with get_cuda_rng_tracker().fork():
                torch.nn.functional.dropout(torch.ones(1).cuda())

    job.after_step = draw


def test_each_rank_gets_its_own_five_random_streams_back(megatron):
    base = megatron.train_unbroken("", 2, hook=draw_by_rank)
    first, second = (rank.draws[4] for rank in base.run.ranks)
    assert all(first[name] != second[name] for name in ("python", "numpy", "cpu", "device", "model-parallel-rng"))
    assert_exact_resume(megatron.run(f"--load {base.halfway}", hook=draw_by_rank), base.run)


def test_the_flop_count_goes_on(megatron, unbroken, tmp_path):
    def flops(folder):
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(folder / "model_0.pt", weights_only=True)["num_floating_point_operations_so_far"]

    megatron.run(f"--load {unbroken().halfway} --save {tmp_path} --save-interval 3")
    assert flops(tmp_path / "iter_0000006") == 2 * flops(unbroken().root / "iter_0000003") > 0


def test_a_growing_batch_size_goes_on_where_it_was(megatron, tmp_path):
    flags, dropped = "--train-samples 36 --rampup-batch-size 4 4 12", ["--train-iters"]
    if megatron.version >= (0, 18):
        flags, dropped = "--train-iters 6 --step-batch-size-schedule '0:4 192:8'", ["--global-batch-size"]
    hook = functools.partial(job.drop_flags, names=dropped)
    whole = megatron.run(flags, hook=hook)  # with --save, 0.21 stops at each change of the batch size
    assert [whole.ranks[0].facts[step]["microbatches"] for step in (1, 5)] == [1, 2]
    megatron.run(f"{flags} --save {tmp_path} --save-interval 3 --exit-interval 3", hook=hook)
    assert_exact_resume(megatron.run(f"{flags} --load {tmp_path}", hook=hook), whole)


@pytest.mark.parametrize("case", ["tp2-pp2", "ema", "virtual-pipeline", "moe-ep2-chained-optimizers"])
def test_what_is_stored_equals_the_live_tensors(unbroken, case):
    base = unbroken(*(CASES | MORE_CASES)[case])
    with layerzero_ckpt.open(base.root) as checkpoint:
        stored = {part: {n: checkpoint.read(n, part) for n in checkpoint.names(part)} for part in checkpoint.parts}
    assert_same_parts(stored, base.run.state(6), PARTS)


def test_a_rank_file_has_mindspeeds_keys_and_opens_with_torch_alone(unbroken):
    base = unbroken("--fsdp 1 --ema")
    assert (base.root / TRACKER).read_text().strip() == "6"
    with torch.serialization.safe_globals([argparse.Namespace]):
        file = torch.load(base.root / "iter_0000003/model_1.pt", weights_only=True)
    assert file.keys() >= {"model", "shard_state_dict", "optimizer", "optimizer_param_key_to_fqn", "ema_model"}
    assert (file["iteration"], file["checkpoint_version"] >= 3) == (3, True)
    assert file["args"].consumed_train_samples == file["opt_param_scheduler"]["num_steps"] == 24
    streams = {"random_rng_state", "np_rng_state", "torch_rng_state", "cuda_rng_state", "rng_tracker_states"}
    assert file["rng_state"][0].keys() == streams
    place = {"dp_rank": 1, "dp_degree": 2, "tp_degree": 1, "pp_degree": 1, "cp_degree": 1, "ep_degree": 1}
    assert file["parallel_state"].items() >= place.items()


def test_replicas_are_written_once_and_spread_over_the_ranks(unbroken):
    base = unbroken()
    unique = sum(tensor.nbytes for part in PARTS for tensor in base.run.state(3).get(part, {}).values())
    for rank in (0, 1):
        with torch.serialization.safe_globals([argparse.Namespace]):
            file = torch.load(base.root / f"iter_0000003/model_{rank}.pt", weights_only=True)
        states = [file["model"], *file["optimizer"]["optimizer"]["state"].values()]
        assert sum(tensor.nbytes for state in states for tensor in state.values()) == pytest.approx(unique / 2, rel=0.1)


@pytest.mark.parametrize("flags", [f"--bf16 {DISTOPT}", "--fsdp 1", "--fsdp 2"])
def test_a_load_after_an_evaluation_pass_reaches_the_next_forward_pass(megatron, unbroken, flags):
    root, input_ids = unbroken(flags).root, torch.arange(32).view(2, 16)
    hook = functools.partial(evaluate_then_load, root=root, input_ids=input_ids)
    notes = megatron.run(flags, hook=hook).ranks[0].notes
    unsharded = megatron.logits(f"{'--bf16' * ('--bf16' in flags)} --load {root}", input_ids, patches=True)
    assert torch.equal(notes["after"], unsharded)
    assert not torch.allclose(notes["before"], unsharded, atol=0.1)
