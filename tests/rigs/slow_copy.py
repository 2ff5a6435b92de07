"""Slows the part of a save's host copy that overlaps the next step."""

import threading
import time

from layerzero_ckpt.save import staging


def slow_down(seconds=lambda: 0.5):
    """For this process. Returns the list of the times at which such copies have ended."""
    start, ended = staging.StagingCopy.start, []

    def slow_start(copy, tensors):
        is_late = threading.current_thread().name == "layerzero-copy"
        time.sleep(seconds() if is_late else 0)
        start(copy, tensors)
        if is_late:
            ended.append(time.monotonic())

    staging.StagingCopy.start = slow_start
    return ended


def in_megatron(job):
    job.record.notes["late copies"] = slow_down()
