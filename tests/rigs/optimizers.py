"""Optimizers that lay out their state in other ways than torch's."""

import torch


class Lookahead:
    def __init__(self, params):
        self.optimizer, self.count = torch.optim.Adam(params), 0
        self.slow = [param.detach().clone() for param in self.optimizer.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self):
        self.optimizer.step()
        self.count += 1
        for slow, param in zip(self.slow, self.optimizer.param_groups[0]["params"]) if self.count % 2 == 0 else ():
            param.copy_(slow.lerp_(param, 0.5))

    def state_dict(self):
        return {"inner": self.optimizer.state_dict(), "count": self.count, "slow": self.slow}

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state["inner"])
        self.count, self.slow = state["count"], state["slow"]


class GroupStep(torch.optim.Optimizer):
    """Adam as the fused ones lay it out: one step for each group, and optionally EMA with a warm-up counter."""

    def __init__(self, params, lr=1e-2, tensor_step=False, ema=False, foreach=None):
        super().__init__(params, {"lr": lr})
        self.first = torch.zeros(1, dtype=torch.int64) if tensor_step else 0
        self.ema, self.num_updates = ema, 0

    @torch.no_grad()
    def step(self):
        self.num_updates += self.ema
        for group in self.param_groups:
            group["step"] = group.get("step", self.first) + 1
            for p in group["params"]:
                if not (state := self.state[p]):
                    state.update(exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
                    state.update({"ema_params": p.clone()} if self.ema else {})
                state["exp_avg"].lerp_(p.grad, 0.1)
                state["exp_avg_sq"].lerp_(p.grad**2, 0.001)
                p -= group["lr"] * state["exp_avg"] / (1 - 0.9 ** int(group["step"])) / (state["exp_avg_sq"].sqrt() + 1)
                if self.ema:
                    state["ema_params"].lerp_(p, 9 / (10 + self.num_updates))
