"""The FSDP2 trainers of MindSpeed-MM and MindSpeed-LLM, unedited, on CPU ranks: the side that runs in the ranks.

The device, its kernels and HCCL are stand-ins, and so are MindSpeed-MM's samples and MindSpeed-LLM's `fsdp_turbo`.
The models, the sharding, the samplers, the loaders and the optimizers are the trainers' own.
"""

import importlib
import json
import os
import runpy
import sys
import types
from pathlib import Path

import torch
import torch.distributed as dist

from tests.rigs.runs import Record

MM_MODEL = "qwen3_vl_moe"
TOKENS = torch.arange(3, 99, 4)[None]
SAMPLES = 22  # fewer than six steps take, and no multiple of a step's four
_LIBRARIES = "datasets peft torch.distributed.checkpoint transformers.modeling_utils"


def script_of(program):
    if program == "mm":
        return Path(os.environ["MINDSPEED_MM"], "mindspeed_mm/fsdp/train/trainer.py")
    return Path(os.environ["MINDSPEED_LLM"], "train_fsdp2.py")


def boot_mm():
    import cpu_stand_in

    _stand_in("transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe")
    torch.accelerator.set_device_index = cpu_stand_in.nothing
    runpy.run_path(str(script_of("mm")), run_name="imports_only")
    importlib.import_module("mindspeed_mm.fsdp.utils.register").import_plugin(["mindspeed_mm/fsdp/models/qwen3vl"])


def boot_llm():
    import cpu_stand_in

    from tests.rigs import turbo_stand_in

    _stand_in()
    turbo_stand_in.install()
    cuda = torch.cuda  # the trainer copies torch.accelerator's functions from here
    cuda.current_accelerator = lambda *args, **kwargs: torch.device("cpu")
    cuda.current_device = cuda.current_device_index = lambda: 0
    cuda.set_device_index = lambda index: None
    functional = torch.nn.functional  # every random draw of the model is the device's, as on an NPU
    functional.scaled_dot_product_attention = cpu_stand_in.drawing_on_device(functional.scaled_dot_product_attention)
    runpy.run_path(str(script_of("llm")), run_name="imports_only")
    turbo_stand_in.install_grouped_gemm()
    # As on an NPU, where `fused_adamw` is an optimizer of the trainer's own.
    importlib.import_module("mindspeed_llm.fsdp2.optim.optimizer").is_torch_npu_available = lambda: True


def _stand_in(*libraries):
    import cpu_stand_in

    from tests.rigs import npu_stand_in

    for name in (*_LIBRARIES.split(), *libraries):  # they look for a device, and must find none
        importlib.import_module(name)
    # torch lists its factories once. If it lists the stand-in's, `with torch.device("meta")` does nothing.
    importlib.import_module("torch.utils._device")._device_constructors()
    cpu_stand_in.missing_modules()  # triton
    npu_stand_in.install()
    torch.utils.rename_privateuse1_backend("npu")  # as torch_npu does
    torch.npu.is_initialized = lambda: True
    torch.npu.current_device = lambda: 0
    torch.npu._is_in_bad_fork = lambda: False
    torch.cpu.Stream.record_event = cpu_stand_in.Idle.record_event  # HSDP needs an event
    torch.accelerator.current_stream = cpu_stand_in.Idle
    torch._C._get_accelerator = lambda: torch.device("cpu")  # for gloo's barrier
    dist.device_mesh.new_group = dist.new_group  # or a mesh of all ranks asks for NCCL
    importlib.import_module("mindspeed.fsdp.utils.torch_patch").apply_hccl_premul_sum_patch()  # gloo lacks that too


def write_base(program, model, folder, dropout):
    """A random model in a Hugging Face folder. MindSpeed-LLM's gets a tokenizer, and chats beside it."""
    from tests.rigs import llm_inputs, tiny_vlms

    if program == "mm":
        tiny_vlms._write_model(model, folder)
    else:
        llm_inputs.write_tokenizer(folder.parent / "tokenizer")
        llm_inputs.write_text(folder.parent / "chats.jsonl", "chats")
        llm_inputs.write_model(folder, model, folder.parent / "tokenizer")
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config)["attention_dropout"] = dropout
    (folder / "config.json").write_text(json.dumps(config))


def train(program, settings, environment, stock):
    """Run the trainer's script on this rank, through `-m patches` unless `stock`."""
    os.environ.update(environment)
    record = Record()
    (_watch_mm if program == "mm" else _watch_llm)(record)
    file = Path(f"rank{dist.get_rank()}.yaml")
    file.write_text(json.dumps(settings))  # JSON is YAML
    sys.argv = [str(script_of(program)), str(file)]
    if stock:
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        sys.argv.insert(0, "patches")
        runpy.run_module("patches", run_name="__main__")
    return record


