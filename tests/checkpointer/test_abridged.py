"""A load reads a rank file's abridged pickle, which must say all that the whole one does."""

import gc
import threading
import zipfile

import pytest
import torch
from torch import nn

import layerzero_ckpt
from layerzero_ckpt import Checkpointer
from layerzero_ckpt.formats.native.rank_file import RankFile
from layerzero_ckpt.tensors.garbage import without_garbage_collection
from tests.rigs.plain import cli


def trained(kind, steps):
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(200)))
    optimizer = kind(model[:50].parameters())
    for _ in range(steps):
        for param in model.parameters():
            param.grad = torch.rand_like(param)
        optimizer.step()
    return model, optimizer


def has_abridged_pickle(folder):
    with zipfile.ZipFile(f"{folder}/model_0.pt") as archive:
        return "archive/layerzero_ckpt/abridged.pkl" in archive.namelist()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.NAdam, torch.optim.Adafactor])
def test_a_load_without_the_whole_pickle_gives_what_torch_load_does(tmp_path, monkeypatch, kind):
    shared = torch.rand(5)
    with Checkpointer(tmp_path) as checkpointer:
        folder = checkpointer.save(1, *trained(kind, 2), state={"one": shared, "again": [shared, "text"]})
        monkeypatch.setattr(RankFile, "document", property(lambda _: pytest.fail("the whole pickle was read")))
        model, optimizer = trained(kind, 0)
        restored = checkpointer.load(model, optimizer)
    stored = torch.load(f"{folder}/model_0.pt", weights_only=False)
    torch.testing.assert_close(model.state_dict(), stored["model"], rtol=0, atol=0)
    stored_state = stored["optimizer"]["optimizer"]["state"]
    torch.testing.assert_close(optimizer.state_dict()["state"], stored_state, rtol=0, atol=0)
    assert torch.equal(restored.state["one"], shared)
    assert torch.equal(restored.state["again"][0], shared)


def test_large_values_are_not_stored_twice(tmp_path):
    state = {"text": "x" * 1_000_000}
    with Checkpointer(tmp_path) as checkpointer:
        assert not has_abridged_pickle(checkpointer.save(1, *trained(torch.optim.AdamW, 1), state=state))
    with layerzero_ckpt.open(tmp_path) as checkpoint:
        assert checkpoint.state == state


def test_damage_in_the_abridged_pickle_is_found(tmp_path):
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, *trained(torch.optim.AdamW, 1), state={"note": "intact"})
    file = tmp_path / "iter_0000001/model_0.pt"
    before, _, after = file.read_bytes().rpartition(b"intact")
    assert b"abridged.pkl" in before
    file.write_bytes(before + b"broken" + after)
    assert cli("verify", tmp_path)[0] != 0
    with pytest.raises(layerzero_ckpt.CorruptCheckpoint, match="checksum"), Checkpointer(tmp_path) as checkpointer:
        checkpointer.load(*trained(torch.optim.AdamW, 0))


def test_only_the_main_thread_switches_the_garbage_collector():
    """Or a data loader's worker that is forked during a background save would never collect."""
    seen = []
    look = without_garbage_collection()(lambda: seen.append(gc.isenabled()))
    thread = threading.Thread(target=look)
    thread.start()
    thread.join()
    look()
    with pytest.raises(KeyboardInterrupt), without_garbage_collection():
        raise KeyboardInterrupt
    assert [*seen, gc.isenabled()] == [True, False, True]
