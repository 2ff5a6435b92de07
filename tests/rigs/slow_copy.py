"""Holds back the part of a save's host copy that overlaps the next step. The simulated NPU copies when waited for."""

import threading
import time

from layerzero_ckpt.engine.save import staging


def hold_back(until=lambda: time.sleep(0.5)):
    """Have this process call `until` before each such copy. Returns a list that gets an item as each one ends."""
    wait = staging.StagingCopy.wait
    ended = []

    def late_wait(copy):
        is_late = threading.current_thread().name == "layerzero-copy"
        if is_late:
            until()
        wait(copy)
        if is_late:
            ended.append(copy)

    staging.StagingCopy.wait = late_wait
    return ended
