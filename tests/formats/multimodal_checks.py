"""The checks of one of MindSpeed-MM's models that both its live run and its record get."""

import torch

from tests.formats.support import assert_same, convert, load
from tests.rigs import mm_records
from tests.rigs.mm_settings import CASES, LIBRARY_MODULES, MEGATRON_LAYERS
from tests.rigs.tiny_multimodal import library_output, strictly_loaded

RECORDS = mm_records.recorded()


def weights_by_rank(root):
    weights = {}
    for file in root.glob("release/*/model_optim_rng.pt"):
        for name, tensor in load(file)["model"].items():
            if not name.endswith("_extra_state"):
                weights[f"{file.parent.name}:{name}"] = tensor
    return weights


def assert_computes(label, export, output):
    expected = torch.tensor(output)
    name = CASES[label].model
    assert expected.std() > 0.1
    torch.testing.assert_close(library_output(name, strictly_loaded(name, export)), expected, rtol=0, atol=1e-4)


def assert_imports_as(label, export, stock, folder):
    case = CASES[label]
    if case.form == LIBRARY_MODULES:
        convert(export, folder / "back.pt")
        imported = {f"mp_rank_00:{name}": tensor for name, tensor in load(folder / "back.pt").items()}
        assert_same(imported, weights_by_rank(stock))
    elif case.form == MEGATRON_LAYERS:
        convert(export, folder / "back", f"--to megatron --tp {case.tp}")
        imported = weights_by_rank(folder / "back")
        if label == "hunyuan1.5-t2v":  # Diffusers has an image embedder for it too
            imported = {name: tensor for name, tensor in imported.items() if ":vision_in." not in name}
        assert_same(imported, weights_by_rank(stock))


def trained(label, folder):
    """Writes the model's checkpoint to `stock`, and gives the flags that export it."""
    mm_records.write_checkpoint(RECORDS[label], folder / "stock")
    return f"--to hf --like {mm_records.write_config(CASES[label].model, folder / 'like')}"
