"""`layerzero_ckpt.save` and `load`. The oracles are PyTorch's own state dicts, and torch.distributed.checkpoint."""

import os
import random
import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import layerzero_ckpt
from layerzero_ckpt import Checkpointer, PerRank
from layerzero_ckpt.cluster import topology
from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.engine.save import saver, staging
from layerzero_ckpt.errors import CorruptCheckpoint, Mismatch, RootInUse, Unsupported
from tests.rigs.plain import Gate, assert_same, cli, flip_bit, job, train, whole
from tests.rigs.ranks import RanksFailed, run_ranks


class AppState:
    """As in the tutorial of torch.distributed.checkpoint."""

    def __init__(self, model, optimizer, flattened=False):
        self.model, self.optimizer, self.step = model, optimizer, 0
        self.options = StateDictOptions(flatten_optimizer_state_dict=flattened)

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer, options=self.options)
        return {"model": model, "optim": optimizer, "step": self.step}

    def load_state_dict(self, state):
        model, optimizer = state["model"], state["optim"]
        set_state_dict(
            self.model, self.optimizer, model_state_dict=model, optim_state_dict=optimizer, options=self.options
        )
        self.step = state["step"]


def in_form(form, model, optimizer):
    if form == "live":
        return {"app": {"model": model, "optim": optimizer, "step": 0}}
    return {"app": AppState(model, optimizer, flattened=form == "flattened")}


def step_of(state, step=None):
    holder = state["app"] if isinstance(state["app"], dict) else vars(state["app"])
    if step:
        holder["step"] = step
    return holder["step"]


@pytest.fixture(autouse=True)
def _closed():
    yield
    layerzero_ckpt.close()


