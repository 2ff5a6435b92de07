"""The real verl, DeepSpeed and Trainer on CPU ranks. They change torch and transformers, so they run in a server.

Tests take the `trainers` fixture: `results, log = trainers.call(2, module_level_function, argument)`.
Only the device is replaced, and Ray and other packages which verl imports and its checkpoint code does not use.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.rigs.server import Server

PACKAGES = Path(sys.prefix, "trainers")  # see install_trainers in scripts/environment.sh


class TrainersServer(Server):
    def __init__(self):
        require_packages()
        super().__init__(["tests.rigs.trainers:boot"], environment={"HF_HUB_OFFLINE": "1"})


def boot():
    """Import verl and DeepSpeed, each with the CPU as its device."""
    import_deepspeed()
    import_verl()
    import_verl_drivers()
    for name in ("transformers.trainer", "torchao", "verl.model_merger.fsdp_model_merger"):  # or each rank would
        importlib.import_module(name)


def _replace_packages(*names):
    for name in names:
        sys.modules[name] = mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None))


def import_verl():
    _put_on_path()
    _replace_packages("ray", "datasets")
    megatron = sys.modules.setdefault("megatron", None)  # or verl would import it, for an engine that needs a GPU
    importlib.import_module("verl.utils.checkpoint.fsdp_checkpoint_manager")
    del sys.modules["datasets"]
    if megatron is None:
        del sys.modules["megatron"]

    from verl.plugin.platform import platform_cuda, platform_manager

    class PlatformCpu(platform_cuda.PlatformCUDA):
        device_name = "cpu"
        device_module = types.SimpleNamespace(empty_cache=lambda: None, synchronize=lambda: None)

        def current_device(self):
            return "cpu"

        def empty_cache(self):
            pass

    platform_manager.set_platform(PlatformCpu())


def import_verl_drivers():
    """Import verl's PPO drivers and its FSDP engine, without the packages that only rollouts and Ray's actors use."""
    ray = ["actor", "experimental", "experimental.state", "experimental.state.api", "util", "util.placement_group"]
    absent = ["transfer_queue", "datasets", "hydra", "cachetools", "uvicorn", "fastapi"]
    _replace_packages(*absent, *(f"ray.{name}" for name in [*ray, "util.scheduling_strategies"]))
    sys.modules["megatron"] = None
    importlib.import_module("verl.trainer.ppo.v1.trainer_base")
    for name in [*absent, "megatron"]:
        del sys.modules[name]


def import_deepspeed():
    _put_on_path()
    os.environ["DS_ACCELERATOR"] = "cpu"
    # Its all-reduce through shared memory would be compiled first. Without it, gloo does the same.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None


def import_swift_saver():
    """Import the module with ms-swift's `save_mcore_checkpoint`, without its packages. This needs Megatron."""
    _put_on_path()
    for name in ("swift", "swift.megatron", "swift.megatron.utils"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(PACKAGES.joinpath(*name.split(".")))]
    _replace_packages("mcore_bridge", "swift.utils", "swift.megatron.utils.patcher")
    background_saves = "megatron.core.dist_checkpointing.strategies.async_utils"
    if importlib.util.find_spec(background_saves) is None:  # gone in Megatron 0.21
        _replace_packages(background_saves)
    sys.modules["mcore_bridge"].unwrap_model = importlib.import_module("megatron.core.utils").unwrap_model
    sys.modules["swift.utils"].check_json_format = lambda values: values
    sys.modules["swift.utils"].is_master = lambda: torch.distributed.get_rank() == 0
    return importlib.import_module("swift.megatron.utils.megatron_lm_utils")


def require_packages():
    if not (PACKAGES / "swift").is_dir():
        pytest.skip("needs requirements/trainers.txt, which scripts/test installs")


def _put_on_path():
    if str(PACKAGES) not in sys.path:
        sys.path.append(str(PACKAGES))


def verl_manager(model, optimizer=None, scheduler=None, **checkpoint_config):
    """Make verl's own FSDPCheckpointManager on a rank, with options such as `save_contents`."""
    from omegaconf import OmegaConf
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

    config = OmegaConf.create(checkpoint_config) if checkpoint_config else None
    return FSDPCheckpointManager(model, optimizer, scheduler, checkpoint_config=config)


def tiny_qwen(**settings):
    """Make the same small Qwen2 on every rank. Three ranks cut most of its tensors unevenly."""
    import transformers

    small = {
        "vocab_size": 97,
        "hidden_size": 32,
        "intermediate_size": 50,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    small.update(num_key_value_heads=2, max_position_embeddings=64, architectures=["Qwen2ForCausalLM"])
    torch.manual_seed(0)
    return transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**{**small, **settings}))
