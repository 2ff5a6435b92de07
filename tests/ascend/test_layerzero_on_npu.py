"""The real LayerZeRO3, with its own streams and flat parameters, on the simulated NPU."""

import contextlib

from tests.rigs.mindspeed import PATCHES_LAST, MindSpeedOnNpu
from tests.rigs.runs import assert_exact_resume


def note_devices(job):
    import torch_npu

    def note(step):
        job.record.notes["opened"] = torch_npu.opened_devices()
        job.record.notes["type"] = next(job.model[0].parameters()).device.type

    job.after_step = note


def test_a_resume_from_a_background_save_is_exact_and_each_rank_keeps_to_its_device(tmp_path):
    with contextlib.closing(MindSpeedOnNpu(PATCHES_LAST)) as server:
        run = server.run(f"--num-layers 2 --async-save --save {tmp_path} --save-interval 3", hook=note_devices)
        resumed = server.run(f"--num-layers 2 --load {tmp_path} --ckpt-step 3", hook=note_devices)
    assert_exact_resume(resumed, run)
    for each in (run, resumed):
        assert [rank.notes for rank in each.ranks] == [{"opened": [rank], "type": "npu"} for rank in (0, 1)]
