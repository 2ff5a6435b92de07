import pytest
import torch

import layerzero_ckpt
from tests.formats.support import LETTERS, assert_same, convert, load, sample, truth


def contents(source):
    with layerzero_ckpt.open(source) as checkpoint:
        assert not list(checkpoint.problems())
        return {part: {n: checkpoint.read(n, part) for n in checkpoint.names(part)} for part in checkpoint.parts}


@pytest.mark.parametrize("letter", [x if x in "ag" else pytest.param(x, marks=pytest.mark.slow) for x in LETTERS])
def test_an_upgraded_sample_keeps_every_part_and_each_ranks_own_state(letter, tmp_path):
    convert(sample(letter), tmp_path, "--to layerzero")
    before, after = contents(sample(letter)), contents(tmp_path)
    assert list(after) == list(before)
    for part in before:
        assert_same(after[part], before[part])
    with layerzero_ckpt.open(sample(letter)) as original:
        for rank in range(original.metadata.layout.world_size):
            saved = load(tmp_path / f"iter_0000003/model_{rank}.pt")
            assert saved["parallel_state"]["global_rank"] == rank
            rng_states = original.training_state("rng_states", rank=rank).rng_states
            if letter in "qr":  # saved with --no-save-rng
                assert rng_states is None and "rng_state" not in saved
                continue
            (theirs,) = rng_states
            (ours,) = saved["rng_state"]
            assert ours["np_rng_state"][1] == theirs.numpy[1].tolist()
            assert_same(ours["rng_tracker_states"], theirs.tracker)


@pytest.mark.parametrize("parts", [["model"], ["model", "ema"]])
def test_the_optimizer_state_is_dropped_on_request(parts, tmp_path):
    convert(sample("g"), tmp_path / "all", "--to layerzero")
    convert(tmp_path / "all", tmp_path / "small", f"--to layerzero --part {parts[-1]}")
    found = contents(tmp_path / "small")
    assert list(found) == parts
    for part in parts:
        assert_same(found[part], truth("g", part))
    assert "optimizer" not in load(tmp_path / "small/iter_0000003/model_1.pt")
    whole, small = ((tmp_path / name / "iter_0000003/model_1.pt").stat().st_size for name in ("all", "small"))
    assert whole - small > (4 - len(parts)) * sum(tensor.nbytes for tensor in found["model"].values()) / 2


def test_a_full_file_becomes_a_checkpoint_that_a_job_loads(tmp_path):
    trained, fresh = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    torch.save(trained.state_dict(), tmp_path / "in.pt")
    convert(tmp_path / "in.pt", tmp_path / "root", "--to layerzero")
    with layerzero_ckpt.Checkpointer(tmp_path / "root") as saver:
        saver.load(fresh)
    assert_same(fresh.state_dict(), trained.state_dict())


@pytest.mark.slow
def test_a_rewritten_checkpoint_resumes_bit_for_bit(megatron, tmp_path):
    flags = "--fsdp 1 --ema"
    run = megatron.run(f"{flags} --save {tmp_path}/run --save-interval 3")
    convert(tmp_path / "run", tmp_path / "copy", "--to layerzero --iteration 3")
    resumed = megatron.run(f"{flags} --load {tmp_path}/copy")
    assert resumed.losses == {step: run.losses[step] for step in (4, 5, 6)}
    assert_same(resumed.state(6)["ema"], run.state(6)["ema"])
