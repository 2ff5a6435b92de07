"""Conversions against the real MindSpeed and Megatron 0.12.1. scripts/ascend runs these."""

import functools
import sys

import numpy
import pytest

from tests.formats.support import WEIGHTS_ONLY, assert_same, convert, full, sample, truth
from tests.rigs.job import only_setup
from tests.rigs.megatron import sample_flags
from tests.rigs.mindspeed import PATCHES_FIRST, UNPATCHED, MindSpeed

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("layerzero")]
TORCH_DIST_TP2 = "--ckpt-format torch_dist --tensor-model-parallel-size 2"


@pytest.fixture(scope="module")
def stock():
    server = MindSpeed(UNPATCHED)
    yield server
    server.close()


@pytest.fixture(scope="module")
def patched():
    server = MindSpeed(PATCHES_FIRST)
    yield server
    server.close()


def test_an_upgraded_mindspeed_save_resumes_bit_for_bit(stock, patched, tmp_path):
    run = stock.run(f"--save {tmp_path}/run --save-interval 3")
    convert(tmp_path / "run/iter_0000003", tmp_path / "ours", "--to layerzero")
    resumed = patched.run(f"--load {tmp_path}/ours")
    assert resumed.losses == {step: run.losses[step] for step in (4, 5, 6)}


def test_unpatched_layerzero_starts_from_our_megatron_output(stock, tmp_path):
    convert(sample("c"), tmp_path, "--to megatron --tp 1 --release")
    run = stock.run(f"{sample_flags(sample('c').name)} --load {tmp_path} {WEIGHTS_ONLY}", hook=only_setup)
    assert_same(run.state(0)["model"], truth("c"))


def without_layerzero(job, then=None):
    """Plain Megatron 0.12.1."""
    at = sys.argv.index("--layerzero-config")
    sys.argv[at : at + 2] = []
    sys.argv.remove("--layerzero")
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from torch.distributed.checkpoint import filesystem

    def write_item(*arguments):
        transforms = filesystem._StorageWriterTransforms()
        newer = [filesystem.SerializationFormat.TORCH_SAVE] if hasattr(filesystem, "SerializationFormat") else []
        return filesystem._write_item(transforms, *arguments[-4:], *newer)

    filesystem_async._write_item, numpy.product = write_item, numpy.prod  # its saving predates these libraries
    if then:
        then(job)


@pytest.fixture(scope="module")
def plain():
    server = MindSpeed(UNPATCHED)
    server._argv.remove("--layerzero")
    yield server
    server.close()


def test_megatron_0_12_loads_our_torch_dist_output(plain, tmp_path):
    convert(sample("e"), tmp_path, "--to torch-dist --pp 1")
    flags = f"{sample_flags(sample('e').name)} {TORCH_DIST_TP2} --load {tmp_path} {WEIGHTS_ONLY}"
    run = plain.run(flags, hook=functools.partial(without_layerzero, then=only_setup))
    assert_same(run.state(3)["model"], truth("e"))


def test_megatron_0_12s_flattened_optimizer_state_is_read_by_name(plain, tmp_path):
    flags = f"{TORCH_DIST_TP2} --swiglu --use-distributed-optimizer --bf16 --clip-grad 0"
    run = plain.run(f"{flags} --save {tmp_path}/run --save-interval 6", 4, hook=without_layerzero)
    for part in ("model", "exp_avg", "exp_avg_sq"):
        assert_same(full(tmp_path / "run", tmp_path, f"--part {part}"), run.state(6)[part])


def test_a_layerzero_run_leaves_for_plain_megatron_0_12(patched, plain, tmp_path):
    flags = "--hidden-dropout 0 --attention-dropout 0 --clip-grad 0"
    run = patched.run(f"{flags} --save {tmp_path}/run --save-interval 3")
    convert(tmp_path / "run/iter_0000003", tmp_path / "out", "--to torch-dist")
    resumed = plain.run(f"{flags} --ckpt-format torch_dist --load {tmp_path}/out", hook=without_layerzero)
    for part in ("model", "exp_avg", "exp_avg_sq"):
        assert_same(resumed.state(3)[part], run.state(3)[part])
    assert resumed.losses == pytest.approx({step: run.losses[step] for step in (4, 5, 6)}, abs=1e-5)
