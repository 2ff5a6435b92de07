"""MindSpeed-MM's FSDP2 trainer: our saves and loads in place of those of its `DistributedCheckpointer`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import wrapt

import layerzero_ckpt
from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.formats.dcp.trainers import EXTRA_STATE
from layerzero_ckpt.trainers.fsdp2 import Fsdp2Job, Resumed, TrainersWords
from layerzero_ckpt.trainers.involvement import involvement, warn
from layerzero_ckpt.trainers.settings import Settings, naming_variables

_ENGINE = "mindspeed_mm.fsdp.train.train_engine"
_SAMPLER_STATE = "_index_sampler_state"  # in the state of torchdata's loader
_CONSUMED = "yielded"  # in that: the samples that all ranks together have taken
_WORDS = TrainersWords(resume="training.load", no_optimizer="training.no_load_optim")


def patch(stock: ModuleType) -> None:
    """Patch the trainer, whose module `dcp_checkpointer` has just been imported."""
    wrapt.wrap_function_wrapper(stock.DistributedCheckpointer, "load", _load_for_inference)

    def patch_engine(module: ModuleType) -> None:
        wrapt.wrap_function_wrapper(module.TrainEngine, "__init__", functools.partial(_set_up, stock))

    wrapt.register_post_import_hook(patch_engine, _ENGINE)


def _load_for_inference(original: Callable[..., bool], _: object, arguments: Any, named: dict[str, Any]) -> bool:
    given = {**dict(zip(("path", "state"), arguments)), **named}
    if EXTRA_STATE in given["state"]:  # a resume through a subclass, whose saves are its own too
        return original(*arguments, **named)
    model = given["state"]["model"]
    options = Settings.from_environment().for_loads(also_missing=_never_saved(model))
    with naming_variables():
        layerzero_ckpt.load({"model": model}, given["path"], allow_unused=True, **options)
    return True


def _never_saved(model: Any) -> list[str]:
    """Return globs of the parts that a `ModelContainer` keeps out of its checkpoints, such as a frozen VAE."""
    if not hasattr(model, "get_checkpoint_submodel_names"):
        return []
    return [f"{name}.*" for name in model.get_sub_models() if name not in model.get_checkpoint_submodel_names()]


def _set_up(
    stock: ModuleType, original: Callable[..., None], engine: Any, arguments: tuple[Any, ...], named: dict[str, Any]
) -> None:
    """Build the engine, which also loads, with our checkpointer wherever it is given the stock one."""
    training = (arguments[0] if arguments else named["args"]).training
    uses = [key for key, value in named.items() if value is stock.DistributedCheckpointer]
    saves = bool(training.save) and uses != ["load_checkpointer"] and bool(uses)
    if training.save and training.save_format == "hf":
        warn(
            "training.save_format is hf, so MindSpeed-MM writes the saves itself, without layerzero-ckpt's guarantees."
        )
    if saves and training.optimizer == "adamw_swap" and not training.no_save_optim:
        raise Unsupported(
            "adamw_swap frees its moments between steps, so they cannot be saved.",
            remedy="Choose another training.optimizer, or set training.no_save_optim.",
        )
    if not saves and not (training.load and set(uses) - {"save_checkpointer"}):
        original(*arguments, **named)
        return
    involvement.confirm("the save and the load of MindSpeed-MM's FSDP2 trainer")
    job = Fsdp2Job(training.save or training.load, "iter_", training.save_interval, None, _WORDS)
    ours = _Checkpointer(stock, engine, job)
    original(*arguments, **{**named, **dict.fromkeys(uses, ours)})
    if saves:
        training.save_interval = job.interval
        job.check_first_save(engine.iteration)
        if engine.lora_weight_manager is not None:
            _skip_adapter_files_of_local_saves(engine.lora_weight_manager, job, training.train_iters)
    train = engine.train

    def train_and_wait() -> None:
        with job:
            train()

    engine.train = train_and_wait


def _skip_adapter_files_of_local_saves(manager: Any, job: Fsdp2Job, last_iteration: int) -> None:
    """Keep the adapter files to the recipe's own interval. They go into the root, and are never pruned."""
    save_adapters = manager.save_lora_only

    def unless_local(*, iteration: int, **named: Any) -> None:
        if not job.is_local(iteration, is_last=iteration >= last_iteration):
            save_adapters(iteration=iteration, **named)

    manager.save_lora_only = unless_local


