"""The weights and moments of a live MindSpeed job by name and position, worked out without any of the product's code.

Each rank notes what it holds at step 3, which is the state of iteration 2. The checks join the ranks' notes, and
compare two runs on any layouts, or a run and a checkpoint.
"""

import contextlib
import re
from collections import defaultdict
from typing import NamedTuple

import torch

STEP = 3
MOMENTS = ("exp_avg", "exp_avg_sq")
_WRAPPERS = re.compile(r"(?<![^.])(module|_(fsdp|zero3|checkpoint)_wrapped_module)\.")
_FC1 = re.compile(r"(linear_fc1\.(base_layer\.|lora_B\.default\.)?(weight|bias)|weight1)$")


class Piece(NamedTuple):
    """One rank's part of a tensor."""

    part: str
    name: str  # with the layer's and the expert's number in the whole model
    tp_rank: int
    sections: tuple  # the relative sizes of the runs of rows, such as gate and up, of which each TP rank has a slice
    values: torch.Tensor  # in the shape of this TP rank's slice, with NaN for what other ranks hold


@contextlib.contextmanager
def noting(chunks, optimizer, pieces):
    """Add this rank's state to `pieces`. Some modes hold ordinary masters and moments only while they step."""
    places = _Places(chunks)
    for tensor in places.untrained:
        pieces += places.pieces("model", tensor, tensor)
    with contextlib.ExitStack() as undo:
        for wrapper in getattr(optimizer, "chained_optimizers", [optimizer]):
            if getattr(wrapper, "optimizer", None) is not None:
                undo.enter_context(_noting_at_step(wrapper, places, pieces))
        yield


@contextlib.contextmanager
def _noting_at_step(wrapper, places, pieces):
    inner = wrapper.optimizer
    own_step = vars(inner).get("step")
    step = inner.step

    def note_and_step(*args, **kwargs):
        params = _params_by_master(wrapper)
        for master in (master for group in inner.param_groups for master in group["params"]):
            param = params.get(master, master)
            start = None
            if param in getattr(wrapper, "model_param_gbuf_map", ()):
                start = wrapper._get_model_param_range_map(param)["param"].start
            for part, values in _state_of(inner, master).items():
                pieces.extend(places.pieces(part, param, values, start))
        return step(*args, **kwargs)

    inner.step = note_and_step
    try:
        yield
    finally:
        del inner.step
        if own_step:
            inner.step = own_step


def _params_by_master(wrapper):
    pairs = [
        ("fp32_from_float16_groups", "float16_groups"),
        ("shard_fp32_from_float16_groups", "model_float16_groups"),
        ("shard_float16_groups", "model_float16_groups"),
        ("shard_fp32_groups", "model_fp32_groups"),
    ]
    params = {}
    for masters, originals in pairs:
        for master_group, group in zip(getattr(wrapper, masters, ()), getattr(wrapper, originals, ())):
            params.update(zip(master_group, group))
    return params


def _state_of(inner, master):
    state = inner.state.get(master, {})
    if getattr(inner, "is_swap_optimizer", False):
        from mindspeed.core.optimizer.swap_optimizer.swap_optimizer import SwapDistributedOptimizer

        state = SwapDistributedOptimizer.param_to_cpu_states_map.get(master, state)
        master = state.get("param", master)
    for each in getattr(inner, "sub_optimizers", ()):
        if inner.param_to_inner_param[master] in each.state:
            master = inner.param_to_inner_param[master]
            state = each.state[master]
            break
    return {"model": master, **{key: state[key] for key in MOMENTS if state.get(key) is not None}}


