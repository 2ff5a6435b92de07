"""The example's pretrain() for torchrun, with each exact loss logged under its step."""

import os
import sys
import time

import cpu_stand_in


def log_losses(job):
    def after_step(step):
        os.write(1, f"rank {os.environ['RANK']} step {step} losses {job.record.losses[step]}\n".encode())
        time.sleep(0.1)  # so that the run is far from its end when a host is to die

    job.after_step = after_step


if __name__ == "__main__":
    cpu_stand_in.install()
    from tests.rigs.job import pretrain

    pretrain(sys.argv[1:], patches=True, hook=log_losses)
