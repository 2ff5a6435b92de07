"""Each private name of torch's that we use still means what we take it to mean."""

import datetime
import inspect
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

from optim_state import torch_private
from tests.rigs.ranks import run_ranks


class Customised(nn.Linear):
    """Saves one more entry, and notes what it is asked to load."""

    _version = 7

    def __init__(self):
        super().__init__(2, 2, bias=False)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "more"] = 1

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.loaded_version = metadata["version"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.fixture
def module():
    module = nn.Linear(2, 2, bias=False)
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("cache", torch.ones(1), persistent=False)
    module.child = nn.BatchNorm1d(2)
    module.same_child = module.child
    return module


@pytest.fixture
def optimizer(module):
    return torch.optim.SGD(module.parameters())


def test_own_parameters(module):
    assert torch_private.own_parameters(module) == {"weight": module.weight, "bias": None}


def test_own_buffers(module):
    assert torch_private.own_buffers(module) == {"kept": module.kept, "cache": module.cache}


def test_child_modules(module):
    assert torch_private.child_modules(module) == {"child": module.child, "same_child": module.child}


def test_non_persistent_buffer_names(module):
    assert torch_private.non_persistent_buffer_names(module) == {"cache"}


def test_has_state_dict_hooks(module):
    assert not torch_private.has_state_dict_hooks(module)
    module.register_state_dict_post_hook(lambda *_: None)
    assert torch_private.has_state_dict_hooks(module)


def test_overrides_saving(module):
    assert not torch_private.overrides_saving(module)
    assert torch_private.overrides_saving(Customised())
    assert "more" in Customised().state_dict()


def test_own_state_dict(module):
    assert torch_private.own_state_dict(module) == {"weight": module.weight, "kept": module.kept}
    assert list(torch_private.own_state_dict(Customised())) == ["weight", "more"]


def test_customises_loading(module):
    assert not torch_private.customises_loading(module)
    module.register_load_state_dict_pre_hook(lambda *_: None)
    assert torch_private.customises_loading(module)
    customised = Customised()
    assert torch_private.customises_loading(customised)
    customised.load_state_dict(customised.state_dict(), strict=False)
    assert customised.loaded_version == 7


def test_load_own_state_dict(module):
    state = {"kept": torch.full((1,), 5.0), "weight": torch.zeros(9), "child.weight": torch.zeros(2)}
    torch_private.load_own_state_dict(module, state)
    assert module.kept.item() == 5
    assert module.child.weight.tolist() == [1, 1]
    customised = Customised()
    torch_private.load_own_state_dict(customised, {})
    assert customised.loaded_version == 7


def test_version_counter():
    tensor = torch.zeros(2)
    before = torch_private.version_counter(tensor)
    tensor.sum()
    assert torch_private.version_counter(tensor) == before
    tensor[:1].add_(1)
    assert torch_private.version_counter(tensor) > before
    with torch.inference_mode():
        assert torch_private.version_counter(torch.zeros(2).add_(1)) == 0


def test_flatten_tensors():
    tensors = [torch.arange(4).view(2, 2).t(), torch.tensor(9), torch.arange(0)]
    assert torch_private.flatten_tensors(tensors).tolist() == [0, 2, 1, 3, 9]


def test_sparse_indices_and_values():
    uncoalesced = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,), check_invariants=True)
    indices, values = torch_private.sparse_indices_and_values(uncoalesced)
    assert indices.tolist() == [[1, 1]]
    assert values.tolist() == [2, 3]


@pytest.mark.parametrize(("dtype", "takes_dtype"), [(torch.float32, False), (torch.float8_e4m3fn, True)])
def test_tensor_rebuilder(dtype, takes_dtype):
    rebuild, arguments = torch.zeros(2, 3, dtype=dtype).__reduce_ex__(2)
    assert torch_private.tensor_rebuilder(takes_dtype=takes_dtype) is rebuild
    assert arguments[1:6] == (0, (2, 3), (3, 1), False, {})
    assert arguments[6:] == ((dtype,) if takes_dtype else ())


def test_has_optimizer_state_dict_hooks(optimizer):
    assert not torch_private.has_optimizer_state_dict_hooks(optimizer)
    optimizer.register_state_dict_post_hook(lambda *_: None)
    assert torch_private.has_optimizer_state_dict_hooks(optimizer)


