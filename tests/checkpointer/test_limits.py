"""What a load would refuse is refused at the save, before anything is pruned."""

import argparse

import pytest
import torch
from torch import nn

from layerzero_ckpt import Checkpointer, CheckpointError, KeepLast
from layerzero_ckpt.serialization import json_files, limits, pickler, shard_table
from tests.rigs.stamped import iterations, load, save, stamped


def refused(root, iteration, model, **arguments):
    with Checkpointer(root, keep=KeepLast(1)) as saver, pytest.raises(CheckpointError) as caught:
        saver.save(iteration, model, **arguments)
    assert iterations(root) == [1] and not list(root.glob(".*"))
    return str(caught.value)


@pytest.fixture
def root(tmp_path):
    save(tmp_path, 1)
    return tmp_path


@pytest.mark.parametrize(
    "value",
    [
        torch.ones([1] * 17),
        torch.Size([1] * 17),
        torch.Size([-1]),
        torch.empty(0, 1 << 30, 1 << 30),
        {torch.Size([-1]): 1},
    ],
    ids=["dimensions", "a long Size", "a negative Size", "elements", "a key"],
)
def test_a_value_beyond_the_limits(value, root):
    assert "could not be loaded again" in refused(root, 2, stamped(2), state={"in": argparse.Namespace(value=value)})
    assert load(root) == 1


def test_a_weight_beyond_the_limits_is_named(root):
    assert "deep has the shape" in refused(root, 2, nn.ParameterDict({"deep": torch.ones([1] * 17)}))


def test_an_iteration_beyond_the_limit(root):
    assert "18 digits" in refused(root, 10**18, stamped(2))
    with Checkpointer(root) as saver:
        saver.save(10**18 - 1, nn.ParameterDict({"deep": torch.ones([1] * 16)}))
        assert saver.load(nn.ParameterDict({"deep": torch.ones([1] * 16)})).iteration == 10**18 - 1


@pytest.mark.parametrize(
    ("module", "limit", "lowered", "value"),
    [
        (limits, "RECORDS", 1000, tuple(range(1001))),
        (limits, "PICKLE_OBJECTS", 5000, list(range(5000))),
        (limits, "MANIFEST_BYTES", 500, None),
        (json_files, "_MAX_CONTAINERS", 20, None),
        (shard_table, "_MAX_BOXES", 0, None),
    ],
    ids=lambda argument: argument if isinstance(argument, str) else "",
)
def test_a_limit_of_the_reader_binds_the_writer_at_once(module, limit, lowered, value, root, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(module, limit, lowered)
        refused(root, 2, stamped(2), state={"value": value})
    assert load(root) == 1


def test_tensors_and_values_that_pass_apart_and_not_together(root, monkeypatch):
    monkeypatch.setattr(limits, "PICKLE_OBJECTS", 5000)
    monkeypatch.setattr(pickler, "_LARGE_VALUES_BYTES", 2500)
    model = nn.ParameterList(torch.ones(1) for _ in range(200))
    assert "number or nesting of objects" in refused(root, 2, model, state={"value": [0] * 3000})
