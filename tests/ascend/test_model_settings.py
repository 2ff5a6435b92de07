"""Under the real programs, a job stops if its model would compute something else than the checkpoint that it loads."""

from tests.rigs import tiny_wan
from tests.rigs.llm_recipes import QWEN3
from tests.rigs.program import WEIGHTS_ONLY


def test_mindspeed_llm_is_stopped_by_a_base_that_its_converter_wrote(llm):
    flags = f"{QWEN3} --load {llm.converted('qwen3')} {WEIGHTS_ONLY} --rope-scaling-type yarn --rotary-base 10000"
    flags += " --rope-scaling-original-max-position-embeddings 16"
    message = llm.refusal(flags, ranks=1)
    assert "--rotary-base is 1000000 in the checkpoint, and 10000 in this job" in message
    assert "--rope-scaling-type is None in the checkpoint, and 'yarn' in this job" in message
    allowed = "--layerzero-allow-change rotary-base rope-scaling-type --exit-interval 1"
    assert llm.run(f"{flags} {allowed}", ranks=1).steps == [1]


def test_mindspeed_llm_is_stopped_at_a_resume(llm):
    message = llm.refusal(f"{QWEN3} --load {llm.trained(QWEN3).halfway} --norm-epsilon 1e-3 --sliding-window 4")
    assert "--layerzero-allow-change norm-epsilon sliding-window" in message


def test_mindspeed_mm_is_stopped_at_a_resume_and_by_a_base(mm):
    model = {"predictor": {**tiny_wan.PREDICTOR, "num_heads": 4, "eps": 1e-3}}
    sources = [
        f"{tiny_wan.LAYERZERO} --load {mm.trained(tiny_wan.LAYERZERO).halfway}",
        f"{tiny_wan.DDP} --load {mm.trained(tiny_wan.DDP, ranks=1, stock=True).halfway}",
        f"{tiny_wan.DDP} --pretrained-checkpoint {mm.bases / 'diffusers'}",
    ]
    for flags in sources:
        message = mm.refusal(flags, ranks=1, model=model)
        assert "predictor.num_heads is 1 in the checkpoint, and 4 in this job" in message
        assert "predictor.eps is 1e-06 in the checkpoint, and 0.001 in this job" in message
