"""A tiny GPT, trained by Megatron's own pretrain(). Import it after the stand-in for the device is installed."""

import argparse
import inspect
import os
import sys

import cpu_adam
import torch
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.training import arguments, get_args, global_vars, training

FLAGS = """
    --num-layers 4 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16
    --micro-batch-size 2 --global-batch-size 8 --train-iters 6 --lr 1e-2 --lr-decay-style cosine
    --hidden-dropout 0.1 --attention-dropout 0.1 --log-interval 1 --eval-iters 0 --eval-interval 1000
    --tokenizer-type NullTokenizer --vocab-size 95 --make-vocab-size-divisible-by 8 --mock-data --num-workers 0
    --distributed-backend gloo --transformer-impl local --no-masked-softmax-fusion
    --no-gradient-accumulation-fusion --no-persist-layer-norm --no-rope-fusion
"""


class Counting(torch.utils.data.Dataset):
    """Sample i is a learnable sequence that depends on i alone."""

    def __len__(self):
        return 4096

    def __getitem__(self, index):
        args = get_args()
        return (index * 7 + torch.arange(args.seq_length + 1) * (1 + index % 3)) % args.vocab_size


def datasets(sizes, vp_stage=None):
    return Counting(), Counting(), None


def build_model(pre_process=True, post_process=True, vp_stage=None, config=None, pg_collection=None):
    args = get_args()
    if args.transformer_impl == "local":
        spec = gpt_layer_specs.get_gpt_layer_local_spec(args.num_experts, normalization=args.normalization)
    else:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(args.num_experts)
    newer = {"vp_stage": vp_stage, "pg_collection": pg_collection}
    return GPTModel(
        config or arguments.core_transformer_config_from_args(args),
        spec,
        vocab_size=args.padded_vocab_size or global_vars.get_run_config().model.vocab_size,  # the latter from 0.21
        max_sequence_length=args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        **{name: value for name, value in newer.items() if value is not None},
    )


def model_inputs(tokens):
    length = tokens.shape[1]
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    return tokens.contiguous().cuda(), torch.arange(length).cuda().expand_as(tokens), future.cuda()


def report(loss):
    """Every digit of the loss, which Megatron's own log rounds."""
    os.write(1, f"rank {torch.distributed.get_rank()} exact loss {loss!r}\n".encode())


def forward_step(batches, model):
    batch = next(batches)

    def loss_function(per_token):
        loss = per_token.float().mean()
        report(loss.item())
        return loss.clone(), {"lm loss": loss.detach()}

    return model(*model_inputs(batch[:, :-1]), labels=batch[:, 1:].contiguous().cuda()), loss_function


def main():
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--fsdp", type=int, choices=(1, 2), help="shard with flat parameters (1) or DTensors (2)")
    parser.add_argument("--ema", action="store_true", help="keep an average of the weights in the optimizer")
    own, rest = parser.parse_known_args()
    sys.argv[1:] = [*FLAGS.split(), *rest]
    if "mindspeed" not in sys.modules:  # which brings its own optimizers
        cpu_adam.use(cpu_adam.EmaAdamW if own.ema else cpu_adam.AdamW)
    if own.fsdp:
        import fsdp_wrapping

        fsdp_wrapping.use(fsdp_wrapping.flat_parameters if own.fsdp == 1 else fsdp_wrapping.dtensors)
    datasets.is_distributed = True  # every TP rank reads for itself, so nothing needs broadcasting
    training.pretrain(
        train_valid_test_dataset_provider=datasets,
        model_provider=build_model,
        model_type=ModelType.encoder_or_decoder,
        forward_step_func=forward_step,
        **_configuration(),
    )


def _configuration():
    """Up to 0.17 pretrain() parses the flags. Later the script does, and from 0.21 it adds a typed model config."""
    if "cfg_container" not in inspect.signature(training.pretrain).parameters:
        return {}
    from megatron.training import argument_utils

    args = arguments.parse_and_validate_args()
    typed = hasattr(training.PretrainConfigContainer, "finalize")
    model = [argument_utils.gpt_config_from_args(args)] if typed else []
    config = argument_utils.pretrain_cfg_container_from_args(args, *model)
    if hasattr(global_vars, "set_run_config"):
        global_vars.set_run_config(config)
        if not typed:  # 0.20 leaves this to the script too
            global_vars.initialize_runtime_services(args, training=True)
    return {"cfg_container": config}
