"""`convert --average-last` and `--average-with`, against a mean in float64."""

import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from layerzero_ckpt import Checkpointer
from tests.formats.support import assert_same, convert, full, refused, sample, truth
from tests.rigs.manual import ROOT


def mean(states, shares=None):
    shares = torch.tensor(shares or [1] * len(states), dtype=torch.float64)
    stacked = {name: torch.stack([state[name].double() for state in states], -1) for name in states[0]}
    return {name: (values @ shares / shares.sum()).float() for name, values in stacked.items()}


def assert_is_mean(found, expected):
    """Two sums in float64 may round to neighbouring floats."""
    assert sorted(found) == sorted(expected)
    torch.testing.assert_close(found, expected, rtol=2**-23, atol=1e-12)


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 4, 2), nn.Linear(5, 7), nn.PReLU(init=seed + 0.1))


@pytest.fixture
def root(tmp_path):
    with Checkpointer(tmp_path / "run") as saver:
        for step in range(1, 5):
            saver.save(step, network(step), ema=network(10 + step))
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("flags", "seeds", "shares"),
    [
        ("--average-last 3", [2, 3, 4], None),
        ("--average-last 3 --weights 1,0,5", [2, 3, 4], [1, 0, 5]),
        ("--average-last 2 --iteration 2", [1, 2], None),
        ("--average-last 2 --part ema", [13, 14], None),
    ],
)
def test_the_last_saves_of_a_root(flags, seeds, shares, root, tmp_path):
    assert_is_mean(full(root, tmp_path, flags), mean([network(seed).state_dict() for seed in seeds], shares))


def test_saves_that_a_rewind_has_abandoned_do_not_count(root, tmp_path):
    with Checkpointer(root) as saver:
        model = network(0)
        saver.load(model, iteration=1, weights_only=True)
        model.load_state_dict(network(9).state_dict())
        saver.save(9, model)
    assert_is_mean(full(root, tmp_path, "--average-last 2"), mean([network(1).state_dict(), network(9).state_dict()]))
    assert "has only 2 saves of this run" in refused(root, tmp_path / "out.pt", "--average-last 3")


@pytest.mark.parametrize("target", ["full", "megatron", "torch-dist", "dcp", "hf", "layerzero"])
def test_sources_of_other_layouts_and_formats_go_to_any_target(target, tmp_path):
    original = truth("e")
    halved = {name: value / 2 for name, value in original.items()}
    save_file(halved, tmp_path / "halved.safetensors")
    convert(sample("e"), tmp_path / "hf", "--to hf --dtype bf16")
    convert(sample("e"), tmp_path / "tp1", "--to megatron --tp 1 --pp 1 --transformer-impl transformer_engine")
    others = " ".join(f"--average-with {tmp_path / name}" for name in ("halved.safetensors", "hf", "tp1"))
    output = tmp_path / ("out.pt" if target == "full" else "out")
    convert(sample("e"), output, f"--to {target} {others} --weights 1,2,3,4")

    rounded = {name: value.bfloat16() for name, value in original.items()}
    expected = mean([original, halved, rounded, original], [1, 2, 3, 4])
    found = full(output, tmp_path)
    tokens = len(full(tmp_path / "hf", tmp_path)["output_layer.weight"])  # the other rows are padding
    for tensors in (found, expected):
        for name in ("embedding.word_embeddings.weight", "output_layer.weight"):
            tensors[name] = tensors[name][:tokens]
    assert_is_mean(found, expected)


@pytest.mark.slow
def test_the_fp32_masters_of_a_bf16_run_that_changed_its_layout(megatron, tmp_path):
    flags = f"--bf16 --use-distributed-optimizer --save {tmp_path / 'run'} --save-interval 1 --layerzero-requeue"
    first = megatron.run(f"{flags} --exit-interval 2", 2)
    second = megatron.run(f"{flags} --exit-interval 3 --pipeline-model-parallel-size 2", 2)
    masters = [first.state(1)["model"], first.state(2)["model"], second.state(3)["model"]]
    found = full(tmp_path / "run", tmp_path, "--average-last 3")
    assert any(not torch.equal(value, value.bfloat16().float()) for value in masters[0].values())
    assert_is_mean(found, mean(masters))

    other = tmp_path / "other"
    megatron.run(f"--bf16 --norm-epsilon 1e-2 --save {other} --save-interval 1 --exit-interval 1", 1)
    assert "differ in --norm-epsilon" in refused(tmp_path / "run", tmp_path / "out.pt", f"--average-with {other}")


