"""The commands on the folders of the FSDP2 trainers. The oracles are the live models, and the programs' own tools."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.rigs import fsdp2_job
from tests.rigs.fsdp2 import Recipe
from tests.rigs.plain import assert_same, cli

PLAIN = Recipe()
MOE = Recipe(model="qwen3_moe", meta=True)
LORA = Recipe(lora=True)
exhaustive = pytest.mark.exhaustive


def converted(*arguments):
    status, _, errors = cli("convert", *arguments)
    assert status == 0, errors
    return arguments[1]


def assert_computes_as(trainer, run, folder, adapter=None, fp32=False):
    """In bf16 the two have other kernels, and may choose other experts where the router is nearly undecided."""
    dtype, tolerance = (torch.float32, 1e-5) if fp32 else (torch.bfloat16, 0.02)
    live = run.ranks[0].notes
    (logits,), _ = trainer.call(1, fsdp2_job.logits_of, folder, live["inputs"], adapter, dtype)
    error = (logits - live["logits"].float()).abs().max() / logits.abs().max()
    assert error < tolerance


@pytest.mark.parametrize("stock", [False, True], ids=["ours", "stock"])
@pytest.mark.parametrize(
    ("program", "recipe"),
    [
        ("mm", PLAIN),
        ("mm", Recipe(ep=2)),
        ("mm", LORA),
        ("llm", PLAIN),
        ("llm", MOE.but(ep=2, grouped_gemm=True)),
        pytest.param("llm", MOE.but(grouped_gemm=True, fp32=True), marks=exhaustive),
        ("llm", MOE.but(ranks=4, ep=2)),
        pytest.param("llm", Recipe(model="qwen3", meta=True), marks=exhaustive),
    ],
    ids=["mm", "mm EP", "mm LoRA", "llm", "llm grouped EP", "llm grouped", "llm expert FSDP", "llm tied"],
)
def test_each_group_exports_with_the_live_models_logits(request, tmp_path, program, recipe, stock):
    trainer = request.getfixturevalue(f"{program}_fsdp2")
    run = trainer.trained(recipe, stock=stock)
    like = ["--like", trainer.base(recipe)] if stock else []
    export = converted(run.root, tmp_path / "hf", "--to", "hf", *like)
    assert_computes_as(trainer, run, export, fp32=recipe.fp32)
    with pytest.raises(AssertionError):
        assert_computes_as(trainer, run, trainer.base(recipe))
    if not recipe.lora:
        assert cli("diff", run.root, export)[1].startswith("0 of ")
        assert cli("diff", run.folder(4), export)[0] == 1


@pytest.mark.parametrize("stock", [False, True], ids=["ours", "stock"])
def test_mms_lora_run_exports_the_adapter_that_the_trainer_writes(mm_fsdp2, tmp_path, stock):
    run = mm_fsdp2.trained(LORA, stock=stock)
    adapter = converted(run.root, tmp_path / "peft", "--to", "peft")
    trainers_own = load_file(run.root / "lora_adapter_iteration_6.safetensors")
    expected = {f"base_model.model.{name.replace('.default', '')}": each for name, each in trainers_own.items()}
    assert_same(load_file(adapter / "adapter_model.safetensors"), expected)
    assert_computes_as(mm_fsdp2, run, mm_fsdp2.base(LORA), adapter)


@pytest.mark.parametrize(
    ("program", "recipe", "flags"),
    [
        ("mm", Recipe(meta=True, weights_only=True), []),
        ("llm", PLAIN, []),
        ("llm", MOE.but(ep=2, grouped_gemm=True), ["--experts", "packed"]),
    ],
    ids=["mm", "llm", "llm grouped"],
)
def test_the_stock_trainer_loads_a_converted_hugging_face_folder(request, tmp_path, program, recipe, flags):
    trainer = request.getfixturevalue(f"{program}_fsdp2")
    run = trainer.trained(PLAIN if program == "mm" else recipe)
    export = converted(run.root, tmp_path / "hf", "--to", "hf")
    start = converted(export, tmp_path / "dcp", "--to", "dcp", *flags)
    assert_same(trainer.run(recipe, resume=start, stock=True).state(0)["model"], run.state(6)["model"])
    assert cli("diff", start, run.root, "--part", "model")[0] == 0


@pytest.mark.parametrize("program", ["mm", "llm"])
def test_the_programs_own_script_merges_our_save(request, tmp_path, program):
    trainer = request.getfixturevalue(f"{program}_fsdp2")
    merged = {}
    for stock in (False, True):
        output = tmp_path / f"merged{stock}"
        saved = trainer.trained(PLAIN, stock=stock).folder(6)
        trainer.call(1, fsdp2_job.merge_dcp_to_hf, program, saved, output, trainer.base(PLAIN))
        merged[stock] = {name: each for file in output.glob("*.safetensors") for name, each in load_file(file).items()}
    assert len(merged[True]) > 20
    assert_same(merged[False], merged[True])


@pytest.mark.parametrize("stock", [False, True], ids=["ours", "stock"])
def test_llms_output_folder_lists_its_steps_and_verify_names_other_files(llm_fsdp2, tmp_path, stock):
    output = shutil.copytree(llm_fsdp2.trained(PLAIN, stock=stock).output, tmp_path / "output")
    listed = cli("list", output, "--json")[1]
    assert [row["iteration"] for row in listed["checkpoints"]] == [2, 4, 6] and listed["current"] == 6

    status, _, errors = cli("verify", output, "--iteration", 4)
    assert status == 0 and "not checked" not in errors
    torch.save({}, output / "checkpoints/global_step_4/extra_state/mine.pt")
    status, _, errors = cli("verify", output, "--iteration", 4)
    assert status == 0 and "were not checked: extra_state/mine.pt." in errors
