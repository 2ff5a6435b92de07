"""What MindSpeed-MM's models computed in mm_models.py, for tests that lack its sources.

A weight's values follow from its name, so a record has only the names, the shapes and the output.
"""

import json
import zlib
from pathlib import Path

import torch

from tests.rigs import tiny_multimodal
from tests.rigs.mm_settings import CASES

FILE = Path(__file__).parents[1] / "data/programs/mm_models.jsonl"


def weight_for(name, shape, seed_offset):
    weight = torch.empty(shape)
    tiny_multimodal.draw_weight(name, weight, torch.Generator().manual_seed(zlib.crc32(name.encode()) + seed_offset))
    return weight


def record_of(label, model, output):
    parameters = dict(model.named_parameters())
    first_names = {id(weight): name for name, weight in parameters.items()}
    every_name = model.named_parameters(remove_duplicate=False)
    return {
        "case": label,
        "shapes": {name: list(weight.shape) for name, weight in parameters.items()},
        "cut": [name for name, weight in parameters.items() if getattr(weight, "tensor_model_parallel", False)],
        "tied": {name: first_names[id(weight)] for name, weight in every_name if name not in parameters},
        "output": output.double().round(decimals=6).tolist(),
    }


def recorded():
    return {record["case"]: record for record in map(json.loads, FILE.read_text().splitlines())}


def write_checkpoint(record, root):
    """As MindSpeed-MM's converters write one."""
    for rank in range(CASES[record["case"]].tp):
        weights = {}
        for name, shape in record["shapes"].items():
            weights[name] = weight_for(name, shape, rank if name in record["cut"] else 0)
        weights |= {name: weights[first] for name, first in record["tied"].items()}
        write_state_dict(weights, root, rank)


def write_state_dict(state_dict, root, rank):
    folder = root / f"release/mp_rank_{rank:02d}"
    folder.mkdir(parents=True)
    torch.save({"model": state_dict}, folder / "model_optim_rng.pt")
    (root / "latest_checkpointed_iteration.txt").write_text("release")


def write_config(name, folder):
    """A folder for --like."""
    folder.mkdir(parents=True)
    if name in tiny_multimodal.VIDEO:
        tiny_multimodal.video_model(name).save_config(folder)
    else:
        (folder / "config.json").write_text(json.dumps(tiny_multimodal.VISION_LANGUAGE[name]))
    return folder
