"""MindSpeed-MM's own converters, for `mm.compute`. Each takes the folders of its source and its target."""

from pathlib import Path


def _video_config(source, target, **layout):
    from checkpoint.sora_model.convert_utils.cfg import ConvertConfig, ParallelConfig

    return ConvertConfig(
        source_path=str(source), target_path=str(target), target_parallel_config=ParallelConfig(**layout)
    )


def wan(source, target):
    from checkpoint.sora_model.wan_converter import WanConverter

    WanConverter().hf_to_mm(_video_config(source, target))


def vace(source, target):
    from checkpoint.sora_model.vace_converter import VACEConverter

    VACEConverter().hf_diffusers_to_mm(_video_config(source, target))


def cogvideox(source, target):
    """It takes only models of 42 layers."""
    from checkpoint.sora_model.cogvideo_converter import CogVideoConverter

    CogVideoConverter().hf_to_mm(_video_config(source, target, tp_size=2, pp_layers=[21, 21]))


def cut_hunyuan(source, target, width):
    """It does not read Diffusers' files, and takes only models of 20 and 40 blocks."""
    from checkpoint.sora_model.hunyuanvideo_converter import HunyuanVideoConverter

    converter = HunyuanVideoConverter()
    (attention_and_mlp,) = converter.spec_tp_split_mapping
    attention_and_mlp.hidden_size = width
    converter.resplit(_video_config(source, target, tp_size=2))


def _on_two_stages(config_class, source, target, blocks):
    layout = {"tp_size": 2, "llm_pp_layers": [[1, 1]], "vit_pp_layers": [[blocks, 0]]}
    return config_class(mm_dir=Path(target), hf_config={"hf_dir": source}, parallel_config=layout)


def qwen2_5_vl(source, target):
    from checkpoint.vlm_model.converters.qwen2_5vl import ConvertVppMMConfigQwen2_5, Qwen2_5_VLConverter

    Qwen2_5_VLConverter.hf_to_mm(_on_two_stages(ConvertVppMMConfigQwen2_5, source, target, blocks=2))


def qwen3_vl(source, target):
    from checkpoint.vlm_model.converters.qwen3vl_megatron import ConvertVppMMConfigQwen3, Qwen3VLMegatronConverter

    Qwen3VLMegatronConverter.hf_to_mm(_on_two_stages(ConvertVppMMConfigQwen3, source, target, blocks=3))


def qwen3_vl_for_fsdp2(source, target):
    from checkpoint.vlm_model.converters.qwen3vl import Qwen3VLConverter

    Qwen3VLConverter().hf_to_dcp(str(source), str(target))
