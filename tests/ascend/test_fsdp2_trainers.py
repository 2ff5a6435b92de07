"""`-m patches` under the FSDP2 trainers. The oracles are the stock trainers, and the live models' own tensors."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import layerzero_ckpt
from tests.rigs.fsdp2 import Recipe, stock_save
from tests.rigs.plain import assert_same, cli, flip_bit
from tests.rigs.runs import assert_exact_resume

DROPOUT = Recipe(dropout=0.1)
PLAIN = Recipe()
MOE = Recipe(model="qwen3_moe", meta=True)
TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture(params=["mm", "llm"])
def trainer(request):
    return request.getfixturevalue(f"{request.param}_fsdp2")


def rates(run):
    return {step: facts["rates"] for step, facts in run.ranks[0].facts.items()}


def samples(run, step):
    """The samples that all ranks took together."""
    return sorted(sample for rank in run.ranks for sample in rank.facts[step]["samples"])


def assert_goes_on(resumed, whole):
    """On another layout: the same weights and moments by name, and then the same rates and samples."""
    assert set(whole.state(2)) == {"model", "exp_avg", "exp_avg_sq"}
    assert_same(resumed.state(2), whole.state(2))
    assert rates(resumed) == {step: used for step, used in rates(whole).items() if step > 2}
    for step in (3, 4, 5):  # the sixth starts an epoch
        assert samples(resumed, step) == samples(whole, step)


def halfway(run, tmp_path):
    """A copy of a run's output as it was after step 2."""
    output = tmp_path / "halfway"
    root = output / run.root.relative_to(run.output)
    shutil.copytree(run.folder(2), root / run.folder(2).name)
    if (run.root / TRACKER).exists():
        (root / TRACKER).write_text("2")
    return output, root


def test_the_losses_are_the_stock_trainers_and_a_resume_with_dropout_is_exact(trainer, tmp_path):
    whole = trainer.trained(DROPOUT)
    assert whole.losses == trainer.trained(DROPOUT, stock=True).losses
    assert "they serve this job" in whole.log and "no part" not in whole.log
    output, root = halfway(whole, tmp_path)
    assert_exact_resume(trainer.run(DROPOUT, output, resume=root / whole.folder(2).name), whole)
    assert cli("list", root, "--json")[1]["current"] == 6
    assert cli("diff", root, whole.root)[0] == 0


def test_the_stock_trainer_resumes_from_our_save(trainer, tmp_path):
    whole = trainer.trained(PLAIN)
    _, root = halfway(whole, tmp_path)
    source = root if trainer.program == "mm" else whole.folder(2)
    assert_exact_resume(trainer.run(PLAIN, resume=source, stock=True), whole)


def test_dcp_reads_from_our_save_what_it_reads_from_the_stock_one(trainer, tmp_path):
    def read(run, name):
        dcp_to_torch_save(run.folder(4), tmp_path / name)
        state = torch.load(tmp_path / name, weights_only=False)
        return state["optimizer"].pop("param_groups"), state

    ours = trainer.trained(DROPOUT)
    our_groups, our_tensors = read(ours, "ours.pt")
    groups, tensors = read(trainer.trained(DROPOUT, stock=True), "stock.pt")
    assert our_groups == groups
    assert_same(our_tensors, tensors)
    others = [path.stat().st_size for path in ours.folder(4).glob("*.distcp")]
    assert len(others) == 1 and others[0] < 0.1 * (ours.folder(4) / "model_0.pt").stat().st_size


def test_a_stock_run_moves_over_in_its_own_folder_and_onto_more_ranks(trainer, tmp_path):
    stock = trainer.trained(DROPOUT, stock=True)
    output, root = halfway(stock, tmp_path)
    resumed = trainer.run(DROPOUT.but(ranks=4), output, resume=root)
    assert_goes_on(resumed, stock)
    states = [row["format"] for row in cli("list", root, "--json")[1]["checkpoints"]]
    assert states == ["dcp", "layerzero", "layerzero"]


