"""`--to torch-dist` carries the optimizer: Megatron without our patches goes on as the unbroken run did."""

import pytest
import torch

import layerzero_ckpt
from tests.formats.support import assert_same, convert, full, sample
from tests.megatron.support import COMPARABLE, DISTOPT, EP2, MOE, NO_DROPOUT, PP2, TP2, loss_gap
from tests.rigs.megatron import wheel_server
from tests.rigs.ranks import RanksFailed
from tests.rigs.runs import assert_same_parts

pytestmark = pytest.mark.slow
PARTS = ("model", "exp_avg", "exp_avg_sq")


def leave(megatron, tmp_path, flags, world, *, options="", then=None, then_world=None):
    """The unbroken run, and the stock run that took over after three steps."""
    unbroken = megatron.train_unbroken(flags, world)
    convert(unbroken.halfway, tmp_path / "out", f"--to torch-dist {options}")
    flags = f"{flags if then is None else then} --ckpt-format torch_dist --load {tmp_path / 'out'}"
    resumed = megatron.run(flags, then_world or world, patches=False)
    assert resumed.steps == [4, 5, 6]
    return unbroken.run, resumed


@pytest.mark.parametrize(
    "flags",
    [
        PP2,
        f"{TP2} --swiglu --bf16",
        f"{DISTOPT} --bf16 --data-parallel-random-init",
        f"{MOE} {EP2} {DISTOPT} --bf16",
        "--fp16 --loss-scale-window 2 --initial-loss-scale 64",
    ],
)
def test_stock_megatron_resumes_bit_for_bit(megatron, tmp_path, flags):
    unbroken, resumed = leave(megatron, tmp_path, flags, 2)
    assert resumed.losses == {step: unbroken.losses[step] for step in resumed.steps}
    assert_same_parts(resumed.state(6), unbroken.state(6), PARTS)
    assert_same(full(tmp_path / "out", tmp_path, "--part exp_avg_sq"), unbroken.state(3)["exp_avg_sq"])


@pytest.mark.exhaustive
def test_an_older_megatron_does_too(tmp_path):
    server = wheel_server("0.18.2")
    try:
        unbroken, resumed = leave(server, tmp_path, f"--swiglu {TP2} {DISTOPT} --bf16", 2)
    finally:
        server.close()
    assert resumed.losses == {step: unbroken.losses[step] for step in resumed.steps}


def test_it_resumes_on_another_layout(megatron, tmp_path):
    model = f"{MOE} {DISTOPT} {NO_DROPOUT} --moe-router-load-balancing-type none"
    unbroken, resumed = leave(
        megatron, tmp_path, f"{model} {EP2}", 2, options="--ep 1", then=f"{model} {PP2} --no-load-rng"
    )
    assert_same_parts(resumed.state(3), unbroken.state(3), PARTS)
    assert loss_gap(resumed, unbroken) < 1e-5


def test_a_run_with_sharded_parameters_leaves_for_plain_megatron(megatron, tmp_path):
    """Under FSDP1 Megatron decays no weight, whatever its flag says."""
    decaying = f"{COMPARABLE} --weight-decay 0.1"
    unbroken, resumed = leave(megatron, tmp_path, f"--fsdp 1 {decaying}", 2, then=COMPARABLE)
    with pytest.raises(RanksFailed, match="weight decay"):
        megatron.run(f"{decaying} --ckpt-format torch_dist --load {tmp_path / 'out'}", 2, patches=False)
    assert_same_parts(resumed.state(3), unbroken.state(3), PARTS)
    assert loss_gap(resumed, unbroken) < 1e-5


@pytest.mark.parametrize("flags", ["--part model", "--release"])
def test_the_weights_alone_are_still_to_be_had(tmp_path, flags):
    convert(sample("a"), tmp_path / "out", f"--to torch-dist {flags}")
    with layerzero_ckpt.open(tmp_path / "out") as checkpoint:
        assert checkpoint.parts == ["model"]


def test_an_optimizer_that_is_not_megatrons_stays_behind_with_a_warning(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    with layerzero_ckpt.Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save(1, model, optimizer)
    warnings = convert(tmp_path / "run", tmp_path / "out", "--to torch-dist").stderr
    assert "--no-load-optim" in warnings
    assert "momentum_buffer" in warnings
