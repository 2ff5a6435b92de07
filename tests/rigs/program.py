"""What the rigs of MindSpeed-LLM and MindSpeed-MM share: running one of their scripts, unedited, on CPU ranks."""

import functools
import pickle

from tests.rigs import program_job, sources
from tests.rigs.job_server import JobServer
from tests.rigs.runs import Run

WEIGHTS_ONLY = "--finetune --no-load-optim --no-load-rng"


class Program(JobServer):
    """A server that has imported the libraries. Each job is a fork of it, and each rank a fork of the job."""

    def __init__(self, folders, libraries, workspace):
        """`folders` go on the path, the program's own first."""
        boot = ("tests.rigs.npu_stand_in", *libraries, "tests.rigs.program_job:import_file_formats")
        environment = {
            **sources.environment(workspace),
            "TOKENIZERS_PARALLELISM": "false",
            "USE_TF": "FALSE",
        }
        super().__init__(boot, folders, environment=environment)
        self.source = folders[0]
        self.workspace = workspace

    def launch(self, script, words, ranks, *, stock=False, hook=None, environment=None, timeout=180):
        """Run `python -m patches script words...`, or without the patches if `stock`. Raises RanksFailed."""
        job = program_job.Job(str(self.source / script), words, ranks, stock, pickle.dumps(hook), environment or {})
        records, log = self._ask(functools.partial(program_job.run, job, timeout), timeout)
        return Run(records, log, self.halfway_step)

    def compute(self, function, *args):
        """Call a module-level function in one process that has the program's libraries, and no stand-in."""
        results, _ = self.call(1, function, *args)
        return results[0]
