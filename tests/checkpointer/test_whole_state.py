"""All that an optimizer, its wrapper or a module keeps comes back. The oracle is the run that was never stopped."""

import copy
import types

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer

from layerzero_ckpt import Checkpointer, CheckpointError, PerRank
from tests.rigs.optimizers import Lookahead
from tests.rigs.plain import OLD_TORCH, assert_same, cli, wrap
from tests.rigs.ranks import run_ranks

both_saves = pytest.mark.parametrize("method", ["save", "save_async"])


def train(model, optimizer, inputs=lambda: torch.randn(4, 64)):
    for _ in range(3):
        model.zero_grad()
        model(inputs()).square().mean().backward()
        optimizer.step()
    return copy.deepcopy(model.state_dict())


def resumed(root, make, method="save", **options):
    """Asserts that a resume goes on as the unbroken run does. Gives both jobs."""
    torch.manual_seed(0)
    first = make()
    train(*first, **options)
    with Checkpointer(root) as saver:
        getattr(saver, method)(3, *first)
        unbroken = train(*first, **options)
        second = make()
        saver.load(*second)
    assert_same(train(*second, **options), unbroken)
    return first, second


def linear(kind):
    model = nn.Linear(64, 64)
    return model, kind(model.parameters())


class Counting(torch.optim.SGD):
    """As MADGRAD, it counts its steps under a key that is no parameter."""

    def step(self):
        count = self.state.setdefault("k", torch.zeros(1)).add_(1)
        for param in self.param_groups[0]["params"]:
            param.grad /= count
        super().step()


class MergedLookahead(Lookahead):
    def state_dict(self):
        return {**self.optimizer.state_dict(), "count": self.count, "slow": self.slow}

    def load_state_dict(self, state):
        super().load_state_dict({"inner": state, **state})


