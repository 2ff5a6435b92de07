"""One rank's share of one save: its live tensors, a private copy of everything small, and a schema of both."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import TypeGuard

import torch

from layerzero_ckpt.engine.save.dcp_view import DcpValue, match_leaves, memory_of
from layerzero_ckpt.engine.save.overlap import SteppedTensors, stepped_tensors
from layerzero_ckpt.engine.save.replicas import SharedKey, SharedValue
from layerzero_ckpt.engine.save.schema import OptimizerSchema, SchemaEntry, SnapshotSchema, StateRef, TensorSpec
from layerzero_ckpt.errors import Unsupported, UsageError
from layerzero_ckpt.formats.caveats import OPTIMIZER
from layerzero_ckpt.formats.checkpoint import part_of
from layerzero_ckpt.formats.native.document import describe_optimizer
from layerzero_ckpt.formats.training_state import StoredState
from layerzero_ckpt.messages import warn_once
from layerzero_ckpt.models.extra_state import is_empty
from layerzero_ckpt.serialization.pickler import Placeholder
from layerzero_ckpt.serialization.values import encode, holds_arrays, is_dense
from layerzero_ckpt.sharding.index import EMA, MODEL
from layerzero_ckpt.state.local_tensor import LocalModelState, LocalTensor
from layerzero_ckpt.state.optimizers import ParamGroup, TrainedParam, groups_of, is_elementwise, share_of
from layerzero_ckpt.state.rank_state import RankState
from layerzero_ckpt.tensors import composite_state
from layerzero_ckpt.tensors.composite_state import Form
from layerzero_ckpt.tensors.memory import has_memory
from optim_state import extras
from optim_state.mode import DerivedTensor, OptimizerMode, SavedTensor
from optim_state.state_spec import EMA_KEY, kind_of


@dataclass(frozen=True, eq=False, kw_only=True)
class Snapshot:
    """What one rank saves at one iteration.

    Attributes:
        tensors: The live tensor of each of the schema's entries.
        values: The encoded value of each of the schema's placeholders.
        left_out: The model's tensors that the save leaves to a base.
        digest_dtypes: For some of those, by name, the dtype to take the digest in.
        shared_values: Those of `values` that should be equal on all ranks that have their key.
        ema_in_optimizer: Whether the EMA weights are the optimizer's state.
        find_stepped: Tells which of `tensors` only the optimizer's step changes.
        dcp_values, dcp_files: For a view for torch.distributed.checkpoint: its small values, and this rank's files.
    """

    schema: SnapshotSchema
    tensors: Sequence[SavedTensor]
    values: Mapping[int, object]
    left_out: Sequence[LocalTensor]
    digest_dtypes: Mapping[str, torch.dtype]
    shared_values: Sequence[SharedValue]
    ema_in_optimizer: bool
    find_stepped: Callable[[], SteppedTensors]
    dcp_values: Sequence[DcpValue]
    dcp_files: Mapping[str, bytes]


def ignored_by_wrapper(model: LocalModelState) -> dict[str, torch.dtype]:
    """Return the frozen tensors that LayerZero's own save leaves out, in the form of `leave_out`."""
    if not model.is_layerzero:
        return {}
    return {tensor.name: tensor.data.dtype for tensor in model.tensors if tensor.ignored}


