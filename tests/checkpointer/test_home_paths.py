"""Paths that begin with a tilde, which no shell has expanded."""

from safetensors.torch import save_file

from layerzero_ckpt import Checkpointer
from tests.rigs.plain import assert_same
from tests.rigs.stamped import stamped


def test_a_base_may_be_named_from_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "m").mkdir()
    save_file(stamped(7).state_dict(), tmp_path / "m/model.safetensors")
    (tmp_path / "m/config.json").write_text("{}")
    model = stamped(-1)
    with Checkpointer(tmp_path / "run") as saver:
        assert saver.load(model, base="~/m", weights_only=True).iteration == 0
    assert_same(model.state_dict(), stamped(7).state_dict())
