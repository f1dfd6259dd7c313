"""AdEMAMix."""

import math
from typing import Annotated, Any

import torch
from torch import Tensor

from longstride.optim import formulas
from longstride.optim.classes import built_in
from longstride.rule.options import NotNegative, Range, ThreeBetas

_WarmUp = Annotated[
    float | None, Range("a number of steps, or None", lambda value: 0 <= value < math.inf, True)
]


@built_in(
    state={"exp_avg": 0.0, "exp_avg_sq": 0.0, "exp_avg_slow": 0.0},
    squares=("exp_avg_sq",),
    dialects={"optax": {}},
)
def AdEMAMix(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 1e-3,
    betas: ThreeBetas = (0.9, 0.999, 0.9999),
    alpha: NotNegative = 5.0,
    t_alpha: _WarmUp = None,
    t_beta3: _WarmUp = None,
    eps: NotNegative = 1e-8,
    weight_decay: NotNegative = 0.0,
    *,
    step: Tensor,
) -> Tensor:
    """AdamW with a second, much slower average of the gradients, for long runs.

        m ← β₁·m + (1 − β₁)·g;   v ← β₂·v + (1 − β₂)·g²;   s ← β₃·s + (1 − β₃)·g
        w ← (1 − lr·weight_decay)·w − lr·(m / (1 − β₁ᵗ) + α·s) / (√(v / (1 − β₂ᵗ)) + eps)

    Args:
        betas: β₁, β₂ and β₃.
        alpha: α, the weight of the slow average.
        t_alpha: α rises linearly from 0 over this many steps.
        t_beta3: The slow average's half-life rises linearly from β₁'s half-life over this many steps.
        eps: Added to the denominator.
        weight_decay: Times lr, the share of each weight that a step removes.

    Example:
        >>> import torch, longstride as ls
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = ls.AdEMAMix([weight], lr=0.1, betas=(0.9, 0.999, 0.99))
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.8950, 0.8950])

    Paper:
        Pagliardini et al., "The AdEMAMix Optimizer: Better, Faster, Older", arXiv 2409.03137.
    """
    formulas.average(grad, state, betas)
    # The warm-up of β₃ is linear in 1 / ln β, which is proportional to the half-life.
    first, last = (1 / math.log(beta) if beta else -1e-30 for beta in (betas[0], betas[2]))
    progress = step / max(1.0, t_beta3 or 0)
    life = torch.where(progress < 1, first + (last - first) * progress, last)
    # In this form float32 keeps all the digits of 1 - β₃, which may be as small as 1e-4.
    state.exp_avg_slow = state.exp_avg_slow - torch.expm1(1 / life) * (grad - state.exp_avg_slow)
    bias, mix = formulas.bias(betas[0], step), alpha * (step / max(1.0, t_alpha or 0)).clamp(max=1.0)
    both = (state.exp_avg + mix * bias * state.exp_avg_slow) / bias
    return (1 - lr * weight_decay) * weight - lr * formulas.divide(
        both, state.exp_avg_sq, eps, betas[1], step
    )