@pytest.mark.parametrize(
    ("program", "saved", "resumed"),
    [
        ("mm", Recipe(ep=2), Recipe(ranks=4, shards=2, meta=True)),
        pytest.param("mm", PLAIN, Recipe(ranks=4, ep=2, meta=True), marks=pytest.mark.exhaustive),
        ("llm", PLAIN, Recipe(ranks=1, meta=True)),
        ("llm", MOE.but(ep=2, grouped_gemm=True), MOE.but(grouped_gemm=True)),
        ("llm", MOE.but(ranks=4, ep=2), MOE.but(ep=2)),
    ],
    ids=["mm from EP to HSDP", "mm to EP on more ranks", "llm to one rank", "llm grouped from EP", "llm expert FSDP"],
)
def test_a_run_goes_on_under_another_layout(request, program, saved, resumed):
    trainer = request.getfixturevalue(f"{program}_fsdp2")
    whole = trainer.trained(saved)
    assert_goes_on(trainer.run(resumed, resume=whole.folder(2)), whole)


@pytest.mark.parametrize(
    ("program", "recipe"),
    [
        ("mm", Recipe(ep=2)),
        ("llm", MOE.but(ep=2, grouped_gemm=True)),
        pytest.param("llm", MOE.but(grouped_gemm=True), marks=pytest.mark.exhaustive),
        pytest.param("llm", MOE.but(ranks=4, ep=2), marks=pytest.mark.exhaustive),
        pytest.param("llm", Recipe(model="qwen3", meta=True), marks=pytest.mark.exhaustive),
    ],
    ids=["mm EP", "llm grouped EP", "llm grouped", "llm expert FSDP", "llm tied"],
)
def test_each_group_resumes_exactly(request, program, recipe):
    trainer = request.getfixturevalue(f"{program}_fsdp2")
    whole = trainer.trained(recipe)
    assert_exact_resume(trainer.run(recipe, resume=whole.folder(2)), whole)


def test_the_experts_of_a_stock_save_under_expert_fsdp_are_read_in_their_true_places(llm_fsdp2, tmp_path):
    """MindSpeed-LLM lists their chunks on a transposed mesh, so DCP's own reader gets them wrong."""
    recipe = MOE.but(ranks=4, ep=2)
    stock = llm_fsdp2.trained(recipe, stock=True)
    name = "model.layers.0.mlp.experts.down_proj"
    for run, is_right_for_dcp in ((stock, False), (llm_fsdp2.trained(recipe), True)):
        checkpoint = layerzero_ckpt.open(run.folder(2))
        found = {part: {each: checkpoint.read(each, part) for each in checkpoint.names(part)} for part in run.state(2)}
        assert_same(found, run.state(2))
        dcp_to_torch_save(run.folder(2), tmp_path / "whole.pt")
        by_dcp = torch.load(tmp_path / "whole.pt", weights_only=False)["model"][f"model.{name}"]
        assert torch.equal(by_dcp, run.state(2)["model"][name]) == is_right_for_dcp
    assert not (llm_fsdp2.trained(recipe).folder(2) / "extra_state").exists()


def test_a_flipped_bit_stops_the_resume(trainer, tmp_path):
    whole = trainer.trained(PLAIN)
    _, root = halfway(whole, tmp_path)
    weight = whole.state(2)["model"]["lm_head.weight"]
    flip_bit(root / whole.folder(2).name / "model_0.pt", weight[0])
    assert "checksum mismatch in lm_head.weight" in trainer.refusal(PLAIN, resume=root)


def test_a_job_that_forgets_to_resume_stops_before_it_trains(trainer, tmp_path):
    output, root = halfway(trainer.trained(PLAIN), tmp_path)
    before = sorted(root.rglob("*"))
    message = trainer.refusal(PLAIN, output)
    assert "holds iteration 2 of a run that this job does not continue" in message and f"name {root} in" in message
    assert sorted(root.rglob("*")) == before


