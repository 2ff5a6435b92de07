"""What a training job leaves for a test, whichever program it ran, and the checks that compare two jobs."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

PARTS = ("model", "exp_avg", "exp_avg_sq", "ema")


@dataclass
class Record:
    """What one rank saw of the live job, without any checkpoint code. Steps count from 1.

    Each program's watcher fills what it can see: job.py, program_job.py and fsdp2_job.py.
    """

    losses: dict = field(default_factory=dict)  # step -> a list: of each micro-batch, or the one that is reported
    facts: dict = field(default_factory=dict)  # step -> counters, learning rates and samples, by name
    draws: dict = field(default_factory=dict)  # step -> generator -> a number that tells its state
    snapshots: dict = field(default_factory=dict)  # steps taken -> weights and moments, for `Run.state`
    first_weights: dict = field(default_factory=dict)  # "<chunk>:<name>" -> the rank's own, before the first step
    last_weights: dict = field(default_factory=dict)  # the same, after the last
    pieces: list = field(default_factory=list)  # weights and moments at step 3: see program_state.py
    tokens: dict = field(default_factory=dict)  # step -> those of the last micro-batch, on the first stage
    logits: dict = field(default_factory=dict)  # step -> those of the same, on the last stage; whole only at TP 1
    dp_rank: int = 0
    exit_status: object = None
    notes: dict = field(default_factory=dict)  # whatever a hook puts here


@dataclass
class Run:
    ranks: list[Record]
    log: str
    halfway_step: int  # where the tests of this program resume, unless they name another step
    merge: Callable | None = None  # makes whole tensors of all ranks' snapshots

    @property
    def steps(self):
        """The steps that really ran."""
        return sorted({step for rank in self.ranks for step in rank.losses})

    @property
    def losses(self):
        """Step -> the mean over micro-batches and ranks."""
        return {s: statistics.fmean(x for rank in self.ranks for x in rank.losses.get(s, [])) for s in self.steps}

    @property
    def start(self):
        """The iteration that the job started from."""
        (iteration,) = {min(rank.snapshots) for rank in self.ranks}
        return iteration

    def state(self, step):
        """Part -> name -> whole tensor after that step; for the step that the job started from, after set-up."""
        return self.merge([rank.snapshots[step] for rank in self.ranks])


def assert_same_tensors(found, expected):
    assert expected
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_same_parts(found, expected, parts=None):
    """Two results of `Run.state` are the same, in these parts or in all."""
    for part in parts or found.keys() | expected.keys():
        torch.testing.assert_close({part: found.get(part)}, {part: expected.get(part)}, rtol=0, atol=0)


def assert_same_training(found, expected):
    """Both runs started from the same weights, and took the same steps."""
    assert found.steps
    assert found.losses == {step: expected.losses[step] for step in found.steps}
    for ours, theirs in zip(found.ranks, expected.ranks, strict=True):
        assert_same_tensors(ours.first_weights, theirs.first_weights)


def assert_exact_resume(resumed, unbroken, start=None):
    """Every later step ran again, and each rank's losses, random streams, counters and tensors are the same."""
    if start is None:
        start = unbroken.halfway_step
    steps = resumed.steps
    assert steps
    assert steps == [step for step in unbroken.steps if step > start]
    if unbroken.merge:
        assert_same_parts(resumed.state(start), unbroken.state(start), PARTS)
        assert_same_parts(resumed.state(steps[-1]), unbroken.state(steps[-1]))
    for found, expected in zip(resumed.ranks, unbroken.ranks, strict=True):
        assert found.losses == {step: losses for step, losses in expected.losses.items() if step > start}
        for step in steps:
            assert found.facts[step] == expected.facts[step]
            assert found.draws.get(step) == expected.draws.get(step)
        assert unbroken.merge or expected.last_weights, "the run has no tensors to compare"
        # Until they are gathered, other ranks' shares hold any bits under --reuse-fp32-param.
        torch.testing.assert_close(found.last_weights, expected.last_weights, rtol=0, atol=0, equal_nan=True)