class _Places:
    """Where each parameter of a rank belongs."""

    def __init__(self, chunks):
        self.untrained = []
        self._names = {}
        self._experts = {}  # for a parameter of experts: the numbers of this rank's
        self._sections = {}
        self._flat_ranges = {}  # under LayerZeRO3: the start, and the parameter's shape
        for chunk in chunks:
            modules = dict(chunk.named_modules(remove_duplicate=False))
            for module in modules.values():
                flat = getattr(vars(module).get("_handle"), "flat_param", None)
                if flat is not None:
                    for param, info, shape in zip(flat._params, flat._shard_param_infos, flat._shapes):
                        self._flat_ranges[param] = info.intra_param_start_idx or 0, shape
            biases = [(name, buffer) for name, buffer in chunk.named_buffers() if name.endswith(".expert_bias")]
            for name, tensor in (*chunk.named_parameters(), *biases):
                self._add(name, tensor, modules)

    def _add(self, name, tensor, modules):
        words = name.split(".")
        renamed = list(words)
        for at, word in enumerate(words):
            parent = modules[".".join(words[:at])]
            if word in ("linear_fc1", "weight1") and _FC1.search(name) and _is_gated(parent):
                self._sections[tensor] = 1, 1
            elif word in ("in_proj", "conv1d") and hasattr(parent, "qk_dim_local_tp"):  # as gated DeltaNet splits them
                qkv = parent.qk_dim, parent.qk_dim, parent.v_dim
                gates = parent.v_dim, parent.num_value_heads, parent.num_value_heads
                self._sections[tensor] = qkv + gates if word == "in_proj" else qkv
            elif word.isdigit() and words[at - 1] == "layers":
                renamed[at] = str(getattr(modules[".".join(words[: at + 1])], "layer_number", int(word) + 1) - 1)
            elif word == "experts" and hasattr(parent, "local_expert_indices"):
                self._experts[tensor] = parent.local_expert_indices
            elif word.isdigit() and words[at - 1] == "local_experts":
                renamed[at] = str(self._experts[tensor][int(word)])
            elif words[at:] == ["output_layer", "weight"] and vars(parent).get("share_embeddings_and_output_weights"):
                renamed[at] = "embedding.word_embeddings"
        self._names[tensor] = _WRAPPERS.sub("", ".".join(renamed))
        # The adapters of packed experts, which peft freezes, have a test of their own.
        if not tensor.requires_grad and not re.search(r"weight[12]_lora_", name):
            self.untrained.append(tensor)

    def pieces(self, part, param, values, start=None):
        from megatron.core import mpu

        if param not in self._names:  # such as a second model's
            return []
        name = self._names[param]
        values = self._in_place(param, values, start)
        sections = self._sections.get(param, (1,))
        if param not in self._experts:
            return [Piece(part, name, mpu.get_tensor_model_parallel_rank(), sections, values)]
        prefix, _, last = name.rpartition(".")
        experts = self._experts[param]
        by_name = {name: values}
        if last in ("weight1", "weight2"):
            shape = (values.shape[0], -1) if last == "weight1" else (-1, values.shape[-1])
            names = [f"{prefix}.local_experts.{expert}.linear_fc{last[-1]}.weight" for expert in experts]
            by_name = dict(zip(names, values.view(len(experts), *shape).mT))
        elif "local_experts" in name and start is not None and getattr(param, "allreduce", True):
            # The distributed optimizer takes it for no expert's, so the expert-parallel ranks have it in common.
            before, number, after = re.fullmatch(r"(.*local_experts\.)(\d+)(.*)", name).groups()
            count = len(experts) * mpu.get_expert_model_parallel_world_size()
            by_name = {
                f"{before}{each}{after}": values for each in range(int(number) % len(experts), count, len(experts))
            }
        tp_rank = mpu.get_expert_tensor_parallel_rank()
        return [Piece(part, each, tp_rank, sections, by_name[each]) for each in by_name]

    def _in_place(self, param, values, start):
        from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

        shape = param.shape
        if param in self._flat_ranges:
            start, shape = self._flat_ranges[param]
        placed = torch.full(shape, torch.nan)
        local = getattr(values, "_local_tensor", values).detach()
        if not local.numel():
            return placed
        if hasattr(param, "placements"):
            sizes, offsets = compute_local_shape_and_global_offset(shape, param.device_mesh, param.placements)
            placed[tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes))] = local
        else:
            start = 0 if start is None or local.numel() == placed.numel() else start
            placed.view(-1)[start : start + local.numel()] = local.flatten()
        return placed


def _is_gated(mlp):
    return getattr(getattr(mlp, "config", None), "gated_linear_unit", False)


def _renumbering(names):
    """Return each name with its layer's position among the layers. Under --num-layer-list, their own numbers skip."""
    numbers = defaultdict(set)
    layers = {name: re.fullmatch(r"(.*?layers\.)(\d+)(\..*)", name) for name in names}
    for layer in filter(None, layers.values()):
        if layer[1].endswith("decoder.layers."):
            numbers[layer[1]].add(int(layer[2]))
    renamed = {name: name for name in names}
    for name, layer in layers.items():
        if layer and layer[1] in numbers:
            renamed[name] = f"{layer[1]}{sorted(numbers[layer[1]]).index(int(layer[2]))}{layer[3]}"
    return renamed


