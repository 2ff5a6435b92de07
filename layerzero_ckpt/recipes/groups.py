"""The features of a recipe that touch a checkpoint. Recipes with one model and one wrapper are a group."""

from __future__ import annotations

from layerzero_ckpt.models.megatron.arguments import PARALLEL_SIZES, Arguments, is_multimodal
from layerzero_ckpt.recipes.launches import Launch

# By the argument that switches each on.
_GROUP_FEATURES = {
    "num_experts": "experts",
    "moe_grouped_gemm": "grouped GEMM",
    "multi_latent_attention": "MLA",
    "mtp_num_layers": "MTP",
    "enable_dsa_indexer": "sparse attention",
    "layerzero": "LayerZero",
    "use_torch_fsdp2": "FSDP2",
}
_FURTHER_FEATURES = {
    "num_layers_per_virtual_pipeline_stage": "virtual stages",
    "num_layer_list": "uneven stages",
    "noop_layers": "no-op layers",
    "schedules_method": "dualpipev",
    "moe_tp_extend_ep": "TP extends EP",
    "n_shared_experts": "shared experts",
    "moe_shared_expert_intermediate_size": "shared experts",
    "moe_router_enable_expert_bias": "router bias",
    "mla_mm_split": "split MLA",
    "reuse_fp32_param": "packed masters",
    "swap_optimizer": "swapped optimizer",
    "virtual_optimizer": "virtual optimizer",
    "optimizer_cpu_offload": "offloaded optimizer",
    "o2_optimizer": "bf16 moments",
    "lora_target_modules": "LoRA",
    "is_pairwise_dataset": "DPO",
    "downcast_to_bf16": "downcast",
    "init_model_with_meta_device": "meta device",
}
_ORDINARY_SPECS = ("local", "qwen3")


def group_of(launch: Launch, args: Arguments, model_id: str | None) -> str:
    """Return the name of a recipe's group. `model_id` is MindSpeed-MM's name for the model."""
    model = (model_id or launch.program) if is_multimodal(args) else _layer_spec(args)
    trainer = ["DPO"] if launch.program == "posttrain_sora_dpo.py" else []  # it holds two copies of the model
    return " + ".join([model, *trainer, *_switched_on(args, _GROUP_FEATURES)])


def further_features(args: Arguments) -> list[str]:
    """Return the features in which the recipes of a group differ: the layout, the optimizer's mode, adapters."""
    sizes = {kind: args.get(name) for kind, name in PARALLEL_SIZES.items()}
    layout = [kind.upper() for kind, size in sizes.items() if isinstance(size, int) and size > 1]
    return layout + _switched_on(args, _FURTHER_FEATURES)


def _switched_on(args: Arguments, features: dict[str, str]) -> list[str]:
    return list(dict.fromkeys(feature for name, feature in features.items() if args.get(name)))


def _layer_spec(args: Arguments) -> str:
    spec = args.get("spec", "local")
    module = str(spec[0] if isinstance(spec, list) else spec)
    name = module.rpartition(".")[2].removesuffix("_spec")
    return "gpt" if name in _ORDINARY_SPECS else name