class Marked(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


class Particular(torch.optim.Optimizer):
    """Its state has a dtype, strides, a class and an attribute of its own, and at first another dtype."""

    def __init__(self, params):
        super().__init__(params, {})
        self.weight = self.param_groups[0]["params"][0]
        self.state[self.weight]["wide"] = torch.zeros_like(self.weight)

    @torch.no_grad()
    def step(self):
        state, grad = self.state[self.weight], self.weight.grad
        if "columns" not in state:
            state.update(columns=torch.zeros(64, 64).T, marked=torch.zeros(64, 64).as_subclass(Marked))
            state.update(bases=[torch.rand(3, 5).T], factor=torch.rand(5, 3).T)
            state["marked"].scale = 0.25
        state["wide"] = state["wide"].double() + grad.double() / 3
        state["columns"].add_(grad)
        state["marked"].add_(grad * state["marked"].scale)
        self.weight.sub_(0.1 * (state["wide"] + state["columns"] + state["marked"]))


@both_saves
@pytest.mark.parametrize("kind", [Counting, Lookahead, MergedLookahead])
def test_state_apart_from_any_parameter_resumes(kind, method, tmp_path):
    resumed(tmp_path, lambda: linear(kind), method)
    status, _, error = cli("convert", tmp_path, tmp_path / "dcp", "--to", "dcp")
    assert status and "--part model" in error


def test_a_wrappers_state_with_no_place_or_no_source_is_named(tmp_path, caplog):
    with Checkpointer(tmp_path) as saver:
        saver.save(1, *linear(Lookahead))
        with pytest.raises(CheckpointError, match=r"no place in the job.*\n  optimizer_wrapper"):
            saver.load(*linear(torch.optim.Adam))
        saver.load(*linear(torch.optim.Adam), allow_missing="optimizer_wrapper")
        saver.save(2, *linear(torch.optim.Adam))
        saver.load(*linear(Lookahead))
        assert "starts afresh: Lookahead" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bound", "copying", "zero"])
def test_a_wrapper_that_only_passes_the_state_dict_on_adds_nothing(kind, tmp_path):
    def make():
        model = nn.Sequential(nn.Linear(64, 8))
        model.blocks = []
        model = wrap(model, "ddp" if kind == "zero" else "fsdp2")
        if kind == "zero":
            inner = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        else:
            inner = torch.optim.Adam(model.parameters())
        state_dict = inner.state_dict if kind == "bound" else lambda: copy.deepcopy(inner.state_dict())
        return model, types.SimpleNamespace(optimizer=inner, step=inner.step, state_dict=state_dict)

    run_ranks(2, lambda: resumed(tmp_path, make) and None)


def test_a_state_dict_entry_that_is_no_plain_value_is_named_and_an_unsaved_buffer_in_it_returns(tmp_path, caplog):
    class Counted(nn.Linear):
        def __init__(self, seen):
            super().__init__(2, 2)
            self.register_buffer("seen", torch.tensor(seen), persistent=False)

        def state_dict(self):
            return {**super().state_dict(), "seen": self.seen, "config": object()}

        def load_state_dict(self, state):
            self.seen.copy_(state["seen"])

    with Checkpointer(tmp_path) as saver:
        saver.save(1, Counted(1007))
        saver.load(other := Counted(1000))
    assert other.seen == 1007 and "Counted.state_dict() is not saved: config" in caplog.text


def test_what_a_hook_adds_to_an_optimizers_state_dict_is_refused(tmp_path):
    model, optimizer = linear(torch.optim.Adam)
    optimizer.register_state_dict_post_hook(lambda _, state: state.update(clip_history=[1.0]))
    with Checkpointer(tmp_path) as saver, pytest.raises(CheckpointError, match="clip_history"):
        saver.save(1, model, optimizer)


def test_an_entry_that_a_megatron_optimizer_adds_is_refused(tmp_path):
    megatron_optimizer = type("MegatronOptimizer", (Lookahead,), {})
    with Checkpointer(tmp_path) as saver, pytest.raises(CheckpointError, match="count, slow, which would be lost"):
        saver.save(1, *linear(megatron_optimizer))


@both_saves
def test_state_returns_in_its_dtype_strides_and_class(method, tmp_path):
    def forms(optimizer):
        state = dict(optimizer.state[optimizer.weight])
        state["bases"] = state["bases"][0]
        return {key: (type(value), value.dtype, value.stride(), vars(value)) for key, value in state.items()}

    (_, first), (_, second) = resumed(tmp_path, lambda: linear(Particular), method)
    assert forms(second) == forms(first)


@both_saves
@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_torchaos_low_bit_state_resumes_still_quantised(kind, method, tmp_path):
    low_bit = getattr(pytest.importorskip("torchao.optim"), kind)
    with torch.compiler.set_stance("force_eager"):
        (_, first), (model, second) = resumed(tmp_path, lambda: linear(low_bit), method)
    assert type(second.state[model.weight]["exp_avg"]) is type(next(iter(first.state.values()))["exp_avg"])
    assert type(second.state[model.weight]["exp_avg"]) is not torch.Tensor
    with Checkpointer(tmp_path) as saver, pytest.raises(CheckpointError, match="another optimizer's own form"):
        saver.load(*linear(torch.optim.AdamW))


@pytest.mark.slow
@pytest.mark.skipif(OLD_TORCH, reason="torchao is not installed there")
def test_low_bit_state_under_fsdp2_resumes_on_its_layout_and_is_refused_on_another(tmp_path):
    low_bit = pytest.importorskip("torchao.optim").AdamW8bit

    def make():
        model = nn.Sequential(nn.Linear(64, 256))
        model.blocks = []
        return wrap(model, "fsdp2"), low_bit(model.parameters())

    def run():
        with torch.compiler.set_stance("force_eager"):
            resumed(tmp_path, make)

    def refused():
        with Checkpointer(tmp_path) as saver, pytest.raises(CheckpointError, match=r"cannot be re-cut.*\n  0.weight"):
            saver.load(*make())

    run_ranks(2, run)
    run_ranks(1, refused)


@both_saves
@pytest.mark.parametrize(
    "kind", [torch.optim.SparseAdam, torch.optim.Adagrad, lambda params: torch.optim.SGD(params, momentum=0.9)]
)
def test_sparse_gradients_resume(kind, method, tmp_path):
    def make():
        model = nn.Embedding(20, 4, sparse=True)
        return model, kind(list(model.parameters()))

    resumed(tmp_path, make, method, inputs=lambda: torch.randint(20, (5,)))


def test_the_state_of_a_group_that_the_job_has_not_added_yet_is_named(tmp_path, caplog):
    model = nn.Sequential(nn.Linear(64, 4), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model[1].parameters())
    optimizer.add_param_group({"params": model[0].parameters()})
    train(model, optimizer)
    with Checkpointer(tmp_path) as saver:
        saver.save(3, model, optimizer, ema=copy.deepcopy(model))
        saver.load(model, optimizer, ema=copy.deepcopy(model))
        assert not caplog.text
        with pytest.raises(CheckpointError, match=r"no place in the job.*\n  0.bias\n  0.weight\n  ema"):
            saver.load(model, torch.optim.Adam(model[1].parameters()))
        saver.load(model, torch.optim.Adam(model[1].parameters()), allow_missing=["0.*", "ema"])


@pytest.mark.filterwarnings("ignore")
def test_buffers_that_size_themselves_resume_as_under_load_state_dict(tmp_path):
    from torch.ao import quantization

    def make():
        model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 3), quantization.DeQuantStub())
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model.train())

    model, oracle, again = make(), make(), make()
    model(torch.randn(8, 4))
    oracle.load_state_dict(model.state_dict())
    with Checkpointer(tmp_path) as saver:
        saver.save(1, model)
        saver.load(again)
    assert_same(again.state_dict(), oracle.state_dict())
    inputs = torch.randn(8, 4)
    assert_same(again(inputs), oracle(inputs))


def test_a_buffer_of_another_shape_is_an_error_where_load_state_dict_has_one(tmp_path):
    def make(width):
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(width, affine=False))

    with Checkpointer(tmp_path) as saver:
        saver.save(1, make(3))
        with pytest.raises(CheckpointError, match=r"running_mean: \[3\] stored, \[4\] in the model"):
            saver.load(make(4))


