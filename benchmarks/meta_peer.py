"""Meta's torch-checkpointing. It needs a newer torch than the Ascend stack has, so it stands apart from the peers."""

import torch.distributed as dist
from torch_checkpointing import CheckpointManager
from torch_checkpointing.config import AsyncCheckpointSaverConfig, SyncCheckpointSaverConfig
from torch_checkpointing.staging import CheckpointStagerConfig
from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

from .peers import Method
from .workload import files, fsync


class MetaCheckpointing(Method):
    """On a CPU it has neither pinned memory nor direct I/O."""

    name = "torch-checkpointing"

    def __init__(self, job, folder):
        super().__init__(job, folder)
        self.path = str(folder / "checkpoint")
        self.on_device = next(job.model.parameters()).device.type != "cpu"
        storage = LocalFileSystemStorageConfig(use_direct_io=self.on_device)
        self.manager = CheckpointManager.Config(save=self.saver_config(), storage_config=storage).build()

    def saver_config(self):
        return SyncCheckpointSaverConfig()

    def close(self):
        self.manager.close()

    def save(self):
        self.manager.save(self.path, {"state": self.job.local})
        dist.barrier()  # rank 0 renames the folder
        for file in files(self.folder):
            fsync(file)

    def load(self):
        self.manager.load(self.path, into={"state": self.job.local})


class BackgroundMetaCheckpointing(MetaCheckpointing):
    """Its call returns before the copy is done, so the pause includes the wait for its lock, as a step must."""

    def saver_config(self):
        staging = CheckpointStagerConfig(use_pinned_memory=self.on_device, use_non_blocking_copy=self.on_device)
        return AsyncCheckpointSaverConfig(staging_config=staging)

    def start_copy(self):
        return self.manager.save(self.path, {"state": self.job.local})

    def start(self):
        pending = self.start_copy()
        with self.manager.lock():
            return pending


class OverlappedMetaCheckpointing(BackgroundMetaCheckpointing):
    name = "torch-checkpointing, overlap"

    def start(self):
        return self.start_copy()

    def step(self):
        with self.manager.lock():
            super().step()
