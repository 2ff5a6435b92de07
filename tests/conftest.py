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


def _serve(server):
    yield server
    server.close()


@pytest.fixture(scope="session")
def accelerator():
    """Calls functions on ranks that have a GPU or an NPU."""
    from tests.rigs.accelerator import Accelerator

    yield from _serve(Accelerator())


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
