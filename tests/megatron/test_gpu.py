"""On a GPU, with NCCL and no stand-in. MEGATRON_DEVICE=cuda puts the other tests of this folder there too."""

import pytest

from tests.megatron.support import DISTOPT, EP2, MOE, NO_DROPOUT, PP2, TP2
from tests.rigs.runs import PARTS, assert_exact_resume, assert_same_parts

pytestmark = pytest.mark.accelerator


@pytest.mark.parametrize(
    "flags",
    [
        f"--bf16 {DISTOPT} --overlap-grad-reduce --overlap-param-gather",
        f"--fp16 --initial-loss-scale 128 --loss-scale-window 2 {PP2}",
        f"--bf16 {MOE} {EP2}",
        f"--bf16 {TP2}",
        "--fsdp 1 --ema",
    ],
)
def test_a_background_save_resumes_bit_for_bit(gpu_megatron, tmp_path, flags):
    base = gpu_megatron.run(f"{flags} --async-save --save {tmp_path} --save-interval 1")
    assert base.log.count("Saved iteration") == 6
    assert_exact_resume(gpu_megatron.run(f"{flags} --load {tmp_path} --ckpt-step 3"), base)


def test_a_checkpoint_moves_between_a_cpu_and_a_gpu(gpu_megatron, unbroken, megatron, tmp_path):
    base = unbroken(NO_DROPOUT)
    there = gpu_megatron.run(f"{NO_DROPOUT} --load {base.halfway} --save {tmp_path} --save-interval 1")
    back = megatron.run(f"{NO_DROPOUT} --load {tmp_path} --ckpt-step 4")
    assert_same_parts(there.state(3), base.run.state(3), PARTS)
    assert_same_parts(back.state(4), there.state(4), PARTS)
    assert (there.steps, back.steps) == ([4, 5, 6], [5, 6])
    assert [there.losses[6], back.losses[6]] == pytest.approx([base.run.losses[6]] * 2, abs=1e-3)