def test_retention_the_overlap_and_the_local_tier_need_no_edit(trainer, tmp_path):
    whole = trainer.trained(DROPOUT)
    variables = {"keep_last": 2, "overlap": 1, "local_dir": tmp_path / "local", "local_every": 1}
    run = trainer.run(DROPOUT, **variables)
    assert run.losses == whole.losses
    assert [name for name in sorted(os.listdir(run.root)) if (run.root / name).is_dir()] == [
        run.folder(step).name for step in (4, 6)
    ]
    assert f"Saved iteration 5 to {tmp_path / 'local'}" in run.log
    assert cli("diff", run.root, whole.root)[0] == 0


def test_verify_covers_the_files_for_the_stock_trainer(trainer, tmp_path):
    for stock in (False, True):
        run = trainer.trained(DROPOUT, stock=stock)
        folder = shutil.copytree(run.folder(2), tmp_path / str(stock) / run.folder(2).name)
        assert cli("verify", folder)[0] == 0
        (folder / "extra_state/extra_state_rank_1.pt").unlink()
        status, out, errors = cli("verify", folder)
        assert status == 1 and "extra_state_rank_1.pt" in out + errors


def test_mm_starts_from_a_release_on_the_meta_device_and_stops_if_that_lacks_a_layer(mm_fsdp2, tmp_path):
    whole = mm_fsdp2.trained(PLAIN)
    recipe = Recipe(meta=True, weights_only=True, training=(("save_ckpt_dtype", "bf16"), ("save_async", True)))
    weights = whole.state(0)["model"]

    run = mm_fsdp2.run(recipe, resume=stock_save(tmp_path / "whole", {**weights, "mtp.weight": torch.ones(2, 2)}))
    assert run.losses == whole.losses
    saved = layerzero_ckpt.open(run.root)
    assert saved.parts == ["model"]
    assert_same({name: saved.read(name) for name in saved.names()}, to_bf16(run.state(6)["model"]))
    assert_same(mm_fsdp2.run(recipe, resume=run.folder(4)).state(4)["model"], to_bf16(run.state(4)["model"], back=True))

    partial = {name: tensor for name, tensor in weights.items() if ".layers.1.self_attn" not in name}
    message = mm_fsdp2.refusal(recipe, resume=stock_save(tmp_path / "partial", partial))
    assert "layers.1.self_attn.q_proj.weight" in message and "LAYERZERO_ALLOW_MISSING" in message


def to_bf16(tensors, back=False):
    return {name: tensor.bfloat16().to(tensor.dtype if back else torch.bfloat16) for name, tensor in tensors.items()}


def test_mm_resumes_lora_and_keeps_its_adapter_file(mm_fsdp2, tmp_path):
    recipe = Recipe(lora=True)
    whole = mm_fsdp2.trained(recipe)
    assert_exact_resume(mm_fsdp2.run(recipe, resume=whole.folder(2)), whole)
    assert_exact_resume(mm_fsdp2.run(recipe, resume=halfway(whole, tmp_path)[1], stock=True), whole)
    adapters = load_file(whole.root / "lora_adapter_iteration_6.safetensors")
    trained = [tensor for name, tensor in whole.state(6)["model"].items() if "lora_" in name]
    assert sorted(float(each.sum()) for each in adapters.values()) == sorted(float(each.sum()) for each in trained)


def test_llm_keeps_its_limit_and_its_final_export(llm_fsdp2):
    run = llm_fsdp2.run(Recipe(weights_only=True, training=(("save_total_limit", 1), ("save_async", True))))
    assert [path.name for path in run.root.iterdir() if path.is_dir()] == ["global_step_6"]
    assert_same(load_file(run.output / "model.safetensors"), to_bf16(run.state(6)["model"]))
    anew = llm_fsdp2.run(PLAIN, resume=run.root)
    assert_same(anew.state(0)["model"], run.state(6)["model"])
