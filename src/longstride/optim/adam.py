"""Adam and AdamW, which are one function."""

from typing import Any

from torch import Tensor

from longstride.optim import formulas
from longstride.optim.classes import built_in
from longstride.rule.options import Betas, NotNegative


@built_in(
    arguments="* foreach maximize capturable differentiable fused",
    state={"exp_avg": 0.0, "exp_avg_sq": 0.0, "max_exp_avg_sq": 0.0},
    squares=("exp_avg_sq", "max_exp_avg_sq"),
    dialects={"torch": {}},
)
def Adam(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: NotNegative = 1e-8,
    weight_decay: NotNegative = 0.0,
    amsgrad: bool = False,
    *,
    step: Tensor,
    decoupled_weight_decay: bool = False,
) -> Tensor:
    """Adam, as a drop-in for `torch.optim.Adam`.

        g ← g + weight_decay·w,  or with decoupled_weight_decay, w ← (1 − lr·weight_decay)·w
        m ← β₁·m + (1 − β₁)·g;   v ← β₂·v + (1 − β₂)·g²
        w ← w − lr·(m / (1 − β₁ᵗ)) / (√(v / (1 − β₂ᵗ)) + eps)

    Args:
        betas: β₁ and β₂.
        eps: Added to the denominator.
        weight_decay: Added to the gradient, unless decoupled.
        amsgrad: Divide by the largest v so far.
        decoupled_weight_decay: Shrink the weights directly, as AdamW does.

    Example:
        >>> import torch, longstride as ls
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = ls.Adam([weight], lr=0.1)
        >>> (3 * weight).sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])

    Paper:
        Kingma and Ba, "Adam: A Method for Stochastic Optimization", arXiv 1412.6980.
    """
    weight, grad = formulas.decay(weight, grad, lr, weight_decay, decoupled_weight_decay)
    formulas.average(grad, state, betas)
    square = state.exp_avg_sq
    if amsgrad:
        square = state.max_exp_avg_sq = square.maximum(state.max_exp_avg_sq)
    return weight - lr * formulas.divide(
        state.exp_avg / formulas.bias(betas[0], step), square, eps, betas[1], step
    )


@built_in(
    like=Adam,
    arguments="* maximize foreach capturable differentiable fused",
    dialects={"torch": {"weight_decay": 1e-2, "decoupled_weight_decay": True}},
)
class AdamW:
    """Adam with decoupled weight decay, as a drop-in for `torch.optim.AdamW`.

        w ← (1 − lr·weight_decay)·w
        m ← β₁·m + (1 − β₁)·g;   v ← β₂·v + (1 − β₂)·g²
        w ← w − lr·(m / (1 − β₁ᵗ)) / (√(v / (1 − β₂ᵗ)) + eps)

    Args:
        betas: β₁ and β₂.
        eps: Added to the denominator.
        weight_decay: Times lr, the share of each weight that a step removes.
        amsgrad: Divide by the largest v so far.
        decoupled_weight_decay: With False, this is Adam.

    Example:
        >>> import torch, longstride as ls
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = ls.AdamW([weight], lr=0.1, weight_decay=0.5)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.8500, 0.8500])

    Paper:
        Loshchilov and Hutter, "Decoupled Weight Decay Regularization", arXiv 1711.05101.
    """
