"""Save and load in MindSpeed's two FSDP2 trainers, with the patches and without: scripts/benchmark-fsdp2"""

import argparse
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

import torch.distributed as dist

from tests.rigs import fsdp2_job
from tests.rigs.fsdp2 import LlmTrainer, MmTrainer, Recipe

from .report import OURS, table
from .workload import files, fsync, set_cache, timed

STOCK = "the trainer's own"
RECIPE = Recipe()


def enlarge(base, layers):
    """Replace a tiny model by one with 12.6 million weights in each layer."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(base)
    text = config.get_text_config()
    text.hidden_size = 1024
    text.intermediate_size = 4096
    text.num_hidden_layers = layers
    if hasattr(text, "layer_types"):
        text.layer_types = text.layer_types[:1] * layers
    if text is not config:
        text.moe_intermediate_size = 4096 // text.num_experts
        config.vision_config.out_hidden_size = 1024
    getattr(transformers, config.architectures[0])(config).save_pretrained(base)


def timed_job(program, settings, is_stock, output):
    """Run the trainer on this rank. Return the seconds of each save until it is flushed, and of each cold load."""
    seconds = defaultdict(list)

    def timing(kind, call):
        def timed_call(*arguments, **named):
            results = []

            def work():
                results.append(call(*arguments, **named))
                if kind == "save" and is_stock:  # the trainers never flush
                    dist.barrier()
                    for file in sorted(files(output))[dist.get_rank() :: dist.get_world_size()]:
                        fsync(file)

            if kind == "load":
                set_cache(output, warm=False)
            seconds[kind].append(timed(work))
            return results[0]

        return timed_call

    fsdp2_job._note_state = lambda *_: None  # the tests' gather of all tensors
    if program == "mm":
        from mindspeed_mm.fsdp.train.train_engine import TrainEngine

        TrainEngine.save = timing("save", TrainEngine.save)
        TrainEngine.load = timing("load", TrainEngine.load)
    else:
        from mindspeed_llm.fsdp2.train.trainer import Trainer

        train = Trainer.train

        def train_with_timing(self, **named):
            self.ckpt_manager.save = timing("save", self.ckpt_manager.save)
            self.ckpt_manager.load = timing("load", self.ckpt_manager.load)
            train(self, **named)

        Trainer.train = train_with_timing
    fsdp2_job.train(program, settings, {}, is_stock)
    return dict(seconds)


def measure(trainer, output, rounds, *, is_stock):
    """Return the medians of a save and a load, and the size of a checkpoint."""

    def run(resume, saves):
        settings = trainer.settings(RECIPE, output if saves else output.with_name("resumed"), resume)
        if trainer.program == "mm":
            settings["training"].update(train_iters=rounds, save_interval=1, gradient_accumulation_steps=1)
            if not saves:
                del settings["training"]["save"]
        else:
            settings["training"].update(
                max_steps=rounds, save_steps=int(saves), save_epochs=0, per_device_train_batch_size=1
            )
        return trainer.call(2, timed_job, trainer.program, settings, is_stock, output, timeout=1800)[0][0]

    saves = run(None, saves=True)["save"][:rounds]
    last = trainer.root_in(output) / trainer.folder_name.format(rounds)
    loads = [run(str(output if trainer.program == "mm" else last), saves=False)["load"][0] for _ in range(rounds)]
    size = sum(file.stat().st_size for file in files(last))
    shutil.rmtree(output)
    return median(saves), median(loads), size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to measure; default: the temporary folder")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, default=8, help="150 MB of weights and moments each")
    options = parser.parse_args()
    for name, kind in (("MindSpeed-MM", MmTrainer), ("MindSpeed-LLM", LlmTrainer)):
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            trainer = kind(Path(scratch))
            try:
                trainer.call(1, enlarge, trainer.base(RECIPE), options.layers)
                output = Path(scratch, "output")
                figures = {
                    each: measure(trainer, output, options.rounds, is_stock=each == STOCK) for each in (OURS, STOCK)
                }
            finally:
                trainer.close()
        rows = []
        for method, (save, load, size) in figures.items():
            our_save, our_load, _ = figures[OURS]
            cells = [f"{save:.2f} s ({save / our_save:.2f}x)", f"{load:.2f} s ({load / our_load:.2f}x)"]
            rows.append([method, *cells, f"{size / 1e9:.2f} GB"])
        print(table([name, "save, flushed", "load, cold", "size"], rows), flush=True)


if __name__ == "__main__":
    from benchmarks import fsdp2  # the trainers' processes find the functions by this name

    fsdp2.main()
