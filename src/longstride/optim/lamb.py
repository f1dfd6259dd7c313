"""LAMB."""

import math
from typing import Any

import torch
from torch import Tensor

from longstride.optim import formulas
from longstride.optim.classes import built_in
from longstride.rule.options import Betas, Limit, NotNegative, NotNegativeOrNone

_ALWAYS, _NVIDIA = {"always_adapt": True}, {"weight_decay": 0.01, "max_grad_norm": 1.0}
_DIALECTS = {
    "optax": _ALWAYS,
    "mxnet": _ALWAYS | {"lr": 1e-3},
    "timm": _NVIDIA | {"lr": 1e-3},
    "apex": _NVIDIA | {"lr": 1e-3},
    "mlperf": _NVIDIA | _ALWAYS,
}
_DIALECTS["keras"] = _ALWAYS | {"lr": 1e-3, "eps": 1e-7, "decoupled_weight_decay": True}


@built_in(state={"exp_avg": 0.0, "exp_avg_sq": 0.0}, squares=("exp_avg_sq",), dialects=_DIALECTS)
def LAMB(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float,
    *,
    step: Tensor,
    betas: Betas = (0.9, 0.999),
    eps: NotNegative = 1e-6,
    weight_decay: NotNegative = 0.0,
    decoupled_weight_decay: bool = False,
    decay_in_grad: bool = False,
    bias_correction: bool = True,
    grad_averaging: bool = True,
    adapt: bool = True,
    always_adapt: bool = False,
    trust_clip: bool = False,
    min_weight_norm: NotNegativeOrNone = None,
    max_weight_norm: Limit = None,
) -> Tensor:
    """Layer-wise adaptive moments: Adam in which each tensor's step is in proportion to its norm.

        m ← β₁·m + (1 − β₁)·g;   v ← β₂·v + (1 − β₂)·g²
        u = (m / (1 − β₁ᵗ)) / (√(v / (1 − β₂ᵗ)) + eps) + weight_decay·w
        q = ‖w‖ / ‖u‖,  or 1 if a norm is 0
        w ← w − lr·q·u

    Args:
        betas: β₁ and β₂.
        eps: Added to the denominator.
        weight_decay: Added to u, unless one of the next two is on.
        decoupled_weight_decay: Shrink the weights directly, before ‖w‖ is taken.
        decay_in_grad: Add the decay to the gradient, before the moments.
        bias_correction: With False, drop both 1 − βᵗ.
        grad_averaging: With False, m ← β₁·m + g.
        adapt: False for a group that gets no trust ratio.
        always_adapt: Give a trust ratio also to groups without weight decay.
        trust_clip: Use min(q, 1) for q.
        min_weight_norm, max_weight_norm: Bounds on the ‖w‖ in q.

    Example:
        >>> import torch, longstride as ls
        >>> weight = torch.tensor([3.0, 4.0], requires_grad=True)
        >>> optimizer = ls.LAMB([weight], lr=0.1)
        >>> weight[0].backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([2.5000, 4.0000])

    Paper:
        You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes", arXiv 1904.00962.
    """
    if (low := min_weight_norm or 0.0) > (high := max_weight_norm or math.inf):
        raise ValueError(f"min_weight_norm ({low}) is above max_weight_norm ({high}).")
    if decays_first := decoupled_weight_decay or decay_in_grad:
        weight, grad = formulas.decay(weight, grad, lr, weight_decay, decoupled_weight_decay)
    formulas.average(grad, state, betas, grad_averaging)
    beta1, beta2 = betas if bias_correction else (0.0, 0.0)
    move = formulas.divide(state.exp_avg / formulas.bias(beta1, step), state.exp_avg_sq, eps, beta2, step)
    move = move if decays_first else move + weight_decay * weight
    state.weight_norm, state.update_norm = weight.norm(), move.norm()
    bounded, is_adapted = state.weight_norm.clamp(low, high), adapt and (always_adapt or weight_decay != 0)
    ratio = torch.where(
        (bounded != 0) & (state.update_norm != 0) & is_adapted, bounded / state.update_norm, 1.0
    )
    state.trust_ratio = ratio.clamp(max=1.0 if trust_clip else math.inf)
    return weight - lr * state.trust_ratio * move
