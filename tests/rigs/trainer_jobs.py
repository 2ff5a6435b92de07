"""Small training jobs of the real verl, DeepSpeed and Trainer, for `trainers.call`. Each returns its live state."""

import functools
import os

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard

import layerzero_ckpt
from tests.rigs.trainers import tiny_qwen, verl_manager

TOKENS = torch.arange(3, 27).reshape(2, 12)
MOMENTS = ("exp_avg", "exp_avg_sq")
FROZEN = "model.layers.0.mlp.up_proj.weight"


def with_lora(model):
    import peft

    config = peft.LoraConfig(r=3, lora_alpha=12, target_modules=["q_proj", "k_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=TOKENS).logits.float()


def whole_state(model, optimizer):
    """Gather part -> name -> tensor with torch's own functions."""
    weights, of_optimizer = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    state = {"model": {name: tensor.clone() for name, tensor in weights.items()}}
    for key in MOMENTS:
        state[key] = {name: values[key].clone() for name, values in of_optimizer["state"].items() if values}
    return state


def _tokens(step):
    return TOKENS + 5 * dist.get_rank() + step


def wrapped_as_by_verl(model, kind, *, lora):
    from verl.utils.fsdp_utils import apply_fsdp2, get_fsdp_wrap_policy

    world = dist.get_world_size()
    is_hybrid = kind.endswith("hybrid")
    shape, names = ((2, world // 2), ("ddp", "fsdp")) if is_hybrid else ((world,), ("fsdp",))
    mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=names)
    if kind.startswith("fsdp2"):
        apply_fsdp2(model, {"mesh": mesh}, {})
        return model
    return FullyShardedDataParallel(
        model,
        auto_wrap_policy=get_fsdp_wrap_policy(model, None, is_lora=lora),
        device_id=torch.device("cpu"),
        device_mesh=mesh,
        sharding_strategy=ShardingStrategy.HYBRID_SHARD if is_hybrid else ShardingStrategy.FULL_SHARD,
        use_orig_params=kind == "fsdp1-orig",
    )


def verl(root, kind, tied=False, lora=False, lora_only=False):
    """Train two steps, and save each as verl's trainer does."""
    model = tiny_qwen(tie_word_embeddings=tied)
    if dist.get_rank() == 0:
        model.save_pretrained(root.parent / "base")
    model = wrapped_as_by_verl(with_lora(model) if lora else model, kind, lora=lora)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    manager = verl_manager(model, optimizer, scheduler, **({"save_lora_only": True} if lora_only else {}))
    for step in (1, 2):
        model(_tokens(step), labels=_tokens(step)).loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        manager.save_checkpoint(str(root / f"global_step_{step}" / "actor"), global_step=step)
    if dist.get_rank() == 0:
        (root / "latest_checkpointed_iteration.txt").write_text("2")
    return whole_state(model, optimizer), logits(model)


def verl_with_oddities(folder):
    """Save a buffer in which the ranks differ, and an optimizer that has the parameters in another order."""
    model = tiny_qwen()
    model.register_buffer("seen", torch.tensor([float(dist.get_rank())]))
    model = wrapped_as_by_verl(model, "fsdp2", lora=False)
    optimizer = torch.optim.AdamW(reversed(list(model.parameters())))
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    verl_manager(model, optimizer).save_checkpoint(str(folder))


def verl_merger(source, destination):
    from verl.model_merger.base_model_merger import ModelMergerConfig
    from verl.model_merger.fsdp_model_merger import FSDPModelMerger

    folders = {"local_dir": str(source), "target_dir": str(destination)}
    config = ModelMergerConfig("merge", "fsdp", hf_model_config_path=str(source / "huggingface"), **folders)
    FSDPModelMerger(config).merge_and_save()


def load_by_name(source, tied=False, lora=False):
    """Load a checkpoint into a new job under FSDP2."""
    model = tiny_qwen(tie_word_embeddings=tied)
    model = with_lora(model) if lora else model
    for parameter in model.parameters():
        parameter.data.fill_(7)
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.0)
    layerzero_ckpt.load({"model": model, "optimizer": optimizer}, source)
    steps = {int(values["step"]) for values in optimizer.state.values()}
    return whole_state(model, optimizer), steps, optimizer.param_groups[0]["lr"]


def deepspeed(root, zero, frozen=False, **settings):
    """Train two steps with tied embeddings and two groups of parameters, and save each."""
    import deepspeed

    model = tiny_qwen(tie_word_embeddings=True)
    model.get_parameter(FROZEN).requires_grad_(not frozen)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = {"params": [parameter for parameter in trained if parameter.ndim == 2]}
    vectors = {"params": [parameter for parameter in trained if parameter.ndim == 1], "weight_decay": 0.0}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero, **settings}
    optimizer = torch.optim.AdamW([matrices, vectors], lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for step in (1, 2):
        engine.backward(engine(_tokens(step), labels=_tokens(step)).loss)
        engine.step()
        engine.save_checkpoint(root)
    return _deepspeed_state(engine)


def _deepspeed_state(engine):
    """Gather part -> name -> tensor with DeepSpeed's own functions."""
    from deepspeed.runtime.zero import GatheredParameters
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    model = engine.module
    if hasattr(engine.optimizer, "_lazy_init_hp_params_optimizer_state"):  # it has linked only the first group's
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    state = {"model": {}, **{key: {} for key in MOMENTS}}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.requires_grad:
            state["model"][name] = safe_get_full_fp32_param(parameter).clone()
        else:
            with GatheredParameters([parameter]):
                state["model"][name] = parameter.detach().clone()
    for name, parameter in model.named_parameters():
        for key in MOMENTS if parameter.requires_grad else ():
            state[key][name] = safe_get_full_optimizer_state(parameter, key).clone()
    return state


def zero_to_fp32(root):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    return get_fp32_state_dict_from_zero_checkpoint(str(root))


def _allow_fsdp_on_the_cpu():
    """Accelerate takes up FSDP only on an accelerator."""
    from accelerate.state import AcceleratorState, DistributedType

    initialise = AcceleratorState.__init__

    @functools.wraps(initialise)
    def with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        initialise(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        self.fsdp_plugin = fsdp_plugin or vars(self).get("fsdp_plugin")
        if self.fsdp_plugin is not None:
            self.distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = with_fsdp


def trainer(output, lora=False, **arguments):
    """Train four steps with Trainer, and save after every second one."""
    import transformers

    os.environ.update(LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"], MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    if "fsdp" in arguments:
        _allow_fsdp_on_the_cpu()
    settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    settings.update(optim="adamw_torch", disable_tqdm=True, report_to=[], use_cpu="deepspeed" not in arguments)
    training_arguments = transformers.TrainingArguments(str(output), **settings, **arguments)
    model = tiny_qwen()
    if dist.get_rank() == 0 and lora:
        tiny_qwen().save_pretrained(output.parent / "base")
    samples = [{"input_ids": TOKENS[0] + number, "labels": TOKENS[0] + number} for number in range(32)]
    job = transformers.Trainer(with_lora(model) if lora else model, training_arguments, train_dataset=samples)
    job.train()
    if "deepspeed" in arguments:
        return _deepspeed_state(job.model_wrapped), logits(job.model)
    return whole_state(job.model, job.optimizer.optimizer), logits(job.model)
