from pathlib import Path

import pytest

from tests.rigs.fsdp2 import LlmTrainer, MmTrainer
from tests.rigs.mindspeed_llm import MindSpeedLLM
from tests.rigs.mindspeed_mm import MindSpeedMM


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def llm(tmp_path_factory):
    """MindSpeed-LLM: see tests/rigs/mindspeed_llm.py."""
    program = MindSpeedLLM(tmp_path_factory.mktemp("llm"))
    yield program
    program.close()


@pytest.fixture(scope="session")
def mm(tmp_path_factory):
    """MindSpeed-MM: see tests/rigs/mindspeed_mm.py."""
    program = MindSpeedMM(tmp_path_factory.mktemp("mm"))
    yield program
    program.close()


@pytest.fixture(scope="session")
def mm_fsdp2(tmp_path_factory):
    """MindSpeed-MM's FSDP2 trainer: see tests/rigs/fsdp2.py."""
    trainer = MmTrainer(tmp_path_factory.mktemp("mm_fsdp2"))
    yield trainer
    trainer.close()


@pytest.fixture(scope="session")
def llm_fsdp2(tmp_path_factory):
    """MindSpeed-LLM's FSDP2 trainer."""
    trainer = LlmTrainer(tmp_path_factory.mktemp("llm_fsdp2"))
    yield trainer
    trainer.close()
