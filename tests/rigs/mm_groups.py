"""A tiny version of each group of MindSpeed-MM's recipes. docs/recipes.md lists the groups."""

import json
from typing import NamedTuple

import torch

from tests.rigs import tiny_vlms, tiny_wan
from tests.rigs.tiny_wan import CHANNELS, DDP, FSDP2, PREDICTOR, TEXT_LENGTH, TEXT_WIDTH


class Job(NamedTuple):
    """The arguments of the rig's `run`."""

    flags: str
    options: dict
    start: str = ""  # the flags for a first run only


def video_dpo(mm):
    folder = mm.new_folder("pairs")
    data = tiny_wan.write_features(folder)
    rows = [json.loads(line) for line in (folder / "data.jsonl").read_text().splitlines()]
    pairs = [
        {**row, "file_rejected": other["file"], "score": 0.9, "score_rejected": 0.1}
        for row, other in zip(rows, reversed(rows))
    ]
    (folder / "data.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    (folder / "scores.json").write_text(json.dumps({"bin_width": 1, "max_num": 1, "total_num": 1}))
    dpo = {"histogram_path": str(folder / "scores.json"), "weight_alpha": 0, "weight_beta": None, "loss_beta": 0.01}
    return Job(DDP, {"script": "posttrain_sora_dpo.py", "model": {"dpo": dpo}, "data": data}, _from(mm.bases / "stock"))


def vace(mm):
    """Only the branch that takes the context is trained. The script reads it, and the frozen Wan, from a file."""
    folder = mm.new_folder("vace")
    context_channels = 2 * CHANNELS + 2
    data = _features_with(folder, lambda draw: {"vace_context": torch.randn(context_channels, 1, 4, 4, generator=draw)})
    wan = torch.load(mm.bases / "stock/release/mp_rank_00/model_optim_rng.pt")["model"]
    torch.save(_vace_weights(wan, context_channels), folder / "vace.pt")
    branch = {**PREDICTOR, "in_dim": context_channels, "vace_layers": [0, 1]}
    predictor = {**PREDICTOR, "model_id": "vace", "from_pretrained": str(folder / "vace.pt"), "vace_dit": branch}
    model = {"task": "vace", "predictor": predictor, "patch": {"get_dist_model_load_from_pt": True}}
    config = {"sub_modules_to_wrap": ["predictor.wan_dit.blocks.{*}", "predictor.vace_dit.vace_blocks.{*}"]}
    return Job(f"{FSDP2} --downcast-to-bf16", {"model": model, "config": config, "data": data})


def hunyuan_video(mm):
    def listed_prompts(draw):  # from its two text encoders
        text = torch.randn(1, TEXT_LENGTH, TEXT_WIDTH, generator=draw).bfloat16()
        return {"prompt_ids": [text, -text], "prompt_mask": [torch.ones(1, TEXT_LENGTH, dtype=torch.long)] * 2}

    predictor = {
        "model_id": "hunyuanvideo15dit",
        "dtype": "bf16",
        "patch_size": [1, 1, 1],
        "in_channels": CHANNELS,
        "out_channels": CHANNELS,
        "concat_condition": True,
        "hidden_size": 32,
        "num_heads": 2,
        "head_dim": 16,
        "rope_dim_list": [4, 6, 6],
        "mm_double_blocks_depth": 2,
        "mm_single_blocks_depth": 0,
        "text_states_dim": TEXT_WIDTH,
        "text_states_dim_2": None,
        "text_pool_type": None,
        "attn_mode": "flash2",
        "attn_param": {},
        "vision_projection": "none",
        "glyph_byT5_v2": True,
        "byt5_in_in_dim": TEXT_WIDTH,
        "use_cond_type_embedding": True,
    }
    diffusion = {"model_id": "hunyuanvideo_15_diffusion", "snr": "lognorm", "sp_size": 1, "dp_replicate": 1}
    model = {"predictor": predictor, "diffusion": diffusion, "patch": {"bridge_patch": True}}
    data = _features_with(mm.new_folder("hunyuan"), listed_prompts)
    return Job(
        FSDP2, {"model": model, "config": {"sub_modules_to_wrap": ["predictor.double_blocks.{*}"]}, "data": data}
    )


def qwen2_5vl(mm, stages=1, layout=""):
    flags = f"{tiny_vlms.FLAGS} --bf16 --use-distributed-optimizer --ckpt-format torch --variable-seq-lengths {layout}"
    return _vlm(f"{flags} --pipeline-model-parallel-size {stages}", "pretrain_vlm.py", tiny_vlms.qwen2_5vl(stages))


def qwen2_5vl_fsdp2(mm):
    wrapped = ["text_decoder.output_layer", "text_decoder.embedding", "text_decoder.decoder.layers.{*}"]
    flags = f"{tiny_vlms.FLAGS} {FSDP2} --bf16 --ckpt-format torch_dist --variable-seq-lengths"
    config = {"sub_modules_to_wrap": wrapped, "ignored_modules": ["image_encoder"]}
    return _vlm(flags, "pretrain_vlm.py", tiny_vlms.qwen2_5vl(), config)


def qwen3_5(mm, tp=1, ep=1):
    flags = f"""
        {tiny_vlms.FLAGS} --bf16 --use-distributed-optimizer --ckpt-format torch --untie-embeddings-and-output-weights
        --optimizer-selection fused_torch_adamw --moe-grouped-gemm --moe-token-dispatcher-type alltoall
        --tensor-model-parallel-size {tp} --expert-model-parallel-size {ep} {"--sequence-parallel" if tp > 1 else ""}
    """
    return _vlm(flags, "mindspeed_mm/mcore/models/qwen3_5/pretrain_qwen3_5.py", tiny_vlms.qwen3_5(tp, ep))


def bagel(mm):
    layer = "mindspeed_mm.models.omni.mllms.bagel_qwen2_mot.Qwen2MoTDecoderLayer"
    config = {"sub_modules_to_wrap": [layer], "sharding_size": None}
    return _vlm(f"{tiny_vlms.FLAGS} {FSDP2}", "pretrain_omni.py", tiny_vlms.bagel(), config)


def from_transformers(mm, model_id, *, lora=False):
    """As in the recipes, the model is built on the meta device, and starts from what `mm-convert` has made."""
    folder = mm.new_folder(model_id)
    mm.compute(tiny_vlms.write_bases, model_id, folder, lora)
    flags = f"{tiny_vlms.FLAGS} {FSDP2} --init-model-with-meta-device"
    if lora:
        flags += (
            " --lora-r 2 --lora-alpha 4 --lora-target-modules q_proj v_proj --lora-register-forward-hook embed_tokens"
        )
    wrapped = ["language_model.layers.{*}", "lm_head"] if model_id == "mistral3" else None
    config = {"sub_modules_to_wrap": wrapped, "align_fsdp_param_groups": model_id.startswith("qwen3_vl")}
    model = tiny_vlms.from_transformers(model_id, folder / "hf")
    if lora:  # that patch builds the model without its adapters
        model["patch"]["bridge_patch"] = False
    if lora and model_id.startswith("qwen3_vl"):
        # As in the recipe. The layers are always recomputed, and only with this does a gradient reach their adapters.
        model["text_decoder"]["recompute_granularity"] = "full"
    job = _vlm(flags, "pretrain_transformers.py", model, config)
    return job._replace(start=_from(folder / "dcp"))


def _from(base):
    return f"--load {base} --no-load-optim --no-load-rng"


def _vace_weights(wan, context_channels):
    """The branch has copies of Wan's blocks, between layers of its own."""
    draw = torch.Generator().manual_seed(2)
    width = PREDICTOR["hidden_size"]
    weights = {f"wan_dit.{name}": tensor for name, tensor in wan.items()}
    for name, tensor in wan.items():
        if name.startswith("blocks."):
            _, number, rest = name.split(".", 2)
            weights[f"vace_dit.vace_blocks.{number}.wan_dit_block.{rest}"] = tensor.clone()
    shapes = {f"vace_blocks.{layer}": (width, width) for layer in ("0.before_proj", "0.after_proj", "1.after_proj")}
    shapes["vace_patch_embedding"] = (width, context_channels, *PREDICTOR["patch_size"])
    for module, shape in shapes.items():
        weights[f"vace_dit.{module}.weight"] = 0.05 * torch.randn(shape, generator=draw)
        weights[f"vace_dit.{module}.bias"] = torch.zeros(width)
    return weights


def _vlm(flags, script, model, config=None):
    options = {"script": script, "model": model, "config": config, "data": tiny_vlms.DATA}
    return Job(flags, {**options, "hook": tiny_vlms.use_made_up_samples})


def _features_with(folder, further_features):
    data = tiny_wan.write_features(folder)
    draw = torch.Generator().manual_seed(1)
    for file in sorted(folder.glob("*.pt")):
        torch.save({**torch.load(file), **further_features(draw)}, file)
    return data
