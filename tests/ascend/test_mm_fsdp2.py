"""MindSpeed-MM under FSDP2: its own checkpoints, --downcast-to-bf16, and its patches that load while building."""

import shutil

import pytest
import torch

import layerzero_ckpt
from tests.rigs import tiny_wan
from tests.rigs.mindspeed_mm import without_the_bridges_for_qwen
from tests.rigs.runs import assert_exact_resume, assert_same_tensors, assert_same_training
from tests.rigs.tiny_wan import DDP, FSDP2, LORA

NO_STATE = "--no-load-optim --no-load-rng"  # as in the recipes
DOWNCAST = f"{FSDP2} --downcast-to-bf16"


@pytest.fixture(scope="module")
def fp32_base(mm):
    """A stock base and its DCP form, with values that bf16 cannot hold."""
    folder = mm.new_folder("fp32")
    file = shutil.copytree(mm.bases / "stock", folder / "stock") / "release/mp_rank_00/model_optim_rng.pt"
    document = torch.load(file)
    document["model"] = {name: weight * 1.001 for name, weight in document["model"].items()}
    torch.save(document, file)
    mm.compute(tiny_wan.run_converter, "mm_to_dcp", folder / "stock", folder / "dcp")
    return folder


@pytest.fixture(scope="module")
def stock_run(mm, fp32_base):
    return mm.trained(f"{DOWNCAST} {NO_STATE} --load {fp32_base / 'dcp'}", stock=True)


def test_downcast_rounds_the_base_and_not_a_resume(mm, fp32_base, stock_run):
    ours = mm.trained(f"{DOWNCAST} {NO_STATE} --load {fp32_base / 'dcp'}")
    assert_same_training(ours.run, stock_run.run)
    assert_exact_resume(mm.run(f"{DOWNCAST} --load {ours.halfway}"), ours.run)


def test_a_stock_run_moves_over_with_its_optimizer(mm, stock_run):
    """DCP keeps one rank's random streams, so neither program can give each rank its own back."""
    flags = f"{FSDP2} --load {stock_run.halfway} --no-load-rng"
    run, oracle = mm.run(flags), mm.run(flags, stock=True)
    assert run.steps == [3, 4]
    assert_same_training(run, oracle)
    assert_same_tensors(run.ranks[1].last_weights, oracle.ranks[1].last_weights)


def test_lora_trains_as_in_the_stock_program_and_resumes_on_one_rank(mm, fp32_base):
    flags = f"{DOWNCAST} {LORA} {NO_STATE} --load {fp32_base / 'dcp'}"
    ours = mm.trained(flags)
    assert_same_training(ours.run, mm.trained(flags, stock=True).run)
    assert all("lora_" in name for name in layerzero_ckpt.open(ours.root).names())
    alone = mm.run(f"{DOWNCAST} {LORA} --load {ours.root} --train-iters 5 --override-opt_param-scheduler", ranks=1)
    shards = [rank.last_weights for rank in ours.run.ranks]
    whole = {name: torch.cat([weights[name] for weights in shards]) for name in shards[0]}
    assert_same_tensors(alone.ranks[0].first_weights, whole)
    assert "cannot be compared" not in alone.log
    assert "The order of the data may change" in alone.log


def test_stock_adapters_move_over_with_their_optimizer(mm, fp32_base):
    stock = mm.trained(f"{DOWNCAST} {LORA} {NO_STATE} --load {fp32_base / 'dcp'}", stock=True)
    flags = f"--load {stock.root} --load-base-model {fp32_base / 'dcp'} --train-iters 5 --override-opt_param-scheduler"
    run = mm.run(f"{DOWNCAST} {LORA} {flags}")
    assert run.steps == [5]
    assert_same_tensors(run.ranks[1].first_weights, stock.run.ranks[1].last_weights)


def test_the_patch_that_loads_while_building_trains_as_in_the_stock_program(mm, fp32_base, stock_run):
    model = {"patch": {"get_dist_model_load_from_pt": True}}
    run = mm.run(f"{DOWNCAST} {NO_STATE} --load {fp32_base / 'stock'}", model=model)
    assert_same_training(run, stock_run.run)


def test_the_bridge_patch_reads_a_hugging_face_folder_by_itself(mm):
    flags = f"{DOWNCAST} {NO_STATE} --load {mm.bases / 'diffusers'} --train-iters 1"
    options = {
        "ranks": 1,
        "model": {"patch": {"bridge_patch": True}},
        "config": {"recompute_modules": ["predictor.blocks.{*}"]},  # the bridge knows the blocks only so wrapped
        "hook": without_the_bridges_for_qwen,
    }
    run = mm.run(flags, **options)
    assert_same_training(run, mm.run(flags, stock=True, **options))
    assert "bridge_patch has read" in run.log


@pytest.mark.parametrize("wrapper", [pytest.param(DDP, marks=pytest.mark.exhaustive), FSDP2], ids=["ddp", "fsdp2"])
def test_a_frozen_vae_is_not_saved(mm, wrapper, tmp_path):
    mm.compute(tiny_wan.write_vae, tmp_path / "vae")
    options = {"ranks": 1, "model": tiny_wan.with_vae(tmp_path / "vae"), "config": {"ignored_modules": ["ae"]}}
    unbroken = mm.run(f"{wrapper} --save {tmp_path / 'run'} --save-interval 2", **options)
    assert any(":ae." in name for name in unbroken.ranks[0].first_weights)
    assert all(name.startswith("predictor.") for name in layerzero_ckpt.open(tmp_path / "run").names())
    resumed = mm.run(f"{wrapper} --load {tmp_path / 'run'} --ckpt-step 2", **options)
    assert_exact_resume(resumed, unbroken)
    assert "other values" not in resumed.log


EXPERTS = torch.arange(4 * 2 * 3.0).view(4, 2, 3)


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros_like(EXPERTS))

    def ep_forward(self):
        """The program asks for one."""


def with_idle_experts(record):
    """The program's models that have experts need the NPU's kernels."""
    from mindspeed_mm.models.predictor.dits.wan_dit import WanDiT

    def build(self, *arguments, **options):
        real(self, *arguments, **options)
        self.experts = Experts()

    real, WanDiT.__init__ = WanDiT.__init__, build


def test_experts_that_the_fsdp2_file_divides_are_loaded_and_saved_whole(mm, tmp_path):
    weights = torch.load(mm.bases / "stock/release/mp_rank_00/model_optim_rng.pt")["model"]
    torch.save({**weights, "experts.weight": EXPERTS}, tmp_path / "base.pt")
    config = {"expert_parallel_size": 2, "moe_modules": ["predictor.experts"]}
    flags = (
        f"{FSDP2} {NO_STATE} --load {tmp_path / 'base.pt'} --train-iters 1 --weight-decay 0 --save {tmp_path / 'run'}"
    )
    run = mm.run(flags, config=config, hook=with_idle_experts)
    for rank, expected in zip(run.ranks, EXPERTS.chunk(2)):
        assert torch.equal(rank.first_weights["0:predictor.experts.weight"], expected)
    assert torch.equal(layerzero_ckpt.open(tmp_path / "run").read("predictor.experts.weight"), EXPERTS)
