"""One rank of a test's pretrain(): runs in a fork of the server, and records what happens."""

import argparse
import functools
import importlib
import random
import re
import sys

import numpy
import torch

from tests.rigs import oracle
from tests.rigs.runs import Record


class Job:
    """A hook may replace `build_model`, `after_setup` and `after_step`."""

    def __init__(self):
        import tiny_gpt

        self.record = Record()
        self.build_model = tiny_gpt.build_model
        self.after_setup = lambda: None
        self.after_step = lambda step: None
        self.model = self.optimizer = self.scheduler = None
        self.step = 0
        self.places = []

    def run(self):
        import tiny_gpt
        from megatron.training import training

        real_setup, real_step = training.setup_model_and_optimizer, training.train_step

        def build_model(*args, **kwargs):
            chunk = self.build_model(*args, **kwargs)
            self.places.append(oracle.Places(chunk))
            return chunk

        @functools.wraps(real_setup)
        def setup(*args, **kwargs):
            self.model, self.optimizer, self.scheduler = result = real_setup(*args, **kwargs)
            self.step = counters().iteration
            self._observe()
            self.after_setup()
            return result

        @functools.wraps(real_step)
        def train_step(*args, **kwargs):
            losses = self.record.losses.setdefault(self.step + 1, [])
            tiny_gpt.report = losses.append
            result = real_step(*args, **kwargs)
            tiny_gpt.report = lambda loss: None
            self.step += 1
            self._observe()
            self.after_step(self.step)
            return result

        tiny_gpt.build_model = build_model
        training.setup_model_and_optimizer, training.train_step = setup, train_step
        try:
            tiny_gpt.main()
        except SystemExit as stop:
            self.record.exit_status = stop.code or 0

    def _observe(self):
        from megatron.core.num_microbatches_calculator import get_num_microbatches

        self.record.snapshots[self.step] = oracle.snapshot(self.places, self.model, self.optimizer)
        self.record.draws[self.step] = next_draws()
        inner = [part.optimizer for part in oracle.optimizers(self.optimizer)]
        groups = [group for each in inner for group in each.param_groups if group["params"]]
        self.record.facts[self.step] = {
            "train_samples": counters().consumed_train_samples,
            "valid_samples": counters().consumed_valid_samples,
            "microbatches": get_num_microbatches(),
            "lr": sorted({float(group["lr"]) for group in groups}),
            "weight_decay": sorted({group["weight_decay"] for group in groups}),
            "adam_step": sorted({repr(group.get("step")) for group in groups}),
            "ema_updates": [getattr(each, "num_updates", None) for each in inner],
            "loss_scale": self.optimizer and float(self.optimizer.get_loss_scale()),
        }


def counters():
    from megatron.core import package_info
    from megatron.training import global_vars

    return global_vars.get_train_state() if package_info.MINOR >= 21 else global_vars.get_args()


def next_draws():
    """The next number of each random stream, taken from copies."""
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    python, legacy = random.Random(), numpy.random.RandomState()
    python.setstate(random.getstate())
    legacy.set_state(numpy.random.get_state())
    states = {"cpu": torch.get_rng_state(), "device": torch.cuda.get_rng_state(), **get_cuda_rng_tracker().get_states()}
    draws = {}
    for name, state in states.items():
        device = "cuda" if name != "cpu" and torch.cuda.is_initialized() else "cpu"
        draws[name] = float(torch.rand(1, device=device, generator=torch.Generator(device).set_state(state)))
    return {**draws, "python": python.random(), "numpy": legacy.rand()}


def pretrain(flags, patches, hook):
    sys.argv = ["pretrain_gpt.py", *flags]
    if patches:
        importlib.import_module("patches")
    job = Job()
    if hook:
        hook(job)
    job.run()
    return job.record


@torch.no_grad()
def logits(model, input_ids):
    """An evaluation pass. Only the last pipeline stage gets the answer."""
    import tiny_gpt
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region as gather

    def forward(batches, chunk):
        return chunk(*tiny_gpt.model_inputs(input_ids)), lambda output, non_loss_data: gather(output).float().cpu()

    for chunk in model:
        chunk.eval()
    found = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=None,
        model=model,
        num_microbatches=1,
        seq_length=input_ids.shape[1],
        micro_batch_size=input_ids.shape[0],
        forward_only=True,
        collect_non_loss_data=True,
    )
    for chunk in model:
        chunk.train()
    return found[0] if found else None


def only_logits(job, input_ids):
    def answer():
        job.record.notes["logits"] = logits(job.model, input_ids)
        sys.exit()

    job.after_setup = answer


def only_setup(job):
    job.after_setup = sys.exit


def drop_flags(job, names):
    """Leave out some of the tiny GPT's default flags, with their values."""
    import tiny_gpt

    for name in names:
        tiny_gpt.FLAGS = re.sub(rf"{name} \S+", "", tiny_gpt.FLAGS)


def boot_wheel():
    import cpu_stand_in

    cpu_stand_in.install()
    importlib.import_module("fsdp_wrapping")
    _remember_help_texts()
    importlib.import_module("tiny_gpt")


def _remember_help_texts():
    """Megatron parses its own source for the help of its flags. That is done here once, and not in each rank."""
    from megatron.training import arguments

    factory = getattr(arguments, "ArgumentGroupFactory", None)
    if factory is None:
        return
    read = factory._get_field_docstrings
    texts = {}

    def remembered(self, config_class):
        if config_class not in texts:
            texts[config_class] = read(self, config_class)
        return dict(texts[config_class])

    factory._get_field_docstrings = remembered
    arguments.add_megatron_arguments(argparse.ArgumentParser())
