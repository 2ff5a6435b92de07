"""The server's side of `program.Program`: one job, and the record of what each of its ranks trained with."""

import atexit
import contextlib
import functools
import gc
import importlib
import os
import pickle
import pkgutil
import runpy
import sys
import tempfile
import traceback
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.rigs import program_state, server_process
from tests.rigs.ranks import RanksFailed
from tests.rigs.runs import Record

_TRAINING_LOOPS = ("mindspeed_llm.training.training", "mindspeed_mm.training")


@dataclass
class Job:
    script: str
    words: list[str]
    ranks: int
    stock: bool
    pickled_hook: bytes  # unpickling it may import Megatron, which only a rank may do
    environment: dict[str, str]


def import_file_formats():
    """Import in the server what would take each rank a tenth of its time. None of it patches, or is patched."""
    for name in ("formats", "models"):
        package = importlib.import_module(f"layerzero_ckpt.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)


def run(job, timeout):
    """MindSpeed chooses its patches from the flags as it is imported, so each job imports it in a fork of its own."""
    with tempfile.TemporaryDirectory(prefix="job-") as name:
        folder = Path(name)
        child = os.fork()
        if not child:
            try:
                (folder / "answer").write_bytes(pickle.dumps(_import_and_launch(job, folder, timeout)))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        return pickle.loads((folder / "answer").read_bytes())


def _import_and_launch(job, folder, timeout):
    from tests.rigs import npu_stand_in

    gc.disable()  # the imports leave no garbage worth the search
    atexit._clear()  # or the first rank to end would delete the server's temporary folders
    os.chdir(folder)
    Path("mindspeed_mm").symlink_to(Path(os.environ["MINDSPEED_MM"], "mindspeed_mm"))  # some scripts read from there
    os.environ.update(job.environment)
    sys.argv = [job.script, *job.words]
    try:
        npu_stand_in.install()
        if not job.stock:
            importlib.import_module("patches")
        runpy.run_path(job.script, run_name="imports_only")
    except BaseException:
        return RanksFailed({0: traceback.format_exc()}, world=job.ranks)
    gc.freeze()  # or each rank's first collection copies the whole heap
    gc.enable()
    return server_process.launch(
        job.ranks, pickle.dumps(functools.partial(_be_rank, job, folder)), timeout, "cpu", learn_imports=False
    )


def _be_rank(job, folder):
    os.chdir(folder)
    record = Record()
    for name in _TRAINING_LOOPS:
        if name in sys.modules:
            _record_steps(sys.modules[name], record)
    _skip_warming_up()
    hook = pickle.loads(job.pickled_hook)
    if hook:
        hook(record)
    try:
        if job.stock:
            runpy.run_path(job.script, run_name="__main__")
        else:
            sys.argv = ["patches", job.script, *job.words]
            runpy.run_module("patches", run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
    finally:
        atexit._run_exitfuncs()  # a forked process would skip them
    return record


def _skip_warming_up():
    """Megatron runs these kernels on large random tensors, and drops the results."""
    initialize = sys.modules.get("megatron.training.initialize")
    if initialize:
        initialize.bias_gelu = initialize.bias_swiglu = lambda *tensors: None


def _record_steps(training, record):
    from megatron.core import mpu

    real_step = training.train_step

    @functools.wraps(real_step)
    def train_step(forward, data, chunks, optimizer, *args, **kwargs):
        flags = training.get_args()
        step = flags.curr_iteration + 1
        if not record.first_weights:
            record.first_weights = weights_of(chunks)
        record.facts[step] = {
            "samples": flags.consumed_train_samples,
            "learning rates": [group["lr"] for group in optimizer.param_groups],
        }
        record.draws[step] = {
            "host RNG": zlib.crc32(torch.get_rng_state().numpy()),
            "device RNG": zlib.crc32(torch.cuda.get_rng_state().numpy()),
        }
        handles = _watch_tokens_and_logits(chunks, record, step)
        record.dp_rank = mpu.get_data_parallel_rank()
        with contextlib.ExitStack() as stack:
            if step == program_state.STEP:
                stack.enter_context(program_state.noting(chunks, optimizer, record.pieces))
            result = real_step(forward, data, chunks, optimizer, *args, **kwargs)
        for handle in handles:
            handle.remove()
        record.last_weights = weights_of(chunks)
        losses = result[0]
        if losses:
            name = next((name for name in ("lm loss", "dpo loss") if name in losses), next(iter(losses)))
            record.losses[step] = [float(losses[name])]
        return result

    training.train_step = train_step


def weights_of(chunks):
    weights = {}
    for number, chunk in enumerate(chunks):
        for name, tensor in (*chunk.named_parameters(), *chunk.named_buffers()):
            if name.endswith("local_tokens_per_expert"):  # a hash router counts into it, and never reads or resets it
                continue
            local = getattr(tensor, "_local_tensor", tensor)
            weights[f"{number}:{name.replace('module.', '')}"] = local.detach().clone()
    return weights


def _watch_tokens_and_logits(chunks, record, step):
    def forget_tokens(module, inputs):
        if getattr(module, "pre_process", False):
            record.tokens.pop(step, None)

    def note_tokens(module, inputs, output):
        record.tokens.setdefault(step, inputs[0].clone())  # multi-token prediction embeds them again, shifted

    def note_logits(module, inputs, output):
        record.logits[step] = output[0].detach().transpose(0, 1).clone()

    hooks = {"word_embeddings": note_tokens, "output_layer": note_logits}
    modules = [(name.rpartition(".")[2], module) for chunk in chunks for name, module in chunk.named_modules()]
    handles = [module.register_forward_pre_hook(forget_tokens) for _, module in modules if hasattr(module, "embedding")]
    return handles + [module.register_forward_hook(hooks[name]) for name, module in modules if name in hooks]
