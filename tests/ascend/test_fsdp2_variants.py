"""Optimizers, models and loads of the FSDP2 trainers that their usual recipes do not have."""

import pytest
import torch

from tests.rigs import fsdp2_parts
from tests.rigs.fsdp2 import Recipe, stock_save
from tests.rigs.plain import assert_same
from tests.rigs.ranks import RanksFailed
from tests.rigs.runs import assert_exact_resume

PLAIN = Recipe()
FUSED = Recipe(training=(("optimizer", "fused_adamw"),))


def test_llms_fused_adamw_resumes_exactly_on_other_ranks_and_from_the_plain_optimizer(llm_fsdp2):
    whole = llm_fsdp2.trained(FUSED)
    assert_exact_resume(llm_fsdp2.run(FUSED, resume=whole.folder(2)), whole)
    assert_same(llm_fsdp2.run(FUSED.but(ranks=1), resume=whole.folder(2)).state(2), whole.state(2))
    plain = llm_fsdp2.trained(PLAIN)
    assert_same(llm_fsdp2.run(FUSED, resume=plain.folder(2)).state(2), plain.state(2))


def test_a_stock_save_of_fused_adamw_lacks_moments_and_resumes_without_them_on_request(llm_fsdp2):
    stock = llm_fsdp2.trained(FUSED, stock=True)
    assert "LAYERZERO_NO_LOAD_OPTIM=1" in llm_fsdp2.refusal(FUSED, resume=stock.folder(2))
    resumed = llm_fsdp2.run(FUSED, resume=stock.folder(2), no_load_optim=1)
    assert resumed.losses[3] == stock.losses[3]
    assert resumed.ranks[0].facts[3]["rates"] == stock.ranks[0].facts[3]["rates"]


def test_stock_llm_cannot_load_our_weights_where_it_would_misplace_the_experts(llm_fsdp2):
    recipe = Recipe(model="qwen3_moe", meta=True, ranks=4, ep=2, weights_only=True)
    whole = llm_fsdp2.run(recipe)
    with pytest.raises(RanksFailed, match=r"\.metadata"):
        llm_fsdp2.run(recipe, resume=whole.folder(2), stock=True)
    assert_same(llm_fsdp2.run(recipe, resume=whole.folder(2)).state(0)["model"], whole.state(2)["model"])


def test_mm_trains_lora_on_the_meta_device_from_a_release_and_writes_adapters_at_its_own_interval(mm_fsdp2, tmp_path):
    recipe = Recipe(lora=True, meta=True, weights_only=True)
    base = stock_save(tmp_path / "base", mm_fsdp2.trained(PLAIN).state(0)["model"])
    run = mm_fsdp2.run(recipe, resume=base, local_dir=tmp_path / "local", local_every=1)
    assert run.losses == mm_fsdp2.run(recipe, resume=base, stock=True).losses
    assert sorted(path.stem[-1] for path in run.root.glob("lora_adapter_*")) == ["2", "4", "6"]


def test_mm_with_adamw_swap_stops_before_it_trains(mm_fsdp2):
    assert "set training.no_save_optim" in mm_fsdp2.call(1, fsdp2_parts.refusal_of_swap)[0][0]


def test_mms_inference_loads_a_container_from_a_release_that_has_more_and_lacks_the_frozen_part(mm_fsdp2, tmp_path):
    tensors = {"predictor.weight": torch.ones(2, 2), "predictor.bias": torch.ones(2), "mtp.weight": torch.ones(2)}
    assert_same(mm_fsdp2.call(1, fsdp2_parts.load_container, stock_save(tmp_path, tensors))[0], [torch.ones(2)])


def test_a_subclass_of_mms_checkpointer_resumes_by_its_own_code(mm_fsdp2, tmp_path):
    stock_save(tmp_path, torch.nn.Linear(2, 2).state_dict(), "iter_0000003", "3")
    (tmp_path / "iter_0000003/extra_state").mkdir()
    torch.save({"iteration": 3}, tmp_path / "iter_0000003/extra_state/extra_state_rank_0.pt")
    assert mm_fsdp2.call(1, fsdp2_parts.resume_through_subclass, tmp_path)[0] == [(False, {"iteration": 3})]


@pytest.mark.parametrize(
    "job", [fsdp2_parts.broadcast_one_row, fsdp2_parts.resume_plain_moments, fsdp2_parts.resume_fp8_weights]
)
def test_every_shard_comes_back(mm_fsdp2, tmp_path, job):
    for expected, found in mm_fsdp2.call(2, job, tmp_path)[0]:
        assert_same(found, expected)
