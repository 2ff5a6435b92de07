import pytest
import torch
from safetensors.torch import load_file, save_file

import layerzero_ckpt
from tests.formats.support import LETTERS, assert_same, convert, full, load, refused, sample, truth

HARM = {"d": "tied weights", "o": "decoder.layers.3.", "p": "equal slices", "t": "matched by position"}


@pytest.mark.parametrize("letter", [x if x in "adegi" else pytest.param(x, marks=pytest.mark.slow) for x in LETTERS])
def test_every_sample_converts_to_its_truth(letter, tmp_path):
    with layerzero_ckpt.open(sample(letter)) as checkpoint:
        parts = checkpoint.parts
    assert parts == ["model", *["ema"] * bool(truth(letter, "ema")), *["exp_avg", "exp_avg_sq"] * (letter not in "qr")]
    for part in parts:
        expected = truth(letter, part)
        if part == "ema":
            expected = {**truth(letter), **expected}
        if (letter, part) == ("o", "model"):
            expected.update({n: t.bfloat16().float() for n, t in expected.items() if ".layers.3." in n})
        warnings = convert(sample(letter), tmp_path / f"{part}.pt", f"--part {part}").stderr
        assert HARM[letter] in warnings if letter in HARM else "warning" not in warnings
        assert_same(load(tmp_path / f"{part}.pt"), expected)
        assert_same(full(sample(letter), tmp_path, f"--part {part}"), expected)


def test_a_sample_without_weights_is_refused_with_the_cause(tmp_path):
    assert "holds no weights" in refused(sample("s"), tmp_path / "out.pt")


def test_prefix_and_dtype_leave_other_names_and_integers_alone(tmp_path):
    expected = {
        n.removeprefix("predictor."): t.bfloat16() if t.is_floating_point() else t for n, t in truth("i").items()
    }
    assert expected["batches_seen"].dtype == torch.int64
    assert_same(full(sample("i"), tmp_path, "--prefix predictor --dtype bf16"), expected)
    assert "start with" in refused(sample("i"), tmp_path / "out.pt", "--prefix unet")


def test_a_value_that_fp16_cannot_hold_is_refused(tmp_path):
    save_file({"fine": torch.tensor([1.0, -torch.inf]), "large": torch.tensor([1e6])}, tmp_path / "in.safetensors")
    assert "large holds 1e+06" in refused(tmp_path / "in.safetensors", tmp_path / "out.pt", "--dtype fp16")


def test_odd_tensors_survive_both_file_types(tmp_path):
    base = torch.randn(6, 5)
    tensors = {"transposed": base.t(), "view": base[2:, ::2], "scalar": torch.tensor(3), "empty": torch.ones(0, 4)}
    tensors |= {"mask": base > 0, "half": base[0].half(), "expanded": torch.ones(1).expand(3, 2)}
    torch.save({"state_dict": tensors}, tmp_path / "in.pt")
    assert_same(full(tmp_path / "in.pt", tmp_path), tensors)
    convert(tmp_path / "full.safetensors", tmp_path / "back.pt")
    assert_same(load(tmp_path / "back.pt"), tensors)


def test_extra_state_is_kept_where_the_file_type_can_hold_it(tmp_path):
    state = {"weight": torch.ones(2), "a._extra_state": {"calls": 3}, "b._extra_state": torch.arange(3)}
    torch.save(state, tmp_path / "in.pt")
    convert(tmp_path / "in.pt", tmp_path / "out.pt")
    assert load(tmp_path / "out.pt")["a._extra_state"] == {"calls": 3}
    assert "a._extra_state" in convert(tmp_path / "in.pt", tmp_path / "out.safetensors").stderr
    assert load_file(tmp_path / "out.safetensors")["b._extra_state"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda data: data[:-5], "cut short"),
        (lambda data: data + b"x", "too long"),
        (lambda data: b"", "empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: data.replace(b"[4,4]", b"[4,5]"), "do not fit"),
        (lambda data: b"<html>Not found</html>", "not a safetensors file"),
    ],
)
def test_a_bad_safetensors_file_is_named(harm, message, tmp_path):
    file = tmp_path / "in.safetensors"
    save_file({"weight": torch.ones(4, 4)}, file)
    file.write_bytes(harm(file.read_bytes()))
    assert message in refused(file, tmp_path / "out.pt")


def test_a_file_that_is_no_whole_state_dict_is_refused(tmp_path):
    assert "Pass its folder" in refused(sample("a") / "iter_0000003/model_0.pt", tmp_path / "out.pt", status=2)
    torch.save([1, 2], tmp_path / "list.pt")
    assert "no state dict" in refused(tmp_path / "list.pt", tmp_path / "out.pt")
