"""The examples that end each --help."""


def _block(title: str, *lines: str) -> str:
    """Return a titled paragraph, with the mark that keeps Click from wrapping its lines."""
    return "\n  ".join([f"\b\n{title}:", *lines])


def _examples(*commands: str) -> str:
    return _block("Examples" if len(commands) > 1 else "Example", *commands)


_FORMATS = _block(
    "The formats of --to",
    "full        one .safetensors or .pt file of weights",
    "hf          a Hugging Face folder, for from_pretrained",
    "peft        the LoRA adapters alone, for peft or Diffusers",
    "megatron    Megatron's torch format, on any layout; weights only",
    "torch-dist  Megatron's torch_dist format, with the optimizer",
    "dcp         torch.distributed.checkpoint, as FSDP2 trainers load it",
    "layerzero   our own format, to upgrade or shrink a checkpoint",
)

OF_PROGRAM = _block(
    "To train with these checkpoints, put -m patches before your script's name",
    "torchrun --nproc-per-node 8 -m patches pretrain_gpt.py $ARGS --save ckpt",
)

OF_COMMAND = {
    "convert": f"{_FORMATS}\n\n"
    + _examples(
        "layerzero-ckpt convert ckpt model.safetensors --dtype bf16",
        "layerzero-ckpt convert ckpt model_hf --to hf --dtype bf16",
        "layerzero-ckpt convert model_hf model_megatron --to megatron --tp 2",
    ),
    "copy": _examples("layerzero-ckpt copy ckpt backup"),
    "list": _examples("layerzero-ckpt list ckpt"),
    "inspect": _examples("layerzero-ckpt inspect ckpt '*.mlp.*' --stats"),
    "verify": _examples("layerzero-ckpt verify ckpt --all"),
    "diff": _examples("layerzero-ckpt diff ckpt other_ckpt --tolerance 1e-6"),
    "prune": _examples("layerzero-ckpt prune ckpt --keep-last 3 --keep-every 1000 --dry-run"),
    "doctor": _examples(
        "layerzero-ckpt doctor new_ckpt --size 16",
        "torchrun --nproc-per-node 8 -m layerzero_ckpt doctor new_ckpt",
    ),
    "recipes": _examples("layerzero-ckpt recipes pretrain_qwen3.sh"),
}
