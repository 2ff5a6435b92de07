"""What `layerzero-ckpt recipes` makes of a script's flags is what MindSpeed-LLM makes of them."""

import pytest

import layerzero_ckpt
from layerzero_ckpt.models.megatron.known_arguments import MAPPED, NEUTRAL
from layerzero_ckpt.recipes import arguments
from tests.ascend.llm_families import assert_shapes_are_foreseen
from tests.rigs.llm_recipes import EXPRESSIBLE


@pytest.mark.parametrize("family", EXPRESSIBLE)
def test_the_arguments_and_the_tensors_are_those_of_the_run(llm, family):
    flags = EXPRESSIBLE[family]
    checkpoint = layerzero_ckpt.open(llm.trained(flags, ranks=1).halfway)
    saved = vars(checkpoint.args)
    args = {**arguments.MINDSPEED_LLM_DEFAULTS, **arguments.parse_flags(flags.split())}
    assert args.keys() - saved.keys() <= {"deprecated_use_mcore_models"}  # which Megatron deletes
    names = args.keys() & {*MAPPED, *NEUTRAL, *arguments.MEGATRON_DEFAULTS, *arguments.MINDSPEED_LLM_DEFAULTS}
    if args.get("rope_scaling_type") == "yarn":  # the program works it out, and so does an export
        names.remove("rope_scaling_factor")
    assert {name: args[name] for name in names} == {name: saved[name] for name in names}
    assert_shapes_are_foreseen(checkpoint, args)
