"""Our saves behind verl's real checkpoint manager. The oracle is an unbroken run."""

import functools
import os
import shutil

import pytest
import transformers

import layerzero_ckpt
from tests.rigs import patched_trainers
from tests.rigs.plain import assert_same, cli
from tests.rigs.ranks import RanksFailed

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("trainers")]


def run(trainers, root, kind, ranks=2, **options):
    return trainers.call(ranks, functools.partial(patched_trainers.verl, **options), root, kind)[0][0]


@pytest.mark.parametrize("stock", [False, True], ids=["from ours", "from verl's"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("fsdp2", {}), ("fsdp1", {}), ("fsdp2", {"lora": True, "save_lora_only": True})],
    ids=["FSDP2", "FSDP1", "LoRA alone"],
)
def test_actor_and_critic_resume_exactly_and_on_other_ranks(trainers, tmp_path, kind, options, stock):
    whole = run(trainers, tmp_path, kind, stock=stock, **options)
    saved = layerzero_ckpt.open(tmp_path)
    assert saved.format == ("verl" if stock else "layerzero")
    assert all("lora_" in name for name in saved.names()) == bool(options)
    assert_same(run(trainers, tmp_path, kind, resume=True, **options), whole)
    assert_same(run(trainers, tmp_path, kind, ranks=3, resume=True, **options)[0], whole[0])


def test_the_limit_spares_the_tracked_step_and_the_model_for_transformers_is_written(trainers, tmp_path):
    contents = ["model", "optimizer", "extra", "hf_model"]
    halfway, _ = run(trainers, tmp_path / "run", "fsdp2", keep=1, save_contents=contents)
    assert [os.path.exists(tmp_path / f"run/global_step_{step}/actor") for step in (1, 2)] == [True, True]
    assert cli("convert", tmp_path / "run", tmp_path / "hf", "--to", "hf")[0] == 0
    for folder in (tmp_path / "hf", tmp_path / "run/global_step_2/actor/huggingface"):
        weights = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32").state_dict()
        assert_same(weights, halfway["actor"]["model"])


@pytest.mark.parametrize(("limit", "kept"), [(2, [3, 4]), (-1, [1, 2, 3, 4]), (0, [1, 2, 3, 4])])
def test_older_saves_are_deleted_under_a_positive_limit(trainers, tmp_path, limit, kept):
    trainers.call(1, patched_trainers.verl_saves, tmp_path, 4, limit)
    assert sorted(path.parent.name for path in tmp_path.glob("*/actor")) == [f"global_step_{step}" for step in kept]


@pytest.mark.parametrize("stock", [False, True], ids=["ours", "verl's"])
def test_a_new_run_in_an_old_runs_folder_is_stopped_unless_it_may_overwrite(trainers, tmp_path, stock):
    run(trainers, tmp_path, "fsdp2", ranks=1, stock=stock)
    for when in ("load", "save"):
        with pytest.raises(RanksFailed, match=r"(?s)holds step 2 of a run.*LAYERZERO_OVERWRITE=1"):
            trainers.call(1, patched_trainers.verl_starts_over, tmp_path, when)
    results, _ = trainers.call(1, patched_trainers.verl_starts_over, tmp_path, "save", {"LAYERZERO_OVERWRITE": "1"})
    assert results == [str(tmp_path / "global_step_1")]


def test_a_resume_from_elsewhere_goes_on_in_a_runs_folder_only_from_a_copy_of_its_tracked_step(trainers, tmp_path):
    trainers.call(1, patched_trainers.verl_saves, tmp_path / "run", 2, None)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    resume = functools.partial(trainers.call, 1, patched_trainers.verl_resumes_from, tmp_path / "run")
    trainers.call(1, patched_trainers.verl_saves, tmp_path / "other", 2, None)
    for source in ("copy/global_step_1", "other/global_step_2"):
        with pytest.raises(RanksFailed, match=r"(?s)_load_as_driver.*holds step 2 of a run"):
            resume(tmp_path / source)
    assert resume(tmp_path / "copy/global_step_2")[0] == [str(tmp_path / "run/global_step_3")]


def test_a_failed_save_after_a_rewind_leaves_no_step_with_an_old_critic_beside_a_new_actor(trainers, tmp_path):
    trainers.call(1, patched_trainers.verl_saves, tmp_path, 2, None)
    assert trainers.call(1, patched_trainers.verl_rewinds_and_fails, tmp_path)[0] == [str(tmp_path / "global_step_1")]
    assert not (tmp_path / "global_step_2/critic").exists()


@pytest.mark.parametrize("driver", ["PPOTrainer", "RayPPOTrainer"])
def test_the_tracker_waits_for_the_background_saves_of_all_roles(trainers, tmp_path, driver):
    results, _ = trainers.call(2, patched_trainers.verl_with_a_slow_critic, tmp_path, driver)
    state, while_in_flight, at_last = results[0]
    assert (while_in_flight, at_last) == (None, str(tmp_path / "global_step_1"))
    for role, expected in state.items():
        saved = layerzero_ckpt.open(tmp_path / "global_step_1" / role)
        assert_same({name: saved.read(name) for name in saved.names()}, expected["model"])


def test_the_tracker_waits_for_the_queue_of_an_asynchronous_mode(trainers, tmp_path):
    results, _ = trainers.call(1, patched_trainers.verl_with_a_slow_queue, tmp_path)
    assert results[0] == [None, str(tmp_path / "global_step_1")]


@pytest.mark.parametrize(
    ("options", "count"),
    [({}, 2), ({"last_step": 1}, 0), ({"driver": None}, 0)],
    ids=["in mid-run", "at the last step", "under another driver"],
)
def test_a_save_goes_to_the_background_only_where_it_is_waited_for(trainers, tmp_path, options, count):
    results, log = trainers.call(1, functools.partial(patched_trainers.verl_background_saves, **options), tmp_path)
    assert results == [(count, str(tmp_path / "global_step_1") if "last_step" in options else None)]
    assert ("blocks in spite of async_save" in log) == ("driver" in options)


def test_a_cut_off_save_of_verls_own_does_not_stop_the_run(trainers, tmp_path):
    cut_off = tmp_path / "global_step_1/actor/model_world_size_2_rank_1.pt"
    cut_off.parent.mkdir(parents=True)
    cut_off.write_bytes(b"PK")
    trainers.call(1, patched_trainers.verl_saves, tmp_path, 1, None)
    assert layerzero_ckpt.open(tmp_path).format == "layerzero" and not cut_off.exists()