def test_folders_of_transformers_stay_tied_and_must_have_one_config(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    models = []
    for name, epsilon in (("a", 1e-5), ("b", 1e-5), ("c", 1e-2)):
        config = transformers.LlamaConfig(
            **sizes, num_attention_heads=2, rms_norm_eps=epsilon, tie_word_embeddings=True
        )
        models.append(transformers.LlamaForCausalLM(config))
        models[-1].save_pretrained(tmp_path / name)
    convert(tmp_path / "a", tmp_path / "out", f"--to hf --average-with {tmp_path / 'b'}")
    found = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "out")
    assert_is_mean(dict(found.state_dict()), mean([model.state_dict() for model in models[:2]]))
    assert "lm_head.weight" not in load_file(tmp_path / "out/model.safetensors")
    assert "differ in rms_norm_eps" in refused(
        tmp_path / "a", tmp_path / "x", f"--to hf --average-with {tmp_path / 'c'}"
    )
    flags = f"--to hf --force --average-with {tmp_path / 'b'}"
    assert "which is averaged" in refused(tmp_path / "a", tmp_path / "b", flags, status=2)


def test_counters_are_the_sources_own(tmp_path):
    for name, count in (("a", 5), ("b", 8)):
        save_file(
            {"weight": torch.full((2,), count).bfloat16(), "steps": torch.tensor(count)},
            tmp_path / f"{name}.safetensors",
        )
    found = full(tmp_path / "a.safetensors", tmp_path, f"--average-with {tmp_path / 'b.safetensors'}")
    assert_same(found, {"weight": torch.full((2,), 6.5), "steps": torch.tensor(5)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"1.bias": None}, "1.bias is only in"),
        ({"3.weight": torch.ones(2)}, "3.weight is only in"),
        ({"1.bias": torch.ones(8)}, "1.bias has the shapes [7] and [8]"),
        ({"1.lora_A.weight": torch.ones(2, 5)}, "has adapters"),
        ({"1.bias": torch.full((7,), torch.nan)}, "NaN"),
    ],
)
def test_sources_that_are_not_one_model_are_refused(change, message, root, tmp_path):
    state = {name: value for name, value in {**network(0).state_dict(), **change}.items() if value is not None}
    save_file(state, tmp_path / "other.safetensors")
    assert message in refused(root, tmp_path / "out.pt", f"--average-with {tmp_path / 'other.safetensors'}")


@pytest.mark.parametrize(
    "flags", ["--weights 1", "--weights 1,-1", "--weights 0,0", "--weights 1,nan", "--weights a,b"]
)
def test_weights_that_give_no_mean_are_refused(flags, root, tmp_path):
    assert "weights" in refused(root, tmp_path / "out.pt", f"--average-last 2 {flags}", status=2)


PEAK = """
import resource, sys
from layerzero_ckpt.cli import build
import layerzero_ckpt.convert.conversion
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
build()(sys.argv[1:], standalone_mode=False)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10)
"""


@pytest.mark.slow
def test_an_average_of_large_tensors_takes_little_memory(tmp_path):
    save_file({"experts": torch.ones(2, 6000, 6000)}, tmp_path / "a.safetensors")
    others = ["--average-with", tmp_path / "a.safetensors"] * 2
    # Through a shell, since a child's peak starts from that of the process which has forked it.
    command = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", PEAK, "convert", tmp_path / "a.safetensors"]
    done = subprocess.run(
        [*command, tmp_path / "out.pt", *others], capture_output=True, text=True, timeout=200, cwd=ROOT
    )
    assert 0 < int(done.stdout.split()[-1]) < 256, done.stderr
    shutil.rmtree(tmp_path)
