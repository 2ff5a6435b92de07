"""Live tensors in odd states. Each case runs in a process of its own, so that a crash fails only its test."""

import copy
import os

import numpy as np
import pytest
import torch
from torch import nn

from layerzero_ckpt import Checkpointer, CheckpointError
from tests.rigs.plain import assert_same, cli
from tests.rigs.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")


def stepped():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model.register_buffer("table", torch.rand(4, 8))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(64)).sum().backward()
    optimizer.step()
    return model, optimizer


def free(tensor):
    tensor.untyped_storage().resize_(0)


def map_read_only(model, folder):
    np.save(folder / "table.npy", model.table.numpy())
    model.table = torch.from_numpy(np.load(folder / "table.npy", mmap_mode="r"))


SPOILERS = {
    r"freed:\n  1.weight$": lambda model, optimizer, _: free(model[1].weight),
    r"freed:\n  1.bias \(exp_avg\)": lambda model, optimizer, _: free(optimizer.state[model[1].bias]["exp_avg"]),
    r"share memory:\n  table": lambda model, *_: setattr(model, "table", torch.zeros(8).expand(4, 8)),
    r"read-only:\n  table": lambda model, _, folder: map_read_only(model, folder),
}


@pytest.mark.parametrize("message", SPOILERS)
def test_a_tensor_that_cannot_be_filled_is_named_before_any_other_is(message, tmp_path):
    def run():
        model, optimizer = stepped()
        before = model[0].weight.detach().clone()
        SPOILERS[message](model, optimizer, tmp_path)
        with Checkpointer(tmp_path / "run") as saver:
            saver.save(1, *stepped())
            with pytest.raises(CheckpointError, match=message):
                saver.load(model, optimizer)
        assert_same(model[0].weight.detach(), before)

    run_ranks(1, run, 60)


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_a_tensor_without_memory_is_named_at_a_save(method, tmp_path):
    def run():
        (model, optimizer), loose = stepped(), torch.rand(1000)
        free(loose)
        with Checkpointer(tmp_path) as saver:
            save = getattr(saver, method)
            with pytest.raises(CheckpointError, match=r"state\['loose'\] has no values"):
                save(1, model, state={"loose": loose})
            free(optimizer.state[model[0].weight]["exp_avg_sq"])
            with pytest.raises(CheckpointError, match=r"0.weight \(exp_avg_sq\) has no memory"):
                save(1, model, optimizer)
            free(model[1].weight)
            with pytest.raises(CheckpointError, match=r"1.weight \(model\) has no memory"):
                save(1, model)

    run_ranks(1, run, 60)


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_a_save_changes_nothing_in_the_live_tensors(method, tmp_path):
    model, optimizer = stepped()
    tensors = [*model.state_dict(keep_vars=True).values(), *optimizer.state[model[0].weight].values()]

    def facts():
        return [
            (t.tolist(), t.data_ptr(), t._version, t.untyped_storage().resizable(), vars(t).copy()) for t in tensors
        ]

    before = facts()
    with Checkpointer(tmp_path) as saver:
        getattr(saver, method)(1, model, optimizer, state={"table": model.table})
    assert facts() == before
    model.table.resize_(1000)


def test_a_model_that_was_made_in_inference_mode_loads_with_a_cast(tmp_path):
    def network():
        return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(2)), nn.Conv2d(2, 3, 2))

    with Checkpointer(tmp_path) as saver:
        saver.save(1, model := network())
        with torch.inference_mode():
            inside, outside = (network().to(torch.bfloat16, memory_format=torch.channels_last) for _ in range(2))
            saver.load(inside, weights_only=True)
        saver.load(outside, weights_only=True)
    for served in (inside, outside):
        assert_same(served.state_dict(), model.bfloat16().state_dict())


def test_autograd_notices_a_load_between_forward_and_backward(tmp_path):
    model, _ = stepped()
    with Checkpointer(tmp_path) as saver:
        saver.save(1, model)
        loss = model(torch.ones(64)).sum()
        saver.load(model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class WriteOnly(nn.Module):
    def get_extra_state(self):
        return 1


@pytest.mark.parametrize(
    ("saved", "live", "message"),
    [
        (nn.Linear(2, 2), nn.Linear(3, 2), "of another shape: weight"),
        (3, nn.Linear(3, 2), "a int is stored"),
        (torch.optim.SGD([torch.ones(1)]), torch.optim.SGD([torch.ones(1), torch.ones(1)]), r"had \[1\] parameters"),
        (1, 1, "no set_extra_state"),
    ],
)
def test_state_that_will_not_fit_is_found_before_the_weights_are_written(saved, live, message, tmp_path):
    (model, _), (other, _) = stepped(), stepped()
    if "set_extra_state" in message:
        model.note, other.note = WriteOnly(), WriteOnly()
    before = copy.deepcopy(other.state_dict())
    with Checkpointer(tmp_path) as saver:
        saver.save(1, model, state={"thing": saved})
        with pytest.raises(CheckpointError, match=message):
            saver.load(other, state={"thing": live})
    assert_same(other.state_dict(), before)


def test_a_loop_of_links_beside_checkpoints_harms_nothing_unless_it_may_be_the_current_one(tmp_path):
    model, _ = stepped()
    (tmp_path / "run").mkdir()
    for folder in (tmp_path, tmp_path / "run"):
        os.symlink("loop", folder / "loop")
    with Checkpointer(tmp_path / "run") as saver:
        saver.save(1, model)
        assert saver.load(model).iteration == 1
        assert cli("convert", tmp_path / "run", tmp_path / "out.safetensors")[0] == 0
        os.symlink("iter_0000002", tmp_path / "run/iter_0000002")
        assert saver.load(model).iteration == 1
        (tmp_path / "run/latest_checkpointed_iteration.txt").unlink()
        with pytest.raises(CheckpointError, match="iter_0000002"):
            saver.load(model)


def test_set_up_does_not_look_at_each_other_ranks_mark(tmp_path):
    def run():
        looked_at, real = [], os.stat
        os.stat = lambda path, **options: looked_at.append(str(path)) or real(path, **options)
        Checkpointer(tmp_path).close()
        return {os.path.basename(path) for path in looked_at if ".probe." in os.path.dirname(path)}

    for rank, names in enumerate(run_ranks(3, run, 60)):
        assert {name for name in names if name.isdigit()} <= {str(rank)}
