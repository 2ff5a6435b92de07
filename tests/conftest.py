"""Settings for every test: loopback only, and few threads, since ranks are processes."""

import os

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["MASTER_ADDR"] = "127.0.0.1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MKL_NUM_THREADS", "1")
# The fork of a process that has used a GPU cannot use it, or run a backward pass. So only the servers of
# tests/rigs/accelerator.py see the GPUs.
os.environ.setdefault("HIDDEN_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest

from tests.rigs.workers import group_of

pytest.register_assert_rewrite(
    "tests.megatron.support", "tests.rigs.job_server", "tests.rigs.program_state", "tests.rigs.runs"
)
pytest_plugins = ["tests.rigs.bucket"]


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in this hook too
def pytest_collection_modifyitems(config, items):
    runs_all = os.environ.get("ALL_GROUPS") or "exhaustive" in config.option.markexpr
    for item in items:
        if item.get_closest_marker("exhaustive") and not runs_all:
            item.add_marker(pytest.mark.skip("runs with ALL_GROUPS=1, or with -m exhaustive"))
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(group_of(item)))


def _serve(server):
    yield server
    server.close()


@pytest.fixture(scope="session")
def npu():
    """Calls functions on ranks that have the simulated NPU: see tests/rigs/npu."""
    from tests.rigs.npu import SimulatedNpu

    yield from _serve(SimulatedNpu())


@pytest.fixture(scope="session")
def npu_megatron():
    """Real Megatron on the simulated NPU."""
    from tests.rigs.npu import megatron_server

    yield from _serve(megatron_server())


@pytest.fixture(scope="session")
def accelerator(request):
    """Calls functions on ranks that have a GPU or an NPU. Without either, they have the simulated NPU."""
    from tests.rigs.accelerator import Accelerator, real_kind

    if real_kind():
        yield from _serve(Accelerator())
    else:
        yield request.getfixturevalue("npu")


@pytest.fixture(scope="session")
def gpu_megatron():
    """Real Megatron on a GPU, with NCCL and no stand-in."""
    from tests.rigs.accelerator import megatron_server

    yield from _serve(megatron_server())


@pytest.fixture(scope="session")
def megatron():
    """Real Megatron in a server process: see tests/rigs/megatron.py. MEGATRON_DEVICE=cuda puts it on a GPU."""
    from tests.rigs.accelerator import megatron_server
    from tests.rigs.megatron import wheel_server

    yield from _serve(megatron_server() if os.environ.get("MEGATRON_DEVICE") == "cuda" else wheel_server())


@pytest.fixture(scope="session")
def trainers():
    """Real verl, DeepSpeed and Trainer in a server process: see tests/rigs/trainers.py."""
    from tests.rigs.trainers import TrainersServer

    yield from _serve(TrainersServer())


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """moto's S3 on loopback, which can play other stores: see tests/rigs/s3_server.py."""
    pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    from tests.rigs.s3_server import S3Server

    yield from _serve(S3Server(tmp_path_factory.mktemp("s3")))
