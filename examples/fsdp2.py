"""Train with FSDP2, stop, and go on with any number of ranks.

torchrun --nproc-per-node 2 examples/fsdp2.py ckpt 20
torchrun --nproc-per-node 3 examples/fsdp2.py ckpt 40

On SIGTERM it ends its step, saves once and exits.
"""

import logging
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from layerzero_ckpt import Checkpointer, KeepLast

root = sys.argv[1]
last_step = int(sys.argv[2])
logging.basicConfig(level=logging.INFO, format="%(message)s")
dist.init_process_group("gloo")

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))
fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
data = torch.Generator().manual_seed(1)
state = {"scheduler": scheduler, "data": data}

# A handler may run in the middle of a step, so it only takes note.
signals = []
signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))


def any_rank_is_preempted():
    count = torch.tensor(len(signals))
    dist.all_reduce(count)
    return count > 0


with Checkpointer(root, keep=[KeepLast(2)]) as checkpointer:
    restored = checkpointer.load(model, optimizer, state=state)
    steps_done = restored.iteration if restored else 0
    for step in range(steps_done + 1, last_step + 1):
        batch = torch.randn(24, 16, generator=data).chunk(dist.get_world_size())[dist.get_rank()]
        loss = nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if any_rank_is_preempted():
            checkpointer.save(step, model, optimizer, state=state)
            break
        if step % 10 == 0:
            checkpointer.save_async(step, model, optimizer, state=state)
            total = loss.detach()
            dist.all_reduce(total)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {total / dist.get_world_size():.6f}", flush=True)

dist.destroy_process_group()
