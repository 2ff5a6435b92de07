"""Jobs of the real Trainer and of verl's real checkpoint manager, with our saves and without, for `trainers.call`."""

import contextlib
import importlib
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

from tests.rigs import trainer_jobs
from tests.rigs.trainer_jobs import TOKENS, whole_state, with_lora
from tests.rigs.trainers import tiny_qwen, verl_manager

FSDP2 = {"fsdp": "full_shard auto_wrap", "fsdp_config": {"fsdp_version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}


class Outcome(NamedTuple):
    losses: dict  # by step
    states: dict  # by the number of steps taken, and "end": weights and moments by name
    rates: dict


def train(output, arguments=(), *, resume=None, stock=False, base=None, variables=(), kill_in_step=None, best=None):
    """Train six steps with dropout on a global batch of 6. With `base` it is LoRA, and `best` evaluates best."""
    import transformers

    os.environ.update(variables, LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"], MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    if not stock:
        importlib.import_module("patches")
    settings = {"max_steps": 6, "save_steps": 2, "logging_steps": 1, "learning_rate": 0.01, "optim": "adamw_torch"}
    settings.update(per_device_train_batch_size=6 // dist.get_world_size(), disable_tqdm=True, report_to=[])
    settings.update(arguments, use_cpu="deepspeed" not in arguments)
    if "fsdp" in settings:
        trainer_jobs._allow_fsdp_on_the_cpu()
    if best:
        settings.update(eval_strategy="steps", eval_steps=2, load_best_model_at_end=True, metric_for_best_model="miss")
        settings.update(greater_is_better=False)
    overwrite = settings.pop("overwrite_output_dir", False)
    training_arguments = transformers.TrainingArguments(str(output), **settings)
    training_arguments.overwrite_output_dir = overwrite  # as transformers 4 and LLaMA-Factory have it
    model = tiny_qwen(attention_dropout=0.1)
    if base:
        model = with_lora(transformers.AutoModelForCausalLM.from_pretrained(base))
    outcome = Outcome({}, {}, {})

    class Watcher(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step in (2, 4) and "deepspeed" not in settings:
                outcome.states[state.global_step] = whole_state(job.model, job.optimizer.optimizer)

        def on_step_end(self, args, state, control, **_):
            if state.global_step == kill_in_step:
                _die_before_the_manifest()

        def on_log(self, args, state, control, logs, **_):
            if "loss" in logs:
                outcome.losses[state.global_step] = logs["loss"]
                outcome.rates[state.global_step] = logs["learning_rate"]

    samples = [{"input_ids": TOKENS[0] + number, "labels": TOKENS[0] + number} for number in range(24)]
    job = transformers.Trainer(
        model,
        training_arguments,
        train_dataset=samples,
        eval_dataset=samples[:2],
        compute_metrics=lambda _: {"miss": abs(job.state.global_step - best)},
        callbacks=[Watcher()],
    )
    job.train(resume_from_checkpoint=resume if resume in (None, True) else str(resume))
    job.save_model()
    if "deepspeed" not in settings:
        outcome.states["end"] = whole_state(job.model, job.optimizer.optimizer)
    return outcome


def _die_before_the_manifest():
    from layerzero_ckpt.formats.native.commit import InPlaceCommit

    InPlaceCommit.seal = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def train_on_own_disks(folder):
    disk = folder / f"node{dist.get_rank()}"
    disk.mkdir()
    os.chdir(disk)
    train(Path("run"), best=2)


class VerlJob:
    """An actor and a critic in one process, saved by verl's driver through its engine. Rank 0 is the driver too."""

    def __init__(self, root, kind, *, stock=False, lora=False, driver="PPOTrainer", last_step=9, **config):
        if not stock:
            importlib.import_module("layerzero_ckpt.trainers.verl")
        self.root = root
        self.config = config
        self.driver = driver
        self.last_step = last_step
        self.managers = {}
        for role, layers in (("actor", 2), ("critic", 1)):
            model = tiny_qwen(attention_dropout=0.1, num_hidden_layers=layers)
            model = trainer_jobs.wrapped_as_by_verl(with_lora(model) if lora else model, kind, lora=lora)
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
            self.managers[role] = verl_manager(model, optimizer, scheduler, **config)
        torch.manual_seed(dist.get_rank())

    def step(self, number):
        for manager in self.managers.values():
            tokens = TOKENS + 5 * dist.get_rank() + number
            manager.model(tokens, labels=tokens).loss.backward()
            manager.optimizer.step()
            manager.lr_scheduler.step()
            manager.optimizer.zero_grad()

    def save(self, step, keep=None, mode="sync"):
        if dist.get_rank() == 0 and self.driver:
            limits = {"max_actor_ckpt_to_keep": keep, "max_critic_ckpt_to_keep": keep}
            self.call_driver("_save_checkpoint", limits, global_steps=step, trainer_mode=mode)
        else:
            for role, manager in self.managers.items():
                self._engine(manager).save_checkpoint(str(self.root / f"global_step_{step}" / role), None, step, keep)
        dist.barrier()

    def call_driver(self, method, settings, **attributes):
        """Call a method of the real driver, whose own start would need Ray. `settings` are those under `trainer`."""
        from omegaconf import OmegaConf
        from verl.trainer.ppo.ray_trainer import RayPPOTrainer
        from verl.trainer.ppo.v1.trainer_base import PPOTrainer

        trainer = {"default_local_dir": str(self.root), "default_hdfs_dir": None, "save_freq": 1, **settings}
        actor = {"strategy": "fsdp2", "checkpoint": self.config}
        driver = SimpleNamespace(
            config=OmegaConf.create({"trainer": trainer, "actor_rollout_ref": {"actor": actor}}),
            total_training_steps=self.last_step,
            use_critic=True,
            actor_rollout_wg=self._engine(self.managers["actor"]),
            critic_wg=self._engine(self.managers["critic"]),
            train_dataloader=SimpleNamespace(state_dict=dict, load_state_dict=dict),
            checkpoint_callback=mock.Mock(),
            **attributes,
        )
        kind = {"PPOTrainer": PPOTrainer, "RayPPOTrainer": RayPPOTrainer}[self.driver]
        vars(kind)[method].__get__(driver)()

    def _engine(self, manager):
        from verl.workers.engine.fsdp.transformer_impl import FSDPEngine

        engine = object.__new__(FSDPEngine)  # its own start would build a model, on a GPU
        engine.module = manager.model
        engine.checkpoint_manager = manager
        engine._is_offload_param = engine._is_offload_optimizer = False
        engine._uses_fsdp2_cpu_offload_policy = True
        return engine

    def load(self, step):
        for role, manager in self.managers.items():
            manager.load_checkpoint(local_path=str(self.root / f"global_step_{step}" / role))

    def state(self):
        return {
            role: {**whole_state(manager.model, manager.optimizer), "rate": manager.lr_scheduler.get_last_lr()}
            for role, manager in self.managers.items()
        }

    def tracked(self):
        from verl.utils.checkpoint.checkpoint_manager import find_latest_ckpt_path

        return find_latest_ckpt_path(str(self.root))


def verl(root, kind, *, resume=False, keep=None, **options):
    """Take steps 1 to 4, or 3 and 4 after a resume. Return the states after steps 2 and 4."""
    job = VerlJob(root, kind, **options)
    for step in () if resume else (1, 2):
        job.step(step)
        job.save(step, keep)
    if resume:
        job.load(2)
    halfway = job.state()
    job.step(3)
    job.step(4)
    return halfway, job.state()


def verl_saves(root, count, keep):
    job = VerlJob(root, "fsdp2")
    for step in range(1, count + 1):
        job.save(step, keep)


def verl_with_a_slow_critic(root, driver):
    """Save in the background, and free the weights as an offload does. Return the state, and what the tracker said."""
    from layerzero_ckpt.formats.native.commit import InPlaceCommit

    job = VerlJob(root, "fsdp2", driver=driver, async_save=True)
    seal = InPlaceCommit.seal

    def seal_when_told(commit, *arguments):
        while "critic" in str(commit._folder) and not (root / "go").exists():
            time.sleep(0.01)
        seal(commit, *arguments)

    InPlaceCommit.seal = seal_when_told
    job.step(1)
    state = job.state()
    job.save(1)
    for manager in job.managers.values():
        for param in manager.model.parameters():
            param.to_local().untyped_storage().resize_(0)
    _wait_for(lambda: (root / "global_step_1/actor/manifest.json").exists())
    time.sleep(0.3)
    while_in_flight = job.tracked()
    dist.barrier()
    (root / "go").touch()
    _wait_for(job.tracked)
    return state, while_in_flight, job.tracked()


def verl_with_a_slow_queue(root):
    """Return what the tracker said while the driver of an asynchronous mode saved its queue, and afterwards."""
    from verl.trainer.ppo.v1 import trainer_base

    job = VerlJob(root, "fsdp2", async_save=True)
    said = []

    def save_queue(folder, metadata):
        _wait_for(lambda: len(list(root.glob("*/*/manifest.json"))) == 2)
        time.sleep(0.3)
        said.append(job.tracked())
        os.mkdir(folder)

    trainer_base.tq.save_checkpoint = save_queue
    job.save(1, mode="separate_async")
    _wait_for(job.tracked)
    return [*said, job.tracked()]


def verl_background_saves(root, **options):
    """Return how many of a step's saves went to the background, and what the tracker said if none did."""
    import layerzero_ckpt

    job = VerlJob(root, "fsdp2", async_save=True, **options)
    with mock.patch.object(layerzero_ckpt, "save_async", wraps=layerzero_ckpt.save_async) as save_async:
        job.save(1)
    tracked = None if save_async.called else job.tracked()
    _wait_for(lambda: len(list(root.glob("*/*/manifest.json"))) == 2)
    return save_async.call_count, tracked


def verl_starts_over(root, when, variables=()):
    """Begin a new run in a folder, up to the driver's load or the first save."""
    os.environ.update(variables)
    job = VerlJob(root, "fsdp2")
    if when == "load":
        job.call_driver("_load_checkpoint", {"resume_mode": "disable"}, global_steps=0)
    else:
        job.save(1)
    return job.tracked()


def verl_resumes_from(root, source):
    """Have the driver resume from a named step, and save step 3. Return what the tracker says."""
    job = VerlJob(root, "fsdp2")
    settings = {"resume_mode": "resume_path", "resume_from_path": str(source), "del_local_ckpt_after_load": False}
    job.call_driver("_load_checkpoint", settings, trainer_mode="sync")
    job.save(3)
    return job.tracked()


def verl_rewinds_and_fails(root):
    """Resume from step 1 of 2, and fail at the critic's next save. Return what the tracker says."""
    import layerzero_ckpt

    job = VerlJob(root, "fsdp2")
    job.load(1)
    real = layerzero_ckpt.save

    def save(state, folder, **options):
        if folder.name == "critic":
            raise InterruptedError
        real(state, folder, **options)

    with mock.patch.object(layerzero_ckpt, "save", save), contextlib.suppress(InterruptedError):
        job.save(2)
    return job.tracked()


def _wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
