"""The real LayerZeRO3 under Megatron 0.12.1's pretrain(). scripts/ascend runs these."""

import functools
import inspect
import runpy
import sys

import pytest
import torch

import layerzero_ckpt
from tests.megatron.hooks import evaluate_then_load, use_video_model
from tests.megatron.support import NO_DROPOUT, PP2, TP2, UNTIED, VPP, flags_for, loss_gap, truth, under_local_names
from tests.rigs import job
from tests.rigs.exhaustive import cases
from tests.rigs.mindspeed import PATCHES_FIRST, PATCHES_LAST, UNPATCHED, MindSpeed
from tests.rigs.ranks import RanksFailed
from tests.rigs.runs import PARTS, assert_exact_resume, assert_same_parts

pytestmark = pytest.mark.xdist_group("layerzero")
EMA = "--optimizer-selection fused_ema_adamw --ema-decay 0.9"
# Without it LayerZeRO3 cannot train a pipeline.
RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
TE = "--transformer-impl transformer_engine"
EVALUATE = "--eval-iters 1 --eval-interval 3"
BF16 = {"param_dtype": "bf16", "reduce_dtype": "bf16"}
TWELVE = f"{NO_DROPOUT} --global-batch-size 12"
CASES = {
    "dp4-zero3-size-2": ("", 4, {"zero3_size": 2}),
    "bf16-as-the-recipes-run": ("--bf16 --use-distributed-optimizer", 2, BF16),
    "fp16": (
        "--fp16 --initial-loss-scale 128 --loss-scale-window 2",
        2,
        {"param_dtype": "fp16", "reduce_dtype": "fp16"},
    ),
    "tp2": (f"{TP2} --disable-bias-linear --swiglu {UNTIED}", 4, {}),
    "pp2-tied": (f"{PP2} {RECOMPUTE}", 4, {}),
    "virtual-pipeline": (f"{VPP} {RECOMPUTE} {UNTIED}", 4, {}),
    "after-evaluation": (f"--bf16 {EVALUATE}", 2, BF16),
    "pp3-after-evaluation": (
        f"--bf16 --pipeline-model-parallel-size 3 --num-layers 6 {UNTIED} {RECOMPUTE} {EVALUATE}",
        6,
        BF16,
    ),
}


@pytest.fixture(scope="module")
def servers():
    started = []

    @functools.cache
    def get(imports=PATCHES_LAST, flags=""):
        started.append(MindSpeed(imports, flags))
        return started[-1]

    yield get
    for server in started:
        server.close()


@pytest.fixture
def mindspeed(servers):
    return servers(PATCHES_LAST, "")


@pytest.mark.parametrize(
    ("imports", "optimizer"),
    [
        (PATCHES_FIRST, ""),
        pytest.param(PATCHES_FIRST, EMA, marks=pytest.mark.exhaustive),
        (PATCHES_LAST, ""),
        (PATCHES_LAST, EMA),
    ],
    ids=["patches-first-adamw", "patches-first-ema", "patches-last-adamw", "patches-last-ema"],
)
def test_resume_is_bit_exact_in_both_import_orders(servers, imports, optimizer):
    server = servers(imports, optimizer)
    base = server.trained()
    assert ("ema" in base.run.state(3)) == bool(optimizer)
    assert_exact_resume(server.run(f"--load {base.halfway}"), base.run)


@pytest.mark.parametrize("case", cases(CASES, exhaustive=["pp3-after-evaluation"]))
def test_resume_is_bit_exact(mindspeed, case):
    flags, world, yaml = CASES[case]
    base = mindspeed.train_unbroken(flags, world, yaml=yaml)
    assert_exact_resume(mindspeed.run(f"{flags} --load {base.halfway}", world, yaml=yaml), base.run)


def test_background_saves_resume_bit_for_bit(mindspeed):
    base = mindspeed.train_unbroken("--async-save", 2)
    assert_exact_resume(mindspeed.run(f"--load {base.halfway}"), mindspeed.trained().run)


def test_so_do_those_with_the_overlap(mindspeed):
    base = mindspeed.train_unbroken("--async-save --layerzero-overlap-copy", 2)
    assert "takes the full pause" not in base.run.log
    assert_exact_resume(mindspeed.run(f"--load {base.halfway}"), mindspeed.trained().run)