def _slices_of(run):
    """Return each tensor's TP slices in order, by part and name. Replicas must agree, and no element may be missing."""
    by_tp_rank = defaultdict(dict)
    renamed = _renumbering({piece.name for rank in run.ranks for piece in rank.pieces})
    for rank in run.ranks:
        for part, own_name, tp_rank, _, values in rank.pieces:
            name = renamed[own_name]
            known = by_tp_rank[part, name].get(tp_rank, values)
            assert ((known == values) | known.isnan() | values.isnan()).all(), f"replicas of {name} ({part}) differ"
            by_tp_rank[part, name][tp_rank] = torch.where(known.isnan(), values, known)
    slices = {key: [found[tp_rank] for tp_rank in sorted(found)] for key, found in by_tp_rank.items()}
    assert not [key for key, found in slices.items() if any(each.isnan().any() for each in found)], "gaps or NaN"
    assert any(found[0].any() for (part, _), found in slices.items() if part == "exp_avg"), "no moments were noted"
    return slices


def _joined(slices, shape, sections):
    """Join the slices along the dimension in which they are smaller than `shape`."""
    (dim,) = [dim for dim, size in enumerate(shape) if slices[0].shape[dim] != size]
    if dim:
        return torch.cat(slices, dim)
    parts = [each.split([len(each) * size // sum(sections) for size in sections]) for each in slices]
    return torch.cat([part for section in zip(*parts) for part in section])


def _assert_same_slices(found, expected, run):
    pieces = [piece for rank in run.ranks for piece in rank.pieces]
    renamed = _renumbering({piece.name for piece in pieces})
    sections = {renamed[piece.name]: piece.sections for piece in pieces}
    differing = []
    for (part, name), ours in found.items():
        theirs = expected[part, name]
        if ours[0].numel() < theirs[0].numel():
            ours = [_joined(ours, theirs[0].shape, sections[name])]
        elif ours[0].numel() > theirs[0].numel():
            theirs = [_joined(theirs, ours[0].shape, sections[name])]
        if len(ours) != len(theirs):  # TP leaves it whole
            theirs = theirs[:1] * len(ours)
        if not all(map(torch.equal, ours, theirs)):
            differing.append(f"{name} ({part})")
    assert not differing, f"these differ: {differing}"


def assert_same_state(resumed, unbroken):
    """Both runs began step 3 with the same weights and moments, in every place."""
    found = _slices_of(resumed)
    expected = _slices_of(unbroken)
    assert found.keys() == expected.keys(), sorted(found.keys() ^ expected.keys())[:8]
    _assert_same_slices(found, expected, unbroken)


def assert_stores_the_state_of(run, checkpoint):
    """The open checkpoint has the trained weights and the moments with which the run began step 3, in every place."""
    live = _slices_of(run)
    stored = {}
    for name in checkpoint.names("exp_avg"):
        for part in ("model", *MOMENTS):
            stored[part, _WRAPPERS.sub("", name)] = [checkpoint.read(name, part).float()]
    assert {key for key in stored if key[0] in MOMENTS} == {key for key in live if key[0] in MOMENTS}
    _assert_same_slices(stored, live, run)


def _logit_errors(resumed, unbroken):
    """Return the relative error of each token's logits, for the step's last sample. Zeros would have an error of 1."""
    found = _last_logits(resumed)
    expected = _last_logits(unbroken)
    length = min(len(found), len(expected))  # a micro-batch is padded to its longest sample
    return (found[:length] - expected[:length]).norm(dim=-1) / expected[:length].norm(dim=-1)


def _last_logits(run):
    ranks = [rank for rank in run.ranks if STEP in rank.logits]
    last = max(rank.dp_rank for rank in ranks)
    return torch.cat([rank.logits[STEP][-1] for rank in ranks if rank.dp_rank == last], dim=-1).float()


def assert_same_logits(resumed, unbroken):
    """The runs' logits agree as far as bf16 sums in another order do. Those can send single tokens to other experts."""
    assert _logit_errors(resumed, unbroken).median() < 0.05
