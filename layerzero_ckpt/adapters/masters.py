"""Mixed precision in Megatron's optimizers: the fp32 master is the weight, and the compute copy is derived."""

from __future__ import annotations

from typing import Any

import torch

from optim_state.wrappers import held_tensors, inner_optimizers, members

from ..layout.shards import NOTHING
from .slots import Live, local_of


def use_masters(live: Live, optimizer: Any) -> None:
    held, wrappers = held_tensors(optimizer), list(members(optimizer))
    distributed = [member for member in wrappers if "model_param_gbuf_map" in vars(member)]
    if not held and not distributed:
        return
    trained = {id(p) for inner in inner_optimizers(optimizer) for group in inner.param_groups for p in group["params"]}
    for slot in live.slots:
        if (master := held.get(id(slot.param))) is not None:
            slot.param, slot.data = master.tensor, local_of(master.tensor)
            if master.start is not None:
                slot.shard = slot.shard.narrow(master.start, master.start + slot.data.numel())
        elif distributed and slot.trainable and id(slot.param) not in trained:  # all of it is other ranks' share
            slot.shard, slot.data = NOTHING, slot.data.new_empty(0, dtype=torch.float32)

    @torch.no_grad()
    def derive_compute_copies() -> None:
        for member in wrappers:
            if hasattr(member, "_copy_main_params_to_model_params"):
                member._copy_main_params_to_model_params()
        for chunk in dict.fromkeys(chunk for member in distributed for chunk in member.model_chunks):
            chunk.start_param_sync(force_sync=True)

    live.after_load.append(derive_compute_copies)
