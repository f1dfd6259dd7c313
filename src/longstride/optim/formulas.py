"""The pieces of arithmetic that several of our optimizers share."""

import math
from typing import Any

import torch
from torch import Tensor

Momentum = tuple[float, float, bool, bool, bool]
"""The options `momentum`, `dampening`, `nesterov`, `lr_in_momentum` and `momentum_correction`."""


def descend(
    weight: Tensor,
    direction: Tensor,
    state: Any,
    lr: Any,
    step: Tensor,
    momentum: Momentum,
    ratio: Any = None,
) -> Tensor:
    """Move against `ratio * direction`, through the buffer if there is a momentum."""
    (beta, dampening, nesterov, lr_in_momentum, correction), factor = (
        momentum,
        lr if ratio is None else lr * ratio,
    )
    if not beta:
        return weight - factor * direction
    # Momentum correction rescales the buffer by lr / previous lr. The same weights come from keeping lr
    # outside the buffer and emptying it after a step at lr = 0, which needs no previous lr.
    is_inside = lr_in_momentum and not correction
    push = factor * direction if is_inside else direction if ratio is None else ratio * direction
    buffer = beta * state.momentum_buffer + ((1 - (step > 1) * dampening) * push if dampening else push)
    state.momentum_buffer = (lr != 0) * buffer if lr_in_momentum and correction else buffer
    move = push + beta * buffer if nesterov else buffer
    return weight - (move if is_inside else lr * move)


def decay(
    weight: Tensor, grad: Tensor, lr: Any, weight_decay: float, is_decoupled: bool
) -> tuple[Tensor, Tensor]:
    """The weight and the gradient, with weight decay applied to either."""
    return (
        ((1 - lr * weight_decay) * weight, grad) if is_decoupled else (weight, grad + weight_decay * weight)
    )


def average(grad: Tensor, state: Any, betas: tuple[float, ...], grad_averaging: bool = True) -> None:
    """Advance Adam's running averages."""
    state.exp_avg = betas[0] * state.exp_avg + ((1 - betas[0]) * grad if grad_averaging else grad)
    state.exp_avg_sq = betas[1] * state.exp_avg_sq + (1 - betas[1]) * grad * grad


def bias(beta: float, step: Tensor) -> Tensor:
    """`1 - beta**step`, in a form that stays accurate on devices that have only float32."""
    return -torch.expm1(step * (math.log(beta) if beta else -math.inf))


def divide(numerator: Tensor, square: Tensor, eps: float, beta: float, step: Tensor) -> Tensor:
    """Divide by Adam's denominator, in which `square` is corrected for its bias."""
    return guarded(numerator, square.sqrt() / bias(beta, step).sqrt() + eps, eps)


def guarded(numerator: Tensor, denominator: Tensor, eps: float) -> Tensor:
    """With an eps of 0, an element that has never had a gradient stays where it is."""
    return numerator / (denominator if eps else torch.where(denominator == 0, 1.0, denominator))
