"""MindSpeed's optimizers that pack or swap out their state. The oracle is the stock program and its own checkpoint."""

import stat

import pytest
import torch

import layerzero_ckpt
from tests.formats.support import convert
from tests.rigs.exhaustive import cases
from tests.rigs.llm_recipes import DETERMINISTIC, QWEN3, QWEN3_LORA, REUSE, SWAP, TP2
from tests.rigs.program import WEIGHTS_ONLY
from tests.rigs.program_state import assert_same_logits, assert_same_state, assert_stores_the_state_of
from tests.rigs.runs import assert_exact_resume, assert_same_training

PLAIN = QWEN3.replace("--use-distributed-optimizer", "")
BUCKETS = "--overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 5000"
OVERLAP = "--layerzero-overlap-copy"
MODES = {  # flags and ranks
    "reuse-dp2-buckets-background": (f"{QWEN3} {REUSE} {BUCKETS} --async-save {OVERLAP}", 2),
    "reuse-dp2-deterministic": (f"{QWEN3} {REUSE} {DETERMINISTIC}", 2),
    "reuse-dp1-tp2": (f"{QWEN3} {REUSE} {TP2}", 2),
    "reuse-dp1-deterministic": (f"{QWEN3} {REUSE} {DETERMINISTIC}", 1),
    "reuse-plain-lora": (f"{QWEN3_LORA} {REUSE}", 2),
    "reuse-plain-deterministic": (f"{PLAIN} {REUSE} {DETERMINISTIC}", 1),
    "swap-dp2-background": (f"{QWEN3} {SWAP} --swap-optimizer-times 4 --async-save {OVERLAP}", 2),
}


@pytest.mark.parametrize(
    "mode", cases(MODES, exhaustive=["reuse-dp1-tp2", "reuse-dp1-deterministic", "reuse-plain-deterministic"])
)
def test_saves_hold_the_true_state_change_nothing_and_resume_exactly(llm, mode):
    flags, ranks = MODES[mode]
    base = llm.trained(flags, ranks)
    assert ("takes the full pause" in base.run.log) == (OVERLAP in flags)
    oracle = llm.run(flags.replace(f"--async-save {OVERLAP}", ""), ranks, stock=True)
    assert_same_training(base.run, oracle)
    assert_stores_the_state_of(oracle, layerzero_ckpt.open(base.halfway))
    resumed = llm.run(f"{flags} --load {base.halfway}", ranks)
    if BUCKETS in flags:  # until the next gather, a neighbour's share holds scratch bits, and NaN among them
        for rank in (*resumed.ranks, *base.run.ranks):
            rank.last_weights = {name: weight.view(torch.int16) for name, weight in rank.last_weights.items()}
    assert_exact_resume(resumed, base.run)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (MODES["reuse-dp2-deterministic"], (f"{QWEN3} {SWAP} {TP2}", 2)),
        (MODES["swap-dp2-background"], (QWEN3, 1)),
        ((QWEN3, 2), MODES["reuse-dp1-tp2"]),
    ],
    ids=["reuse-to-swap-tp2", "swap-to-ordinary", "ordinary-to-reuse-tp2"],
)
def test_a_resume_may_change_the_mode_and_the_layout(llm, before, after):
    base, (flags, ranks) = llm.trained(*before), after
    resumed = llm.run(f"{flags} --load {base.halfway}", ranks)
    assert_same_state(resumed, base.run)
    assert_same_logits(resumed, base.run)
    assert resumed.losses == pytest.approx({step: base.run.losses[step] for step in (3, 4)}, abs=0.01)


@pytest.mark.parametrize("flags", [f"{REUSE} {DETERMINISTIC}", SWAP])
def test_a_base_model_starts_as_in_the_stock_program(llm, flags, tmp_path):
    convert(llm.converted("qwen3"), tmp_path / "ours", "--to layerzero")
    start = f"{QWEN3} {flags} {WEIGHTS_ONLY} --train-iters 2 --load"
    oracle = llm.run(f"{start} {llm.converted('qwen3')}", stock=True)
    for base in (llm.converted("qwen3"), tmp_path / "ours"):
        assert_same_training(llm.run(f"{start} {base}"), oracle)


@pytest.mark.parametrize("flags", [QWEN3, PLAIN], ids=["distributed", "plain"])
def test_a_stock_save_of_packed_masters_resumes_only_with_the_same_packing(llm, flags):
    stock = llm.trained(f"{flags} {REUSE}", 1, stock=True)
    resume = f"{flags} --load {stock.halfway}"
    oracle = llm.run(f"{resume} {REUSE}", 1, stock=True)
    assert llm.run(f"{resume} {REUSE}", 1).losses == oracle.losses
    assert "this job has them in plain fp32" in llm.refusal(resume, 1)
    if flags == QWEN3:
        assert "EP 1, DP 2" in llm.refusal(f"{resume} {REUSE}", 2)
        assert llm.run(f"{resume} --no-load-optim", 1).losses[3] == stock.run.losses[3]


def test_the_last_background_save_gets_the_programs_file_mode(llm):
    files = llm.trained(*MODES["swap-dp2-background"]).root.glob("iter_0000004/*")
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o640}
