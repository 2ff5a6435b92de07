"""A script that builds MindSpeed-MM's own model of each family, gives it random weights, and runs it in fp32.

For each case it fills a folder in $CASES: `stock` has the state dict of each rank, and `record.json` what the model
computed. pretrain_sora.py no longer offers HunyuanVideo 1 and CogVideoX, but their classes are still there.
"""

import json
import os
from pathlib import Path
from unittest import mock

import mindspeed.megatron_adaptor  # noqa: F401
import pretrain_transformers
import pretrain_vlm
import torch
from megatron.core import mpu, tensor_parallel
from megatron.training import checkpointing, get_args
from megatron.training.initialize import initialize_megatron
from mindspeed_mm.arguments import extra_args_provider_decorator
from mindspeed_mm.configs.config import ConfigReader, merge_mm_args, mm_extra_args_provider
from mindspeed_mm.models import vlm_model
from mindspeed_mm.models.predictor import dits

from tests.rigs import mm_records, mm_settings
from tests.rigs.tiny_multimodal import (
    CHANNELS,
    FRAMES,
    IMAGE,
    SIDE,
    TEXT_LENGTH,
    TEXT_WIDTH,
    drawn,
    latents,
    text_around_image,
)


def use_tensor_parallelism(size):
    mpu.destroy_model_parallel()
    mpu.initialize_model_parallel(size)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    get_args().tensor_model_parallel_size = size


def build(case, folder):
    flags = get_args()
    if case.model in mm_settings.PREDICTORS:
        class_name, settings = mm_settings.PREDICTORS[case.model]
        model = getattr(dits, class_name)(**settings)
        return model.to_empty(device="cpu") if case.model == "vace" else model  # it is built without values
    flags.mm.model = ConfigReader(mm_settings.vision_language(case, folder / "like"))
    if case.form == mm_settings.LIBRARY_MODULES:
        flags.init_model_with_meta_device = True  # so that it reads only the config
        return pretrain_transformers.model_provider()
    model = pretrain_vlm.model_provider()
    # It rounds the rotary embedding to bf16, whatever the dtype of the model.
    model.text_decoder.rotary_pos_emb.register_forward_pre_hook(lambda _, given: (given[0], torch.float32, *given[2:]))
    return model


def randomise(model):
    for name, weight in model.named_parameters():
        is_cut = getattr(weight, "tensor_model_parallel", False)
        weight.copy_(mm_records.weight_for(name, weight.shape, mpu.get_tensor_model_parallel_rank() if is_cut else 0))


def video_output(name, model):
    timestep = torch.tensor([3.0])
    text = drawn("text", 1, TEXT_LENGTH, TEXT_WIDTH)
    mask = torch.ones(1, TEXT_LENGTH, dtype=torch.long)
    if name == "wan2.2-i2v":
        video, image = latents(2 * CHANNELS).chunk(2, dim=1)
        return model(video, timestep, text, i2v_vae_feature=image)[0]
    if name == "vace":
        return model(latents(), timestep, text, vace_context=drawn("context", 1, 6, FRAMES, SIDE, SIDE))[0]
    if name.startswith("hunyuan1.5"):
        texts = [[text], [drawn("glyphs", 1, 3, 7)]]
        masks = [[mask], [mask[:, :3]]]
        with mock.patch.object(dits.hunyuan_video_15_dit.torch, "autocast"):  # to bf16
            return model(latents(2 * CHANNELS + 1), timestep, texts, masks, vision_states=drawn("image", 1, 2, 6))[0]
    if name.startswith("hunyuan"):
        return model(latents(), timestep, [text, drawn("pooled", 1, 1, 6)], mask, guidance=torch.tensor([2.0]))
    if name.startswith("cogvideox"):
        return model(latents(), timestep, text[:, None])[0]
    return model(latents(), timestep, text)[0]


def logits(case, model):
    inputs = text_around_image()
    if case.form == mm_settings.LIBRARY_MODULES:
        return model.model(**inputs, use_cache=False).logits
    positions = vlm_model.prepare_positionsids_mask_for_llm

    def with_released_token(input_ids, **options):
        """It finds the images by the token's number in the releases, whatever its settings say."""
        return positions(input_ids=input_ids.masked_fill(input_ids == IMAGE, 151655), **options)

    with mock.patch.object(vlm_model, "prepare_positionsids_mask_for_llm", with_released_token):
        return tensor_parallel.gather_from_tensor_model_parallel_region(model(**inputs)["logits"])


@torch.no_grad()
def run_case(case, folder):
    use_tensor_parallelism(case.tp)
    model = build(case, folder).float().eval()
    randomise(model)
    output = video_output(case.model, model) if case.model in mm_settings.PREDICTORS else logits(case, model)
    if mpu.get_data_parallel_rank() == 0:
        mm_records.write_state_dict(model.state_dict(), folder / "stock", mpu.get_tensor_model_parallel_rank())
    if torch.distributed.get_rank() == 0:
        (folder / "record.json").write_text(json.dumps(mm_records.record_of(folder.name, model, output)))
    if case.is_saved:
        get_args().save = str(folder / "ours")
        checkpointing.save_checkpoint(1, [model], None, None, 0)


if __name__ == "__main__":
    initialize_megatron(extra_args_provider=extra_args_provider_decorator(mm_extra_args_provider), args_defaults={})
    merge_mm_args(get_args())
    for label, each in mm_settings.CASES.items():
        run_case(each, Path(os.environ["CASES"], label))