@pytest.mark.parametrize(
    ("writer", "saved", "loaded", "kind"),
    [
        (layerzero_ckpt, "live", "nested", "fsdp2"),
        (layerzero_ckpt, "nested", "live", "ddp"),
        (layerzero_ckpt, "nested", "nested", "fsdp2"),
        (layerzero_ckpt, "flattened", "flattened", "fsdp2"),
        (dcp, "nested", "live", "fsdp2"),
        (dcp, "flattened", "nested", "fsdp2"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_any_form_of_a_state_resumes_any_other_on_more_ranks(writer, saved, loaded, kind, tmp_path):
    def first():
        model, optimizer = job("fsdp2")
        train(model, optimizer, 2)
        optimizer.param_groups[0]["lr"] = 0.003
        state = in_form(saved, model, optimizer)
        step_of(state, 2)
        if writer is dcp:
            dcp.save(state, checkpoint_id=tmp_path / "two")
        else:
            layerzero_ckpt.save(state, tmp_path / "two")
        return whole(model, optimizer), train(model, optimizer, 2, first=2)

    def second():
        model, optimizer = job(kind, seed=1)
        state = in_form(loaded, model, optimizer)
        layerzero_ckpt.load(state, tmp_path / "two")
        assert (step_of(state), optimizer.param_groups[0]["lr"]) == (2, 0.003)
        assert {float(each["step"]) for each in optimizer.state.values()} == {2}
        return whole(model, optimizer), train(model, optimizer, 2, first=2)

    expected, losses = run_ranks(2, first)[0]
    got, resumed_losses = run_ranks(3, second)[0]
    assert_same(got, expected)
    assert resumed_losses == pytest.approx(losses, rel=1e-5)


def test_a_checkpointer_and_the_commands_read_it_under_the_models_own_names(tmp_path):
    model, optimizer = job()
    train(model, optimizer, 1)
    layerzero_ckpt.save(in_form("nested", model, optimizer), tmp_path / "one", iteration=1)
    fresh = job(seed=1)
    with Checkpointer(tmp_path / "run") as checkpointer:
        assert checkpointer.load(*fresh, base=tmp_path / "one", allow_missing="app").iteration == 1
    assert_same(whole(*fresh), whole(model, optimizer))
    assert cli("verify", tmp_path / "one")[0] == 0
    assert sorted(os.listdir(tmp_path / "one")) == ["manifest.json", "model_0.pt"]


def test_it_leaves_the_rng_alone_and_writes_no_tracker(tmp_path):
    model, optimizer = job()
    layerzero_ckpt.save({"model": model, "optimizer": optimizer}, tmp_path / "iter_0000007")
    torch.rand(1)
    before = torch.get_rng_state(), random.getstate()
    layerzero_ckpt.load({"model": model, "optimizer": optimizer}, tmp_path / "iter_0000007")
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    assert os.listdir(tmp_path) == ["iter_0000007"]
    assert layerzero_ckpt.open(tmp_path).iteration == 7


def test_values_tensors_and_objects_come_back_in_place(tmp_path):
    def make(seed):
        model, optimizer = job(seed=seed)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2 + seed, 5])
        loose = {"count": torch.tensor(seed), "table": torch.rand(600, 600), "list": [torch.rand(2), seed]}
        return {"model": model.state_dict(), "scheduler": scheduler, "loose": loose, "rng": random.Random(seed)}

    saved = {**make(0), "notes": {"losses": [1.0, 2.0], 3: "three"}}
    layerzero_ckpt.save(saved, tmp_path)
    state = {**make(1), "notes": {}}
    count = state["loose"]["count"]
    layerzero_ckpt.load(state, tmp_path)
    assert_same([state["model"], state["loose"]], [saved["model"], saved["loose"]])
    assert state["loose"]["count"] is count and state["notes"] == saved["notes"]
    assert state["scheduler"].state_dict() == saved["scheduler"].state_dict()
    assert state["rng"].random() == saved["rng"].random()
    assert "loose.table" in layerzero_ckpt.open(tmp_path).names()


def test_one_of_several_models_loads_alone(tmp_path):
    actor, critic = job(seed=0), job(seed=1)
    train(*critic, 1)
    layerzero_ckpt.save(
        {"actor": AppState(*actor), "critic": AppState(*critic), "reference": nn.Linear(2, 2)}, tmp_path
    )
    fresh = job(seed=2)
    layerzero_ckpt.load({"critic": AppState(*fresh)}, tmp_path)
    assert_same(whole(*fresh), whole(*critic))


def test_the_average_is_stored_beside_the_model(tmp_path):
    model, average = job(seed=0)[0], job(seed=1)[0]
    layerzero_ckpt.save({"model": model, "ema": average}, tmp_path)
    assert_same(layerzero_ckpt.open(tmp_path).read("gain", "ema"), average.gain.detach())
    fresh = {"model": job(seed=2)[0], "ema": job(seed=3)[0].state_dict()}
    layerzero_ckpt.load(fresh, tmp_path)
    assert_same([fresh["model"].state_dict(), fresh["ema"]], [model.state_dict(), average.state_dict()])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.update(epoch=0), "Missing from the checkpoint.*\n  epoch"),
        (lambda state: state["model"].update(extra=torch.zeros(2)), "Missing from the checkpoint.*\n  extra"),
        (lambda state: state["model"].pop("bias"), "not in the model.*\n  bias"),
        (lambda state: state.update(count=torch.zeros(2)), r"count: torch.float32 \[1\] is stored"),
    ],
)
def test_a_state_that_does_not_fit_is_left_as_it_was(change, message, tmp_path):
    layerzero_ckpt.save({"model": nn.Linear(2, 2), "step": 5, "count": torch.ones(1)}, tmp_path)
    state = {"model": nn.Linear(2, 2).state_dict(), "step": 0, "count": torch.zeros(1)}
    change(state)
    weight = state["model"]["weight"].clone()
    with pytest.raises(Mismatch, match=message):
        layerzero_ckpt.load(state, tmp_path)
    assert state["step"] == 0 and torch.equal(state["model"]["weight"], weight)


def test_an_optimizers_state_dict_does_not_take_the_state_of_another_kind(tmp_path):
    model, optimizer = job(optimizer=torch.optim.RMSprop)
    train(model, optimizer, 1)
    layerzero_ckpt.save(in_form("nested", model, optimizer), tmp_path)
    with pytest.raises(Mismatch, match="Without the state 'exp_avg'"):
        layerzero_ckpt.load(in_form("nested", *job()), tmp_path)


def test_a_flipped_bit_is_found(tmp_path):
    state = {"weight": torch.rand(9, 9)}
    layerzero_ckpt.save(state, tmp_path)
    flip_bit(tmp_path / "model_0.pt", state["weight"])
    with pytest.raises(CorruptCheckpoint, match="weight"):
        layerzero_ckpt.load(state, tmp_path)


