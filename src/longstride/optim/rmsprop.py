"""RMSprop, in torch's and TensorFlow's forms."""

from typing import Any

from torch import Tensor

from longstride.optim import formulas
from longstride.optim.classes import built_in
from longstride.rule.options import Fraction, NotNegative

_GOOGLE = {"alpha": 0.9, "eps_in_sqrt": True, "lr_in_momentum": True}
_TENSORFLOW = _GOOGLE | {"eps": 1e-10, "initial_accumulator": 1.0}
_KERAS = _GOOGLE | {"lr": 1e-3, "eps": 1e-7, "decoupled_weight_decay": True}


@built_in(
    arguments="capturable foreach maximize differentiable * fused",
    state={"square_avg": "initial_accumulator", "momentum_buffer": 0.0, "grad_avg": 0.0},
    squares=("square_avg",),
    dialects={"torch": {}, "tensorflow": _TENSORFLOW, "timm": _TENSORFLOW, "keras": _KERAS, "optax": _GOOGLE},
)
def RMSprop(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 1e-2,
    alpha: Fraction = 0.99,
    eps: NotNegative = 1e-8,
    weight_decay: NotNegative = 0.0,
    momentum: NotNegative = 0.0,
    centered: bool = False,
    *,
    step: Tensor,
    state_dtype: str,
    eps_in_sqrt: bool = False,
    initial_accumulator: NotNegative = 0.0,
    lr_in_momentum: bool = False,
    decoupled_weight_decay: bool = False,
    dampening: Fraction = 0.0,
    nesterov: bool = False,
    momentum_correction: bool = False,
) -> Tensor:
    """RMSprop: a drop-in for `torch.optim.RMSprop` and, by dialect, TensorFlow's, Keras's and optax's.

        g ← g + weight_decay·w,  or with decoupled_weight_decay, w ← (1 − lr·weight_decay)·w
        v ← α·v + (1 − α)·g²
        s = v,  or if centered:  m ← α·m + (1 − α)·g;  s = v − m²
        d = g / (√s + eps),  or with eps_in_sqrt, g / √(s + eps)

    The weights then descend along d as in `SGD`.

    Args:
        alpha: α, which TensorFlow calls decay and Keras rho.
        eps: Keeps the denominator from 0.
        weight_decay: Added to the gradient, unless decoupled.
        momentum, dampening, nesterov: As in `SGD`.
        centered: Divide by the standard deviation, not the root mean square.
        eps_in_sqrt: Add eps under the root.
        initial_accumulator: Where v starts. TensorFlow's 1 makes the first steps small.
        lr_in_momentum: The buffer holds lr·d, so a new learning rate takes effect gradually.
        momentum_correction: With lr_in_momentum, rescale the buffer when the learning rate changes.
        decoupled_weight_decay: Shrink the weights directly.

    Example:
        >>> import torch, longstride as ls
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = ls.RMSprop([weight], lr=0.1, momentum=0.9, dialect="tensorflow")
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])

    Paper:
        Tieleman and Hinton, "Neural Networks for Machine Learning", lecture 6.5, 2012.
    """
    if centered and state_dtype != "float32":
        raise ValueError(
            "centered=True subtracts two averages that may be nearly equal, and their rounding could make the "
            'result negative. It needs state_dtype="float32".'
        )
    weight, grad = formulas.decay(weight, grad, lr, weight_decay, decoupled_weight_decay)
    variance = state.square_avg = alpha * state.square_avg + (1 - alpha) * grad * grad
    if centered:
        state.grad_avg = alpha * state.grad_avg + (1 - alpha) * grad
        variance = variance - state.grad_avg**2
    direction = formulas.guarded(grad, (variance + eps).sqrt() if eps_in_sqrt else variance.sqrt() + eps, eps)
    options = momentum, dampening, nesterov, lr_in_momentum, momentum_correction
    return formulas.descend(weight, direction, state, lr, step, options)
