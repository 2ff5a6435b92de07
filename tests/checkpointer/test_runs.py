"""A run is not its path: no job destroys the work of another, and a second model does not disturb the run."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import layerzero_ckpt
from layerzero_ckpt import Checkpointer, CheckpointError, KeepLast
from layerzero_ckpt.errors import RootInUse, Superseded, UsageError
from tests.rigs.plain import assert_same, cli
from tests.rigs.ranks import run_ranks
from tests.rigs.stamped import iterations

DATA = Path(__file__).parents[1] / "data"
TRACKER = "latest_checkpointed_iteration.txt"


def job(seed=0):
    torch.manual_seed(seed)
    model = nn.Linear(8, 8)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def files_of(root):
    return {str(file.relative_to(root)): file.read_bytes() for file in root.rglob("*") if file.is_file()}


def another_job(root, *saves, seed=0, start=None, loads=True, keep=None):
    """Run in a process of its own. Returns the name of the error that stopped it, if any."""

    def work():
        model, optimizer = job(seed)
        try:
            with Checkpointer(root, keep=keep) as saver:
                if loads:
                    saver.load(model, optimizer, iteration=start)
                for iteration in saves:
                    saver.save(iteration, model, optimizer)
        except CheckpointError as error:
            return type(error).__name__

    return run_ranks(1, work, timeout=60)[0]


@pytest.mark.parametrize("iteration", [10, 1000])
@pytest.mark.parametrize("first", ["nothing", "weights", "base"])
def test_a_job_that_starts_over_changes_nothing(first, iteration, tmp_path):
    root = tmp_path / "run"
    with Checkpointer(root) as saver:
        saver.save(1000, *job())
    save_file(job(2)[0].state_dict(), tmp_path / "base.safetensors")
    before = files_of(root)
    model, optimizer = job(1)
    with Checkpointer(root, keep=KeepLast(1)) as saver:
        if first == "weights":
            saver.load(model, optimizer, weights_only=True)
        if first == "base":
            saver.load(model, optimizer, base=tmp_path / "base.safetensors", base_only=True)
        with pytest.raises(RootInUse, match=r"holds iteration 1000 of a run that this job does not continue"):
            saver.save(iteration, model, optimizer)
    assert files_of(root) == before


def test_a_job_that_starts_over_spares_the_checkpoints_of_other_tools(tmp_path):
    root = shutil.copytree(DATA / "mindspeed/a_dp2", tmp_path / "run")
    before = files_of(root)
    assert another_job(root, 3, loads=False) == "RootInUse" and files_of(root) == before


def test_a_new_run_above_an_old_one_neither_prunes_nor_replaces_it(tmp_path, caplog):
    assert another_job(tmp_path, 1, 2) is None
    with Checkpointer(tmp_path, keep=KeepLast(1)) as saver:
        for iteration in (3, 4, 5):
            saver.save(iteration, *job(1))
        with pytest.raises(RootInUse, match="iter_0000002 is another run's"):
            saver.save(2, *job(1))
    assert "This is a new run" in caplog.text and "iter_0000002" in caplog.text
    assert another_job(tmp_path, 6, keep=KeepLast(1)) is None
    assert cli("prune", tmp_path, "--keep-last", 1)[0] == 0
    assert iterations(tmp_path) == [1, 2, 6]
    assert another_job(tmp_path, 3, start=2) == "RootInUse"  # it would go on into the other run's iterations
    assert_same(layerzero_ckpt.open(tmp_path, 2).read("weight"), job(0)[0].weight)


def test_a_script_may_make_a_checkpointer_for_each_save(tmp_path):
    model, _ = job()
    for iteration in (1, 2, 3, 3, 2):
        with Checkpointer(tmp_path, keep=KeepLast(2)) as saver:
            saver.save(iteration, nn.Sequential(model) if iteration == 3 else model)
    assert iterations(tmp_path) == [2, 3] and layerzero_ckpt.open(tmp_path).iteration == 2


@pytest.mark.parametrize("has_loaded", [True, False], ids=["resumed", "new"])
@pytest.mark.parametrize("iteration", [2, 9])
def test_a_stalled_job_does_not_take_the_root_from_one_that_has_gone_further(iteration, has_loaded, tmp_path):
    if has_loaded:
        another_job(tmp_path, 1)
    model, optimizer = job()
    with Checkpointer(tmp_path, keep=KeepLast(1)) as stalled:
        stalled.load(model, optimizer)
        assert another_job(tmp_path, 8, 9) is None
        (mark := tmp_path / f".writer.7.{32 * 'a'}").mkdir()  # as if that job were still running
        before = files_of(tmp_path)
        with pytest.raises(Superseded, match="Another job has saved iteration 9"):
            stalled.save(iteration, model, optimizer)
    assert files_of(tmp_path) == before and mark.exists()


def test_a_replacement_goes_on_though_the_old_job_has_made_a_last_save(tmp_path):
    another_job(tmp_path, 100)
    model, optimizer = job()
    with Checkpointer(tmp_path) as replacement:
        replacement.load(model, optimizer)
        another_job(tmp_path, 105)
        replacement.save(200, model, optimizer)
    assert layerzero_ckpt.open(tmp_path).iteration == 200


def test_a_stalled_job_does_not_undo_a_rewind(tmp_path):
    another_job(tmp_path, 10, 100)
    model, optimizer = job()
    with Checkpointer(tmp_path) as stalled:
        stalled.load(model, optimizer)
        another_job(tmp_path, 20, start=10)
        with pytest.raises(Superseded):
            stalled.save(110, model, optimizer)


def test_a_requeued_rewind_stops_until_it_is_confirmed(tmp_path):
    another_job(tmp_path, 1, 2, 3)
    assert another_job(tmp_path, 2, 3, 4, start=1) is None
    before = files_of(tmp_path)
    assert another_job(tmp_path, 2, start=1) == "RootInUse" and files_of(tmp_path) == before
    (tmp_path / TRACKER).write_text("1")
    assert another_job(tmp_path, 2, start=1) is None


def test_an_iteration_may_be_a_tensor(tmp_path):
    model, _ = job()
    with Checkpointer(tmp_path) as saver:
        saver.save(torch.tensor(5), model)
        assert saver.load(model, iteration=torch.tensor(5)).iteration == 5


@pytest.mark.parametrize("target", ["layerzero", "megatron"])
def test_a_conversion_takes_over_no_run_and_turns_no_tracker_back(target, tmp_path):
    run = tmp_path / "run"
    another_job(run, 3)
    for root in (run, shutil.copytree(DATA / "mindspeed/a_dp2", tmp_path / "stock")):
        before = files_of(root)
        status, _, error = cli("convert", DATA / "mindspeed/g_ema", root, "--to", target, "--force")
        assert status and "holds the saves of a training run" in error and files_of(root) == before

    another_job(run, 4, 6)
    copy = ["convert", run, tmp_path / "copy", "--to", "layerzero", "--force", "--iteration"]
    assert [cli(*copy, iteration)[0] for iteration in (3, 6, 6)] == [0, 0, 0]
    assert "would turn its tracker back to 4" in cli(*copy, 4)[2]
    assert layerzero_ckpt.open(tmp_path / "copy").iteration == 6


@pytest.mark.parametrize("other_root", [False, True])
def test_a_load_into_a_second_model_leaves_the_random_numbers_alone(other_root, tmp_path):
    model, optimizer = job()
    second = job(1)[0]
    with Checkpointer(tmp_path) as saver, Checkpointer(tmp_path) as other:
        saver.save(1, model, optimizer, state={"epoch": 3})
        first_draw = torch.rand(4)
        before = torch.get_rng_state()
        assert (other if other_root else saver).load(second, iteration=1).state == {"epoch": 3}
        assert torch.equal(torch.get_rng_state(), before)
        saver.load(model)
        assert torch.equal(torch.rand(4), first_draw)


@pytest.fixture
def dpo(tmp_path):
    """The arguments of the load in a run that has started from a base, and has saved other weights."""
    save_file(job(7)[0].state_dict(), tmp_path / "base.safetensors")
    another_job(tmp_path / "run", 1)
    return {"base": tmp_path / "base.safetensors"}


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_reference_model_gets_the_base_after_a_restart_too(weights_only, dpo, tmp_path):
    (model, optimizer), (reference, _) = job(1), job(2)
    with Checkpointer(tmp_path / "run") as saver:
        saver.load(model, optimizer, **dpo, weights_only=weights_only)
        saver.load(reference, **dpo, weights_only=weights_only)
        saver.save(2, model, optimizer)
    assert_same((model.weight, reference.weight), (job(0)[0].weight, job(7)[0].weight))


def test_a_reference_model_that_is_loaded_first_must_be_named_as_one(dpo, tmp_path):
    (model, optimizer), (reference, _) = job(1), job(2)
    with Checkpointer(tmp_path / "run") as saver:
        with pytest.raises(UsageError, match="base_only=True"):
            saver.load(reference, **dpo, weights_only=True)
        saver.load(reference, **dpo)
        with pytest.raises(UsageError, match="gave it the trained weights"):
            saver.load(model, optimizer, **dpo)
        assert saver.load(reference, **dpo, base_only=True).iteration == 0
        assert saver.load(model, optimizer, **dpo).iteration == 1
    assert_same(reference.weight, job(7)[0].weight)


def trained_run(root, *saves, start=None):
    """Run, in a process of its own, a job whose optimizer has state."""

    def work():
        model, _ = job()
        optimizer = torch.optim.Adam(model.parameters())
        with Checkpointer(root) as saver:
            saver.load(model, optimizer, iteration=start)
            for iteration in saves:
                model(torch.ones(8)).sum().backward()
                optimizer.step()
                saver.save(iteration, model, optimizer)

    run_ranks(1, work, timeout=60)


@pytest.mark.parametrize("iteration", [10, 20])
def test_a_job_that_left_the_optimizer_behind_replaces_nothing(iteration, tmp_path):
    trained_run(tmp_path, 10, 20)
    before = files_of(tmp_path)
    model, _ = job(1)
    with Checkpointer(tmp_path) as saver:
        saver.load(model)
        with pytest.raises(RootInUse):
            saver.save(iteration, model, state={"accuracy": 0.5})
    assert files_of(tmp_path) == before


@pytest.mark.parametrize("named", [None, 10])
@pytest.mark.parametrize("same_checkpointer", [True, False])
def test_a_student_does_not_continue_the_run_of_its_teacher(named, same_checkpointer, tmp_path):
    another_job(tmp_path, 10, 20)
    teacher, student = job(1)[0], job(2)
    with Checkpointer(tmp_path, keep=KeepLast(1)) as first, Checkpointer(tmp_path, keep=KeepLast(1)) as second:
        first.load(teacher, iteration=named)
        saver = first if same_checkpointer else second
        with pytest.raises(RootInUse):
            saver.save(20, *student)
        saver.save(30, *student)
        saver.save(40, *student)
    assert iterations(tmp_path) == [10, 20, 40]


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize(("first_job", "left"), [(trained_run, [10, 20, 22]), (another_job, [22])])
def test_a_job_prunes_only_saves_of_which_it_has_taken_everything(first_job, left, weights_only, tmp_path):
    first_job(tmp_path, 10, 20)
    model, _ = job(1)
    with Checkpointer(tmp_path, keep=KeepLast(1)) as saver:
        saver.load(model, weights_only=weights_only)
        saver.save(21, model)
        saver.save(22, model)
    assert iterations(tmp_path) == left


def test_the_tracked_run_goes_on_below_the_remains_of_another(tmp_path, caplog):
    root = tmp_path / "run"
    another_job(root, 10)
    another_job(tmp_path / "earlier", 30)
    (tmp_path / "earlier/iter_0000030").rename(root / "iter_0000030")
    model, optimizer = job()
    with Checkpointer(root, keep=KeepLast(1)) as saver:
        assert saver.load(model, optimizer).iteration == 10
        saver.save(20, model, optimizer)
        assert "iter_0000030 away" in caplog.text
        with pytest.raises(RootInUse, match="iter_0000030 is another run's"):
            saver.save(30, model, optimizer)
    assert iterations(root) == [20, 30]


def test_a_rewind_does_not_replace_the_base_of_another_root(tmp_path):
    trained_run(tmp_path / "run", 10, 20)
    model, optimizer = job(1)
    model.weight.requires_grad_(False)
    optimizer = torch.optim.SGD([model.bias], lr=0.1)
    with Checkpointer(tmp_path / "tuned") as saver:
        saver.load(model, optimizer, base=tmp_path / "run", weights_only=True)
        saver.save(1, model, optimizer, only_trainable=True)
    before = files_of(tmp_path / "run/iter_0000020")
    other, _ = job()
    adam = torch.optim.Adam(other.parameters())
    with Checkpointer(tmp_path / "run") as saver:
        saver.load(other, adam, iteration=10)
        with pytest.raises(RootInUse, match="weights that other saves depend on"):
            saver.save(20, other, adam)
        assert files_of(tmp_path / "run/iter_0000020") == before
        (mark,) = (tmp_path / "run/iter_0000020").glob(".needed_by.*")
        mark.unlink()
        saver.save(20, other, adam)


def test_a_layer_that_was_trained_and_then_frozen_is_saved(tmp_path):
    model, optimizer = job()
    with Checkpointer(tmp_path, keep=KeepLast(1)) as saver:
        saver.save(1, model, optimizer, only_trainable=True)
        model(torch.ones(8)).sum().backward()
        optimizer.step()
        model.weight.requires_grad_(False)
        saver.save(2, model, torch.optim.SGD([model.bias], lr=0.1), only_trainable=True)
    assert_same(layerzero_ckpt.open(tmp_path).read("weight"), model.weight.detach())


def test_a_teacher_from_another_root_gets_its_trained_weights(dpo, tmp_path):
    teacher, _ = job(2)
    with Checkpointer(tmp_path / "student") as student, Checkpointer(tmp_path / "run") as saver:
        student.load(*(running := job(1)))
        assert saver.load(teacher, **dpo).iteration == 1
    assert_same((teacher.weight, running[0].weight), (job(0)[0].weight, job(1)[0].weight))


def test_a_reference_model_is_noticed_across_checkpointers(dpo, tmp_path):
    reference, _ = job(2)
    with Checkpointer(tmp_path / "run") as saver:
        saver.load(reference, **dpo)
    with Checkpointer(tmp_path / "run") as saver, pytest.raises(UsageError, match="gave it the trained weights"):
        saver.load(*job(1), **dpo)


def test_a_model_that_lacks_the_adapters_is_not_given_the_base_unasked(tmp_path):
    model, _ = job()
    save_file(model.state_dict(), tmp_path / "base.safetensors")
    model.requires_grad_(False)
    model.lora_A, model.lora_B = nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)
    with Checkpointer(tmp_path / "run") as saver:
        saver.save(5, model, only_trainable=True)
    with Checkpointer(tmp_path / "run") as saver, pytest.raises(UsageError, match="add the adapters"):
        saver.load(job(1)[0], base=tmp_path / "base.safetensors")


def test_evaluations_between_saves_do_not_split_the_run(tmp_path):
    model, optimizer = job()
    for iteration in (1, 2, 3):
        with Checkpointer(tmp_path, keep=KeepLast(1)) as saver:
            saver.save(iteration, model, optimizer)
        with Checkpointer(tmp_path) as reader:
            reader.load(job(1)[0])
    assert iterations(tmp_path) == [3]
