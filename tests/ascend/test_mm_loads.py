"""MindSpeed-MM's lenient loads, LoRA and inference, with the stock program as the oracle."""

import shutil
from pathlib import Path

import pytest
import torch

import layerzero_ckpt
from tests.formats.support import assert_same, convert, full
from tests.rigs import tiny_wan
from tests.rigs.runs import assert_exact_resume, assert_same_tensors, assert_same_training
from tests.rigs.tiny_wan import DDP, EMA, LORA

NO_STATE = "--no-load-optim --no-load-rng"  # as in the recipes
ONE_STEP = f"{NO_STATE} --finetune --train-iters 1"
LOAD_ONLY = Path(tiny_wan.__file__).with_name("wan_load_only.py")


@pytest.fixture(scope="module")
def stock_lora(mm):
    return mm.trained(f"{DDP} {LORA} {NO_STATE} --load {mm.bases / 'stock'}", ranks=1, stock=True)


@pytest.fixture(scope="module")
def our_lora(mm):
    return mm.trained(f"{DDP} {LORA} {NO_STATE} --load {mm.bases / 'diffusers'}", ranks=1)


@pytest.fixture(scope="module")
def plain(mm):
    return mm.trained(f"{DDP} {EMA}")


def split(weights):
    """The adapters, and the base under the names of the model without them."""
    adapters = {name: value for name, value in weights.items() if "lora_" in name}
    base = {name: value for name, value in weights.items() if name not in adapters}
    return adapters, {name.replace("base_model.model.", "").replace(".base_layer", ""): v for name, v in base.items()}


def test_lora_on_a_diffusers_base_trains_as_on_its_conversion(our_lora, stock_lora):
    assert_same_training(our_lora.run, stock_lora.run)
    assert our_lora.run.log.count("New adapter tensors") == 1


def test_lora_starts_from_our_checkpoint(mm, plain):
    run = mm.run(f"{DDP} {LORA} {ONE_STEP} --load {plain.root}", ranks=1)
    assert_same_tensors(split(run.ranks[0].first_weights)[1], plain.run.ranks[0].last_weights)


def test_load_base_model_resumes_a_stock_run_at_the_iteration_of_its_adapters(mm, stock_lora):
    run = mm.run(f"{DDP} {LORA} --load {stock_lora.halfway} --load-base-model {mm.bases / 'stock'}", ranks=1)
    assert_exact_resume(run, stock_lora.run)


def test_load_base_model_resumes_our_run(mm, our_lora):
    run = mm.run(f"{DDP} {LORA} --load {our_lora.halfway} --load-base-model {mm.bases / 'stock'}", ranks=1)
    assert_exact_resume(run, our_lora.run)
    assert "other values than the run was trained with" not in run.log


def test_a_lora_save_holds_only_the_adapters_and_finds_its_base(mm, our_lora):
    saved = layerzero_ckpt.open(our_lora.root)
    assert saved.names()
    assert all("lora_" in name for name in saved.names())
    assert_exact_resume(mm.run(f"{DDP} {LORA} --load {our_lora.halfway}", ranks=1), our_lora.run)


def test_diffusers_loads_the_adapters_into_the_base(mm, our_lora, tmp_path):
    base = mm.bases / "diffusers"
    convert(our_lora.root, tmp_path / "adapter", "--to peft")
    convert(our_lora.root, tmp_path / "merged", "--to hf --dtype fp32")
    merged = mm.compute(tiny_wan.output_of, tmp_path / "merged")
    torch.testing.assert_close(mm.compute(tiny_wan.output_of, base, tmp_path / "adapter"), merged, rtol=0, atol=1e-5)
    assert (mm.compute(tiny_wan.output_of, base) - merged).abs().max() > 1e-3


def test_exported_adapters_have_the_names_and_values_of_the_stock_programs(our_lora, stock_lora, tmp_path):
    convert(our_lora.root, tmp_path / "export", "--to megatron --allow-partial --dtype bf16")
    assert_same(full(tmp_path / "export", tmp_path), full(stock_lora.root, tmp_path))


@pytest.mark.parametrize("adapters", ["stock_lora", "our_lora"])
def test_load_base_model_gives_the_base_and_nothing_else(mm, plain, request, adapters):
    trained = request.getfixturevalue(adapters)
    flags = f"--load {trained.halfway} --load-base-model {plain.root} --layerzero-allow-other-base"  # of iteration 4
    run = mm.run(f"{DDP} {LORA} {flags}", ranks=1)
    assert run.steps == [3, 4]
    assert ("other values than the run was trained with" in run.log) == (adapters == "our_lora")
    assert run.ranks[0].facts == {step: trained.run.ranks[0].facts[step] for step in (3, 4)}
    assert run.ranks[0].draws == {step: trained.run.ranks[0].draws[step] for step in (3, 4)}
    assert_same_tensors(split(run.ranks[0].first_weights)[1], plain.run.ranks[0].last_weights)


def test_adapters_without_their_base_are_refused(mm, stock_lora):
    assert "patch_embedding.weight" in mm.refusal(f"{DDP} {LORA} {ONE_STEP} --load {stock_lora.root}", ranks=1)


def test_an_export_without_a_prefix_loads(mm, plain, tmp_path):
    convert(plain.root, tmp_path / "export", "--to megatron --release")
    run = mm.run(f"{DDP} {ONE_STEP} --load {tmp_path / 'export'}", ranks=1)
    assert_same_tensors(run.ranks[0].first_weights, plain.run.ranks[0].last_weights)


def test_a_stock_base_that_lacks_a_weight_is_refused(mm, tmp_path):
    root = shutil.copytree(mm.bases / "stock", tmp_path / "base")
    file = root / "release/mp_rank_00/model_optim_rng.pt"
    document = torch.load(file)
    del document["model"]["blocks.1.ffn.0.weight"]
    torch.save(document, file)
    assert "predictor.blocks.1.ffn.0.weight" in mm.refusal(f"{DDP} {ONE_STEP} --load {root}", ranks=1)


def test_inference_loads_our_checkpoint(mm, plain, tmp_path):
    output = tmp_path / "predictor.pt"
    mm.run(f"{DDP} --load {plain.root} --weights-to {output}", ranks=1, script=LOAD_ONLY)
    loaded = {f"0:predictor.{name}": value for name, value in torch.load(output).items()}
    assert_same_tensors(loaded, plain.run.ranks[0].last_weights)


def test_both_copies_of_the_dpo_model_start_from_our_checkpoint(mm, plain, tmp_path):
    output = tmp_path / "dpo.pt"
    mm.run(f"{DDP} --load {plain.root} --weights-to {output} --as-dpo", ranks=1, script=LOAD_ONLY)
    trained = plain.run.ranks[0].last_weights
    expected = {
        name.replace("0:predictor", copy): value for name, value in trained.items() for copy in ("actor", "reference")
    }
    assert_same_tensors(torch.load(output), expected)


def test_a_frozen_vae_is_not_demanded_of_the_base(mm, tmp_path):
    mm.compute(tiny_wan.write_vae, tmp_path / "vae")
    options = {"ranks": 1, "model": tiny_wan.with_vae(tmp_path / "vae")}
    oracle = mm.run(f"{DDP} {LORA} {ONE_STEP} --load {mm.bases / 'stock'}", stock=True, **options)
    for base in ("stock", "diffusers"):
        assert_same_training(mm.run(f"{DDP} {LORA} {ONE_STEP} --load {mm.bases / base}", **options), oracle)
