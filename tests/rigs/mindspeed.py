"""The real MindSpeed with Megatron 0.12.1, from the source folders that MINDSPEED and MEGATRON name."""

import json
import tempfile
from pathlib import Path

from tests.rigs import npu, sources
from tests.rigs.megatron import TinyGpt

# MindSpeed chooses its patches from the flags that it finds when it is imported.
_FLAGS = """
    --transformer-impl local --no-masked-softmax-fusion --no-gradient-accumulation-fusion --no-bias-gelu-fusion
    --no-bias-swiglu-fusion --no-bias-dropout-fusion --no-rope-fusion --no-persist-layer-norm --no-one-logger
    --rerun-mode disabled --auto-settings-work-dir . --ckpt-format torch --layerzero
"""
_ADAPTOR = "mindspeed.megatron_adaptor"
PATCHES_FIRST, PATCHES_LAST, UNPATCHED = ("patches", _ADAPTOR), (_ADAPTOR, "patches"), (_ADAPTOR,)
LAYER = "megatron.core.transformer.transformer_layer.TransformerLayer"


class MindSpeed(TinyGpt):
    stand_in = ("tests.rigs.npu_stand_in:install",)
    path = ()

    def __init__(self, imports, flags=""):
        folders = sources.folders("MINDSPEED", "MEGATRON")
        self._flags = f"{_FLAGS} {flags}"
        boot = (*self.stand_in, *imports, "tests.rigs.npu_stand_in:skip_compiling", "tiny_gpt")
        super().__init__("0.12.1", boot, [*self.path, *folders], self._flags.split(), sources.BYTECODE_CACHE)

    def run(self, flags="", world=2, *, yaml=None, **options):
        """`yaml` changes the LayerZero configuration."""
        config = {"zero3_size": world, "param_dtype": "fp32", "reduce_dtype": "fp32", "transformer_layers": [LAYER]}
        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
            json.dump({**config, **(yaml or {})}, file, default=str)
            file.flush()
            flags = f"{self._flags} --layerzero-config {file.name} {flags}"
            return super().run(flags, world, **{**options, "patches": False})


class MindSpeedOnNpu(MindSpeed):
    """The same on the simulated NPU."""

    device = "npu"
    stand_in = ("tests.rigs.npu:boot", "tests.rigs.npu.mindspeed_stand_in:install")
    path = (Path(npu.__file__).parent,)
