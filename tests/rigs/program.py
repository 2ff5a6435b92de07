"""What the rigs of MindSpeed-LLM and MindSpeed-MM share: running one of their scripts, unedited, on CPU ranks."""

import functools
import pickle
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from tests.rigs import program_job, sources
from tests.rigs.megatron import Server
from tests.rigs.ranks import RanksFailed

WEIGHTS_ONLY = "--finetune --no-load-optim --no-load-rng"


@dataclass
class Run:
    ranks: list[program_job.Record]
    log: str

    @property
    def steps(self):
        """The steps that really ran, counted from 1."""
        return sorted({step for rank in self.ranks for step in rank.losses})

    @property
    def losses(self):
        """Step -> the loss that the program reports, in full precision."""
        return {step: loss for rank in self.ranks for step, loss in rank.losses.items()}


@dataclass
class Trained:
    """Four steps, with saves after the second and the fourth. Shared between tests: copy a folder to change it."""

    run: Run
    root: Path
    halfway: Path  # the root as it was after step 2


class Program(Server):
    """A server that has imported the libraries. Each job is a fork of it, and each rank a fork of the job."""

    def __init__(self, folders, libraries, workspace):
        """`folders` go on the path, the program's own first."""
        super().__init__("0.12.1", path=folders)
        self._boot = ("tests.rigs.npu_stand_in", "tests.rigs.program_job", *libraries)
        self._environment = {
            **sources.BYTECODE_CACHE,
            "HF_HOME": str(workspace / "huggingface"),
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "TOKENIZERS_PARALLELISM": "false",
            "USE_TF": "FALSE",
        }
        self.source = folders[0]
        self.workspace = workspace
        self._folders_made = 0
        self._trained = {}

    def new_folder(self, label):
        self._folders_made += 1
        folder = self.workspace / f"{label}{self._folders_made}"
        folder.mkdir()
        return folder

    def launch(self, script, words, ranks, *, stock=False, hook=None, environment=None, timeout=180):
        """Run `python -m patches script words...`, or without the patches if `stock`. Raises RanksFailed."""
        job = program_job.Job(str(self.source / script), words, ranks, stock, pickle.dumps(hook), environment or {})
        return Run(*self._ask(functools.partial(program_job.run, job, timeout), timeout))

    def compute(self, function, *args):
        """Call a module-level function in one process that has the program's libraries, and no stand-in."""
        results, _ = self.call(1, function, *args)
        return results[0]

    def run(self, flags, ranks=2, **options):
        raise NotImplementedError

    def trained(self, flags, ranks=2, *, stock=False, **options):
        """Trained once for the whole session. `options` are those of `run`."""
        key = (tuple(flags.split()), ranks, stock, repr(options))
        if key not in self._trained:
            folder = self.new_folder("trained")
            root, halfway = folder / "whole", folder / "halfway"
            run = self.run(f"{flags} --save {root} --save-interval 2", ranks, stock=stock, **options)
            assert run.steps == [1, 2, 3, 4]
            shutil.copytree(root / "iter_0000002", halfway / "iter_0000002")
            (halfway / "latest_checkpointed_iteration.txt").write_text("2")
            self._trained[key] = Trained(run, root, halfway)
        return self._trained[key]

    def refusal(self, flags, ranks=2, **options):
        """The message of the CheckpointError with which every rank stops before the first step."""
        with pytest.raises(RanksFailed) as caught:
            self.run(flags, ranks, **options)
        errors = caught.value.errors
        assert len(errors) == ranks, caught.value
        assert all("\nlayerzero_ckpt.errors." in text for text in errors.values()), caught.value
        assert "consumed samples:" not in caught.value.log
        return errors[0].rpartition("\nlayerzero_ckpt.errors.")[2]


def assert_same_tensors(found, expected):
    assert expected
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_same_training(found, expected):
    """Both runs started from the same weights, and took the same steps."""
    assert found.steps
    assert found.losses == {step: expected.losses[step] for step in found.steps}
    for ours, theirs in zip(found.ranks, expected.ranks, strict=True):
        assert_same_tensors(ours.first_weights, theirs.first_weights)


def assert_exact_resume(resumed, unbroken, start=2):
    """Every later step ran again, and each rank's losses, counters, random streams and last weights are the same."""
    assert resumed.steps
    assert resumed.steps == [step for step in unbroken.steps if step > start]
    for found, expected in zip(resumed.ranks, unbroken.ranks, strict=True):
        assert found.losses == {step: loss for step, loss in expected.losses.items() if step > start}
        assert found.progress == {step: expected.progress[step] for step in resumed.steps}
        # Until they are gathered, other ranks' shares hold any bits under --reuse-fp32-param.
        assert expected.last_weights
        torch.testing.assert_close(found.last_weights, expected.last_weights, rtol=0, atol=0, equal_nan=True)
