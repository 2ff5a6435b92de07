"""Writing weights in Megatron's distributed format, which loads on any layout."""

from __future__ import annotations

import json
import re
from collections import defaultdict

from ...errors import Mismatch
from ...layout import stages
from ...layout.boxes import Shape
from ...storage.archives import write_archive
from ..checkpoint import Checkpoint
from ..dcp.files import DcpWriter
from ..exporting import Export, Options, Writer, as_save_root, constant
from ..megatron.model import MegatronModel
from ..megatron.names import LOCAL, TE, respell, respell_expert
from ..plain import EXTRA_STATE
from .reading import COMMON, CONFIG

_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
_STACK = re.compile(r"(.*\.)?(decoder|encoder)\.layers\.")


def export_torch_dist(checkpoint: Checkpoint, options: Options) -> Export:
    model = MegatronModel(checkpoint, options)
    model.pad_vocabulary(1)
    tensors = {respell_expert(name, grouped=False): stored for name, stored in model.tensors.items()}
    layers = stages.count_layers(tensors)
    experts = max((found[1] + 1 for found in map(stages.split_expert, tensors) if found), default=0)
    stacked = _is_homogeneous(model)
    latent = any("linear_kv_up_proj" in name for name in tensors)

    def place(name: str) -> tuple[str, Shape, Shape]:
        """The key, and the tensor's index in a stack of that size."""
        key, index, stack = name, [], []
        if model.impl == LOCAL and not latent:  # the local layers store their norms under the fused names
            key = respell(name, TE)
        if (layer := stages.split_layer(key)) and stacked and _STACK.fullmatch(layer[0]):
            key, index, stack = layer[0] + layer[2][1:], [layer[1]], [layers[layer[0]]]
        if expert := stages.split_expert(key):
            key = expert[0].removesuffix("local_experts.") + "experts" + expert[2]
            index, stack = [*index, expert[1]], [*stack, experts]
        return key, tuple(index), tuple(stack)

    writer, forms = DcpWriter(), defaultdict(set)
    for name, stored in tensors.items():
        key, index, stack = place(name)
        forms[key].add((stored.dtype, stored.shape))
        if len(forms[key]) > 1:
            raise Mismatch(
                f"{name} differs in dtype or shape from the rest of {key}. Pass --dtype, or use --to megatron."
            )
        writer.add_tensor(key, stored, index, stack)
    for name in model.extra_state_names(list(tensors)):
        key, index, stack = place(name)
        assert key.endswith(EXTRA_STATE)
        writer.add_object(f"{key}/shard_{_dotted(index or (0,))}_{_dotted(stack or (1,))}", [None])

    content = {
        "singleton_local_shards": False,
        "chained_optim_avoid_prefix": True,
        "non_homogeneous_layers": not stacked,
    }
    common = {**model.common_state("torch_dist"), "content_metadata": content}
    files: dict[str, Writer] = {
        COMMON: lambda file, _: write_archive(file, common),
        CONFIG: constant(json.dumps(_BACKENDS).encode()),
    }
    return as_save_root(model.tag, files | writer.files(), len(tensors), writer.nbytes)


def _dotted(numbers: Shape) -> str:
    return ".".join(map(str, numbers))


def _is_homogeneous(model: MegatronModel) -> bool:
    """Whether Megatron stacks this model's layers."""
    forms: dict[str, dict[int, set[object]]] = defaultdict(lambda: defaultdict(set))
    for name, stored in model.tensors.items():
        if (layer := stages.split_layer(name)) and _STACK.fullmatch(layer[0]):
            forms[layer[0]][layer[1]].add((layer[2], stored.shape))
    alike = all(stack.get(number) == stack.get(0) for stack in forms.values() for number in range(max(stack) + 1))
    return alike and all(model.args.get(name) in (None, 1) for name in ("moe_layer_freq", "linear_attention_freq"))