def test_without_the_rng_state_the_losses_differ(mindspeed):
    base = mindspeed.trained()
    assert loss_gap(mindspeed.run(f"--load {base.halfway} --no-load-rng"), base.run) > 1e-4


def test_ckpt_load_path_in_the_yaml_wins_over_load(mindspeed):
    base = mindspeed.trained()
    run = mindspeed.run(f"--load {base.root}", yaml={"ckpt_load_path": base.root / "iter_0000003"})
    assert_exact_resume(run, base.run)
    assert [line for line in run.log.splitlines() if "ckpt_load_path" in line and "--load" in line]


def test_a_ckpt_load_path_that_holds_nothing_is_an_error(mindspeed, tmp_path):
    assert str(tmp_path) in mindspeed.refusal("", yaml={"ckpt_load_path": tmp_path})


def test_ema_survives_no_save_optim_and_no_load_optim(servers):
    server = servers(PATCHES_LAST, EMA)
    base = server.trained("--no-save-optim", 2)
    run = server.run(f"--load {base.halfway} --no-load-optim")
    assert run.steps == [4, 5, 6]
    assert_same_parts(run.state(3), base.run.state(3), ["model", "ema"])
    assert run.ranks[0].facts[4]["ema_updates"] == [4]


@pytest.mark.parametrize(
    ("world", "yaml"),
    [
        (1, {}),
        (3, {}),
        (2, {"zero3_size": 1, "transformer_layers": ["megatron.core.transformer.transformer_block.TransformerBlock"]}),
    ],
    ids=["dp1", "dp3", "other-wrapped-classes"],
)
def test_dp2_resumes_on_another_layout(mindspeed, world, yaml):
    flags = f"{TWELVE} --clip-grad 0"
    base = mindspeed.trained(flags, 2)
    resumed = mindspeed.run(f"{flags} --load {base.halfway}", world, yaml=yaml)
    assert_same_parts(resumed.state(3), base.run.state(3))
    assert loss_gap(resumed, base.run) < 1e-5


def test_tp2_resumes_on_pp2(mindspeed):
    flags, world, _ = CASES["tp2"]
    base = mindspeed.trained(flags, world)
    flags = f"{flags} --tensor-model-parallel-size 1 {PP2} --load {base.halfway}"
    assert_same_parts(mindspeed.run(flags, 4, hook=job.only_setup).state(3), base.run.state(3))


def test_dp2_resumes_on_cp2(servers, mindspeed):
    base = mindspeed.trained()
    server = servers(PATCHES_LAST, "--context-parallel-size 2 --context-parallel-algo ulysses_cp_algo --use-flash-attn")
    resumed = server.run(f"--load {base.halfway}", 4, hook=job.only_setup)
    assert_same_parts(resumed.state(3), base.run.state(3))
    host = [rank.draws[3]["python"] for rank in resumed.ranks]
    assert host[0] == host[1] != host[2] == host[3]  # CP ranks share their samples


def test_local_names_load_into_transformer_engine_layers(servers, mindspeed):
    base = mindspeed.trained()
    found = servers(PATCHES_LAST, TE).run(f"--load {base.halfway}", hook=job.only_setup).state(3)
    assert "decoder.layers.0.mlp.linear_fc1.layer_norm_weight" in found["model"]
    assert_same_parts(under_local_names(found), base.run.state(3))


def test_a_wrapping_that_loses_half_of_a_tensor_is_refused_at_set_up(servers, tmp_path):
    message = servers(PATCHES_LAST, TE).refusal(f"{TP2} --save {tmp_path} --save-interval 3", 4)
    assert "linear_qkv.weight" in message
    assert "--transformer-impl local" in message


def test_a_layerzero_run_goes_on_under_a_newer_megatron_with_fsdp2(mindspeed, megatron):
    flags = f"{TWELVE} --clip-grad 0"
    base = mindspeed.trained(flags, 2)
    resumed = megatron.run(f"{flags} --fsdp 2 --load {base.halfway}")
    assert_same_parts(resumed.state(3), base.run.state(3))
    assert loss_gap(resumed, base.run) < 1e-4  # the two Megatrons fuse other operations


