"""NAdam, in torch's, timm's and optax's forms."""

from typing import Any

from torch import Tensor

from longstride.optim import formulas
from longstride.optim.classes import built_in
from longstride.rule.options import Betas, NotNegative, NotNegativeOrNone

_CONSTANT = {"lr": 1e-3, "momentum_decay": None, "decoupled_weight_decay": True}
_TIMM = _CONSTANT | {"weight_decay": 1e-2, "corrects_ahead": False}


@built_in(
    arguments="* foreach maximize capturable differentiable",
    state={"exp_avg": 0.0, "exp_avg_sq": 0.0, "mu_product": 1.0},
    squares=("exp_avg_sq",),
    scalars=("mu_product",),
    dialects={"torch": {}, "timm": _TIMM, "optax": _CONSTANT},
)
def NAdam(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 2e-3,
    betas: Betas = (0.9, 0.999),
    eps: NotNegative = 1e-8,
    weight_decay: NotNegative = 0.0,
    momentum_decay: NotNegativeOrNone = 4e-3,
    decoupled_weight_decay: bool = False,
    *,
    step: Tensor,
    corrects_ahead: bool = True,
) -> Tensor:
    """Adam with Nesterov's momentum, as a drop-in for `torch.optim.NAdam`.

        g, m and v as in `Adam`;   μₜ = β₁·(1 − ½·0.96^(t·momentum_decay));   Pₜ = μ₁·…·μₜ
        w ← w − lr·(μₜ₊₁·m / (1 − Pₜ₊₁) + (1 − μₜ)·g / (1 − Pₜ)) / (√(v / (1 − β₂ᵗ)) + eps)

    Args:
        betas, eps, weight_decay, decoupled_weight_decay: As in `Adam`.
        momentum_decay: How fast μ rises to β₁. With None, μ is β₁ throughout.
        corrects_ahead: With False, divide m by 1 − Pₜ too, as timm's NAdamW does.

    Example:
        >>> import torch, longstride as ls
        >>> weight = torch.ones(2, requires_grad=True)
        >>> weight.sum().backward()
        >>> ls.NAdam([weight], lr=0.1).step()
        >>> weight.detach()
        tensor([0.8944, 0.8944])

    Paper:
        Dozat, "Incorporating Nesterov Momentum into Adam", ICLR workshop, 2016.
    """
    weight, grad = formulas.decay(weight, grad, lr, weight_decay, decoupled_weight_decay)
    formulas.average(grad, state, betas)
    mu: Any = betas[0], betas[0]
    now, ahead = formulas.bias(betas[0], step), formulas.bias(betas[0], step + 1)
    if momentum_decay is not None:
        mu = [betas[0] * (1 - 0.5 * 0.96 ** (each * momentum_decay)) for each in (step, step + 1)]
        state.mu_product = state.mu_product * mu[0]
        now, ahead = 1 - state.mu_product, 1 - state.mu_product * mu[1]
    blend = mu[1] / (ahead if corrects_ahead else now) * state.exp_avg + (1 - mu[0]) / now * grad
    return weight - lr * formulas.divide(blend, state.exp_avg_sq, eps, betas[1], step)
