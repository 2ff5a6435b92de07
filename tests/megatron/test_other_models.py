"""A model in the style of the video recipes: not a GPT, with `predictor.blocks.N`, 5-D weights and a frozen part."""

import torch

import layerzero_ckpt
from tests.megatron.support import (
    COMPARABLE,
    DISTOPT,
    PARTS,
    Unbroken,
    assert_exact_resume,
    assert_same_state,
    loss_gap,
)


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


def test_it_resumes_bit_for_bit_with_its_buffers(megatron, tmp_path):
    base = Unbroken.train(megatron, "--fsdp 1", 2, tmp_path, hook=use_video_model)
    flags = f"--fsdp 1 --load {base.halfway} --save {base.halfway} --save-interval 3"
    assert_exact_resume(megatron.pretrain(flags, hook=use_video_model), base.run)
    with layerzero_ckpt.open(base.halfway) as checkpoint:
        assert checkpoint.read("batches_seen") == 12
        assert checkpoint.read("predictor.patch.weight").shape == (5, 4, 1, 3, 3)


def test_it_resumes_on_another_layout(megatron, tmp_path):
    base = Unbroken.train(megatron, f"{COMPARABLE} --fsdp 1", 2, tmp_path, hook=use_video_model)
    resumed = megatron.pretrain(f"{COMPARABLE} {DISTOPT} --load {base.halfway}", 4, hook=use_video_model)
    assert_same_state(resumed.state(3), base.run.state(3), PARTS)
    assert loss_gap(resumed, base.run) < 1e-5
