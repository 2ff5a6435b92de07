"""The real MindSpeed-MM on CPU ranks. Tests in tests/ascend/test_mm_*.py take the `mm` fixture:

    base = mm.trained(LAYERZERO)                           # four steps, saved at 2 and 4; shared between tests
    run = mm.run(f"{LAYERZERO} --load {base.halfway}")     # pretrain_sora.py
    assert_exact_resume(run, base.run)
    oracle = mm.run(f"{DDP} --load {mm.bases / 'stock'} {WEIGHTS_ONLY}", ranks=1, stock=True)

The flags are in tiny_wan.py. Otherwise it works as the rig in mindspeed_llm.py does.
"""

import functools
import json
import sys
from pathlib import Path
from unittest import mock

from tests.rigs import mm_records, mm_settings, sources, tiny_vlms, tiny_wan
from tests.rigs.program import Program

# Imported once. They also look for a device, and must find none.
_LIBRARIES = """
    torch.distributed.checkpoint transformers.modeling_utils diffusers.models peft datasets torchvision beartype
    sqlalchemy pandarallel bs4 ftfy diffusers.models.autoencoders sklearn.linear_model
"""


class MindSpeedMM(Program):
    def __init__(self, workspace):
        super().__init__(sources.folders("MINDSPEED_MM", "MINDSPEED", "MEGATRON"), _LIBRARIES.split(), workspace)
        self._data = tiny_wan.write_features(self.new_folder("features"))

    def run(self, flags, ranks=2, *, model=None, config=None, data=None, script="pretrain_sora.py", **options):
        """`model` changes entries of the model's JSON file, and `config` those of LayerZero's or FSDP2's YAML.

        A `model` with a `model_id` is no video model, and is the whole file. So is `data`.
        """
        words = f"{tiny_wan.COMMON} {flags}".split()
        model = model or {}
        files = {
            "--mm-model": model if "model_id" in model else {**tiny_wan.MODEL, **model},
            "--mm-data": data or self._data,
        }
        if "--layerzero" in words:
            files["--layerzero-config"] = {**tiny_wan.LAYERZERO_CONFIG, **(config or {})}
        if "--use-torch-fsdp2" in words:
            files["--fsdp2-config-path"] = {**tiny_wan.FSDP2_CONFIG, **(config or {})}
            options["environment"] = {"CUDA_DEVICE_MAX_CONNECTIONS": "2"}
        folder = self.new_folder("job")
        for flag, content in files.items():
            file = folder / f"{flag.removeprefix('--')}.{'json' if flag.startswith('--mm') else 'yaml'}"
            file.write_text(json.dumps(content))  # JSON is also YAML
            words += [flag, str(file)]
        (folder / "tools.json").symlink_to(self.source / "mindspeed_mm/tools/tools.json")
        words += ["--mm-tool", str(folder / "tools.json")]
        return self.launch(script, words, ranks, **options)

    @functools.cached_property
    def bases(self):
        """A folder with one random model in three formats: `diffusers`, `stock` and `dcp`."""
        folder = self.new_folder("bases")
        self.compute(tiny_wan.write_bases, folder)
        return folder

    @functools.cached_property
    def model_cases(self):
        """A folder for each of `mm_settings.CASES`, with its config in `like`, and what mm_models.py wrote."""
        root = self.new_folder("cases")
        for label, case in mm_settings.CASES.items():
            mm_records.write_config(case.model, root / label / "like")
        flags = f"{tiny_vlms.FLAGS} --attention-mask-type general --ckpt-format torch --use-cpu-initialization"
        script = Path(__file__).with_name("mm_models.py")
        self.run(
            flags, script=script, model=tiny_vlms.qwen2_5vl(), data=tiny_vlms.DATA, environment={"CASES": str(root)}
        )
        return root


def without_the_bridges_for_qwen(record):
    """They name the NPU as they are imported."""
    sys.modules["bridge.models.qwen_vl"] = mock.Mock()
