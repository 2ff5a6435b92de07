"""A server that runs training jobs. A subclass says how its program is started: megatron.py, program.py, fsdp2.py."""

import atexit
import functools
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.rigs.ranks import RanksFailed
from tests.rigs.runs import Run
from tests.rigs.server import Server

_OUR_ERRORS = "\nlayerzero_ckpt.errors."


@dataclass
class Trained:
    """A run that was not stopped, and saved halfway and at its end."""

    run: Run
    root: Path
    halfway: Path  # the root as it was after the first save


class JobServer(Server):
    halfway_step = 2

    def __init__(self, boot, path=(), argv=(), environment=None):
        super().__init__(boot, path, argv, environment)
        self._folders_made = 0
        self._trained = {}

    def run(self, flags, ranks=2, **options):
        """Run one job. Return its Run, or raise RanksFailed."""
        raise NotImplementedError

    @functools.cached_property
    def workspace(self):
        """The folder for inputs and shared runs, unless the subclass is given one."""
        folder = tempfile.mkdtemp(prefix="runs-")
        atexit.register(shutil.rmtree, folder)
        return Path(folder)

    def new_folder(self, label):
        self._folders_made += 1
        folder = self.workspace / f"{label}{self._folders_made}"
        folder.mkdir()
        return folder

    def trained(self, flags="", ranks=2, **options):
        """Return the result of `train_unbroken`, which all tests share: copy a folder to change it."""
        key = repr((str(flags).split(), ranks, {"stock": False, **options}))
        if key not in self._trained:
            self._trained[key] = self.train_unbroken(flags, ranks, **options)
        return self._trained[key]

    def train_unbroken(self, flags, ranks=2, **options):
        step = self.halfway_step
        folder = self.new_folder("trained")
        root, halfway = folder / "whole", folder / "halfway"
        run = self.run(f"{flags} --save {root} --save-interval {step}", ranks, **options)
        assert run.steps == list(range(1, 2 * step + 1))
        shutil.copytree(root / f"iter_{step:07d}", halfway / f"iter_{step:07d}")
        (halfway / "latest_checkpointed_iteration.txt").write_text(str(step))
        return Trained(run, root, halfway)

    def refusal(self, *arguments, **options):
        """Call `run`, and return the message of the CheckpointError with which every rank stops before any step."""
        with pytest.raises(RanksFailed) as caught:
            self.run(*arguments, **options)
        failure = caught.value
        assert len(failure.errors) == failure.world, failure
        assert all(_OUR_ERRORS in text for text in failure.errors.values()), failure
        assert "consumed samples:" not in failure.log
        return failure.errors[0].rpartition(_OUR_ERRORS)[2]
