"""Packed experts (--moe-grouped-gemm) on every layout, with MindSpeed-LLM's converter and loader as the oracles."""

import functools
import json
import shutil

import pytest
import safetensors.torch
import torch

import layerzero_ckpt
from tests.formats.old_saves import OLD_EXPERTS
from tests.formats.support import convert
from tests.rigs.llm_recipes import DEEPSEEK, EP2, GROUPED_GEMM, QWEN3_MOE, TP2
from tests.rigs.program import WEIGHTS_ONLY
from tests.rigs.program_state import assert_same_logits, assert_same_state
from tests.rigs.runs import assert_exact_resume, assert_same_tensors, assert_same_training

_TARGET_TP2 = "--target-tensor-parallel-size 2"
_TARGET_EP2 = "--target-expert-parallel-size 2"
_EXTENDED = f"{GROUPED_GEMM} --moe-tp-extend-ep"
_WHOLE = f"{GROUPED_GEMM} --expert-tensor-parallel-size 1"
# The ranks, and the flags of the training, of MindSpeed-LLM's converter and of ours.
LAYOUTS = {
    "separate": (1, "", "", "--tp 1 --ep 1 --experts separate"),
    "ep2": (2, f"{GROUPED_GEMM} {EP2}", f"{GROUPED_GEMM} {_TARGET_EP2}", "--tp 1 --ep 2 --experts packed"),
    "tp2": (2, f"{GROUPED_GEMM} {TP2}", f"{GROUPED_GEMM} {_TARGET_TP2}", "--tp 2 --ep 1 --experts packed"),
    "whole-experts": (
        2,
        f"{_WHOLE} {TP2} {EP2} --moe-token-dispatcher-type alltoall",
        f"{_WHOLE} {_TARGET_TP2} {_TARGET_EP2}",
        "--tp 2 --ep 2 --experts packed --expert-tp 1",
    ),
    "tp-extends-ep": (
        4,
        f"{_EXTENDED} {TP2} {EP2}",
        f"{_EXTENDED} {_TARGET_TP2} {_TARGET_EP2}",
        "--tp 2 --ep 2 --experts tp-extend-ep",
    ),
}
PACKED = [name for name in LAYOUTS if name != "separate"]


def published_experts(llm):
    """Each expert's weights under Megatron's names, straight from the Hugging Face file."""
    stored = safetensors.torch.load_file(llm.hugging_face("qwen3_moe") / "model.safetensors")
    weights = {}
    for layer in range(4):
        for expert in range(4):
            theirs = f"model.layers.{layer}.mlp.experts.{expert}"
            gate, up, down = (stored[f"{theirs}.{name}_proj.weight"] for name in ("gate", "up", "down"))
            ours = f"decoder.layers.{layer}.mlp.experts.local_experts.{expert}"
            weights[f"{ours}.linear_fc1.weight"] = torch.cat([gate, up])
            weights[f"{ours}.linear_fc2.weight"] = down
    return weights


def experts_in(root):
    checkpoint = layerzero_ckpt.open(root)
    return {name: checkpoint.read(name).bfloat16() for name in checkpoint.names() if ".experts." in name}


def first_step(llm, layout, source, flags="", **options):
    ranks, training, _, _ = LAYOUTS[layout]
    return llm.run(f"{QWEN3_MOE} {training} --load {source} {WEIGHTS_ONLY} --train-iters 1 {flags}", ranks, **options)


def converted(llm, layout):
    return llm.converted("qwen3_moe", LAYOUTS[layout][2])


@functools.cache
def stock_step(llm, layout):
    return first_step(llm, layout, converted(llm, layout), stock=True)


@functools.cache
def saved_unchanged(llm, layout):
    """Our save of the published weights. The converter's files for another layout gave them to the job."""
    names = list(LAYOUTS)
    source = converted(llm, names[names.index(layout) - 1])
    root = llm.new_folder("unchanged")
    return root, first_step(llm, layout, source, f"--lr 0 --min-lr 0 --save {root}")


