"""What must be loadable, given what the jobs have reported. It uses nothing of the product's own bookkeeping."""

from typing import NamedTuple

import torch

import layerzero_ckpt

RANKS = 2
KEEP_LAST = 2
KEEP_EVERY = 100
SAVES_PER_JOB = 1_000_000  # a save's serial number is its job's number times this, plus a count
_SIZES = (100_000, 3)
_SAME_MODEL = torch.nn.Module()  # a shared module makes a job's contents count as one model, as it is trained


class Save(NamedTuple):
    """A later job's saves have higher serial numbers, so the newest of two saves is the one with the higher."""

    serial: int
    iteration: int
    is_finite: bool
    is_local: bool = False

    @property
    def job(self):
        return self.serial // SAVES_PER_JOB


def content(save, rank):
    """A rank's model in this save."""
    generator = torch.Generator().manual_seed(RANKS * save.serial + rank)
    tensors = [torch.rand(size, generator=generator) for size in _SIZES]
    if not save.is_finite:
        tensors[0][save.serial % _SIZES[0]] = torch.nan
    return torch.nn.ModuleDict({f"rank{rank}": torch.nn.ParameterList(tensors), "same": _SAME_MODEL})


def require_content(save, rank, read):
    for name, expected in content(save, rank).state_dict().items():
        assert torch.equal(read(name).view(torch.int32), expected.view(torch.int32)), f"{name} of {save} is wrong"


def read_whole(root, iteration=None):
    """The save in a checkpoint, once every byte has been compared."""
    with layerzero_ckpt.open(root, iteration) as checkpoint:
        save = Save(*checkpoint.state["save"])
        assert save.iteration == checkpoint.iteration
        for rank in range(RANKS):
            require_content(save, rank, checkpoint.read)
    return save


def resume(root, local):
    """The save that a job on this one node would resume from, once every byte has been compared."""
    model = torch.nn.ModuleDict()
    for rank in range(RANKS):
        model.update(content(Save(0, 0, True), rank))
    with layerzero_ckpt.Checkpointer(root, local=local) as saver:
        save = Save(*saver.load(model).state["save"])
    for rank in range(RANKS):
        require_content(save, rank, model.state_dict().get)
    return save


class Model:
    def __init__(self):
        self.begun = set()
        self.acknowledged = set()
        self.resumed_from = {}  # by job: a serial number

    def forget(self, job):
        """Take note of a job that was stopped before its first save could change anything."""
        assert not any(save.job == job for save in self.acknowledged)
        self.begun = {save for save in self.begun if save.job != job}

    def audit(self, root, *, milestones, local=None):
        """Raise AssertionError unless the root holds all that it must. Of the milestones, it reads the last few."""
        if not self.acknowledged:
            return
        current = resume(root, local) if local else read_whole(root)
        assert current in self.begun
        assert current >= max(self.acknowledged), f"a resume takes {current}, not {max(self.acknowledged)}"
        for save in self._must_stay(milestones):
            found = read_whole(root, save.iteration)
            assert found >= save, f"{save} was acknowledged, but its folder holds {found}"

    def _must_stay(self, milestones):
        """The acknowledged saves that no policy may prune. A later save of the same iteration may replace one."""
        newest_first = sorted((save for save in self.acknowledged if not save.is_local), reverse=True)
        required = [save for save in newest_first if save.iteration % KEEP_EVERY == 0][:milestones]
        for save in newest_first[:20]:
            later = [other for other in self.begun if other > save]
            # A job that resumed from before this save has left it off its own line.
            is_abandoned = any(other.job > save.job and self.resumed_from[other.job] < save.serial for other in later)
            later = [other for other in later if not other.is_local]
            is_among_last = len({other.iteration for other in later} - {save.iteration}) < KEEP_LAST
            is_way_back = save.is_finite and not any(other.is_finite for other in later)
            if not is_abandoned and (is_among_last or is_way_back):
                required.append(save)
        return required