@pytest.mark.parametrize(("sample", "world"), [("c_tp2_dp2_tied", 3), ("e_tp2_pp2_dp2_llama", 2)])
def test_mindspeeds_own_files_resume_on_another_layout(mindspeed, sample, world):
    run = mindspeed.run(f"{flags_for(sample)} --exit-interval 4", world)
    assert run.steps == [4]
    assert_same_parts(run.state(3), truth(sample), PARTS)


def test_a_run_saved_by_mindspeed_resumes_bit_for_bit_with_its_ema(servers):
    base = servers(UNPATCHED, EMA).train_unbroken("", 2)
    assert not (base.root / "iter_0000003/manifest.json").exists()
    assert_exact_resume(servers(PATCHES_LAST, EMA).run(f"--load {base.root} --ckpt-step 3"), base.run)


def trust_pickles(job):
    torch.load = functools.partial(torch.load, weights_only=False)  # the default when these loaders were written


def save_as_stock_megatron(rank, folder):
    """Replaces the weights by Megatron's checkpoint of them, in the form that recipes start from."""
    real = rank.build_model

    def build_model(*args, **kwargs):
        model = real(*args, **kwargs)
        (folder / "release/mp_rank_00").mkdir(parents=True)
        (folder / "latest_checkpointed_iteration.txt").write_text("release")
        state = {name: value if value is None else value + 0.5 for name, value in model.state_dict().items()}
        torch.save({"model": state, "checkpoint_version": 3.0}, folder / "release/mp_rank_00/model_optim_rng.pt")
        raise SystemExit

    rank.build_model = build_model


@pytest.mark.parametrize("how", ["--no-load-optim --no-load-rng --load", "--load missing --pretrained-checkpoint"])
def test_a_recipe_starts_from_a_stock_checkpoint(mindspeed, tmp_path, how):
    mindspeed.run("", 1, hook=functools.partial(save_as_stock_megatron, folder=tmp_path))
    run = mindspeed.run(f"{how} {tmp_path} --exit-interval 1")
    saved = torch.load(tmp_path / "release/mp_rank_00/model_optim_rng.pt", weights_only=True)["model"]
    assert run.steps == [1]
    assert_same_parts(run.state(0), {"model": {name: value for name, value in saved.items() if value is not None}})


def test_a_load_after_an_evaluation_pass_reaches_the_next_forward_pass(mindspeed):
    root, input_ids = mindspeed.train_unbroken("--bf16", 2, yaml=BF16).root, torch.arange(32).view(2, 16)
    hook = functools.partial(evaluate_then_load, root=root, input_ids=input_ids)
    notes = mindspeed.run("--bf16", yaml=BF16, hook=hook).ranks[0].notes
    hook = functools.partial(job.only_logits, input_ids=input_ids)
    fresh = mindspeed.run(f"--bf16 --load {root}", yaml=BF16, hook=hook).ranks[0].notes["logits"]
    assert torch.equal(notes["after"], fresh)
    assert not torch.allclose(notes["before"], fresh, atol=0.1)


@pytest.mark.parametrize("case", cases(["dp2", "tp2"], exhaustive=["dp2"]))
def test_mindspeeds_own_loader_reads_what_we_wrote(servers, mindspeed, case):
    flags, world, _ = CASES.get(case, ("", 2, {}))
    base = mindspeed.trained(flags, world)
    yaml = {"ckpt_load_path": base.root / "iter_0000003"}
    resumed = servers(UNPATCHED, "").run(flags, world, yaml=yaml, hook=trust_pickles)
    assert loss_gap(resumed, base.run) == 0
    assert_same_parts(resumed.state(6), base.run.state(6))


def convert_with_mindspeed(source, target):
    trust_pickles(None)
    sys.argv = ["convert_to_megatron.py", "--input_folder", str(source), "--output_folder", str(target)]
    runpy.run_module("mindspeed.core.distributed.layerzero.state.scripts.convert_to_megatron", run_name="__main__")
    file = torch.load(target / "iter_0000006/mp_rank_00/model_optim_rng.pt")
    return {name: value for name, value in file["model"].items() if value is not None}