@pytest.mark.parametrize("layout", PACKED)
def test_the_converters_files_are_read_as_the_published_experts(llm, layout):
    assert_same_tensors(experts_in(converted(llm, layout)), published_experts(llm))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_job_loads_another_layouts_experts_and_saves_the_published_ones(llm, layout):
    root, run = saved_unchanged(llm, layout)
    assert_same_training(run, stock_step(llm, layout))
    assert_same_tensors(experts_in(root), published_experts(llm))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_our_conversion_writes_the_converters_files(llm, layout, tmp_path):
    root, _ = saved_unchanged(llm, "tp2" if layout == "ep2" else "ep2")
    convert(root, tmp_path / "out", f"--to megatron --dtype bf16 {LAYOUTS[layout][3]}")
    files = list(converted(llm, layout).glob("iter_0000001/*/*.pt"))
    assert len(files) == LAYOUTS[layout][0]
    for file in files:
        expected = torch.load(file, weights_only=False)["model"]
        found = torch.load(tmp_path / "out" / file.relative_to(file.parents[2]), weights_only=False)["model"]
        assert_same_tensors({name: value for name, value in found.items() if value is not None}, dict(expected))


def test_a_conversion_keeps_the_runs_form_so_that_the_stock_program_loads_it(llm, tmp_path):
    root, _ = saved_unchanged(llm, "tp-extends-ep")
    convert(root, tmp_path / "out", "--to megatron")
    run = first_step(llm, "tp-extends-ep", tmp_path / "out", stock=True)
    assert_same_training(run, stock_step(llm, "tp-extends-ep"))


def test_files_with_the_same_shapes_but_other_slices_are_not_taken_for_the_jobs_own(llm):
    sliced = llm.converted("qwen3_moe", f"{GROUPED_GEMM} {_TARGET_TP2} {_TARGET_EP2}")
    assert_same_training(first_step(llm, "tp-extends-ep", sliced), stock_step(llm, "tp-extends-ep"))


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        pytest.param("tp-extends-ep", "separate", marks=pytest.mark.exhaustive),
        ("separate", "tp2"),
        ("tp2", "whole-experts"),
    ],
)
def test_the_optimizer_moves_with_the_experts(llm, saved, loaded):
    base = llm.trained(f"{QWEN3_MOE} {LAYOUTS[saved][1]}", LAYOUTS[saved][0])
    ranks, flags, _, _ = LAYOUTS[loaded]
    moved = llm.run(f"{QWEN3_MOE} {flags} --load {base.halfway}", ranks)
    assert_same_state(moved, base.run)
    assert_same_logits(moved, base.run)


def with_large_router_biases(record):
    """As published models have them. A step then moves them by less than 16 bits can tell."""
    from mindspeed_llm.training import training

    step = training.train_step

    def train_step(forward, data, chunks, *arguments):
        for name, bias in chunks[0].named_buffers():
            if name.endswith("expert_bias"):
                bias.fill_(7)
        return step(forward, data, chunks, *arguments)

    training.train_step = train_step


def test_router_biases_resume_in_fp32(llm, tmp_path):
    flags = f"{DEEPSEEK} --save {tmp_path} --load {tmp_path}"
    name = "0:decoder.layers.1.mlp.router.expert_bias"
    saved = llm.run(f"{flags} --exit-interval 1", 1, hook=with_large_router_biases).ranks[0].last_weights[name]
    loaded = llm.run(f"{flags} --exit-interval 2", 1).ranks[0].first_weights[name]
    assert not torch.equal(saved.bfloat16().float(), saved)
    assert torch.equal(loaded, saved)


def test_sliced_experts_resume_bit_for_bit(llm):
    flags = f"{QWEN3_MOE} {LAYOUTS['tp2'][1]}"
    base = llm.trained(flags)
    assert_exact_resume(llm.run(f"{flags} --load {base.halfway}"), base.run)


def test_version_1_resumes_on_its_layout_and_on_another(llm, tmp_path):
    case = json.loads((OLD_EXPERTS / "case.json").read_text())
    shutil.copytree(OLD_EXPERTS / "iter_0000002", tmp_path / "iter_0000002")
    flags = f"{case['model']} --load {tmp_path / 'iter_0000002'}"
    losses = {step: case["losses"][str(step)] for step in (3, 4)}
    same = llm.run(f"{flags} {LAYOUTS['ep2'][1]}")
    assert same.losses == pytest.approx(losses, abs=1e-6)
    moved = llm.run(flags, 1)
    assert_same_state(moved, same)
    assert_same_logits(moved, same)
    assert moved.losses == pytest.approx(losses, abs=1e-2)