def test_values_that_differ_between_ranks_go_back_to_their_own_and_stop_another_layout(tmp_path):
    def make(position, mark=lambda value: value):
        return {"weight": torch.ones(2, 2), "data": {"epoch": 3 if position else 0, "position": mark(position)}}

    def same_layout():
        layerzero_ckpt.save(make(7 + (dist.get_rank() == 2)), tmp_path)
        state = make(0)
        layerzero_ckpt.load(state, tmp_path)
        return state["data"]["position"]

    assert run_ranks(3, same_layout) == [7, 7, 8]
    with pytest.raises(Mismatch, match=r"different values.*\n  data.position"):
        layerzero_ckpt.load(make(0), tmp_path)
    state = make(0, PerRank)
    layerzero_ckpt.load(state, tmp_path)
    assert state["data"] == {"epoch": 3, "position": PerRank(0)}
    state = make(0)
    layerzero_ckpt.load(state, tmp_path, take_first_copy="data.*")
    assert state["data"] == {"epoch": 3, "position": 7}


def stamp_in(folder):
    state = {"weight": torch.zeros(2, 2)}
    layerzero_ckpt.load(state, folder)
    return int(state["weight"][0, 0])


def stamped(stamp):
    return {"weight": torch.full((2, 2), float(stamp))}


def test_a_checkpoint_is_replaced_only_on_request_and_other_files_stay(tmp_path):
    (tmp_path / "trainer_state.json").write_text("{}")
    layerzero_ckpt.save(stamped(1), tmp_path)
    with pytest.raises(RootInUse, match="overwrite=True"):
        layerzero_ckpt.save(stamped(2), tmp_path)
    with pytest.raises(Unsupported, match="would replace"):
        layerzero_ckpt.save(stamped("nan"), tmp_path, overwrite=True)
    assert stamp_in(tmp_path) == 1
    for stamp in (2, 3):
        layerzero_ckpt.save(stamped(stamp), tmp_path, overwrite=True)
        assert stamp_in(tmp_path) == stamp
    assert len(list(tmp_path.rglob("model_0.pt"))) == 1 and (tmp_path / "trainer_state.json").exists()


def test_another_tools_checkpoint_is_never_replaced(tmp_path):
    run_ranks(1, lambda: dcp.save(stamped(1), checkpoint_id=tmp_path) and None)
    with pytest.raises(RootInUse, match="format dcp"):
        layerzero_ckpt.save(stamped(2), tmp_path, overwrite=True)
    assert stamp_in(tmp_path) == 1


def test_a_kill_at_any_change_leaves_the_old_checkpoint_or_the_new(tmp_path):
    def save_and_die(folder, calls_left):
        def dying(real):
            def call(*arguments, **named):
                if not calls_left:
                    os.kill(os.getpid(), signal.SIGKILL)
                calls_left.pop()
                return real(*arguments, **named)

            return call

        layerzero_ckpt.save(stamped(1), folder)
        for name in ("mkdir", "replace", "unlink", "rmdir", "pwrite"):
            setattr(os, name, dying(getattr(os, name)))
        layerzero_ckpt.save(stamped(2), folder, overwrite=True)

    stamps = []
    for calls in range(100):
        folder = tmp_path / str(calls)
        try:
            run_ranks(1, lambda: save_and_die(folder, [0] * calls))  # noqa: B023
            break
        except RanksFailed as failure:
            assert failure.errors == {0: "killed by SIGKILL"}
        stamps.append(stamp_in(folder))
        layerzero_ckpt.save(stamped(3), folder, overwrite=True)
        files = sorted(path.name for path in folder.rglob("*") if path.is_file() and ".probe" not in str(path))
        assert (stamp_in(folder), files) == (3, ["manifest.json", "model_0.pt"])
    assert stamps == sorted(stamps) and set(stamps) == {1, 2}


def test_a_background_save_holds_the_values_of_the_call(tmp_path, monkeypatch):
    state = stamped(1)
    layerzero_ckpt.save(state, tmp_path / "first")
    real = os.pwrite
    gate = Gate(monkeypatch.setattr)
    pending = layerzero_ckpt.save_async(state, tmp_path / "second")
    state["weight"].add_(1)
    assert not pending.done()
    gate.open.set()
    assert pending.result() == str(tmp_path / "second") and os.pwrite is not real
    assert stamp_in(tmp_path / "second") == 1


