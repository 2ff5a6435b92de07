"""DeepSeek's models in Megatron Core's own layers, with its model and its loader as the judges."""

import argparse
import dataclasses
import functools

import pytest
import torch

from tests.formats.support import assert_same, convert

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

TOKENS = torch.arange(24).reshape(2, 12) * 7 % 101
# Under the names that the arguments and the model's config share.
SETTINGS = {"num_layers": 2, "hidden_size": 32, "ffn_hidden_size": 48, "num_attention_heads": 4}
SETTINGS |= {"normalization": "RMSNorm", "layernorm_epsilon": 1e-6, "add_bias_linear": False, "qk_layernorm": True}
SETTINGS |= {"multi_latent_attention": True, "q_lora_rank": 16, "kv_lora_rank": 8, "transformer_impl": "local"}
SETTINGS |= {"qk_head_dim": 8, "qk_pos_emb_head_dim": 8, "v_head_dim": 6}
SETTINGS |= {"moe_layer_freq": [0, 1], "moe_ffn_hidden_size": 24, "moe_shared_expert_intermediate_size": 24}
SETTINGS |= {"moe_router_topk": 2, "moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
SETTINGS |= {"moe_router_topk_scaling_factor": 2.5, "moe_router_load_balancing_type": "none"}
SETTINGS |= {"rotary_base": 100, "mscale": 1.0, "mscale_all_dim": 0.5, "original_max_position_embeddings": 16}
RUNS = {
    "yarn and MTP": {"rope_type": "yarn", "rotary_scaling_factor": 4.0, "mtp_num_layers": 1},
    "plain": {"rope_type": "rope", "rotary_scaling_factor": 1.0},
}
ARGUMENTS = {"num_experts": 4, "swiglu": True, "position_embedding_type": "rope", "max_position_embeddings": 64}
ARGUMENTS |= {"untie_embeddings_and_output_weights": True, "micro_batch_size": 1, "layerzero_vocab_size": 128}
ARGUMENTS |= {"mla_down_proj_fusion": False}


class Attention(torch.nn.Module):
    """Megatron's own kernel for heads with two sizes is Transformer Engine's."""

    def __init__(self, softmax_scale, **unused):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query, key, value, *unused, **also_unused):
        heads_first = (each.permute(1, 2, 0, 3) for each in (query, key, value))
        mixed = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, scale=self.scale)
        return mixed.permute(2, 0, 1, 3).flatten(2)


def core_model(settings):
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import MLATransformerConfig, multi_token_prediction
    from megatron.core.transformer import multi_latent_attention as latent

    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    # These expect a device, or Transformer Engine's classes.
    latent.QuantizedTensor = ()
    multi_token_prediction.is_inference_column_parallel_linear = lambda layer: False
    latent.YarnRotaryEmbedding = functools.partial(latent.YarnRotaryEmbedding, use_cpu_initialization=True)
    gated = {"gated_linear_unit": True, "activation_func": torch.nn.functional.silu}
    config = MLATransformerConfig(**settings, **gated, num_moe_experts=4, use_cpu_initialization=True)
    layers = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm")
    for layer in layers.layer_specs:
        layer.submodules.self_attention.submodules.core_attention = Attention
    mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, layers, False) if config.mtp_num_layers else None
    groups = ProcessGroupCollection.use_mpu_process_groups()
    return GPTModel(config, layers, 128, 64, position_embedding_type="rope", mtp_block_spec=mtp, pg_collection=groups)


def logits_of(model):
    model.mtp_process = False  # it only adds a loss
    model.config = dataclasses.replace(model.config, mtp_num_layers=None)
    with torch.no_grad():
        return model.eval()(TOKENS, torch.arange(12).expand_as(TOKENS), None)


def tensors_of(model):
    return {name: value for name, value in model.state_dict().items() if not name.endswith("_extra_state")}


def random_model(settings):
    model = core_model(settings)
    for tensor in tensors_of(model).values():
        tensor.normal_(0, 0.3)
    return tensors_of(model), logits_of(model)


def loaded_model(settings, folder):
    from megatron.core import dist_checkpointing

    model = core_model(settings)
    loaded = dist_checkpointing.load({"model": model.sharded_state_dict()}, str(folder), strict="raise_unexpected")
    model.load_state_dict(loaded["model"], strict=True)
    return tensors_of(model)


@pytest.mark.parametrize("run", RUNS)
def test_both_directions(megatron, run, tmp_path):
    settings = SETTINGS | RUNS[run]
    ((weights, logits),), _ = megatron.call(1, random_model, settings)
    folder = tmp_path / "run/release/mp_rank_00"
    folder.mkdir(parents=True)
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("release")
    args = argparse.Namespace(**settings, **ARGUMENTS)
    torch.save({"model": weights, "args": args, "checkpoint_version": 3.0}, folder / "model_optim_rng.pt")

    convert(tmp_path / "run", tmp_path / "hf", "--to hf")
    exported = transformers.DeepseekV3ForCausalLM.from_pretrained(tmp_path / "hf")
    torch.testing.assert_close(exported(TOKENS).logits, logits, atol=1e-4, rtol=1e-4)

    convert(tmp_path / "hf", tmp_path / "back", "--to torch-dist --megatron-core")
    (again,), _ = megatron.call(1, loaded_model, settings, tmp_path / "back/release")
    assert_same(again, weights)
