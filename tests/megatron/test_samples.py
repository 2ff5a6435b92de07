"""Files that MindSpeed wrote, resumed into live jobs."""

import random
import shutil
import sys
import types
from unittest import mock

import pytest
import torch

from tests.megatron.support import DISTOPT, PP2, TP2, VPP, flags_for, truth, under_local_names
from tests.rigs.job import only_setup
from tests.rigs.megatron import SAMPLES
from tests.rigs.runs import PARTS, assert_same_parts


@pytest.mark.parametrize(
    ("sample", "layout", "world"),
    [
        ("c_tp2_dp2_tied", f"{PP2} {DISTOPT}", 4),
        ("e_tp2_pp2_dp2_llama", "--fsdp 1", 3),
        ("e_tp2_pp2_dp2_llama", VPP, 2),
        ("j_tp2_dp2_swiglu", f"--bf16 {DISTOPT} --make-vocab-size-divisible-by 16", 3),
        ("g_ema", f"--ema {TP2}", 2),
        ("l_cp2_dp2", "", 1),
        ("k_moe", "--expert-model-parallel-size 2", 2),
    ],
)
def test_a_sample_resumes_on_another_layout_with_its_true_state(megatron, sample, layout, world):
    run = megatron.run(f"{flags_for(sample)} {layout} --exit-interval 4", world)
    assert run.steps == [4]
    assert_same_parts(run.state(3), truth(sample), PARTS)
    facts = run.ranks[0].facts[4]
    assert (facts["train_samples"], facts["adam_step"]) == (72, ["4"])
    assert facts["ema_updates"][0] == (4 if "--ema" in layout else None)


def test_transformer_engine_names_load_into_local_layers(megatron):
    run = megatron.run(flags_for("p_tp2_dp2_te"), 1, hook=only_setup)
    assert_same_parts(run.state(3), under_local_names(truth("p_tp2_dp2_te")), PARTS)


def test_a_sample_without_weights_never_starts_a_new_run(megatron):
    assert "weights" in megatron.refusal(f"{flags_for('s_mm23_empty')} --finetune")


def rewritten(tmp_path, change):
    """Sample a, with `change` applied to each rank file. Placeholders stand for MindSpeed's and Megatron's classes."""
    classes = {
        "mindspeed.core.distributed.layerzero.state.fqn": "ShardFlattenInfo",
        "megatron.core.enums": "ModelType",
        "megatron.core.transformer.enums": "AttnBackend",
    }
    modules = {}
    for path, name in classes.items():
        for end in range(1, path.count(".") + 2):
            parent = ".".join(path.split(".")[:end])
            modules.setdefault(parent, types.ModuleType(parent))
        setattr(modules[path], name, type(name, (), {"__module__": path, "__init__": lambda self, *args: None}))
    root = shutil.copytree(SAMPLES / "a_dp2", tmp_path / "root")
    with mock.patch.dict(sys.modules, modules):
        for rank in (0, 1):
            path = root / f"iter_0000003/model_{rank}.pt"
            file = torch.load(path, weights_only=False)
            change(file, rank)
            torch.save(file, path)
    return root


def streams(like, seed):
    state = torch.Generator().manual_seed(seed).get_state()
    trackers = dict.fromkeys(like["rng_tracker_states"], state)
    python = random.Random(seed).getstate()
    return {**like, "random_rng_state": python, "cuda_rng_state": state, "rng_tracker_states": trackers}


def oldest_form(file, rank):
    file["lr_scheduler"] = file.pop("opt_param_scheduler")
    file.update(streams(file.pop("rng_state")[0], 100 + rank))


def one_entry_for_each_dp_rank(file, rank):
    file["args"].data_parallel_random_init = True
    file["rng_state"] = [streams(file["rng_state"][0], seed) for seed in (100, 101)]


@pytest.mark.parametrize("form", [oldest_form, one_entry_for_each_dp_rank])
def test_older_forms_of_the_scheduler_and_rng_entries(megatron, tmp_path, form):
    if megatron.device != "cpu":
        pytest.skip("the rewritten files hold the states of a CPU's generator")
    run = megatron.run(flags_for("a_dp2", rewritten(tmp_path, form)), hook=only_setup)
    for seed, rank in zip((100, 101), run.ranks):
        expected = float(torch.rand(1, generator=torch.Generator().manual_seed(seed)))
        assert rank.draws[3]["device"] == rank.draws[3]["model-parallel-rng"] == expected
        assert rank.draws[3]["python"] == random.Random(seed).random()
        assert rank.facts[3]["lr"] == [pytest.approx(1e-3 + 9e-3 * (1 + torch.tensor(0.15 * torch.pi).cos()) / 2)]
