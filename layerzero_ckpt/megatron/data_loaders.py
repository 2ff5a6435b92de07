"""Starting a DataLoader draws a seed from the CPU's generator. An unbroken run does that only as an epoch begins.

A cyclic loader starts within the first step, and so after a resume has restored the generator.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sized
from typing import Any

import torch
from torch.utils.data import DataLoader

from layerzero_ckpt.megatron import versions
from layerzero_ckpt.megatron.job import Job


def keep_streams_as_loaders_start(job: Job) -> None:
    """Until the resumed run has taken a step, a loader that starts within an epoch leaves the generator as it is."""
    loader_class: Any = DataLoader
    original = loader_class.__iter__
    job_if_alive = weakref.ref(job)  # a restart within the process must free the old job's copy of the model

    @functools.wraps(original)
    def start(loader: DataLoader[Any]) -> Any:
        live_job = job_if_alive()
        if live_job is None or live_job.streams_if_just_resumed() is None:
            if loader_class.__iter__ is start:
                loader_class.__iter__ = original
            return original(loader)
        if _begins_epoch(loader):
            return original(loader)
        with torch.random.fork_rng(devices=[]):
            return original(loader)

    loader_class.__iter__ = start


def _begins_epoch(loader: DataLoader[Any]) -> bool:
    """By the rule of the programs' samplers, which drop what is left after the last micro-batch of all ranks."""
    if not isinstance(loader.dataset, Sized):
        return False
    args = versions.get_args()
    samples_at_once: int = args.micro_batch_size * args.data_parallel_size
    epoch = len(loader.dataset) // samples_at_once * samples_at_once
    consumed: int = versions.progress().consumed_train_samples
    return epoch > 0 and consumed % epoch == 0