def logits_of(folder, inputs, adapter, dtype):
    """What transformers computes with a model's folder, and peft's adapter if there is one."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    model_class = getattr(transformers, config.architectures[0])
    model, report = model_class.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    if adapter:
        model = importlib.import_module("peft").PeftModel.from_pretrained(model, adapter).get_base_model()
    with torch.no_grad():
        return model(**inputs).logits.float()


def merge_dcp_to_hf(program, saved, output, base):
    """Run the program's own script."""
    if program == "mm":
        script = script_of(program).parents[3] / "checkpoint/common/merge_dcp_to_hf.py"
        flags = ["--model-assets-dir", base, "--sharded"]
        auto = importlib.import_module("transformers").AutoProcessor  # the tiny base has none
        auto.from_pretrained = lambda *args, **kwargs: types.SimpleNamespace(save_pretrained=lambda folder: None)
    else:
        script = script_of(program).parent / "mindspeed_llm/fsdp2/checkpoint/merge_dcp_to_hf.py"
        flags = ["--model-configs", base]
    sys.argv = [str(each) for each in (script, "--load-dir", saved, "--save-dir", output, *flags)]
    runpy.run_path(sys.argv[0], run_name="__main__")


def _whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def _cut_like(param, moment):
    if hasattr(moment, "placements") or not hasattr(param, "placements"):
        return moment
    return type(param.data).from_local(
        moment, param.device_mesh, param.placements, shape=param.shape, stride=param.stride()
    )


def _optimizers(optimizer):
    return list(getattr(optimizer, "optimizers_dict", {"": optimizer}).values())


def _facts(record, step):
    return record.facts.setdefault(step, {})


def _note_step(record, step, model, optimizer):
    """Before a step: keep its rates, and the state after the even number of steps before it."""
    _facts(record, step + 1)["rates"] = {group["lr"] for each in _optimizers(optimizer) for group in each.param_groups}
    if step % 2 == 0:
        _note_state(record, step, model, optimizer)


def _note_state(record, step, model, optimizer):
    """Keep whole tensors by the model's names, from DTensor's own gather."""
    state = {"model": {name: _whole(tensor) for name, tensor in model.state_dict().items()}}
    names = {param: name for name, param in model.named_parameters()}
    for each in _optimizers(optimizer):
        for param in sorted(each.state, key=names.get):
            for key in ("exp_avg", "exp_avg_sq"):
                state.setdefault(key, {})[names[param]] = _whole(_cut_like(param, each.state[param][key]))
    record.snapshots[step] = state


def _watch_mm(record):
    from mindspeed_mm.fsdp.data.dataloader.data_collator import DATA_COLLATOR
    from mindspeed_mm.fsdp.train.train_engine import TrainEngine
    from mindspeed_mm.fsdp.utils.register import data_register

    from tests.rigs import tiny_vlms

    made = tiny_vlms._samples(MM_MODEL)
    samples = [{**made[number % len(made)], "number": torch.tensor(number)} for number in range(SAMPLES)]
    data_register.register("made_up")(lambda **_: samples)
    DATA_COLLATOR["as_it_is"] = lambda **_: lambda batch: dict(batch[0])
    real_batch, real_step, real_train = TrainEngine.get_batch, TrainEngine.train_step, TrainEngine.train

    def get_batch(self, batches):
        batch = real_batch(self, batches)
        _facts(record, self.iteration + 1).setdefault("samples", []).append(int(batch.pop("number")))
        return batch

    def train_step(self, batches):
        _note_step(record, self.iteration, self.model, self.optimizer)
        losses = real_step(self, batches)
        record.losses[self.iteration + 1] = [float(losses["loss"])]
        return losses

    def train(self):
        real_train(self)
        _note_state(record, self.iteration, self.model, self.optimizer)
        record.notes["inputs"] = {name: tensor for name, tensor in made[0].items() if name != "labels"}
        with torch.no_grad():  # in training mode, since its fused experts fail under eval()
            record.notes["logits"] = self.model(**record.notes["inputs"], use_cache=False).logits

    TrainEngine.get_batch, TrainEngine.train_step, TrainEngine.train = get_batch, train_step, train


def _watch_llm(record):
    from mindspeed_llm.fsdp2.train import trainer

    real_reduce, real_step, real_train = trainer.all_reduce, trainer.Trainer.training_step, trainer.Trainer.train
    live = []

    def reduce_and_note(values, **options):
        results = real_reduce(values, **options)
        record.losses[live[0].global_step] = [float(results[0])]
        return results

    def training_step(self, inputs, *rest):
        _note_step(record, self.global_step, self.model.model, self.optimizer)
        rows = zip(inputs["input_ids"], inputs["labels"])
        digests = [hash(tuple(ids[labels >= 0].tolist())) for ids, labels in rows]
        _facts(record, self.global_step + 1)["samples"] = digests
        return real_step(self, inputs, *rest)

    def train(self, **options):
        live.append(self)
        real_train(self, **options)
        _note_state(record, self.global_step, self.model.model, self.optimizer)
        record.notes["inputs"] = {"input_ids": TOKENS}
        with torch.no_grad():
            record.notes["logits"] = self.model.eval()(**record.notes["inputs"]).logits

    trainer.all_reduce, trainer.Trainer.training_step, trainer.Trainer.train = reduce_and_note, training_step, train
