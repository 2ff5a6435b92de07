"""MindSpeed-MM's loop, and MindSpeed-LLM's before 26.1, never call the hook that ends a background save."""

import functools
import importlib
import time

import pytest

from tests.rigs.llm_recipes import QWEN3
from tests.rigs.ranks import RanksFailed
from tests.rigs.tiny_wan import DDP

LOOPS = {"llm": "mindspeed_llm.training.training", "mm": "mindspeed_mm.training"}
FLAGS = {"llm": QWEN3, "mm": f"{DDP} --global-batch-size 1"}


def fail_in_the_background(program, iteration, record):
    """The loop waits for the failure before its next step, but does not ask for it."""
    from layerzero_ckpt.errors import StorageError
    from layerzero_ckpt.megatron.job import current_job
    from layerzero_ckpt.run.run import Run

    def commit(self, save, request):
        time.sleep(0.3)
        raise StorageError(f"Save {iteration} has failed.")

    def save_and_wait(*arguments, **named):
        save_in_loop(*arguments, **named)
        current_job().in_flight.pending.wait()

    loop = importlib.import_module(LOOPS[program])
    save_in_loop = loop.save_checkpoint_and_time
    loop.save_checkpoint_and_time = save_and_wait
    Run._commit = commit


def assert_stops(program, name, flags, iteration, folder):
    flags = f"{FLAGS[name]} --async-save --save {folder} {flags}"
    with pytest.raises(RanksFailed, match=f"Save {iteration} has failed") as caught:
        program.run(flags, ranks=1, hook=functools.partial(fail_in_the_background, name, iteration))
    assert caught.value.log.count("consumed samples:") == iteration


@pytest.mark.parametrize(
    ("flags", "iteration"),
    [
        ("--save-interval 2", 2),  # at the next step
        ("--save-interval 5 --train-iters 1", 1),  # the save that follows the loop
        ("--save-interval 5 --exit-interval 1", 1),
    ],
)
def test_a_failed_save_stops_mindspeed_mm_at_once(mm, flags, iteration, tmp_path):
    assert_stops(mm, "mm", flags, iteration, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("flags", "iteration"), [("--save-interval 2", 2), ("--save-interval 5 --train-iters 1", 1)])
def test_a_failed_save_stops_mindspeed_llm_at_once(llm, flags, iteration, tmp_path):
    assert_stops(llm, "llm", flags, iteration, tmp_path)
