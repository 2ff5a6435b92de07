"""What the programs put around the functions that we replace is honoured, or refused by name."""

import argparse
import re

import pytest

from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.megatron.refusals import refuse_at_start
from layerzero_ckpt.megatron.versions import CheckpointFlags
from tests.rigs import sources
from tests.rigs.tiny_wan import DDP

# A save or a load of ours runs none of these, so nothing that is patched into them happens by itself.
FUNCTIONS = """
    save_checkpoint load_checkpoint _load_base_checkpoint load_args_from_checkpoint generate_state_dict
    get_checkpoint_name _get_checkpoint_format
"""
TARGET = rf"megatron\.training\.\w+\.({'|'.join(FUNCTIONS.split())})"
PATCH = re.compile(rf"""['"]{TARGET}['"]|^\s*{TARGET} = """, re.MULTILINE)
# The files that patch them, and what becomes of that.
KNOWN = {
    "dist_train_feature.py": "--dist-train is refused",
    "layerzero.py": "we write its format",
    "torch_fully_sharded_data_parallel.py": "we read its files with their optimizer state",
    "fused_ema_adamw_feature.py": "the EMA weights are a part of every save",
    "muon_optimizer_feature.py": "acts only under --use-layer-wise-distributed-optimizer, which is refused",
    "lora.py": "--lora-load and --lora-ckpt-filter",
    "training.py": "--load-checkpoint-loosely",
    "training_basic.py": "--load-checkpoint-loosely",
    "high_availability.py": "--enable-high-availability is refused",
    "lora_patch.py": "--load-base-model, and saves of the adapters alone",
    "torch_dcp_patch.py": "--downcast-to-bf16",
}


def source_files():
    programs = sources.folders("MINDSPEED", "MINDSPEED_LLM", "MINDSPEED_MM")
    return [file for program in programs for file in program.glob("mindspeed*/**/*.py")]


def test_every_patch_on_a_save_or_a_load_is_known():
    assert {file.name for file in source_files() if PATCH.search(file.read_text(encoding="utf-8"))} == KNOWN.keys()


@pytest.mark.parametrize("flag", ["--dist-train", "--enable-high-availability", "--layerwise-disaggregated-training"])
def test_a_feature_with_its_own_save_or_load_is_refused(flag):
    """The programs need further packages or nodes to reach set-up with these."""
    features = [file for file in source_files() if "features_manager" in file.parts]
    assert any(re.search(f"['\"]{flag}['\"]", file.read_text(encoding="utf-8")) for file in features)
    parser = argparse.ArgumentParser()
    parser.add_argument(flag, action="store_true")
    with pytest.raises(Unsupported, match=f"{flag} "):
        refuse_at_start(parser.parse_args([flag]), CheckpointFlags())


def test_the_disaggregated_patch_of_mindspeed_mm_is_refused(mm):
    model = {"patch": {"layerwise_disaggregated_training": True}}
    two_nodes = {"GROUP_RANK": "0", "GROUP_WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
    message = mm.refusal(f"{DDP} --pipeline-model-parallel-size 2", model=model, environment=two_nodes, timeout=60)
    assert "that `patch` in --mm-model" in message


def test_mg2hf_is_refused_with_a_url_to_save_to():
    with pytest.raises(Unsupported, match="needs a local --save"):
        refuse_at_start(argparse.Namespace(enable_mg2hf_convert=True), CheckpointFlags(save="s3://bucket/run"))
