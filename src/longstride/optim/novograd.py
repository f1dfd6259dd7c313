"""NovoGrad, in timm's and optax's forms."""

from typing import Any

import torch
from torch import Tensor

from longstride.optim import formulas
from longstride.optim.classes import built_in
from longstride.rule.options import Betas, NotNegative


@built_in(
    state={"exp_avg": 0.0, "exp_avg_sq": 0.0, "max_exp_avg_sq": 0.0},
    scalars=("exp_avg_sq", "max_exp_avg_sq"),
    dialects={"timm": {}, "optax": {"betas": (0.9, 0.25), "eps": 1e-6, "restart_at_zero": False}},
)
def NovoGrad(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 1e-3,
    betas: Betas = (0.95, 0.98),
    eps: NotNegative = 1e-8,
    weight_decay: NotNegative = 0.0,
    grad_averaging: bool = False,
    amsgrad: bool = False,
    *,
    step: Tensor,
    decoupled_weight_decay: bool = False,
    restart_at_zero: bool = True,
) -> Tensor:
    """Momentum on gradients that are divided by a running mean of their tensor's norm. It keeps half of Adam's state.

        v ← ‖g‖² on the first step, afterwards β₂·v + (1 − β₂)·‖g‖²
        m ← β₁·m + g / (√v + eps) + weight_decay·w;   w ← w − lr·m

    Args:
        betas, eps, amsgrad, decoupled_weight_decay: As in `Adam`.
        weight_decay: Added to the normalised gradient, unless decoupled.
        grad_averaging: Multiply what is added to m by 1 − β₁.
        restart_at_zero: Take ‖g‖² as v whenever v is 0, and not only on the first step.

    Example:
        >>> import torch, longstride as ls
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> ls.NovoGrad([weight], lr=0.1).step()
        >>> weight.detach()
        tensor([-0.0600, -0.0800])

    Paper:
        Ginsburg et al., "Stochastic Gradient Methods with Layer-wise Adaptive Moments", arXiv 1905.11286.
    """
    square, is_first = grad.square().sum(), state.exp_avg_sq == 0 if restart_at_zero else step == 1
    state.update_norm = square.sqrt()
    mean = state.exp_avg_sq = torch.where(
        is_first, square, betas[1] * state.exp_avg_sq + (1 - betas[1]) * square
    )
    if amsgrad:
        mean = state.max_exp_avg_sq = mean.maximum(state.max_exp_avg_sq)
    weight, push = formulas.decay(
        weight, formulas.guarded(grad, mean.sqrt() + eps, eps), lr, weight_decay, decoupled_weight_decay
    )
    state.exp_avg = betas[0] * state.exp_avg + ((1 - betas[0]) * push if grad_averaging else push)
    return weight - lr * state.exp_avg
