"""A script that saves MindSpeed-MM's own video models under the patches, and loads some on another TP size.

For each model it fills a folder in $CASES: the save in `tp1` or `tp2`, and in `outputs.pt` what each model computed.
"""

import os
from pathlib import Path

import torch

from tests.rigs import mm_models, mm_settings

CUT = ("hunyuan", "cogvideox1.5")


def built(name, tp):
    mm_models.use_tensor_parallelism(tp)
    mm_models.get_args().mm.model = mm_models.ConfigReader({"predictor": mm_settings.PREDICTORS[name][1]})
    return mm_models.build(mm_settings.Case(name), None).float().eval()


def save(model, root):
    mm_models.get_args().save = str(root)
    mm_models.checkpointing.save_checkpoint(1, [model], None, None, 0)


def loaded(name, tp, root):
    model = built(name, tp)
    args = mm_models.get_args()
    args.load, args.finetune = str(root), True
    mm_models.checkpointing.load_checkpoint([model], None, None)
    return model


@torch.no_grad()
def run(name, folder):
    tp = 2 if name in CUT else 1
    model = built(name, tp)
    mm_models.randomise(model)
    outputs = {"saved": mm_models.video_output(name, model)}
    save(model, folder / f"tp{tp}")
    if name in CUT:
        model = loaded(name, 1, folder / "tp2")
        outputs["from TP 2 to 1"] = mm_models.video_output(name, model)
        save(model, folder / "tp1")
        outputs["from TP 1 to 2"] = mm_models.video_output(name, loaded(name, 2, folder / "tp1"))
    if torch.distributed.get_rank() == 0:
        torch.save(outputs, folder / "outputs.pt")


if __name__ == "__main__":
    provider = mm_models.extra_args_provider_decorator(mm_models.mm_extra_args_provider)
    mm_models.initialize_megatron(extra_args_provider=provider, args_defaults={})
    mm_models.merge_mm_args(mm_models.get_args())
    for each in mm_settings.PREDICTORS:
        run(each, Path(os.environ["CASES"], each))
