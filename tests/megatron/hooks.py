"""Hooks for `pretrain` that several test files use."""

import os

import torch

from tests.rigs import job


def use_video_model(job):
    from megatron.training import get_args
    from megatron.training.arguments import core_transformer_config_from_args

    class Video(torch.nn.Module):
        """It has no sharded_state_dict(), and its state_dict() hides everything, as in MindSpeed-MM 2.3."""

        def __init__(self, *args, config=None, pg_collection=None, **kwargs):
            super().__init__()
            self.pg_collection = pg_collection
            self.config = config or core_transformer_config_from_args(get_args())
            self.ae = torch.nn.Linear(1, 4).requires_grad_(False)
            self.predictor = torch.nn.Module()
            self.predictor.patch = torch.nn.Conv3d(4, 5, (1, 3, 3), padding=(0, 1, 1))
            self.predictor.blocks = torch.nn.ModuleList(torch.nn.Linear(5, 5) for _ in range(2))
            self.predictor.gain = torch.nn.Parameter(torch.ones(1))  # smaller than the world
            self.register_buffer("batches_seen", torch.tensor(0))

        def set_input_tensor(self, tensor):
            pass

        def state_dict(self, *args, **kwargs):
            return self.predictor.state_dict()

        def forward(self, tokens, positions, mask, labels):
            self.batches_seen += 1
            latent = self.ae(tokens.view(-1, 1, 4, 4, 1) / 95).permute(0, 4, 1, 2, 3)
            hidden = self.predictor.patch(latent).flatten(2).transpose(1, 2)
            for block in self.predictor.blocks:
                hidden = hidden + torch.nn.functional.dropout(block(hidden).tanh(), get_args().hidden_dropout)
            return (hidden.mean(-1) * self.predictor.gain - labels / 95) ** 2

    job.build_model = Video


def evaluate_then_load(rank, root, input_ids):
    def load():
        from layerzero_ckpt.megatron.load import in_place_of_layerzero_load

        rank.record.notes["before"] = job.logits(rank.model, input_ids)
        in_place_of_layerzero_load(None, rank.model, str(root), rank.optimizer, rank.scheduler)
        rank.record.notes["after"] = job.logits(rank.model, input_ids)
        raise SystemExit

    rank.after_setup = load


def use_settings(job, settings):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(settings)
