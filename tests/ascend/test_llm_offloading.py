"""The optimizers whose state is on the host or in bf16. The oracle is the stock program, and what it steps with."""

import sys

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import layerzero_ckpt
from tests.rigs.exhaustive import cases
from tests.rigs.llm_recipes import DETERMINISTIC, QWEN3, REUSE, TP2
from tests.rigs.offloading import pretend_to_have_a_device
from tests.rigs.program import WEIGHTS_ONLY
from tests.rigs.program_state import MOMENTS, assert_same_logits, assert_same_state, assert_stores_the_state_of
from tests.rigs.runs import assert_exact_resume, assert_same_training

VIRTUAL = f"{QWEN3} --virtual-optimizer 0.00005"  # GiB, and enough for only some of the moments
OFFLOAD = f"{QWEN3} --optimizer-cpu-offload --use-precision-aware-optimizer --optimizer-offload-fraction 0.5"
O2 = f"{QWEN3} --o2-optimizer --o2-gradient {REUSE}"  # as in the recipes
MODES = {
    "virtual": VIRTUAL,
    "virtual-reuse-background": f"{QWEN3} --virtual-optimizer all {REUSE} {DETERMINISTIC} --async-save",
    "offload": OFFLOAD,
    "o2": O2,
}


def watch(record):
    """Notes where the state is with which step 3 begins."""
    pretend_to_have_a_device()
    forbid_copies_of_mapped_memory()
    record.notes.update(mapped=[], kinds=set())

    def note(optimizer, *_):
        is_step_3 = max(record.facts, default=0) == 3
        if not is_step_3 or hasattr(optimizer, "sub_optimizers"):
            return
        record.notes["kinds"].add(type(optimizer).__module__)
        for group in optimizer.param_groups:
            for master in group["params"]:
                state = optimizer.state[master]
                record.notes["mapped"] += [is_mapped(state[key]) for key in MOMENTS]

    register_optimizer_step_pre_hook(note)


def is_mapped(tensor):
    from tests.rigs import npu_kernels  # which only a rank can import

    return tensor.untyped_storage().data_ptr() in npu_kernels.MAPPED


def forbid_copies_of_mapped_memory():
    """As on an NPU, only kernels may touch it. MindSpeed's copy_ uses those, for the tensors that it has marked."""
    real_copy = torch.Tensor.copy_

    def copy(target, source, *arguments, **named):
        for tensor in (target, source):
            assert not is_mapped(tensor) or tensor.swap_tensor
        return real_copy(target, source, *arguments, **named)

    torch.Tensor.copy_ = copy
    if "patches" in sys.modules:
        from layerzero_ckpt.megatron import hooks
        from layerzero_ckpt.tensors.memory import as_bytes

        def as_ordinary_bytes(tensor):
            assert not is_mapped(tensor)
            return as_bytes(tensor)

        hooks._rebind(as_bytes, as_ordinary_bytes)


@pytest.fixture(scope="module")
def trained(llm):
    return lambda flags: llm.trained(flags, hook=watch)


@pytest.mark.parametrize("mode", cases(MODES, exhaustive=["virtual"]))
def test_saves_hold_the_true_state_change_nothing_and_resume_exactly(llm, trained, mode):
    flags = MODES[mode]
    base = trained(flags)
    oracle = llm.run(flags.replace("--async-save", ""), stock=True, hook=watch)
    assert_same_training(base.run, oracle)
    assert_stores_the_state_of(oracle, layerzero_ckpt.open(base.halfway))
    resumed = llm.run(f"{flags} --load {base.halfway}", hook=watch)
    assert_exact_resume(resumed, base.run)
    for ours, theirs in zip(resumed.ranks, oracle.ranks, strict=True):
        assert ours.notes["mapped"] == theirs.notes["mapped"]
        assert set(ours.notes["mapped"]) == {VIRTUAL: {True, False}}.get(flags, {"--virtual-optimizer" in flags})
        assert len(ours.notes["kinds"]) == (2 if flags == OFFLOAD else 1)


@pytest.mark.parametrize(
    ("before", "after"),
    [(OFFLOAD, f"{VIRTUAL} {TP2}"), (VIRTUAL, f"{OFFLOAD} {TP2} --overlap-cpu-optimizer-d2h-h2d"), (O2, QWEN3)],
    ids=["offload-to-virtual-tp2", "virtual-to-offload-tp2", "o2-to-ordinary"],
)
def test_a_resume_may_change_the_mode_and_the_layout(llm, trained, before, after):
    base = trained(before)
    resumed = llm.run(f"{after} --load {base.halfway}", hook=watch)
    assert_same_state(resumed, base.run)
    assert_same_logits(resumed, base.run)
    assert resumed.losses == pytest.approx({step: base.run.losses[step] for step in (3, 4)}, abs=0.01)
    assert "Optimizer state is rounded" not in resumed.log
    assert "does not keep" not in resumed.log


def test_offloaded_masters_start_from_the_base(llm):
    """The stock program is no oracle here: it keeps the random masters, and its first step undoes the load."""
    folder = llm.converted("qwen3")
    run = llm.run(f"{OFFLOAD} {WEIGHTS_ONLY} --load {folder} --train-iters 1", ranks=1, hook=watch)
    base = layerzero_ckpt.open(folder)
    learning_rate = 1e-2  # Adam's first step moves no weight further, but for decay and rounding
    for name, weight in run.ranks[0].last_weights.items():
        assert (weight - base.read(name.removeprefix("0:"))).abs().max() < 2 * learning_rate
