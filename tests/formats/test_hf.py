"""Hugging Face folders, with transformers, diffusers and Megatron's own model as the judges."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import layerzero_ckpt
from tests.formats.hf_models import (
    FAMILIES,
    OF_MINDSPEED_LLM,
    download,
    randomised,
    skip_without_class,
    tiny_model,
)
from tests.formats.support import assert_same, case, convert, full, load, refused, sample, truth

TOKENS = torch.arange(24).reshape(2, 12) * 7 % 101


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def strictly(library_class, folder, **options):
    model, report = library_class.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model.eval()


def megatron_logits(root, tokens):
    """On each rank of a Megatron server: a GPTModel made from the output's own arguments, loaded strictly."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import TransformerConfig

    saved = load(root / f"release/mp_rank_{torch.distributed.get_rank():02d}/model_optim_rng.pt")
    args = vars(saved["args"])
    parallel_state.initialize_model_parallel(args["tensor_model_parallel_size"])
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    names = "num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels normalization "
    names += "add_bias_linear add_qkv_bias qk_layernorm layernorm_epsilon tensor_model_parallel_size"
    config = TransformerConfig(
        **{name: args[name] for name in names.split()},
        **{name: value for name, value in args.items() if name.startswith("moe_") and hasattr(TransformerConfig, name)},
        num_moe_experts=args.get("num_experts"),
        gated_linear_unit=args["swiglu"],
        activation_func=torch.nn.functional.silu if args["swiglu"] else torch.nn.functional.gelu,
        bias_activation_fusion=args.get("bias_gelu_fusion", False),
        use_cpu_initialization=True,
        perform_initialization=False,
    )
    model = GPTModel(
        config,
        get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization=args["normalization"]),
        args["padded_vocab_size"],
        args["max_position_embeddings"],
        parallel_output=False,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        share_embeddings_and_output_weights=not args["untie_embeddings_and_output_weights"],
        position_embedding_type=args["position_embedding_type"],
        rotary_base=args.get("rotary_base", 10000),
        rope_scaling=args.get("use_rope_scaling", False),
        rope_scaling_factor=args.get("rope_scaling_factor", 8),
    )
    model.load_state_dict(saved["model"], strict=True)
    length = tokens.shape[1]
    hidden = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    if window := args.get("window_size"):
        hidden |= torch.ones_like(hidden).tril(-window[0] - 1)
    with torch.no_grad():
        return model.eval()(tokens, torch.arange(length).expand_as(tokens), hidden)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_megatron_and_transformers_give_the_same_logits_in_both_directions(megatron, transformers, family, tmp_path):
    model = tiny_model(transformers, family, tmp_path / "hf", max_shard_size="20KB")
    convert(tmp_path / "hf", tmp_path / "megatron", "--to megatron --tp 2")
    (logits, _), _ = megatron.call(2, megatron_logits, tmp_path / "megatron", TOKENS)
    assert logits.shape[-1] == 256
    torch.testing.assert_close(logits[..., :101], model(TOKENS).logits, atol=1e-4, rtol=1e-4)

    for file in (tmp_path / "megatron").glob("release/*/*.pt"):  # so that only Megatron's arguments tell the settings
        torch.save({key: value for key, value in load(file).items() if key != "hf_config"}, file)
    convert(tmp_path / "megatron", tmp_path / "back", "--to hf --max-shard-size 20KB")
    back = strictly(transformers.AutoModelForCausalLM, tmp_path / "back")
    assert type(back) is type(model)
    assert_same(back.state_dict(), model.state_dict())
    assert torch.equal(back(TOKENS).logits, model(TOKENS).logits)
    index = json.loads((tmp_path / "back/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2


@pytest.mark.slow
@pytest.mark.parametrize(("letter", "kind"), [("a", "gpt2"), ("c", "gpt2"), ("d", "gpt2"), ("e", "llama")])
def test_transformers_gives_the_logits_of_a_mindspeed_run(transformers, letter, kind, tmp_path):
    convert(sample(letter), tmp_path, "--to hf")
    model, probe = strictly(transformers.AutoModelForCausalLM, tmp_path), truth(letter, "probe")
    assert (model.config.model_type, model.config.vocab_size) == (kind, case(letter)["vocab_size"])
    torch.testing.assert_close(model(probe["input_ids"]).logits, probe["logits"], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", pytest.param("distilbert/distilgpt2", marks=pytest.mark.exhaustive)]
)
def test_a_real_model_goes_to_tp3_pp2_and_back(transformers, name, tmp_path):
    folder = download(name)
    convert(folder, tmp_path / "megatron", "--to megatron --tp 3 --pp 2")
    assert len(list((tmp_path / "megatron/release").iterdir())) == 6
    assert "warning" not in convert(tmp_path / "megatron", tmp_path / "back", "--to hf").stderr
    original, back = (transformers.AutoModelForCausalLM.from_pretrained(each) for each in (folder, tmp_path / "back"))
    assert_same(back.state_dict(), original.state_dict())
    assert torch.equal(back(TOKENS).logits, original(TOKENS).logits)
    assert back.config.eos_token_id == original.config.eos_token_id


@pytest.mark.slow
def test_smollm2_in_megatron_gives_the_logits_of_transformers(megatron, transformers, tmp_path):
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    convert(folder, tmp_path, "--to megatron")
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        "The capital of France is", return_tensors="pt"
    ).input_ids
    (logits,), _ = megatron.call(1, megatron_logits, tmp_path, tokens)
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(tokens).logits
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_training_starts_straight_from_a_hugging_face_folder(megatron, transformers, tmp_path):
    model = tiny_model(transformers, "qwen2", tmp_path)
    flags = "--num-layers 2 --ffn-hidden-size 48 --group-query-attention --num-query-groups 2 --swiglu --add-qkv-bias "
    flags += "--disable-bias-linear --normalization RMSNorm --norm-epsilon 1e-6 --position-embedding-type rope "
    flags += f"--vocab-size 101 --tensor-model-parallel-size 2 --pretrained-checkpoint {tmp_path}"
    logits = megatron.logits(flags, TOKENS, 2, patches=True)
    torch.testing.assert_close(logits[..., :101], model(TOKENS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_like_gives_settings_and_tokenizer_files_and_must_fit(transformers, tmp_path):
    model = tiny_model(transformers, "qwen3", tmp_path / "like")
    (tmp_path / "like/tokenizer_config.json").write_text("{}")
    convert(tmp_path / "like", tmp_path / "ours.pt")
    torch.save(model.state_dict(), tmp_path / "theirs.pt")
    assert "--like" in refused(tmp_path / "ours.pt", tmp_path / "out", "--to hf")
    for source in ("ours.pt", "theirs.pt"):
        convert(tmp_path / source, tmp_path / "out", f"--to hf --like {tmp_path}/like --dtype bf16 --force")
        back = strictly(transformers.AutoModelForCausalLM, tmp_path / "out")
        assert_same(back.state_dict(), {name: tensor.bfloat16() for name, tensor in model.state_dict().items()})
        assert back.config.eos_token_id == 2
        assert (tmp_path / "out/tokenizer_config.json").read_text() == "{}"
    convert(tmp_path / "theirs.pt", tmp_path / "megatron", f"--to megatron --tp 2 --like {tmp_path}/like")
    convert(tmp_path / "megatron", tmp_path / "again", "--to hf")
    assert_same(strictly(transformers.AutoModelForCausalLM, tmp_path / "again").state_dict(), model.state_dict())
    torch.save(
        {n: t for n, t in load(tmp_path / "ours.pt").items() if "output_layer" not in n}, tmp_path / "headless.pt"
    )
    assert "needs output_layer" in refused(tmp_path / "headless.pt", tmp_path / "no", f"--to hf --like {tmp_path}/like")
    tiny_model(transformers, "mistral", tmp_path / "other")
    assert "hidden_size is 32, not 16" in refused(sample("e"), tmp_path / "no", f"--to hf --like {tmp_path}/other")


@pytest.mark.slow
def test_a_tensor_that_no_rule_covers_is_an_error_in_both_directions(transformers, tmp_path):
    tiny_model(transformers, "qwen2", tmp_path / "hf")
    torch.save({**full(tmp_path / "hf", tmp_path), "value_head.weight": torch.ones(2)}, tmp_path / "ours.pt")
    assert "covers value_head.weight" in refused(
        tmp_path / "ours.pt", tmp_path / "out", f"--to hf --like {tmp_path}/hf"
    )
    file = tmp_path / "hf/model.safetensors"
    save_file({**{name: t.clone() for name, t in load_file(file).items()}, "score.weight": torch.ones(2)}, file)
    assert "covers score.weight" in refused(tmp_path / "hf", tmp_path / "out", "--to megatron")


@pytest.mark.parametrize("kind", OF_MINDSPEED_LLM)
def test_the_arguments_alone_carry_a_model_there_and_back(transformers, kind, tmp_path):
    skip_without_class(transformers, kind)
    config = transformers.AutoConfig.for_model(kind, **OF_MINDSPEED_LLM[kind], bos_token_id=1, eos_token_id=2)
    model = randomised(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    model.save_pretrained(tmp_path / "hf")
    convert(tmp_path / "hf", tmp_path / "megatron", "--to megatron --tp 2")
    for file in (tmp_path / "megatron").glob("release/*/*.pt"):
        torch.save({key: value for key, value in load(file).items() if key != "hf_config"}, file)
    convert(tmp_path / "megatron", tmp_path / "back", "--to hf")
    back = strictly(transformers.AutoModelForCausalLM, tmp_path / "back", attn_implementation="eager")
    torch.testing.assert_close(back(TOKENS).logits, model(TOKENS).logits, rtol=1e-6, atol=1e-6)

    convert(tmp_path / "megatron", tmp_path / "like", f"--to hf --like {tmp_path / 'hf'} --dtype bf16")
    assert type(strictly(transformers.AutoModelForCausalLM, tmp_path / "like")) is type(model)
    in_bf16 = type(model).from_pretrained(tmp_path / "hf", dtype=torch.bfloat16).state_dict()
    if kind == "deepseek_v4":  # its files have other names than its modules
        found = type(model).from_pretrained(tmp_path / "like", dtype=torch.bfloat16).state_dict()
        assert_same(found, in_bf16)
        return
    for name, tensor in load_file(tmp_path / "like/model.safetensors").items():
        is_kept = name.endswith("correction_bias") or (name in in_bf16 and in_bf16[name].dtype == torch.float32)
        assert (tensor.dtype == torch.float32) == is_kept


@pytest.mark.parametrize(
    ("letter", "message"), [("j", "swiglu=True"), ("k", "MixtralForCausalLM cannot express"), ("i", "--prefix")]
)
def test_a_model_of_no_family_is_refused(letter, message, tmp_path):
    assert message in refused(sample(letter), tmp_path / "out", "--to hf")


def test_padding_does_not_leak_into_the_exported_vocabulary(tmp_path):
    convert(sample("e"), tmp_path / "padded", "--to megatron --tp 2 --pp 1 --vocab-size 50")
    assert load(tmp_path / "padded/iter_0000003/mp_rank_00/model_optim_rng.pt")["args"].padded_vocab_size == 64
    convert(tmp_path / "padded", tmp_path / "hf", "--to hf")
    assert json.loads((tmp_path / "hf/config.json").read_text())["vocab_size"] == 50
    assert torch.equal(
        load_file(tmp_path / "hf/model.safetensors")["lm_head.weight"], truth("e")["output_layer.weight"][:50]
    )


def test_an_unknown_family_opens_under_its_own_names(tmp_path):
    folder, tensors = tmp_path / "hf", {"encoder.weight": torch.randn(3, 2)}
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "bert"}')
    torch.save(tensors, folder / "pytorch_model.bin")
    with layerzero_ckpt.open(folder) as checkpoint:
        assert checkpoint.names() == checkpoint.under_own_names.names() == ["encoder.weight"]
    assert "'bert'" in refused(folder, tmp_path / "out", "--to megatron")
    convert(folder / "pytorch_model.bin", tmp_path / "out", f"--to hf --like {folder}")
    assert_same(load_file(tmp_path / "out/model.safetensors"), tensors)


def test_a_missing_shard_and_a_path_out_of_the_folder_are_named(tmp_path):
    folder = tmp_path / "hf"
    convert(sample("e"), folder, "--to hf --max-shard-size 10KB")
    (shard,) = folder.glob("model-00002-*")
    shard.unlink()
    assert f"{shard}: the file is missing" in refused(folder, tmp_path / "out.pt")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    assert "leads outside" in refused(folder, tmp_path / "out.pt")


@pytest.mark.slow
@pytest.mark.parametrize("image", [{}, {"image_dim": 12, "added_kv_proj_dim": 256, "pos_embed_seq_len": 6}])
def test_diffusers_loads_the_wan_export_strictly(image, tmp_path, monkeypatch):
    wan = pytest.importorskip("diffusers").WanTransformer3DModel
    monkeypatch.setattr(wan, "_keep_in_fp32_modules", None)  # from_pretrained would need accelerate for it
    sizes = {
        "num_attention_heads": 2,
        "in_channels": 4,
        "out_channels": 3,
        "text_dim": 10,
        "freq_dim": 8,
        "ffn_dim": 24,
    }
    model = randomised(wan(**sizes, num_layers=2, **image))
    model.save_pretrained(tmp_path / "hf")
    convert(tmp_path / "hf", tmp_path / "mm", "--to megatron --pp 2")
    last = load(tmp_path / "mm/release/mp_rank_00_001/model_optim_rng.pt")
    assert "args" not in last
    assert torch.equal(last["model"]["blocks.0.cross_attn.proj_out.bias"], model.blocks[1].attn2.to_out[0].bias)
    assert torch.equal(last["model"]["head.modulation"], model.scale_shift_table)

    torch.save({f"predictor.{n}": t for n, t in full(tmp_path / "mm", tmp_path).items()}, tmp_path / "trained.pt")
    (tmp_path / "like").mkdir()
    heads = {"_class_name": wan.__name__, "num_attention_heads": 2, "num_layers": 2}  # the tensors tell the rest
    (tmp_path / "like/config.json").write_text(json.dumps(heads))
    flags = f"--to hf --prefix predictor --max-shard-size 2MB --like {tmp_path / 'like'}"
    convert(tmp_path / "trained.pt", tmp_path / "out", flags)
    back = strictly(wan, tmp_path / "out")
    assert_same(back.state_dict(), model.state_dict())
    assert all(back.config[key] == value for key, value in {**sizes, **image}.items())


@pytest.mark.slow
def test_another_head_on_a_known_family_converts_under_its_own_names(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    config = transformers.Qwen2Config(**sizes, num_attention_heads=4, num_key_value_heads=2)
    like, trained = (transformers.Qwen2ForSequenceClassification(config) for _ in range(2))
    like.save_pretrained(tmp_path / "like")
    torch.save(trained.state_dict(), tmp_path / "trained.pt")
    convert(tmp_path / "trained.pt", tmp_path / "out", f"--to hf --like {tmp_path / 'like'}")
    assert_same(type(like).from_pretrained(tmp_path / "out").state_dict(), trained.state_dict())
