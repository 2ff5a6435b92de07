"""The files and flags of a Wan2.1 text-to-video job for MindSpeed-MM that is small enough for a CPU."""

import json

import torch

CHANNELS, TEXT_WIDTH, TEXT_LENGTH, SAMPLES = 4, 16, 6, 16
PREDICTOR = {
    "model_id": "wandit",
    "model_type": "t2v",
    "dtype": "bf16",
    "num_layers": 2,
    "num_heads": 1,
    "hidden_size": 128,
    "ffn_dim": 16,
    "in_dim": CHANNELS,
    "out_dim": CHANNELS,
    "patch_size": [1, 2, 2],
    "freq_dim": 32,
    "text_dim": TEXT_WIDTH,
    "text_len": TEXT_LENGTH,
    "max_seq_len": 32,
    "eps": 1e-6,
    "qk_norm": True,
    "qk_norm_type": "rmsnorm",
    "use_fused_rmsnorm": True,
    "cross_attn_norm": True,
}

COMMON = """
    --micro-batch-size 1 --global-batch-size 2 --train-iters 4 --num-workers 0 --lr 1e-3 --min-lr 1e-3
    --lr-decay-style constant --weight-decay 1e-2 --clip-grad 1.0 --no-gradient-accumulation-fusion
    --attention-mask-type general --context-parallel-algo ulysses_cp_algo --log-interval 1 --save-interval 10000
    --eval-interval 10000 --eval-iters 10 --distributed-backend nccl --distributed-timeout-minutes 2
"""
DDP = """
    --bf16 --use-distributed-optimizer --use-fused-rmsnorm --ckpt-format torch
    --recompute-granularity full --recompute-method block --recompute-num-layers 2
"""
LAYERZERO = f"{DDP} --overlap-grad-reduce --layerzero"
FSDP2 = """
    --use-torch-fsdp2 --ckpt-format torch_dcp --use-cpu-initialization --untie-embeddings-and-output-weights
    --optimizer-selection fused_torch_adamw
"""
EMA = "--optimizer-selection fused_ema_adamw --ema-decay 0.9"
LORA = """
    --lora-r 4 --lora-alpha 4 --lora-register-forward-hook patch_embedding
    --lora-target-modules ffn.0 ffn.2 proj_q proj_k proj_v proj_out
"""

MODEL = {
    "task": "t2v",
    "load_video_features": True,
    "load_text_features": True,
    "predictor": PREDICTOR,
    "diffusion": {"model_id": "wan_flow_match_scheduler", "shift": 5, "sigma_min": 0.0, "extra_one_step": True},
}
LAYERZERO_CONFIG = {
    "zero3_size": 8,
    "transformer_layers": ["mindspeed_mm.models.predictor.dits.wan_dit.WanDiTBlock"],
    "ignored_modules": ["ae", "text_encoder"],
    "param_dtype": "bf16",
    "reduce_dtype": "fp32",
}
FSDP2_CONFIG = {
    "sharding_size": "auto",
    "sub_modules_to_wrap": ["predictor.blocks.{*}", "predictor.head"],
    "param_dtype": "bf16",
    "reduce_dtype": "fp32",
    "cast_forward_inputs": True,
}


def write_features(folder):
    """Made-up video and text features. Gives the data configuration that reads them."""
    draw = torch.Generator().manual_seed(0)
    rows = []
    for number in range(SAMPLES):
        sample = {
            "video": torch.randn(CHANNELS, 1, 4, 4, generator=draw).bfloat16(),
            "prompt_ids": torch.randn(1, TEXT_LENGTH, TEXT_WIDTH, generator=draw).bfloat16(),
            "prompt_mask": torch.ones(1, TEXT_LENGTH, dtype=torch.long),
        }
        torch.save(sample, folder / f"{number}.pt")
        rows.append({"file": f"{number}.pt", "sample_num_frames": 1, "sample_size": "1x4x4"})
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "dataset_param": {
            "dataset_type": "feature",
            "basic_parameters": {"data_path": str(folder / "data.jsonl"), "data_folder": str(folder)},
            "preprocess_parameters": {},
        },
        "dataloader_param": {
            "dataloader_mode": "sampler",
            "sampler_type": "LengthGroupedSampler",
            "shuffle": True,
            "drop_last": True,
            "group_data": True,
        },
    }


def write_bases(folder):
    """One random model, as Diffusers writes it and as MindSpeed-MM's converter does."""
    from diffusers import WanTransformer3DModel

    torch.manual_seed(7)
    WanTransformer3DModel(
        patch_size=(1, 2, 2),
        num_attention_heads=PREDICTOR["num_heads"],
        attention_head_dim=128,
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        text_dim=TEXT_WIDTH,
        freq_dim=PREDICTOR["freq_dim"],
        ffn_dim=PREDICTOR["ffn_dim"],
        num_layers=PREDICTOR["num_layers"],
        rope_max_seq_len=PREDICTOR["max_seq_len"],
    ).bfloat16().float().save_pretrained(folder / "diffusers")  # so that fp32 masters and bf16 weights agree
    run_converter("hf_to_mm", folder / "diffusers", folder / "stock")
    run_converter("mm_to_dcp", folder / "stock", folder / "dcp")


def run_converter(command, source, target):
    """MindSpeed-MM's own."""
    from checkpoint.sora_model.convert_utils.cfg import ConvertConfig, ParallelConfig
    from checkpoint.sora_model.wan_converter import WanConverter

    config = ConvertConfig(source_path=str(source), target_path=str(target), target_parallel_config=ParallelConfig())
    getattr(WanConverter(), command)(config)


def write_vae(folder):
    from diffusers import AutoencoderKLWan

    AutoencoderKLWan(
        base_dim=4,
        z_dim=CHANNELS,
        dim_mult=[1],
        num_res_blocks=1,
        temperal_downsample=[],
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        latents_mean=[0] * CHANNELS,
        latents_std=[1] * CHANNELS,
    ).save_pretrained(folder)


def with_vae(folder):
    """The changes to the model's configuration that make it encode the videos with that frozen VAE."""
    vae = {"model_id": "wan_video_vae", "from_pretrained": str(folder), "dtype": "bf16"}
    return {
        "load_video_features": False,
        "ae": {**vae, "enable_tiling": False, "norm_latents": False, "do_sample": False},
    }


def output_of(folder, adapter=None):
    """What Diffusers computes with this model, after a pipeline has loaded the adapter into it."""
    from diffusers import WanPipeline, WanTransformer3DModel

    model = WanTransformer3DModel.from_pretrained(folder)
    if adapter:
        others = dict.fromkeys(("tokenizer", "text_encoder", "vae", "scheduler"))
        pipeline = WanPipeline(transformer=model, **others)
        pipeline.load_lora_weights(adapter, weight_name="pytorch_lora_weights.safetensors")
    torch.manual_seed(0)
    return model(torch.randn(1, CHANNELS, 1, 4, 4), torch.tensor([3]), torch.randn(1, 5, TEXT_WIDTH)).sample.detach()
