"""Megatron's pretrain() on the simulated NPU."""

import pytest

from tests.megatron.support import DISTOPT, TP2
from tests.rigs import slow_copy
from tests.rigs.runs import assert_exact_resume

pytestmark = pytest.mark.slow
OVERLAP = "--async-save --layerzero-overlap-copy"


def watch(job):
    """Slows the overlapped copies, and notes the devices that the rank has used."""
    import torch_npu

    ended = slow_copy.hold_back()

    def note(step):
        job.record.notes["late copies"] = len(ended)
        job.record.notes["opened"] = torch_npu.opened_devices()
        job.record.notes["type"] = next(job.model[0].parameters()).device.type

    job.after_step = note


@pytest.mark.parametrize(
    "flags",
    [
        f"--bf16 {DISTOPT} --overlap-grad-reduce --overlap-param-gather {OVERLAP}",
        pytest.param(f"--bf16 {TP2} {OVERLAP}", marks=pytest.mark.exhaustive),
        pytest.param(f"--fsdp 1 --ema {OVERLAP}", marks=pytest.mark.exhaustive),
        pytest.param("--fsdp 2", marks=pytest.mark.exhaustive),
    ],
)
def test_a_resume_is_exact_and_each_rank_keeps_to_its_device(npu_megatron, flags, tmp_path):
    flags += " --num-layers 2"
    run = npu_megatron.run(f"{flags} --save {tmp_path} --save-interval 3", hook=watch)
    resumed = npu_megatron.run(f"{flags} --load {tmp_path} --ckpt-step 3", hook=watch)
    assert_exact_resume(resumed, run)
    for rank, (saver, loader) in enumerate(zip(run.ranks, resumed.ranks)):
        assert saver.notes == {"late copies": int(OVERLAP in flags), "opened": [rank], "type": "npu"}
        assert loader.notes["opened"] == [rank]
