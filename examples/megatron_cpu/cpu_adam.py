"""CPU optimizers whose state is laid out like that of the fused ones on real clusters."""

import torch


class AdamW(torch.optim.Optimizer):
    """The step is kept in the parameter group, as by Apex, Transformer Engine and MindSpeed."""

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, **unused):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def first_state(self, param):
        return {"exp_avg": torch.zeros_like(param), "exp_avg_sq": torch.zeros_like(param)}

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            step = group.get("step", 0) + 1
            group["step"] = step
            beta1, beta2 = group["betas"]
            for param in group["params"]:
                if param.grad is None:
                    continue
                state = self.state[param]
                if not state:
                    state.update(self.first_state(param))
                state["exp_avg"].lerp_(param.grad, 1 - beta1)
                state["exp_avg_sq"].lerp_(param.grad * param.grad, 1 - beta2)
                scale = (state["exp_avg_sq"] / (1 - beta2**step)).sqrt() + group["eps"]
                param.mul_(1 - group["lr"] * group["weight_decay"])
                param.sub_(state["exp_avg"] / scale * (group["lr"] / (1 - beta1**step)))


class EmaAdamW(AdamW):
    """Also keeps an average of the weights in `ema_params`, with a warm-up counter outside its state_dict."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.num_updates = 0

    def first_state(self, param):
        return {**super().first_state(param), "ema_params": param.detach().clone()}

    @torch.no_grad()
    def step(self, closure=None):
        super().step()
        self.num_updates += 1
        decay = min(0.99, (1 + self.num_updates) / (10 + self.num_updates))
        for param, state in self.state.items():
            if param.grad is not None:
                state["ema_params"].lerp_(param, 1 - decay)


def use(adam):
    """Make Megatron build `adam`. Its own fallback to torch.optim cannot resume a distributed optimizer."""
    from megatron.core import optimizer
    from megatron.core.optimizer import distrib_optimizer

    optimizer.Adam = distrib_optimizer.Adam = adam
    optimizer.USING_PYTORCH_OPTIMIZER = False
    distrib_optimizer.HAVE_APEX_OR_TE = distrib_optimizer.USING_APEX_OPTIMIZER = True
