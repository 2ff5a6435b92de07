"""Whatever layout we write a family's model in, we read it back as the same model."""

import pytest
import torch

import layerzero_ckpt
from layerzero_ckpt.models.families.registry import FAMILIES, family_of
from tests.formats import hf_models
from tests.formats.folders import EXPERTS, config_in, loaded, logits, rewrite, small, tensors_in, transformers
from tests.formats.multimodal_checks import trained
from tests.formats.support import assert_same, convert, full, load
from tests.rigs.mm_settings import CASES

pytestmark = pytest.mark.slow

LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
LANGUAGE_MODELS = {
    **dict(hf_models.FAMILIES.values()),
    **hf_models.OF_MINDSPEED_LLM,
    "deepseek_v32": {**hf_models.OF_MINDSPEED_LLM["deepseek_v3"], **hf_models.INDEXER},
    "qwen3_next": {**hf_models.TINY, **EXPERTS, **LINEAR, "head_dim": 16, "shared_expert_intermediate_size": 16},
}
LAYOUTS = ("--tp 2", "--pp 2", "--ep 2", "--pp 3", "", "--tp 2 --pp 2 --ep 2", "--tp 2 --ep 2 --expert-tp 1")


def assert_round_trips(folder, tmp_path, export_options=""):
    """Gives the layouts that the model can be cut for. The others must be refused."""
    expected = tensors_in(folder)
    written = []
    for number, layout in enumerate(LAYOUTS):
        try:
            convert(folder, tmp_path / f"cut{number}", f"--to megatron {layout}")
        except AssertionError as refusal:
            assert "Mismatch" in str(refusal) or "Unsupported" in str(refusal)
            continue
        convert(tmp_path / f"cut{number}", tmp_path / f"back{number}", f"--to hf {export_options}")
        assert_same(tensors_in(tmp_path / f"back{number}"), expected)
        written.append(layout)
    return written


@pytest.mark.parametrize("kind", LANGUAGE_MODELS)
def test_a_language_model(kind, tmp_path):
    hf_models.skip_without_class(transformers, kind)
    config = transformers.AutoConfig.for_model(kind, **LANGUAGE_MODELS[kind])
    hf_models.randomised(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path / "hf")
    if kind == "deepseek_v4":  # an export has DeepSeek's names, and transformers saves others
        convert((tmp_path / "hf").rename(tmp_path / "saved"), tmp_path / "hf", "--to hf")
        assert torch.equal(logits(loaded(tmp_path / "hf")), logits(loaded(tmp_path / "saved")))
    written = assert_round_trips(tmp_path / "hf", tmp_path)
    assert "--pp 2" in written
    assert "--tp 2" in written or kind == "qwen3_next"
    assert ("--ep 2" in written) == any("experts" in name for name in tensors_in(tmp_path / "hf"))


def ling_folder(tmp_path):
    """Write a GLM-4.5 of transformers under Ling's names, with a config that leaves its defaults out."""
    sizes = {**hf_models.OF_MINDSPEED_LLM["glm4_moe"], "attention_bias": False}
    hf_models.randomised(small("glm4_moe", **sizes)).save_pretrained(tmp_path / "glm")
    tensors = tensors_in(tmp_path / "glm")
    for layer in range(2):
        start = f"model.layers.{layer}.self_attn."
        tensors[f"{start}query_key_value.weight"] = torch.cat([tensors.pop(f"{start}{x}_proj.weight") for x in "qkv"])
    renamed = {"embed_tokens": "word_embeddings", "self_attn": "attention", "o_proj": "dense"}
    renamed |= {"q_norm": "query_layernorm", "k_norm": "key_layernorm", "e_score_correction_bias": "expert_bias"}
    tensors = {".".join(renamed.get(part, part) for part in name.split(".")): value for name, value in tensors.items()}
    config = {**hf_models.TINY, "head_dim": 16, "moe_intermediate_size": 24, "num_experts": sizes["n_routed_experts"]}
    config |= {"num_shared_experts": config_in(tmp_path / "glm")["n_shared_experts"], "rotary_dim": 4}
    config |= {"model_type": "bailing_moe", "architectures": ["BailingMoeV2ForCausalLM"]}
    (tmp_path / "ling").mkdir()
    (tmp_path / "ling/config.json").write_text("{}")
    rewrite(tmp_path / "ling", tensors, **config)
    return tmp_path / "ling"


def test_ling(tmp_path):
    folder = ling_folder(tmp_path)
    written = assert_round_trips(folder, tmp_path, f"--like {folder}")
    assert {*written} == {*LAYOUTS} - {"--pp 3"}


def test_ling_has_the_defaults_of_its_own_config_class(tmp_path):
    args = layerzero_ckpt.open(ling_folder(tmp_path)).args
    assert (args.norm_epsilon, args.rotary_base, args.rotary_percent) == (1e-6, 600000, 0.25)
    assert (args.moe_router_topk, args.moe_router_num_groups, args.moe_router_group_topk) == (8, 8, 4)


@pytest.mark.parametrize("label", {case.model: label for label, case in CASES.items()}.values())
def test_a_multimodal_model(label, tmp_path):
    convert(tmp_path / "stock", tmp_path / "hf", trained(label, tmp_path))
    written = assert_round_trips(tmp_path / "hf", tmp_path)
    family = family_of(config_in(tmp_path / "hf")).name
    assert len(written) > 1 or family in ("vace", "hunyuan_video15")
    if family == "qwen3_vl_moe":
        assert {*written} >= {*LAYOUTS} - {"--pp 3"}
        for file in (tmp_path / "cut2").glob("release/*/*.pt"):  # as MindSpeed-MM's converter leaves them
            torch.save({key: value for key, value in load(file).items() if key != "layerzero_layout"}, file)
        assert_same(full(tmp_path / "cut2", tmp_path), full(tmp_path / "cut0", tmp_path))


def test_each_language_family_of_transformers_is_among_them():
    names = {family.name for family in FAMILIES if family.is_in_transformers and not family.mm_model_id}
    assert names == LANGUAGE_MODELS.keys()


@pytest.mark.parametrize(("kind", "sizes"), [("qwen3_moe", EXPERTS), ("mixtral", {"num_local_experts": 4})])
def test_a_folder_with_fused_experts(kind, sizes, tmp_path):
    model = small(kind, **sizes)
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    if "model.layers.0.mlp.experts.gate_up_proj" not in tensors_in(tmp_path / "fused"):
        pytest.skip("this transformers does not fuse experts")
    convert(tmp_path / "fused", tmp_path / "megatron", "--to megatron --ep 2")
    convert(tmp_path / "megatron", tmp_path / "out", "--to hf")
    assert torch.equal(logits(loaded(tmp_path / "out")), logits(model))
