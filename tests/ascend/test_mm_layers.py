"""MindSpeed-MM's pipeline stages."""

import sys

import pytest

from tests.formats.support import assert_same, full
from tests.rigs.program_job import weights_of
from tests.rigs.tiny_wan import DDP, PREDICTOR


def save_without_training(record):
    """The stages cannot pass this model's activations to one another over gloo."""
    training = sys.modules["mindspeed_mm.training"]

    def train(forward, chunks, optimizer, scheduler, *args, **kwargs):
        record.last_weights = weights_of(chunks)
        training.save_checkpoint(1, chunks, optimizer, scheduler, 0)
        sys.exit()

    training.train = train


@pytest.mark.parametrize("stock", [False, True], ids=["ours", "stock"])
def test_uneven_stages_have_the_names_of_the_whole_model(mm, stock, tmp_path, monkeypatch):
    clip = {"num_frames": 1, "max_height": 32, "max_width": 32}  # the stages work out their buffers' shapes from it
    monkeypatch.setitem(mm._data["dataset_param"], "preprocess_parameters", clip)
    predictor = {**PREDICTOR, "num_layers": 3, "pipeline_num_layers": [2, 1]}
    flags = f"{DDP} --pipeline-model-parallel-size 2 --use-multiparameter-pipeline-model-parallel"
    flags += f" --save {tmp_path / 'run'} --no-save-optim"
    run = mm.run(flags, model={"predictor": predictor}, stock=stock, hook=save_without_training)
    expected = {}
    for first, rank in zip((0, 2), run.ranks):
        for name, tensor in rank.last_weights.items():
            if name.startswith("0:predictor.blocks."):
                _, _, number, rest = name.split(".", 3)
                expected[f"blocks.{first + int(number)}.{rest}"] = tensor
    found = full(tmp_path / "run", tmp_path, "--dtype bf16" if stock else "--dtype bf16 --prefix predictor")
    assert_same({name: tensor for name, tensor in found.items() if name.startswith("blocks.")}, expected)
