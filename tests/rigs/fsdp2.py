"""The FSDP2 trainers of MindSpeed-MM and MindSpeed-LLM. Tests take the fixtures `mm_fsdp2` and `llm_fsdp2`:

whole = trainer.trained(Recipe(ep=2))                    # six steps, saved at 2, 4 and 6; shared between tests
resumed = trainer.run(Recipe(ep=2), resume=whole.folder(2))
"""

import dataclasses
import operator
from pathlib import Path

import torch.distributed.checkpoint as dcp

from tests.rigs import fsdp2_job, sources
from tests.rigs.job_server import JobServer
from tests.rigs.ranks import run_ranks
from tests.rigs.runs import Run

GLOBAL_BATCH = 4


def stock_save(root, tensors, name="release", tag="release"):
    """Write weights as MindSpeed-MM does, with DCP and a tracker."""
    run_ranks(1, lambda: dcp.save({"model": tensors}, checkpoint_id=root / name) and None)
    (root / "latest_checkpointed_iteration.txt").write_text(tag)
    return root


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What a recipe sets that touches a checkpoint."""

    ranks: int = 2
    ep: int = 1
    shards: int | None = None  # fewer than `ranks` is HSDP
    model: str | None = None
    meta: bool = False
    grouped_gemm: bool = False
    lora: bool = False
    weights_only: bool = False
    dropout: float = 0.0
    fp32: bool = False  # for MindSpeed-LLM without EP; otherwise they compute in bf16
    training: tuple = ()  # further settings of the section `training`, as pairs

    def but(self, **changes):
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(kw_only=True)
class SavedRun(Run):
    """A run, with the folders that it saved into."""

    output: Path  # what the recipe names
    root: Path  # the folder of its checkpoints
    folder_name: str

    def folder(self, step):
        return self.root / self.folder_name.format(step)


class Trainer(JobServer):
    """A server that has imported one trainer. Each rank is a fork of it."""

    def __init__(self, workspace, folders, environment):
        environment = {
            **sources.environment(workspace),
            **environment,
            "OMP_NUM_THREADS": "1",
            "TORCHDYNAMO_DISABLE": "1",
        }
        super().__init__([f"tests.rigs.fsdp2_job:boot_{self.program}"], folders, environment=environment)
        self.source = folders[0]
        self.workspace = workspace

    def base(self, recipe):
        model = recipe.model or self.default_model
        folder = self.workspace / "inputs" / f"{model}-{recipe.dropout}"
        if not folder.exists():
            self.call(1, fsdp2_job.write_base, self.program, model, folder, recipe.dropout)
        return folder

    def run(self, recipe, output=None, *, resume=None, stock=False, **variables):
        """`variables` are our environment variables, without their prefix."""
        output = output or self.new_folder("run") / "output"
        settings = self.settings(recipe, output, resume and str(resume))
        settings["training"].update(recipe.training)
        environment = {f"LAYERZERO_{name.upper()}": str(value) for name, value in variables.items()}
        records, log = self.call(recipe.ranks, fsdp2_job.train, self.program, settings, environment, stock)
        folders = {"output": output, "root": self.root_in(output), "folder_name": self.folder_name}
        return SavedRun(records, log, self.halfway_step, merge=operator.itemgetter(0), **folders)  # each rank has all

    def train_unbroken(self, recipe, ranks=None, **options):
        """Every run here saves, and its recipe names the ranks."""
        return self.run(recipe, **options)


class MmTrainer(Trainer):
    program = "mm"
    default_model = fsdp2_job.MM_MODEL
    folder_name = "iter_{:07d}"

    def __init__(self, workspace):
        environment = {"NON_MEGATRON": "true", "USE_TF": "FALSE"}
        super().__init__(workspace, sources.folders("MINDSPEED_MM", "MINDSPEED"), environment)

    def root_in(self, output):
        return output

    def settings(self, recipe, output, resume):
        """After examples/qwen3vl/qwen3vl_30B_config_v1.yaml."""
        base = str(self.base(recipe))
        text = "model.language_model"
        layers = f"{text}.layers.{{*}}"
        units = ["model.visual.blocks.{*}", "model.visual", f"{text}.embed_tokens", layers, text, "lm_head"]
        adapted = [f"{layers}.self_attn.{name}_proj" for name in "qv"]
        without = ("no_save_optim", "no_save_rng", "no_load_optim", "no_load_rng")
        return {
            "parallel": {
                "fully_shard_parallel_size": recipe.shards or "auto",
                "fsdp_plan": {"apply_modules": units, "param_dtype": "bf16", "reduce_dtype": "fp32"},
                "expert_parallel_size": recipe.ep,
                "ep_plan": {"apply_modules": [f"{layers}.mlp.experts"]},
            },
            "data": {
                "dataset_param": {
                    "dataset_type": "made_up",
                    "preprocess_parameters": {"model_name_or_path": base},
                    "basic_parameters": {"dataset": "made_up"},
                },
                "dataloader_param": {
                    "dataloader_mode": "sampler",
                    "sampler_type": "BaseRandomBatchSampler",
                    "shuffle": True,
                    "drop_last": True,
                    "pin_memory": False,
                    "num_workers": 0,
                    "collate_param": {"collator_id": "as_it_is"},
                },
            },
            "model": {
                "model_id": fsdp2_job.MM_MODEL,
                "model_name_or_path": base,
                "attn_implementation": "eager",
                "freeze": ["model.visual"],
            },
            "features": {"loss_cfg": {"loss_type": "default", "router_aux_loss_coef": 0.0}},
            "training": {
                "micro_batch_size": 1,
                "gradient_accumulation_steps": GLOBAL_BATCH // recipe.ranks,
                "lr": 0.01,
                "lr_decay_style": "cosine",
                "train_iters": 6,
                "save_interval": 2,
                "save": str(output),
                "save_format": "dcp",
                **({"load": resume} if resume else {}),
                **dict.fromkeys(without, recipe.weights_only),
                "init_model_with_meta_device": recipe.meta,
                "lora": {"enable": recipe.lora, "rank": 4, "alpha": 8, "target_modules": adapted},
                "plugin": ["mindspeed_mm/fsdp/models/qwen3vl"],
            },
        }


class LlmTrainer(Trainer):
    program = "llm"
    default_model = "qwen3_untied"
    folder_name = "global_step_{}"

    def __init__(self, workspace):
        environment = {"TRAINING_BACKEND": "mindspeed_fsdp", "TOKENIZERS_PARALLELISM": "false"}
        super().__init__(
            workspace, sources.folders("MINDSPEED_LLM", "MINDSPEED", "MINDSPEED_LLM_PACKAGES"), environment
        )

    def root_in(self, output):
        return output / "checkpoints"

    def settings(self, recipe, output, resume):
        """After examples/fsdp2/qwen3/tune_*.yaml."""
        base = self.base(recipe)
        experts = ["model.layers.{*}.mlp.experts"]
        ends = [] if recipe.model == "qwen3" else ["model.embed_tokens", "lm_head"]  # tied weights stay in one unit
        return {
            "model": {
                "model_name_or_path": str(base),
                "cache_dir": str(base.parent / "cache"),
                "init_model_with_meta_device": recipe.meta,
                **({"model_id": "qwen3_moe"} if recipe.model == "qwen3_moe" else {}),
            },
            "data": {
                "dataset": {"file_name": str(base.parent / "chats.jsonl"), "formatting": "alpaca"},
                "template": "qwen3",
                "cutoff_len": 64,
            },
            "parallel": {
                "fsdp_size": recipe.ranks,
                "fsdp_modules": ["model.layers.{*}", *ends],
                "ep_size": recipe.ep,
                "ep_fsdp_size": recipe.ranks // recipe.ep if recipe.ep > 1 else 1,
                "ep_modules": experts,
                "ep_fsdp_modules": experts,
                "ep_dispatcher": "eager",
                "recompute": False,
                "param_dtype": "fp32" if recipe.fp32 else "bf16",
            },
            "optimization": {"moe_grouped_gemm": recipe.grouped_gemm},
            "training": {
                "stage": "sft",
                "output_dir": str(output),
                "resume_from_checkpoint": resume,
                "per_device_train_batch_size": GLOBAL_BATCH // recipe.ranks,
                "gradient_accumulation_steps": 1,
                "dataloader_num_workers": 1,
                "dataloader_drop_last": True,
                "lr": 0.01,
                "lr_scheduler_type": "cosine",
                "max_steps": 6,
                "save_steps": 2,
                "save_only_model": recipe.weights_only,
                "logging_steps": 1,
            },
        }