class Overriding(nn.Linear):
    updates = 0

    def state_dict(self, **options):
        state = super().state_dict(**options)
        if self.updates:
            state[options.get("prefix", "") + "updates"] = self.updates
        return state

    def load_state_dict(self, state):
        self.updates = state.pop("updates")
        super().load_state_dict(state)


class Hooked(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.updates = 0
        self.register_state_dict_post_hook(Hooked.add)
        self.register_load_state_dict_pre_hook(Hooked.take)

    def add(self, state, prefix, _):
        state[prefix + "weight"] = state[prefix + "weight"].half()
        state[prefix + "updates"] = torch.tensor(self.updates)

    def take(self, state, prefix, *_):
        self.updates = int(state.pop(prefix + "updates"))


class WithExtraState(nn.Linear):
    updates = 0

    def get_extra_state(self):
        return self.updates

    def set_extra_state(self, updates):
        self.updates = updates


@pytest.mark.parametrize("kind", [Overriding, Hooked, WithExtraState])
def test_what_a_model_or_an_ema_module_adds_to_its_state_dict_returns(kind, tmp_path, caplog):
    model, ema, other, other_ema = (nn.Sequential(kind(3, 3)) for _ in range(4))
    model[0].updates, ema[0].updates = 5, 7
    with Checkpointer(tmp_path) as saver:
        saver.save(1, model, ema=ema)
        saver.load(other, ema=other_ema)
    assert (other[0].updates, other_ema[0].updates) == (5, 7)
    assert_same((other[0].weight, other_ema[0].weight), (model[0].weight, ema[0].weight))
    assert not caplog.text


def test_such_an_entry_also_comes_from_a_state_dict_that_torch_saved(tmp_path, caplog):
    model, other = Hooked(3, 3), Hooked(3, 3)
    model.updates = 5
    torch.save(model.state_dict(), tmp_path / "own.pt")
    torch.save(nn.Linear(3, 3).state_dict(), tmp_path / "plain.pt")
    with Checkpointer(tmp_path / "run") as saver:
        saver.load(other, base=tmp_path / "own.pt")
        saver.load(other, base=tmp_path / "plain.pt")
    assert other.updates == 5 and "not stored, and stay as they are: updates" in caplog.text


@pytest.mark.parametrize("saved_at", [3, 8])
@pytest.mark.parametrize(("shuffle", "workers"), [(False, 0), (True, 0), (True, 1)])
def test_the_manuals_loop_with_a_stateful_loader_and_dropout_resumes_bit_for_bit(shuffle, workers, saved_at, tmp_path):
    loaders = pytest.importorskip("torchdata.stateful_dataloader")

    def run():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(1, 16), nn.Dropout(0.5), nn.Linear(16, 1))
        optimizer = torch.optim.AdamW(model.parameters())
        loader = loaders.StatefulDataLoader(torch.arange(16.0)[:, None], 2, shuffle=shuffle, num_workers=workers)
        state, seen = {"loader": PerRank(loader)}, {}
        with Checkpointer(tmp_path) as saver:
            restored = saver.load(model, optimizer, state=state)
            batches = (batch for _ in range(9) for batch in loader)
            for step in range(restored.iteration + 1 if restored else 1, 13):
                batch = next(batches)
                optimizer.zero_grad()
                loss = model(batch).square().mean()
                loss.backward()
                optimizer.step()
                seen[step] = batch.flatten().tolist(), loss.item()
                if step == saved_at:
                    saver.save(step, model, optimizer, state=state)
        return seen

    unbroken = run()
    assert run() == {step: unbroken[step] for step in range(saved_at + 1, 13)}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("through_our_format", [False, True])
def test_a_dcp_checkpoint_with_an_epoch_and_a_scheduler_serves_as_a_base(through_our_format, tmp_path):
    def make():
        model, optimizer = linear(torch.optim.AdamW)
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])

    def rates(optimizer, scheduler, steps):
        return [(optimizer.step(), scheduler.step(), optimizer.param_groups[0]["lr"])[-1] for _ in range(steps)]

    model, optimizer, scheduler = make()
    train(model, optimizer)
    rates(optimizer, scheduler, 1)
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments, "epoch": 3, "scheduler": scheduler.state_dict()}
    dcp.save(state, checkpoint_id=tmp_path / "dcp", no_dist=True)
    if through_our_format:
        assert cli("convert", tmp_path / "dcp", tmp_path / "ours", "--to", "layerzero")[0] == 0
    other, its_optimizer, its_scheduler = make()
    with Checkpointer(tmp_path / "run") as saver:
        base = tmp_path / ("ours" if through_our_format else "dcp")
        assert saver.load(*make()[:2], base=base).state.keys() == {"epoch", "scheduler"}
        assert saver.load(other, its_optimizer, state={"scheduler": its_scheduler}, base=base).state == {"epoch": 3}
    assert_same(other.state_dict(), model.state_dict())
    assert rates(its_optimizer, its_scheduler, 3) == rates(optimizer, scheduler, 3) == [1e-3, 1e-4, 1e-4]
