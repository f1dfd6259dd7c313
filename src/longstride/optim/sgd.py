"""SGD with momentum."""

from typing import Any

from torch import Tensor

from longstride.optim import formulas
from longstride.optim.classes import built_in
from longstride.rule.contract import Group
from longstride.rule.options import Fraction, NotNegative


def _check_group(group: Group, defaults: Group) -> None:
    """As in torch, a group may turn off the momentum of an optimizer that uses Nesterov's."""
    if all(each["nesterov"] and (not each["momentum"] or each["dampening"]) for each in (group, defaults)):
        raise ValueError(
            "nesterov=True needs a momentum and no dampening, "
            f"not momentum={group['momentum']} and dampening={group['dampening']}."
        )


@built_in(
    arguments="* maximize foreach differentiable fused",
    state={"momentum_buffer": 0.0},
    dialects={"torch": {}},
    check_group=_check_group,
)
def SGD(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 1e-3,
    momentum: NotNegative = 0.0,
    dampening: Fraction = 0.0,
    weight_decay: NotNegative = 0.0,
    nesterov: bool = False,
    *,
    step: Tensor,
) -> Tensor:
    """Stochastic gradient descent with momentum, as a drop-in for `torch.optim.SGD`.

        d = g + weight_decay·w
        b ← d on the first step, afterwards momentum·b + (1 − dampening)·d
        w ← w − lr·b,  or with nesterov, w − lr·(d + momentum·b)

    Args:
        momentum: With 0 there is no buffer.
        dampening: The share of the gradient that is kept out of the buffer.
        weight_decay: Added to the gradient.
        nesterov: Use Nesterov's momentum.

    Example:
        >>> import torch, longstride as ls
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = ls.SGD([weight], lr=0.1, momentum=0.9)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])

    Paper:
        Sutskever et al., "On the importance of initialization and momentum in deep learning", 2013.
    """
    options = momentum, dampening, nesterov, False, False
    return formulas.descend(weight, grad + weight_decay * weight, state, lr, step, options)
