import functools
import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.megatron.support")

from tests.megatron.support import Unbroken  # noqa: E402
from tests.rigs.megatron import wheel_server  # noqa: E402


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
def unbroken_on(tmp_path_factory):
    @functools.cache
    def train(server, flags, world):
        return Unbroken.train(server, flags, world, tmp_path_factory.mktemp("unbroken"))

    return train


@pytest.fixture(scope="session")
def unbroken(megatron, unbroken_on):
    """unbroken(flags, world): trained once for the whole session."""
    return lambda flags="", world=2: unbroken_on(megatron, flags, world)
