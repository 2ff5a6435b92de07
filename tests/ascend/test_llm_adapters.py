"""Under --lora-ckpt-filter a save holds only the adapters, and finds and checks its base."""

import shutil

import pytest
import torch

import layerzero_ckpt
from layerzero_ckpt.formats.native.manifest import Manifest
from layerzero_ckpt.io.stores import locate
from tests.formats.support import convert
from tests.rigs.llm_recipes import DISTOPT, EP2, GROUPED_GEMM, LORA, PP2, QWEN3, QWEN3_LORA, QWEN3_MOE
from tests.rigs.runs import assert_exact_resume

FILTERED = f"{QWEN3_LORA} --lora-ckpt-filter"
PIPELINED = "--target-pipeline-parallel-size 2"


@pytest.fixture(scope="module")
def base(llm):
    return llm.converted("qwen3", PIPELINED)


@pytest.fixture(scope="module")
def adapters(llm, base):
    """With tied embeddings, so that the last stage has a frozen copy."""
    return llm.trained(f"{FILTERED} {PP2} --pretrained-checkpoint {base}")


def test_the_save_holds_only_the_adapters_and_the_place_of_the_base(adapters, base):
    saved = layerzero_ckpt.open(adapters.root)
    assert saved.names()
    assert all("lora_" in name for name in saved.names())
    assert saved.metadata.base == str(base / "iter_0000001")


def test_the_run_resumes_from_load_alone_and_saves_only_adapters_again(llm, adapters, tmp_path):
    run = llm.run(f"{FILTERED} {PP2} --load {adapters.halfway} --save {tmp_path} --save-interval 4")
    assert_exact_resume(run, adapters.run)
    assert "[layerzero-ckpt] WARNING" not in run.log.replace("WARNING: This job's checkpoints will resume", "")
    again, unbroken = layerzero_ckpt.open(tmp_path), layerzero_ckpt.open(adapters.root)
    assert (again.names(), again.metadata.base) == (unbroken.names(), unbroken.metadata.base)


def test_lora_load_resumes_on_another_layout_with_the_base_in_another_format(llm, adapters, tmp_path):
    convert(llm.hugging_face("qwen3"), tmp_path / "base", "--to layerzero")
    run = llm.run(f"{FILTERED} --load {tmp_path / 'base'} --lora-load {adapters.halfway}", ranks=1)
    assert run.losses == pytest.approx({step: adapters.run.losses[step] for step in (3, 4)}, abs=2e-3)
    assert "cannot be compared" not in run.log


def test_another_base_is_refused(llm, adapters, base):
    message = llm.refusal(f"{FILTERED} --load {llm.trained(QWEN3).root} --lora-load {adapters.halfway}", ranks=1)
    assert f"needs the base that was in {base}" in message
    assert "--layerzero-allow-other-base" in message


def test_a_base_that_has_moved_is_asked_for(llm, adapters, base, tmp_path):
    moved = shutil.move(base, tmp_path / "moved")
    try:
        flags = f"{FILTERED} {PP2} --load {adapters.halfway}"
        assert "which is gone. Name the base in --pretrained-checkpoint" in llm.refusal(flags)
        assert_exact_resume(llm.run(f"{flags} --pretrained-checkpoint {moved}"), adapters.run)
    finally:
        shutil.move(moved, base)


def test_a_local_checkpoint_cannot_name_a_base_in_another_kind_of_store(llm, adapters, tmp_path):
    folder = locate(shutil.copytree(adapters.halfway / "iter_0000002", tmp_path / "iter_0000002"))
    manifest = Manifest.read(folder)
    manifest.about["base"] = "memory://elsewhere"
    (folder / "manifest.json").replace_with(manifest.dumps())
    assert "another kind of store" in llm.refusal(f"{FILTERED} --load {folder}", ranks=1)


def test_a_base_that_retention_could_delete_is_not_relied_on(llm, tmp_path):
    root = shutil.copytree(llm.trained(QWEN3).halfway, tmp_path / "run")
    flags = f"--load {root} --save {root} --no-load-optim --train-iters 3 --layerzero-keep-last 1"
    llm.run(f"{FILTERED} {flags}", ranks=1)
    assert any(name.endswith("word_embeddings.weight") for name in layerzero_ckpt.open(root).names())


def test_adapters_of_packed_experts_start_on_the_converters_base_and_resume(llm):
    base = llm.converted("qwen3_moe", "--target-expert-parallel-size 2 --moe-grouped-gemm")
    flags = f"{QWEN3_MOE.replace(DISTOPT, '')} {GROUPED_GEMM} {EP2} {LORA} --lora-ckpt-filter"
    trained = llm.trained(f"{flags} --pretrained-checkpoint {base}")
    assert all("lora_" in name for name in layerzero_ckpt.open(trained.root).names())
    resumed = llm.run(f"{flags} --load {trained.halfway}")
    assert_exact_resume(resumed, trained.run)
    assert "cannot be compared" not in resumed.log


def stored_weights(root):
    files = sorted(root.glob("iter_0000002/mp_rank_*/model_optim_rng.pt"))
    stages = [torch.load(file, weights_only=False)["model"] for file in files]
    return [{name for name, value in stage.items() if isinstance(value, torch.Tensor)} for stage in stages]


def test_an_export_has_each_tensor_once_and_the_stock_program_loads_it(llm, adapters, base, tmp_path):
    convert(adapters.halfway, tmp_path / "adapters", "--to megatron --allow-partial")
    convert(adapters.halfway, tmp_path / "whole", "--to megatron --keep-adapters")
    flags = f"{QWEN3_LORA} {PP2} --no-load-optim --no-load-rng --exit-interval 3"
    for sources in (f"--load {base} --lora-load {tmp_path / 'adapters'}", f"--load {tmp_path / 'whole'}"):
        assert llm.run(f"{flags} {sources}", stock=True).losses == {3: adapters.run.losses[3]}
    assert [len(names) for names in stored_weights(tmp_path / "adapters")] == [16, 16]  # 2 layers of 4 pairs
