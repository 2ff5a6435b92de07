"""Convert a mixture of experts both ways, beside MindSpeed-LLM's convert_ckpt_v2.py: scripts/benchmark-experts"""

import argparse
import functools
import json
import os
import runpy
import shutil
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import save_file

from tests.formats.support import convert
from tests.rigs.mindspeed_llm import MindSpeedLLM

from .peers import copy_directly
from .report import OURS, table
from .workload import ExtraMemory, files, fsync, reclaim_memory, set_cache

THEIRS = "convert_ckpt_v2.py"
RAW = "raw direct copy"
# Qwen3-30B-A3B with fewer layers, experts and words: 2.1 GB at six layers.
CONFIG = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "vocab_size": 8192, "hidden_size": 2048}
CONFIG |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "intermediate_size": 6144}
CONFIG |= {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
CONFIG |= {"max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "rope_theta": 1e6, "tie_word_embeddings": False}


def write_model(folder, layers):
    """A file for each layer, as the published folders have many."""
    vocabulary = (CONFIG["vocab_size"], 2048)
    shapes_by_file = [{"model.embed_tokens": vocabulary, "lm_head": vocabulary, "model.norm": (2048,)}]
    for layer in range(layers):
        shapes = {"input_layernorm": (2048,), "post_attention_layernorm": (2048,), "mlp.gate": (32, 2048)}
        attention = {"q_proj": (4096, 2048), "k_proj": (512, 2048), "v_proj": (512, 2048), "o_proj": (2048, 4096)}
        shapes |= {f"self_attn.{name}": shape for name, shape in attention.items()}
        shapes |= {"self_attn.q_norm": (128,), "self_attn.k_norm": (128,)}
        for expert in range(CONFIG["num_experts"]):
            of_expert = {"gate_proj": (768, 2048), "up_proj": (768, 2048), "down_proj": (2048, 768)}
            shapes |= {f"mlp.experts.{expert}.{name}": shape for name, shape in of_expert.items()}
        shapes_by_file.append({f"model.layers.{layer}.{name}": shape for name, shape in shapes.items()})
    folder.mkdir()
    weight_map = {}
    for number, shapes in enumerate(shapes_by_file, 1):
        file_name = f"model-{number:05d}-of-{len(shapes_by_file):05d}.safetensors"
        tensors = {f"{name}.weight": torch.rand(shape).bfloat16() for name, shape in shapes.items()}
        save_file(tensors, folder / file_name, {"format": "pt"})
        fsync(folder / file_name)
        weight_map.update(dict.fromkeys(tensors, file_name))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps({**CONFIG, "num_hidden_layers": layers}))


def measure(source, output, function):
    """Seconds and extra memory, from a cold cache into durable files."""
    set_cache(source, warm=False)
    reclaim_memory(3 * size_of(source))
    with ExtraMemory() as memory:
        start = time.perf_counter()
        function()
        for file in files(output):
            fsync(file)
        seconds = time.perf_counter() - start
    return seconds, memory.peak


def size_of(folder):
    return sum(file.stat().st_size for file in files(folder))


def ours(source, output, flags):
    import layerzero_ckpt.convert.conversion  # noqa: F401  # no method is timed with its imports

    return measure(source, output, functools.partial(convert, source, output, flags))


def raw_copy(source, output):
    def copy():
        output.mkdir()
        for number, file in enumerate(file for file in files(source) if file.stat().st_size > 1 << 20):
            copy_directly(file, output / str(number), file.stat().st_size)

    return measure(source, output, copy)


def time_the_script(source, output, record):
    """A hook for the program's rig, which has made the script's imports by now."""
    run_path = runpy.run_path

    def timed(*arguments, **named):
        record.notes["figures"] = measure(source, output, functools.partial(run_path, *arguments, **named))

    runpy.run_path = timed


def theirs(llm, source, output, flags):
    words = f"--model-type-hf qwen3-moe --moe-grouped-gemm --load-dir {source} --save-dir {output} {flags}".split()
    hook = functools.partial(time_the_script, source, output)
    return llm.launch(THEIRS, words, 1, stock=True, hook=hook, timeout=1200).ranks[0].notes["figures"]


def compare(llm, source, output, our_flags, their_flags, rounds):
    """The table's rows for one direction. The program's own output is left in `output`."""
    methods = {
        OURS: lambda: llm.compute(ours, source, output, our_flags),
        RAW: lambda: llm.compute(raw_copy, source, output),
        THEIRS: lambda: theirs(llm, source, output, their_flags),
    }
    figures = defaultdict(list)
    for _ in range(rounds):
        for name, method in methods.items():
            shutil.rmtree(output, ignore_errors=True)
            os.sync()
            figures[name].append(method())
    our_seconds = median(seconds for seconds, _ in figures[OURS])
    rows = []
    for name, runs in figures.items():
        seconds, peak = (median(column) for column in zip(*runs))
        rows.append([name, f"{seconds:.1f} s ({seconds / our_seconds:.2f}x)", f"{peak >> 20:,} MiB"])
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to measure; default: the temporary folder")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100, 2), metavar="ODD")
    parser.add_argument("--layers", type=int, default=6, help="340 MB each")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        scratch = Path(name)
        hf, megatron, back = scratch / "hf", scratch / "megatron", scratch / "back"
        write_model(hf, options.layers)
        print(f"{size_of(hf) / 1e9:.2f} GB, medians of {options.rounds}\n")
        llm = MindSpeedLLM(scratch)
        try:
            our_flags = "--to megatron --pp 2 --ep 2 --experts packed"
            their_flags = "--target-pipeline-parallel-size 2 --target-expert-parallel-size 2"
            their_flags += " --load-model-type hf --save-model-type mg"
            rows = compare(llm, hf, megatron, our_flags, their_flags, options.rounds)
            print(table(["to Megatron", "time", "peak memory above the imports"], rows))
            their_flags = f"--load-model-type mg --save-model-type hf --hf-cfg-dir {hf}"
            rows = compare(llm, megatron, back, f"--to hf --like {hf}", their_flags, options.rounds)
            print(table(["to Hugging Face", "time", "peak memory above the imports"], rows))
        finally:
            llm.close()


if __name__ == "__main__":
    from benchmarks import experts  # the program's processes find the functions by this name

    experts.main()
