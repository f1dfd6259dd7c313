"""Optimizers as a user writes them. Pickles and recipes import this module."""

from types import SimpleNamespace

import timm.optim
import torch

import longstride as ls

MOMENTS = {"exp_avg": 0.0, "exp_avg_sq": 0.0}


@ls.optimizer(state=MOMENTS, squares=["exp_avg_sq"])
def MyLAMB(weight, grad, state, *, lr, step, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.01):
    state.exp_avg = betas[0] * state.exp_avg + (1 - betas[0]) * grad
    state.exp_avg_sq = betas[1] * state.exp_avg_sq + (1 - betas[1]) * grad**2
    root = (state.exp_avg_sq / (1 - betas[1] ** step)).sqrt()
    move = state.exp_avg / (1 - betas[0] ** step) / (root + eps) + weight_decay * weight
    return weight - lr * weight.norm() / move.norm() * move


@ls.optimizer(state=MOMENTS, squares=["exp_avg_sq"])
def CautiousAdamW(weight, grad, state, *, lr, step, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
    state.exp_avg.lerp_(grad, 1 - betas[0])
    state.exp_avg_sq.mul_(betas[1]).addcmul_(grad, grad, value=1 - betas[1])
    mask = (state.exp_avg * grad > 0).to(grad.dtype)
    mask /= mask.mean().clamp(min=1e-3)
    root = state.exp_avg_sq.sqrt() / (1 - betas[1] ** step) ** 0.5 + eps
    return weight * (1 - lr * weight_decay) - lr / (1 - betas[0] ** step) * state.exp_avg * mask / root


@ls.optimizer(state=MOMENTS | {"exp_avg_diff": 0.0, "last": 0.0}, squares=["exp_avg_sq"], exact=["last"])
def Adan(weight, grad, state, *, lr, step, betas=(0.98, 0.92, 0.99), eps=1e-8, weight_decay=0.0):
    b1, b2, b3 = betas
    change, state.last = (step > 1) * (grad - state.last), grad.clone()
    state.exp_avg = torch.lerp(state.exp_avg, grad, 1 - b1)
    state.exp_avg_diff = b2 * state.exp_avg_diff + (1 - b2) * change
    state.exp_avg_sq = b3 * state.exp_avg_sq + (1 - b3) * (grad + b2 * change).square()
    move = state.exp_avg / (1 - b1**step) + b2 * state.exp_avg_diff / (1 - b2**step)
    return (weight - lr * move / ((state.exp_avg_sq / (1 - b3**step)).sqrt() + eps)) / (1 + lr * weight_decay)


@ls.optimizer(state={"exp_avg": 0.0, "exp_avg_var": 0.0}, squares=["exp_avg_var"])
def AdaBelief(weight, grad, state, *, lr, step, betas=(0.9, 0.999), eps=1e-16, weight_decay=0.0):
    b1, b2 = betas
    state.exp_avg = b1 * state.exp_avg + (1 - b1) * grad
    state.exp_avg_var = b2 * state.exp_avg_var + (1 - b2) * (grad - state.exp_avg) ** 2 + eps
    most = 2 / (1 - b2) - 1
    length = most - 2 * step * b2**step / (1 - b2**step)
    rectifier = (
        (1 - b2**step) * (length - 4) / (most - 4) * (length - 2) / length * most / (most - 2)
    ).sqrt()
    factor = torch.where(length >= 5, rectifier / (state.exp_avg_var.sqrt() + eps), 1.0)
    return weight * (1 - lr * weight_decay) - lr / (1 - b1**step) * factor * state.exp_avg


@ls.optimizer(
    state={"anchor": "weight", "average": 0.0, "spread": "floor", "peak": 0.0, "last": 0.0},
    squares=["spread"],
    scalars=["peak", "last"],
)
def Awkward(weight, grad, state, *, lr, step, floor=0.5, pull=0.1):
    """Four passes, with terms and state that are not zero where the weight and the gradient are."""
    state.spread = 0.9 * state.spread + 0.1 * (1 + (grad - grad.mean()) ** 2) / (1 + grad.var(correction=0))
    former, state.average = state.average, 0.5 * state.average + grad.cos()
    state.peak = torch.maximum(0.9 * state.peak, (-1 - state.spread).max().abs())
    move = (state.average - former) / state.peak / (1 + grad.abs()).min() + pull * (weight - state.anchor)
    lead, state.last = state.last, state.average.sum() / weight.numel()
    return weight - lr * (move + lead / step)


TIMM = {
    MyLAMB: lambda params, **options: timm.optim.Lamb(params, max_grad_norm=None, **options),
    CautiousAdamW: lambda params, **options: timm.optim.AdamWLegacy(params, caution=True, **options),
    Adan: timm.optim.Adan,
    AdaBelief: timm.optim.AdaBelief,
}


class OnPlainTensors(torch.optim.Optimizer):
    """Calls a class's function as it is, on whole tensors."""

    def __init__(self, kind, params, lr, **options):
        super().__init__(params, {"lr": lr})
        self.rule, self.options = kind._rule, options

    @torch.no_grad()
    def step(self):
        for param in (each for each in self.param_groups[0]["params"] if each.grad is not None):
            kept = self.state[param]
            for name, initial in () if kept else self.rule.state.items():
                value = param if initial == "weight" else self.rule.defaults().get(initial, initial)
                kept[name] = (
                    param.new_zeros(()) if name in self.rule.scalars else torch.zeros_like(param)
                ) + value
            count = kept["step"] = kept.get("step", 0) + torch.ones((), dtype=torch.float64)
            given = {"lr": self.param_groups[0]["lr"], "step": count}
            given = {name: value for name, value in given.items() if name in self.rule.arguments}
            state = SimpleNamespace(**kept)
            param.copy_(self.rule.function(param.clone(), param.grad.clone(), state, **given, **self.options))
            kept.update(vars(state))
