import os
from pathlib import Path

import pytest

from tests.rigs.megatron import wheel_server


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="module")
def older_megatron():
    if "MEGATRON_VERSION" in os.environ:
        pytest.skip("MEGATRON_VERSION chooses one version")
    server = wheel_server("0.18.2")
    yield server
    server.close()


@pytest.fixture(scope="session")
def unbroken(megatron):
    """unbroken(flags, world): trained once for all tests."""
    return megatron.trained
