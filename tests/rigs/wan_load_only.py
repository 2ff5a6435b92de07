"""Loads a model with the call that inference_sora.py makes, and writes its weights to --weights-to.

That script itself needs a real text encoder and VAE. The model is its bare predictor, or that of DPO with --as-dpo.
"""

import mindspeed.megatron_adaptor  # noqa: F401
import torch
from megatron.training import checkpointing, get_args
from megatron.training.initialize import initialize_megatron
from mindspeed_mm.arguments import extra_args_provider_decorator
from mindspeed_mm.configs.config import merge_mm_args, mm_extra_args_provider
from mindspeed_mm.models.predictor import PredictModel
from mindspeed_mm.tasks.rl.dpo.sora_dpo_model import SoRADPOModel


def add_flags(parser):
    parser.add_argument("--weights-to")
    parser.add_argument("--as-dpo", action="store_true")
    return mm_extra_args_provider(parser)


if __name__ == "__main__":
    initialize_megatron(extra_args_provider=extra_args_provider_decorator(add_flags), args_defaults={})
    flags = get_args()
    merge_mm_args(flags)
    model = SoRADPOModel(flags.mm.model) if flags.as_dpo else PredictModel(flags.mm.model.predictor).get_model()
    checkpointing.load_checkpoint([model], None, None, strict=False)
    torch.save(dict(model.bfloat16().named_parameters()), flags.weights_to)