class SnapshotBuilder:
    """Numbers the tensors and the other values of a rank's state. No large tensor is read or copied.

    Making one takes the weights, and `finish` takes the rest. A device can start to copy the weights in between.

    Args:
        state: What the rank holds.
        must_save: The names of frozen weights that no base can supply.

    Attributes:
        tensors: Those that have a number so far.

    Raises:
        Unsupported: A tensor has no memory, or a value could not be read back.
    """

    def __init__(self, state: RankState, must_save: Set[str]) -> None:
        self.tensors: list[SavedTensor] = []
        self._state = state
        self._entries: list[SchemaEntry] = []
        self._values: dict[int, object] = {}
        self._shared_values: list[SharedValue] = []
        self._ema_in_optimizer = False
        self._save_optimizer = state.save_optimizer and state.optimizer is not None
        self._saved_weights: dict[str, TensorSpec] = {}
        self._numbers_by_memory: dict[Hashable, int] = {}
        self._left_out = self._add_weights(state.model, state.frozen.keys() - must_save)

    def finish(self, *, is_rank_0: bool = True) -> Snapshot:
        """Add the optimizer, the EMA and the small values, and return the snapshot.

        Raises:
            UsageError: The EMA does not fit the model or the optimizer.
        """
        state = self._state
        model = state.model
        extra_state = _encode_extra_state(model)
        groups = list(groups_of(model, state.optimizer))
        optimizer_schema = self._add_optimizer(groups)
        entries_before_ema = self._entries.copy()
        training_state = state.training_state
        for group in groups:
            if hasattr(group.optimizer, "num_updates"):
                training_state = training_state.with_fields(ema_updates=int(group.optimizer.num_updates))
        ema_extra_state = None
        if state.ema is not None:
            self._add_ema(model, state.ema)
            ema_extra_state = self._placeholder(_encode_extra_state(state.ema))

        has_unique_wrapped_names = len({tensor.wrapped_name for tensor in model.tensors}) == len(model.tensors)
        extra_state_placeholder = self._placeholder(extra_state)
        placeholders = {name: self._placeholder(value) for name, value in training_state.fields.items()}
        dcp_keys = None
        dcp_values: list[DcpValue] = []
        if state.dcp_view:
            leaves = state.dcp_view.state
            dcp_keys, dcp_values = match_leaves(leaves, self._entries, self._numbers_by_memory, has_values=is_rank_0)
        schema = SnapshotSchema(
            uses_wrapped_names=model.is_layerzero and has_unique_wrapped_names,
            entries=self._entries,
            optimizer=optimizer_schema,
            extra_state_keys=[owner.wrapped_name for owner in model.extra_state.values()],
            extra_state_names=list(extra_state),
            extra_state=extra_state_placeholder,
            ema_extra_state=ema_extra_state,
            training_state=StoredState(placeholders),
            dcp_keys=dcp_keys,
        )
        return Snapshot(
            schema=schema,
            tensors=self.tensors,
            values=self._values,
            left_out=self._left_out,
            digest_dtypes=state.frozen,
            shared_values=self._shared_values,
            ema_in_optimizer=self._ema_in_optimizer,
            find_stepped=functools.partial(stepped_tensors, model, groups, entries_before_ema, state.other_optimizers),
            dcp_values=dcp_values,
            dcp_files=state.dcp_view.files if state.dcp_view else {},
        )

    def _placeholder(self, value: object) -> Placeholder:
        number = len(self._values)
        self._values[number] = value
        return Placeholder(number)

    def _add_weights(self, model: LocalModelState, leave_out: Container[str]) -> list[LocalTensor]:
        """Add the model's weights to the snapshot, and return the tensors that are left to a base."""
        left_out = []
        for tensor in model.tensors:
            is_left_out = tensor.name in leave_out
            if tensor.spec.unused or (is_left_out and tensor.spec.tied_to):  # its original stands for a tied copy
                continue
            if is_left_out:
                _require_memory(tensor.data, tensor.name, MODEL)
                left_out.append(tensor)
                continue
            owner = TensorSpec.of(tensor)
            self._saved_weights[tensor.name] = owner
            number = self._add(owner, MODEL, tensor.true_values())
            self._cast(number)
        return left_out

    def _add_optimizer(self, groups: Sequence[ParamGroup]) -> OptimizerSchema | None:
        """Add the optimizer's state to the snapshot.

        Return None if the optimizer is not saved; EMA weights in its state are saved even so.
        """
        trained: list[list[TensorSpec]] = []
        state = {}
        forms = {}
        keys_by_group = []
        for group in groups:
            keys = list(range(len(trained), len(trained) + len(group.params)))
            keys_by_group.append(keys)
            for key, (param, tensors) in zip(keys, group.params):
                saved = [tensor for tensor in tensors if tensor.name in self._saved_weights]
                trained.append([self._saved_weights[tensor.name] for tensor in saved])
                if not saved or not group.mode.state(param):
                    continue
                state[key], forms_of_param = self._add_param_state(group.mode, TrainedParam(param, saved))
                if forms_of_param:
                    forms[key] = forms_of_param
        self._ema_in_optimizer = any(EMA_KEY in refs for refs in state.values())
        if not self._save_optimizer:
            return None
        return OptimizerSchema(
            trained=trained,
            state=state,
            param_groups=[self._add_options(group, keys) for group, keys in zip(groups, keys_by_group)],
            group_owners=self._placeholder(self._describe_owners(groups)),
            state_forms=self._placeholder(forms),
        )

    def _add_ema(self, model: LocalModelState, ema: LocalModelState) -> None:
        if self._ema_in_optimizer:
            raise UsageError(
                "Both the optimizer and ema= hold EMA weights.", remedy="Pass the module in state= instead."
            )
        weights = {name: tensor for tensor in model.tensors for name in tensor.all_names}
        shapes = {name: tensor.spec.shape for name, tensor in weights.items()}
        unlike = [average.name for average in ema.tensors if shapes.get(average.name) != average.spec.shape]
        if unlike:
            raise UsageError(
                f"The EMA module must have the model's names and shapes, but differs in: {', '.join(unlike)}."
            )
        for average in ema.tensors:
            weight = self._saved_weights.get(average.name)
            if weight is None:
                continue
            owner = TensorSpec.of(average)
            if owner.replicas is None and owner.shard == weight.shard:  # an unwrapped average of replicas
                owner = owner._replace(replicas=weight.replicas)
            self._add(owner, EMA, average.data)

    def _add(self, owner: TensorSpec, part: str | None, tensor: SavedTensor) -> int:
        if isinstance(tensor, torch.Tensor):
            _require_memory(tensor, owner.spec.name, part)
        self._entries.append(SchemaEntry(owner, part, tensor.dtype, tensor.shape))
        if self._state.dcp_view and isinstance(tensor, torch.Tensor):
            self._numbers_by_memory[memory_of(tensor)] = len(self.tensors)
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _cast(self, number: int) -> None:
        """Have a weight stored in the dtype that the job asks for. It is converted a slice at a time."""
        dtype = self._state.dtype
        weight = self.tensors[number]
        if dtype in (None, weight.dtype) or not weight.dtype.is_floating_point or not isinstance(weight, torch.Tensor):
            return
        like = weight.new_empty((), dtype=dtype).expand(weight.shape)
        self.tensors[number] = DerivedTensor(like, [weight.contiguous()], lambda values: values.to(dtype))
        self._entries[number] = self._entries[number]._replace(dtype=like.dtype)

    def _add_param_state(
        self, mode: OptimizerMode, trained: TrainedParam
    ) -> tuple[dict[str, StateRef], dict[str, Form]]:
        """Add one parameter's optimizer state.

        Return where each state went, and how any elementwise one is unlike the parameter.
        """
        refs: dict[str, StateRef] = {}
        forms = {}
        param = trained.param
        first = trained.tensors[0]
        for key, value in mode.state(param).items():
            if not self._save_optimizer and key != EMA_KEY:
                continue
            if is_elementwise(key, value, param, first):
                refs[key] = self._add_elementwise(mode, trained, key, value)
                form = composite_state.form_of(value, param)
                if form:
                    forms[key] = encode(form, f"the optimizer's {key} of {first.name}")
            elif _is_plain_array(value):  # it has bytes to copy with the large ones
                refs[key] = self._add(self._saved_weights[first.name], None, value)
            else:
                encoded = encode(composite_state.pack(value, param), f"the optimizer's {key} of {first.name}")
                refs[key] = self._placeholder(encoded)
                if first.shard.numel and holds_arrays(encoded):
                    self._shared_values.append(SharedValue(SharedKey(part_of(key), first.name, first.shard), encoded))
        return refs, forms

    def _add_elementwise(self, mode: OptimizerMode, trained: TrainedParam, key: str, state: torch.Tensor) -> StateRef:
        numbers = []
        for tensor in trained.tensors:
            values = mode.true_values(trained.param, key, share_of(state, tensor))
            numbers.append(self._add(self._saved_weights[tensor.name], part_of(key), values))
        is_flat_parameter = trained.tensors[0].flat_offset is not None
        return numbers if is_flat_parameter else numbers[0]

    def _add_options(self, group: ParamGroup, keys: list[int]) -> dict[str, Placeholder | list[int]]:
        encoded = encode(group.mode.options(group.options), "the optimizer's param_groups")
        placeholders = {name: self._placeholder(value) for name, value in encoded.items()}
        return {**placeholders, "params": keys}

    def _describe_owners(self, groups: Sequence[ParamGroup]) -> list[object]:
        """Describe each group's optimizer: its class, and what it keeps apart from any parameter."""
        by_optimizer: dict[int, object] = {}
        for group in groups:
            if id(group.optimizer) in by_optimizer:
                continue
            kind = kind_of(group.optimizer)
            attributes = extras.attributes_of(group.optimizer)
            shared_state = extras.shared_state_of(group.optimizer)
            wrapper_state = extras.wrapper_state_of(group.wrapper, group.wrapped)
            description = encode(describe_optimizer(kind, attributes, shared_state, wrapper_state), "the optimizer")
            by_optimizer[id(group.optimizer)] = description
            if attributes or shared_state or wrapper_state is not None:
                self._shared_values.append(SharedValue(SharedKey(OPTIMIZER, kind, None), description))
        return [by_optimizer[id(group.optimizer)] for group in groups]


def _require_memory(tensor: torch.Tensor, name: str, part: str | None) -> None:
    if not has_memory(tensor):
        raise Unsupported(
            f"{name} ({part or 'optimizer state'}) has no memory of its own: its storage has been freed, as offloading "
            "does, or it is on the meta device.",
            remedy="Bring it back before the save.",
        )


def _is_plain_array(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and is_dense(value) and value.numel() > 0 and value.is_contiguous()


def _encode_extra_state(model: LocalModelState) -> dict[str, object]:
    """Encode what the modules keep besides parameters and buffers, by name."""
    encoded = {}
    for name, owner in model.extra_state.items():
        value = owner.module.get_extra_state()
        if not is_empty(value):
            encoded[name] = encode(value, name)
    for custom in model.custom_modules:
        for key, value in custom.entries.items():
            name = custom.prefix + key
            try:
                if not is_empty(value):
                    encoded[name] = encode(value, name)
            except Unsupported as error:  # mostly a configuration object, which is no reason to lose the weights
                warn_once(f"An entry of {type(custom.module).__name__}.state_dict() is not saved: {error}")
    return encoded