def test_mindspeeds_own_converter_reads_what_we_wrote(servers, mindspeed, tmp_path):
    base = mindspeed.trained()
    (weights,), _ = servers(UNPATCHED, "").call(1, convert_with_mindspeed, base.root / "iter_0000006", tmp_path)
    assert_same_parts({"model": weights}, base.run.state(6), ["model"])


def test_a_parent_module_that_overrides_state_dict(mindspeed):
    options = {"yaml": {"ignored_modules": ["ae"]}, "hook": use_video_model}
    base = mindspeed.train_unbroken(UNTIED, 2, **options)
    assert_exact_resume(mindspeed.run(f"{UNTIED} --load {base.halfway}", **options), base.run)
    with layerzero_ckpt.open(base.root) as checkpoint:
        name = "predictor.patch.weight"
        assert torch.equal(checkpoint.read(name), base.run.state(6)["model"][name])
        assert "ae.weight" not in checkpoint.names()


def test_frozen_ignored_modules_come_from_the_base_at_every_start(mindspeed, tmp_path):
    def frozen_weight(flags, **yaml):
        run = mindspeed.run(f"{UNTIED} {flags}", yaml={"ignored_modules": ["ae"], **yaml}, hook=use_video_model)
        return run.state(run.steps[-1])["model"]["ae.weight"], run

    base, root, marked = tmp_path / "base.pt", tmp_path / "run", torch.full((4, 1), 0.25)
    fresh, run = frozen_weight("--exit-interval 1")
    torch.save({**run.state(0)["model"], "ae.weight": marked, "batches_seen": torch.tensor(0)}, base)
    flags = f"--pretrained-checkpoint {base} --load {root} --save {root} --save-interval 100"
    for more, steps in (("--exit-interval 1", [1]), ("--exit-interval 2", [2])):
        found, run = frozen_weight(f"{flags} {more}")
        assert (run.steps, found.tolist()) == (steps, marked.tolist())
    found, run = frozen_weight(f"--load {base} --ckpt-step 1 --exit-interval 2", ckpt_load_path=root)
    assert (run.steps, found.tolist()) == ([2], marked.tolist())
    found, run = frozen_weight(f"--load {root} --exit-interval 3")
    assert torch.equal(found, marked)  # the saves tell where the first start took it from
    torch.save({**torch.load(base), "ae.weight": -marked}, base)
    with pytest.raises(RanksFailed, match=r"--layerzero-allow-other-base\):\n  ae.weight"):
        frozen_weight(f"{flags} --exit-interval 3")
    found, run = frozen_weight(
        f"--pretrained-checkpoint {base} --load {root} --exit-interval 3 --layerzero-allow-other-base"
    )
    assert torch.equal(found, -marked)
    torch.save({"ae.weight": marked}, base, _use_new_zipfile_serialization=False)
    flags = f"--pretrained-checkpoint {base} --load {root} --exit-interval 3"
    with pytest.raises(RanksFailed, match=r"unlike those that the run was trained with.*\n  ae.weight"):
        frozen_weight(flags)
    found, run = frozen_weight(f"{flags} --layerzero-allow-other-base")
    assert torch.equal(found, fresh)
    assert f"cannot be taken from {base}" in run.log and "before 1.6" in run.log


def repatch(job):
    """Switches LayerZero off, and on again."""
    from megatron.training import training
    from mindspeed.megatron_adaptor import repatch

    from tests.rigs.npu_stand_in import skip_compiling

    for layerzero in (False, True):
        repatch({"layerzero": layerzero})
        assert ("layerzero" in inspect.unwrap(training.setup_model_and_optimizer).__name__) == layerzero
    skip_compiling()


def test_the_patches_survive_mindspeeds_repatch(mindspeed, tmp_path):
    base = mindspeed.trained()
    yaml = {"ckpt_load_path": base.halfway}
    assert_exact_resume(mindspeed.run(f"--save {tmp_path} --save-interval 3", yaml=yaml, hook=repatch), base.run)
    assert (tmp_path / "iter_0000006/manifest.json").exists()
