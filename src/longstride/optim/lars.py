"""LARS and LARC, which are one function."""

import math
from typing import Annotated, Any

import torch
from torch import Tensor

from longstride.optim import formulas
from longstride.optim.classes import built_in
from longstride.rule.options import Fraction, NotNegative, Range

_Positive = Annotated[float, Range("a finite, positive number", lambda value: 0 < value < math.inf)]
_UNSCALED_MOMENTUM = {"always_adapt": True, "lr_in_momentum": True}
_DIALECTS = {
    "mlperf": _UNSCALED_MOMENTUM | {"eps": 1e-7, "momentum": 0.9, "weight_decay": 1e-4},
    "timm": {"lr": 1.0, "eps": 1e-8},
    "mxnet": _UNSCALED_MOMENTUM | {"lr": 0.01, "momentum_correction": True},
    "optax": _UNSCALED_MOMENTUM | {"momentum": 0.9, "decay_in_norm": True},
    "simclr": _UNSCALED_MOMENTUM | {"momentum": 0.9, "decay_in_norm": True},
    "vicreg": {"always_adapt": True, "momentum": 0.9, "decay_in_norm": True},
}
_CLIPPED = {"eps": 1e-8, "trust_clip": True}
_APEX = _CLIPPED | {"trust_coefficient": 0.02, "always_adapt": True, "skip_zero_norm": True}


@built_in(state={"momentum_buffer": 0.0}, dialects=_DIALECTS)
def LARS(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float,
    *,
    step: Tensor,
    unclamped_grad: Tensor,
    momentum: NotNegative = 0.0,
    weight_decay: NotNegative = 0.0,
    trust_coefficient: _Positive = 0.001,
    eps: NotNegative = 0.0,
    dampening: Fraction = 0.0,
    nesterov: bool = False,
    adapt: bool = True,
    always_adapt: bool = False,
    trust_clip: bool = False,
    decay_in_norm: bool = False,
    skip_zero_norm: bool = False,
    lr_in_momentum: bool = False,
    momentum_correction: bool = False,
) -> Tensor:
    """Layer-wise adaptive rate scaling: SGD in which each tensor's step is in proportion to its norm.

        q = η·‖w‖ / (‖g‖ + λ·‖w‖ + eps),  or 1 if a norm is 0
        d = q·(g + λ·w)

    The weights then descend along d as in `SGD`.

    Args:
        momentum, dampening, nesterov: As in `SGD`.
        weight_decay: λ.
        trust_coefficient: η.
        eps: Added to the denominator of the ratio.
        adapt: False for a group that gets no trust ratio.
        always_adapt: Give a trust ratio also to groups without weight decay.
        trust_clip: Use min(q / lr, 1) for q.
        decay_in_norm: Divide by ‖g + λ·w‖, not by ‖g‖ + λ·‖w‖.
        skip_zero_norm: Where a norm is 0, descend along the bare gradient.
        lr_in_momentum: The buffer holds lr·d, so a new learning rate takes effect gradually.
        momentum_correction: With lr_in_momentum, rescale the buffer when the learning rate changes.

    Example:
        >>> import torch, longstride as ls
        >>> weight = torch.tensor([3.0, 4.0], requires_grad=True)
        >>> optimizer = ls.LARS([weight], lr=10.0, weight_decay=0.0)
        >>> weight[0].backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([2.9500, 4.0000])

    Paper:
        You, Gitman and Ginsburg, "Large Batch Training of Convolutional Networks", arXiv 1708.03888.
    """
    weight_norm = state.weight_norm = weight.norm()
    grad_norm = state.update_norm = (
        unclamped_grad + weight_decay * weight if decay_in_norm else unclamped_grad
    ).norm()
    ratio = trust_ratio(
        weight_norm, grad_norm, trust_coefficient, 0.0 if decay_in_norm else weight_decay, eps
    )
    if trust_clip:
        ratio = torch.where(ratio < lr, ratio / (lr + (lr == 0)), 1.0)
    is_adapted = adapt and (always_adapt or weight_decay != 0)
    is_bare = ((weight_norm == 0) | (grad_norm == 0)) & (is_adapted and skip_zero_norm)
    ratio = state.trust_ratio = torch.where(~is_bare & is_adapted, ratio, 1.0)
    options = momentum, dampening, nesterov, lr_in_momentum, momentum_correction
    return formulas.descend(weight, grad + ~is_bare * weight_decay * weight, state, lr, step, options, ratio)


def trust_ratio(weight_norm: Tensor, grad_norm: Tensor, coefficient: float, decay: Any, eps: float) -> Tensor:
    ratio = coefficient * weight_norm / (grad_norm + decay * weight_norm + eps)
    return torch.where((weight_norm == 0) | (grad_norm == 0), 1.0, ratio)


@built_in(like=LARS, dialects={"apex": _APEX, "timm": _CLIPPED | {"lr": 1.0}})
class LARC:
    """Layer-wise adaptive rate clipping: LARS in which the trust ratio may lower a learning rate, never raise it.

        q = η·‖w‖ / (‖g‖ + λ·‖w‖ + eps),  or 1 if a norm is 0
        d = min(q / lr, 1)·(g + λ·w)

    The weights then descend along d as in `SGD`.

    Args:
        weight_decay, trust_coefficient, eps: λ, η and eps.
        trust_clip: With False, use q in place of min(q / lr, 1), as LARS does.
        momentum, dampening, nesterov, lr_in_momentum, momentum_correction: As in `LARS`.
        adapt, always_adapt, decay_in_norm, skip_zero_norm: As in `LARS`.

    Example:
        >>> import torch, longstride as ls
        >>> weight = torch.tensor([3.0, 4.0], requires_grad=True)
        >>> optimizer = ls.LARC([weight], lr=10.0)
        >>> weight[0].backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([2.9000, 4.0000])

    Paper:
        You, Gitman and Ginsburg, "Large Batch Training of Convolutional Networks", arXiv 1708.03888, with the
        clipping of NVIDIA's apex.
    """
