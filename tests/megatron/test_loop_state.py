"""State that the training loop keeps outside the model: the data loader's, and the rerun machine's."""

import functools
from pathlib import Path

import torch

from tests.megatron.support import TRACKER
from tests.rigs.runs import assert_exact_resume


class Shuffling:
    """A loader in the style of Energon's, whose place cannot be told from the count of consumed samples."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(torch.distributed.get_rank())

    def __iter__(self):
        return self

    def __next__(self):
        return torch.randint(90, (2, 17), generator=self.generator)

    def save_state(self):
        return self.generator.get_state()


def use_stateful_loader(job, folder):
    """Restores the loader as Megatron's multimodal example does."""
    import tiny_gpt

    def datasets(sizes, vp_stage=None):
        from megatron.training import checkpointing, get_args

        get_args().dataloader_save, loader = str(folder), Shuffling()
        if job.step:
            name = f"train_dataloader_dprank{torch.distributed.get_rank():03d}.pt"
            path = Path(checkpointing.get_checkpoint_name(str(folder), job.step, basename=name))
            loader.generator.set_state(torch.load(path, weights_only=True)["dataloader_state_dict"])
        return loader, None, None

    tiny_gpt.datasets = datasets


def test_a_stateful_data_loader_is_saved_where_megatron_puts_it(megatron, tmp_path):
    hook = functools.partial(use_stateful_loader, folder=tmp_path / "loader")
    base = megatron.train_unbroken("--dataloader-type external", 2, hook=hook)
    assert_exact_resume(megatron.run(f"--dataloader-type external --load {base.halfway}", hook=hook), base.run)


def reject_the_loss_of_step_4(job):
    import tiny_gpt
    from megatron.core.rerun_state_machine import get_rerun_state_machine

    real = tiny_gpt.forward_step

    def forward_step(batches, model):
        output, loss_function = real(batches, model)
        machine = get_rerun_state_machine()
        job.record.notes.setdefault(machine.state.name, []).append(float(output.detach().mean()))
        machine.validate_result(output.detach().mean(), lambda loss: job.step == 3, "rejected by the test", fatal=True)
        return output, loss_function

    tiny_gpt.forward_step = forward_step


def test_a_step_that_the_rerun_machine_doubts_is_replayed_after_the_resume(megatron, tmp_path):
    def twice(root, patches):
        flags = f"--rerun-mode validate_results --save {root} --load {root} --save-interval 100"
        runs = [megatron.run(flags, patches=patches, hook=reject_the_loss_of_step_4) for _ in range(2)]
        outcome = [(rank.exit_status, rank.notes) for run in runs for rank in run.ranks]
        return outcome, (root / TRACKER).read_text().strip()

    ours, stock = twice(tmp_path / "ours", True), twice(tmp_path / "stock", False)
    assert "RERUNNING_FROM_CHECKPOINT" in ours[0][-1][1]
    assert ours == stock