class _Checkpointer:
    """Has the two methods of the trainer's `DistributedCheckpointer`."""

    def __init__(self, stock: ModuleType, engine: Any, job: Fsdp2Job) -> None:
        self._stock = stock
        self._engine = engine
        self._job = job

    def save(
        self,
        path: str,
        state: dict[str, Any],
        iteration: int,
        save_async: bool = False,
        enable_lora: bool = False,
        save_ckpt_dtype: torch.dtype | None = None,
        **_: object,
    ) -> None:
        """Save the model, the optimizer if `state` has it, and the trainer's `extra_state`."""
        model = state["model"]
        optimizer = state.get("optimizer")
        dcp_state = {"model": (self._stock.LoraModelState if enable_lora else self._stock.ModelState)(model)}
        if optimizer is not None:
            dcp_state["optimizer"] = self._stock.OptimizerState(model, optimizer)
        self._job.save(
            iteration,
            model,
            optimizer,
            state["extra_state"],
            dcp_state,
            batch_size=self._batch_size(),
            in_background=save_async,
            is_last=iteration >= self._engine.args.training.train_iters,
            dtype=save_ckpt_dtype,
        )

    def load(self, path: str, state: dict[str, Any], **_: object) -> bool:
        """Load into `state`, and return whether the checkpoint is a `release`, which starts a new run."""
        training = self._engine.args.training
        summary = self._job.find(path)
        model = state["model"]
        missing = _never_saved(model)
        if summary.iteration is None or summary.world_size is None:
            if training.lora.enable and training.init_model_with_meta_device:
                missing.append("*.lora_B.*")  # the trainer has drawn them at random, and not zeroed them
            self._job.load_weights(path, model, missing)
            return True
        scheduler = self._engine.lr_scheduler
        with_rng = not training.no_load_rng
        optimizer = None if training.no_load_optim else self._engine.optimizer  # FunASR's engine forgets to pass it
        resumed = self._job.resume(path, summary, model, optimizer, scheduler, with_rng=with_rng, also_missing=missing)
        self._move_sampler(resumed, summary.world_size)
        state["extra_state"] = resumed.extra_state
        training.lora.pretrained_lora_path = None  # the engine would put those adapters over the trained ones
        return False

    def _sampler(self) -> Any:
        loader = self._engine.train_dataloader
        return getattr(getattr(loader, "base_dataloader", loader), "batch_sampler", None)

    def _batch_size(self) -> int:
        """Return the samples that all ranks take for one forward pass, or 0 for a sampler of another kind."""
        return getattr(self._sampler(), "micro_batch_times_data_parallel_size", 0)

    def _move_sampler(self, resumed: Resumed, saving_ranks: int) -> None:
        """Put the sampler at the same place in the same epoch. The length of an epoch depends on the batch size."""
        sampler = self._sampler()
        now = self._batch_size()
        then = resumed.batch_size or now * saving_ranks // torch.distributed.get_world_size()
        if then == now and not resumed.has_other_ranks:
            return
        position = _sampler_state_in(resumed.extra_state.get("train_dataloader"))
        if not now or not then or position is None or sampler.data_sharding:
            warn("This sampler's order depends on the number of ranks, so this epoch repeats and skips some samples.")
            return
        total = sampler.total_samples
        epoch, offset = divmod(position[_CONSUMED], total - total % then)
        repeated = offset % now  # the sampler would hang at the end of an epoch that its batches do not divide
        position[_CONSUMED] = epoch * (total - total % now) + offset - repeated
        if repeated:
            warn(f"The last {repeated} samples are repeated, since a batch now has {now}.")


def _sampler_state_in(state: object) -> dict[str, int] | None:
    """Find the sampler's state in a loader's. With workers it is deeper inside."""
    if not isinstance(state, dict):
        return None
    own = state.get(_SAMPLER_STATE)
    if isinstance(own, dict) and _CONSUMED in own:
        return own
    return next(filter(None, map(_sampler_state_in, state.values())), None)
