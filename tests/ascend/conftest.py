from pathlib import Path

import pytest

from tests.rigs.fsdp2 import LlmTrainer, MmTrainer
from tests.rigs.mindspeed_llm import MindSpeedLLM
from tests.rigs.mindspeed_mm import MindSpeedMM

_OWN_RUNS = {
    "test_llm_families": "families",
    "test_llm_experts": "experts",
    "test_llm_groups": "groups",
    "test_fsdp2_trainers": "fsdp2",
    "test_fsdp2_commands": "fsdp2",
    "test_llm_tensor_parallel": "groups",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share runs go to one worker."""
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.slow)
            program = next((name for name in ("llm", "mm") if name in item.fixturenames), "layerzero")
            item.add_marker(pytest.mark.xdist_group(_OWN_RUNS.get(item.path.stem, program)))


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
