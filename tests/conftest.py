"""Settings for every test: loopback only, and few threads, since ranks are processes."""

import os

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["MASTER_ADDR"] = "127.0.0.1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MKL_NUM_THREADS", "1")

import pytest


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("accelerator"):
        import torch

        if not (torch.cuda.is_available() or (hasattr(torch, "npu") and torch.npu.is_available())):
            pytest.skip("needs a GPU or an NPU")


@pytest.fixture(scope="session")
def megatron():
    """Real Megatron in a server process: see tests/rigs/megatron.py."""
    from tests.rigs.megatron import wheel_server

    server = wheel_server()
    yield server
    server.close()
