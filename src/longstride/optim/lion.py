"""Lion."""

from typing import Any

import torch
from torch import Tensor

from longstride.optim.classes import built_in
from longstride.rule.options import Betas, NotNegative


@built_in(state={"exp_avg": 0.0}, dialects={"timm": {}, "optax": {"weight_decay": 1e-3}})
def Lion(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 1e-4,
    betas: Betas = (0.9, 0.99),
    weight_decay: NotNegative = 0.0,
) -> Tensor:
    """Steps of a fixed size, in the direction of the momentum's sign. It keeps half of Adam's state.

        w ← (1 − lr·weight_decay)·w − lr·sign(β₁·m + (1 − β₁)·g)
        m ← β₂·m + (1 − β₂)·g

    Args:
        betas: β₁ and β₂.
        weight_decay: Times lr, the share of each weight that a step removes.

    Example:
        >>> import torch, longstride as ls
        >>> weight = torch.ones(3, requires_grad=True)
        >>> optimizer = ls.Lion([weight], lr=0.1)
        >>> weight.grad = torch.tensor([5.0, -0.01, 0.0])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 1.1000, 1.0000])

    Paper:
        Chen et al., "Symbolic Discovery of Optimization Algorithms", arXiv 2302.06675.
    """
    blend = betas[0] * state.exp_avg + (1 - betas[0]) * grad
    state.exp_avg = betas[1] * state.exp_avg + (1 - betas[1]) * grad
    sign = torch.where(blend > 0, 1.0, torch.where(blend < 0, -1.0, blend))  # torch.sign would hide a NaN.
    return (1 - lr * weight_decay) * weight - lr * sign