def test_saves_to_new_paths_reuse_the_connections_the_plan_the_probe_and_the_memory(tmp_path):
    def run():
        made = []

        def counted(owner, name):
            real = getattr(owner, name)
            setattr(owner, name, lambda *given, **named: made.append(name) or real(*given, **named))

        for owner, name in [(Coordinator, "__init__"), (saver, "make_plan"), (staging.Staging, "lay_out")]:
            counted(owner, name)
        counted(topology, "_leave_mark")
        model, optimizer = job("fsdp2")
        for step in range(3):
            train(model, optimizer, 1, step)
            layerzero_ckpt.save_async({"model": model, "optimizer": optimizer}, tmp_path / f"run/step-{step}")
        layerzero_ckpt.close()
        return sorted(made)

    assert run_ranks(2, run) == [["__init__", "_leave_mark", "lay_out", "make_plan"]] * 2


def test_an_error_on_one_rank_is_raised_on_all_and_the_next_save_works(tmp_path):
    def run():
        with pytest.raises(Unsupported, match=r"rank 1: .*odd"):
            layerzero_ckpt.save({**stamped(1), "odd": object() if dist.get_rank() else 1}, tmp_path)
        layerzero_ckpt.save(stamped(2), tmp_path)

    run_ranks(2, run)
    assert stamp_in(tmp_path) == 2


def test_nodes_with_disks_of_their_own_replace_a_checkpoint_and_swap_places(tmp_path):
    def save():
        folder = tmp_path / f"node{dist.get_rank()}" / "latest"
        model, optimizer = job("fsdp2")
        for step in range(2):
            train(model, optimizer, 1, step)
            layerzero_ckpt.save({"model": model, "optimizer": optimizer}, folder, overwrite=True)
        return whole(model, optimizer)

    def load():
        model, optimizer = job("fsdp2", seed=1)
        layerzero_ckpt.load({"model": model, "optimizer": optimizer}, tmp_path / f"node{1 - dist.get_rank()}/latest")
        return whole(model, optimizer)

    expected = run_ranks(2, save)[0]
    assert_same(run_ranks(2, load)[0], expected)


@pytest.mark.parametrize("form", ["nested", "flattened"])
def test_with_as_dcp_pytorchs_own_loader_reads_the_rank_files_on_other_ranks(form, tmp_path):
    def first():
        model, optimizer = job("fsdp2")
        for step in (1, 2):  # the second reuses the plan, and replaces the first
            train(model, optimizer, 1, step)
            state = in_form(form, model, optimizer)
            step_of(state, step)
            layerzero_ckpt.save_async(state, tmp_path, as_dcp=True, overwrite=True).result()
        return whole(model, optimizer)

    def second():
        model, optimizer = job("fsdp2", seed=1)
        state = in_form(form, model, optimizer)
        dcp.load(state, checkpoint_id=tmp_path)
        assert step_of(state) == 2
        return whole(model, optimizer)

    expected = run_ranks(2, first)[0]
    assert_same(run_ranks(3, second)[0], expected)
    (rank_file,) = tmp_path.rglob("model_0.pt")
    assert "gain" in torch.load(rank_file, weights_only=False, mmap=True)["model"]
    assert cli("verify", tmp_path)[0] == 0
    layerzero_ckpt.save(stamped(1), tmp_path, overwrite=True)
    assert sorted(path.name for path in tmp_path.rglob("*") if path.is_file()) == ["manifest.json", "model_0.pt"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.bool])
def test_dcp_reads_each_dtype_and_shape(dtype, tmp_path):
    def make(fill):
        shapes = {"scalar": (), "empty": (0, 3), "large": (700, 800), "small": (3,)}
        state = {name: (fill(shape) * 3).to(dtype) for name, shape in shapes.items()}
        return {**state, "transposed": fill((4, 6)).to(dtype).T}

    saved = make(torch.rand)
    layerzero_ckpt.save(saved, tmp_path, as_dcp=True)

    def load():
        state = make(torch.zeros)
        dcp.load(state, checkpoint_id=tmp_path)
        return state

    assert_same(run_ranks(1, load)[0], saved)


def test_a_dtype_that_dcp_could_not_read_there_is_refused(tmp_path):
    with pytest.raises(Unsupported, match=r"weight is torch\.float8_e4m3fn"):
        layerzero_ckpt.save({"weight": torch.ones(2, 2).to(torch.float8_e4m3fn)}, tmp_path, as_dcp=True)