def test_is_hook_table(optimizer):
    registrars = [name for name in dir(optimizer) if name.startswith("register_")]
    for name in registrars:
        getattr(optimizer, name)(print)
    tables = {name for name, value in vars(optimizer).items() if isinstance(value, dict) and print in value.values()}
    assert len(tables) == len(registrars) > 0
    assert set(filter(torch_private.is_hook_table, vars(optimizer))) == tables


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcp_storage_info(tmp_path):
    import torch.distributed.checkpoint as dcp

    dcp.save({"weight": torch.ones(2)}, checkpoint_id=tmp_path, no_dist=True)
    (theirs,) = pickle.loads((tmp_path / ".metadata").read_bytes()).storage_data.values()
    ours = torch_private.dcp_storage_info(theirs.relative_path, theirs.offset, theirs.length)
    assert type(ours) is type(theirs)
    assert (ours.relative_path, ours.offset, ours.length) == (theirs.relative_path, theirs.offset, theirs.length)


def _observe_on_a_rank():
    """What the functions that need a process group give, by name."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor import Shard, distribute_tensor

    seen = {}
    mesh = init_device_mesh("cpu", (2,))
    sharded = distribute_tensor(torch.arange(3.0), mesh, [Shard(0)])
    seen["local"] = torch_private.local_tensor(sharded).tolist()
    seen["box"] = torch_private.local_shape_and_offset(sharded.shape, mesh, sharded.placements)

    store = torch_private.default_store()
    store.set(f"from {dist.get_rank()}", str(dist.get_rank()))
    seen["message"] = store.get(f"from {1 - dist.get_rank()}")

    seen["timeout"] = torch_private.timeout_of(dist.new_group(timeout=datetime.timedelta(seconds=77)))

    seen["overlaps"] = []
    for overlaps in (False, True):
        params = nn.Linear(2, 2).parameters()
        zero = ZeroRedundancyOptimizer(params, torch.optim.SGD, overlap_with_ddp=overlaps, lr=1)
        seen["overlaps"].append(torch_private.overlaps_with_ddp(zero))

    for use_orig_params in (False, True):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False))
        names = {id(param): name for name, param in model.named_parameters()}
        kept_alive = list(model.parameters())
        unit = FullyShardedDataParallel(
            model, device_id=torch.device("cpu"), use_orig_params=use_orig_params, ignored_states=kept_alive[2:]
        )
        flat = torch_private.flat_handle(unit).flat_param
        seen[use_orig_params] = {
            "numel": flat.numel(),
            "is_flat": torch_private.is_flat_parameter(flat),
            "names": list(torch_private.flat_parameter_names(flat)),
            "originals": [names[id(param)] for param in torch_private.flat_parameter_originals(flat)],
            "ignored": [names[id(param)] for param in torch_private.ignored_parameters(unit)],
        }
    seen["fsdp"] = _observe_fsdp(mesh)
    dist.barrier()
    return seen


def _observe_fsdp(mesh):
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
    from torch.distributed.tensor import Shard, distribute_tensor

    def wrap(model, **options):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)

    seen = {}
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    numbers = {module: number for number, module in enumerate(model)}
    unit = wrap(model, use_orig_params=True)
    handle = torch_private.flat_handle(unit)
    seen["members"] = [
        ([(numbers[owner], name) for owner, name in member.registrations], tuple(member.shape), *member[2:])
        for member in torch_private.flat_parameter_members(handle.flat_param)
    ]

    sample = torch.ones(2)
    unit(sample)
    handle.unshard()  # as a prefetch does
    seen["sizes"] = [handle.flat_param.numel()]
    torch_private.fsdp_reshard(handle)
    seen["sizes"].append(handle.flat_param.numel())

    with torch.no_grad():
        handle.unshard()
        handle.reshard(False)  # keeps the gathered copy
        handle.flat_param.zero_()
        torch_private.fsdp_drop_gathered(handle)
        seen["output_after_zeroing"] = unit(sample).tolist()

    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    hybrid = wrap(
        nn.Linear(2, 2), sharding_strategy=ShardingStrategy.HYBRID_SHARD, process_group=(mesh.get_group(), alone)
    )
    unsharded = wrap(nn.Linear(2, 2), sharding_strategy=ShardingStrategy.NO_SHARD)
    groups = [torch_private.fsdp_replica_group(each) for each in (unit, hybrid, unsharded)]
    seen["replicas"] = [group and dist.get_process_group_ranks(group) for group in groups]

    grid = type(mesh)("cpu", [[0, 1]], mesh_dim_names=("dp", "tp"))
    cut = nn.Linear(2, 2, bias=False)
    cut.weight = nn.Parameter(distribute_tensor(cut.weight, grid["tp"], [Shard(0)]))
    over_dtensors = wrap(cut, device_mesh=grid["dp"], use_orig_params=True)
    seen["dtensors"] = [torch_private.fsdp_wraps_dtensors(torch_private.flat_handle(u)) for u in (unit, over_dtensors)]
    return seen


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(2, _observe_on_a_rank)


def test_local_tensor(ranks):
    assert [rank["local"] for rank in ranks] == [[0, 1], [2]]
    plain = torch.ones(1)
    assert torch_private.local_tensor(plain) is plain


def test_local_shape_and_offset(ranks):
    assert [rank["box"] for rank in ranks] == [((2,), (0,)), ((1,), (2,))]


def test_default_store(ranks):
    assert [rank["message"] for rank in ranks] == [b"1", b"0"]


def test_timeout_of(ranks):
    assert [rank["timeout"] for rank in ranks] == [77, 77]


def test_overlaps_with_ddp(ranks, optimizer):
    assert ranks[0]["overlaps"] == [False, True]
    assert not torch_private.overlaps_with_ddp(optimizer)


def test_flat_handle(ranks, module):
    assert ranks[0][False]["numel"] == 3
    assert torch_private.flat_handle(module) is None


def test_is_flat_parameter(ranks, module):
    assert ranks[0][False]["is_flat"]
    assert not torch_private.is_flat_parameter(module.weight)


def test_flat_parameter_names(ranks):
    assert ranks[0][False]["names"] == ["0.weight", "0.bias"]


def test_flat_parameter_originals(ranks):
    assert ranks[0][False]["originals"] == []
    assert ranks[0][True]["originals"] == ["0.weight", "0.bias"]


def test_flat_parameter_members(ranks):
    weight = [(0, "weight"), (1, "weight")]
    bias = [(0, "bias")]
    assert ranks[0]["fsdp"]["members"] == [(weight, (2, 2), 0, 0, 3), (bias, (2,), 0, 0, 0)]
    assert ranks[1]["fsdp"]["members"] == [(weight, (2, 2), 3, 0, 1), (bias, (2,), 0, 1, 2)]


def test_fsdp_reshard(ranks):
    assert ranks[0]["fsdp"]["sizes"] == [6, 3]


def test_fsdp_drop_gathered(ranks):
    assert ranks[0]["fsdp"]["output_after_zeroing"] == [0, 0]


def test_fsdp_replica_group(ranks):
    assert ranks[1]["fsdp"]["replicas"] == [None, [1], [0, 1]]


def test_fsdp_wraps_dtensors(ranks):
    assert ranks[0]["fsdp"]["dtensors"] == [False, True]


def test_ignored_parameters(ranks, module):
    assert ranks[0][False]["ignored"] == ["1.weight"]
    assert torch_private.ignored_parameters(module) is None


def two_tensor():
    from torch.testing._internal.two_tensor import TwoTensor

    return TwoTensor(torch.ones(2), torch.zeros(2))


def test_is_flattenable():
    assert torch_private.is_flattenable(two_tensor())
    assert not torch_private.is_flattenable(nn.Parameter(torch.ones(2)))


def test_flatten_subclass():
    inner, _ = torch_private.flatten_subclass(two_tensor())
    assert {name: tensor.tolist() for name, tensor in inner.items()} == {"a": [1, 1], "b": [0, 0]}


def test_unflatten_subclass():
    tensor = two_tensor()
    inner, context = torch_private.flatten_subclass(tensor)
    again = torch_private.unflatten_subclass(type(tensor), inner, context, tensor.shape, tensor.stride())
    assert type(again) is type(tensor)
    assert (again.a.tolist(), again.b.tolist()) == ([1, 1], [0, 0])


def test_tensor_without_data():
    class Named(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise LookupError(func.overloadpacket.__name__)

    tensor = torch_private.tensor_without_data(Named, (1 << 40, 2), torch.bfloat16)
    assert (tensor.shape, tensor.dtype) == ((1 << 40, 2), torch.bfloat16)
    with pytest.raises(LookupError, match="add"):
        tensor + 1


def test_calls_step_hooks():
    class Replaced(torch.optim.SGD):
        pass

    optimizer = Replaced([nn.Parameter(torch.ones(1))])
    assert torch_private.calls_step_hooks(optimizer)
    Replaced.step = lambda self: None
    assert not torch_private.calls_step_hooks(optimizer)


def test_step_hooks():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    optimizer.register_step_pre_hook(print)
    assert torch_private.step_hooks(optimizer) == [print]


def test_add_first_step_hook():
    optimizer, calls = torch.optim.SGD([nn.Parameter(torch.ones(1))]), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("theirs"))
    torch_private.add_first_step_hook(optimizer, lambda *_: calls.append("ours"))
    optimizer.step()
    assert calls == ["ours", "theirs"]


def test_copy_each():
    targets = (torch.zeros(2), torch.zeros(3))
    torch_private.copy_each(targets, (torch.ones(2), torch.arange(3.0)))
    assert [target.tolist() for target in targets] == [[1, 1], [0, 1, 2]]


def test_every_function_has_a_test():
    functions = [name for name, _ in inspect.getmembers(torch_private, inspect.isfunction)]
    functions.remove("NamedTuple")
    assert functions
    assert [name for name in functions if f"test_{name}" not in globals()] == []
